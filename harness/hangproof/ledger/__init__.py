"""The ledger, in which a rank records its calls: the format, the writer and the reader."""
