"""The environment variables through which hangproof attaches to a process as it starts."""

WATCH = "HANGPROOF_WATCH"  # the folder for ledgers
STACKS_ONLY = "stacks-only"  # its value under `hangproof run`, for the children of ranks
MONITOR = "HANGPROOF_MONITOR"  # the user's folder for a job that no hangproof command has started
MONITORED = "HANGPROOF_MONITORED"  # the pid of that job's first Python, and the link to its ledgers
SUITE = "HANGPROOF_SUITE"  # under `pytest --hangproof-watch`, which sets those two as well: pytest's Python
HANDOVER = "HANGPROOF_HANDOVER"  # a rank's pid and ledger, across an `exec`
COMPARE = "HANGPROOF_COMPARE_RANKS"  # set by --compare-ranks
OVERLAY = "HANGPROOF_OVERLAY"  # the sandbox's folder, in the trials of a hunt
