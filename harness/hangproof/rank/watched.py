"""The start of every Python process under `hangproof watch`, HANGPROOF_MONITOR or `pytest --hangproof-watch`.

Most are no ranks, so this imports little. Each installed hangproof.pth names this module, and an
editable install does not renew that. So it must not move.
"""

from __future__ import annotations

import os

from hangproof.rank.startup import attach, launchers, monitored
from hangproof.rank.state import state
from hangproof.rank.variables import HANDOVER, MONITOR, MONITORED, STACKS_ONLY, SUITE, WATCH

HOOK_FOLDER = os.path.join(os.path.dirname(os.path.abspath(__file__)), "hook")
OWN_VARIABLES = (WATCH, MONITOR, MONITORED, SUITE, launchers.CLAIMED)


def begin() -> None:
    """Attach to this process, once. Both hangproof.pth and hook/sitecustomize.py call this."""
    ledgers = os.environ.get(WATCH)
    if (
        ledgers is None and os.environ.get(MONITOR) and not state.watch_folder
    ):  # our own helpers set WATCH to ""
        ledgers = monitored.begin()
    if ledgers and not state.watch_folder:
        attach.to_any_process(ledgers, answers=not monitored.is_suite(ledgers))
        if handover := os.environ.pop(HANDOVER, ""):
            attach.resume_ledger(handover)
        if ledgers != STACKS_ONLY:
            attach.to_watched_process(ledgers)
