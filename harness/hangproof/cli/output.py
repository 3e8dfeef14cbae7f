"""How the commands tell a result: to the terminal, to CI, and by their exit status."""

from __future__ import annotations

import contextlib
import os
import signal
import sys

from hangproof.model.verdict import Outcome, Verdict
from hangproof.report import terminal
from hangproof.report.document import Line
from hangproof.report.escaping import printable
from hangproof.report.github import Actions, Brief
from hangproof.session.result import Result


def announce(result: Result) -> None:
    """Show the report on stderr, as stdout is the job's."""
    with contextlib.suppress(OSError):
        terminal.show([Line(""), *result.report], sys.stderr)
    if not result.left_running:  # or it may yet pass
        tell_ci(result.verdict)


def say(line: str) -> None:
    """Show progress. Nobody may be listening, which must not end the work."""
    with contextlib.suppress(OSError):
        print(printable(line), file=sys.stderr, flush=True)


def tell_ci(verdict: Verdict) -> None:
    actions, brief = Actions(os.environ), Brief.of(verdict)
    with contextlib.suppress(OSError):
        actions.annotate(brief, sys.stderr)
    actions.summarise(brief)


def exit_status(result: Result) -> int:
    outcome = result.verdict.outcome
    if result.signal or outcome == Outcome.INTERRUPTED:
        return 128 + (result.signal or result.rank_signal or signal.SIGINT)
    return {Outcome.PASS: 0, Outcome.INCONCLUSIVE: 2}.get(outcome, 1)
