"""The kinds of fault that can be injected. A new kind is one entry in `kinds.py`.

The supervisor reads these to parse specs, and the rank to act on them, so nothing here imports torch.
"""

VARIABLE = "HANGPROOF_FAULTS"  # a JSON list of specs. Even an empty one has the ranks record their points
