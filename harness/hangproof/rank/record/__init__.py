"""Record a rank's collectives, waits and exceptions in its ledger."""
