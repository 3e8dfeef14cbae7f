"""Where things are kept that can be made again."""

from __future__ import annotations

import os

VARIABLE = "HANGPROOF_CACHE"


def cache_folder() -> str:
    usual = os.path.join(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "hangproof")
    return os.path.abspath(os.environ.get(VARIABLE) or usual)
