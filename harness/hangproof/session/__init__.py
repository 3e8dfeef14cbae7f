"""One job, live or stored, from its evidence to its Verdict."""
