"""The scratch folder of a hunt, and the paths that trials use as they are."""

from __future__ import annotations

import os

COMPILED = "compiled"  # the cache of torch.compile, which outlives the trials
MARK = "in-namespace"  # a file that only processes in the trial's mount namespace see

# Native code loads what Python puts in the caches, and without them each trial would download and compile anew.
_SHARED = ("/dev", "/proc", "/run", "/sys", "~/.cache", "~/.triton", "~/.nv")


def shared_folders() -> list[str]:
    return [os.path.realpath(os.path.expanduser(path)) for path in _SHARED]
