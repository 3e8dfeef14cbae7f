"""Do beforehand what a process's first failing verdict would spend most of its time on."""

from __future__ import annotations

import functools
import importlib

from hangproof import frameworks
from hangproof.model.frames import Frame


@functools.cache
def warm_up() -> None:
    """Import what writes the page, and have the frameworks' patterns compiled."""
    importlib.import_module("hangproof.report.page")
    stack = (Frame("", 0, "", "torch"),)
    frameworks.own_doing(stack)
    frameworks.runs_on_one_rank(stack[0])
    frameworks.stands_in(stack)
    frameworks.needs_same_label(stack)
