"""The environment variables through which hangproof attaches to a process as it starts."""

WATCH = "HANGPROOF_WATCH"  # the folder for ledgers
STACKS_ONLY = "stacks-only"  # its value under `hangproof run`, for the children of ranks
HANDOVER = "HANGPROOF_HANDOVER"  # a rank's pid and ledger, across an `exec`
OVERLAY = "HANGPROOF_OVERLAY"  # the sandbox's folder, in the trials of a hunt
