"""The report as text. The answer comes first, in the user's own code."""

from __future__ import annotations

import functools
import itertools
import os
import re
import textwrap
from collections.abc import Callable

from hangproof.model.diagnosis import Diagnosis, Injection, Place
from hangproof.model.frames import Frame, Stack, innermost_user_frame
from hangproof.model.history import Call, History, ThreadStack
from hangproof.model.operations import Raised
from hangproof.model.verdict import Outcome
from hangproof.model.wording import count_of, name_ranks
from hangproof.report.table import divergence_table

# Controls, and what reorders or breaks a line, or cannot be encoded.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
_WORKFLOW_COMMAND = re.compile(r"^([^\S\n]*):(?=:)|#(?=#\[)", re.MULTILINE)
_COLOUR = re.compile(r"\x1b\[[0-9;]*[mK]")
_LINES_BEFORE = 1
_MAX_MESSAGE_LINES = 12
_MAX_STACKS = 16


class TextReport:
    def __init__(self, history: History, cwd: str, own_doing: Callable[[Stack], str]) -> None:
        """`own_doing` names a call that a framework made by itself, where the user's line says nothing."""
        self._history, self._cwd, self._own_doing = history, cwd, functools.cache(own_doing)

    def render(self, diagnosis: Diagnosis, full_report: str) -> str:
        """`full_report` is empty where there is none."""
        sections = [
            self._excerpts(diagnosis),
            self._traceback(diagnosis.raised) if diagnosis.raised else [],
            divergence_table(self._history, diagnosis.divergence, self._locate)
            if diagnosis.divergence
            else [],
            self._stacks() if _shows_stacks(diagnosis) else [],
            [name_injection(injection, self._cwd) for injection in diagnosis.injections],
            [
                *([f"Fix: {diagnosis.fix}"] if diagnosis.fix else []),
                *(f"Note: {note}." for note in diagnosis.notes),
                *([f"Full report: {shortened(full_report, self._cwd)}"] if full_report else []),
            ],
        ]
        body = [textwrap.indent("\n".join(section), "  ") for section in sections if section]
        return printable("\n\n".join([_headline(diagnosis), *body]))

    def _excerpts(self, diagnosis: Diagnosis) -> list[str]:
        lines = self._excerpt(diagnosis.places[0]) if diagnosis.places else []
        lines += [diagnosis.explanation] if diagnosis.explanation else []
        if not diagnosis.raised and not _shows_stacks(diagnosis):
            lines += [f"See also {self._name(frame)} (rank {rank})." for rank, frame in diagnosis.places[1:]]
        return lines

    def _excerpt(self, place: Place) -> list[str]:
        file, line = place.frame.file, place.frame.line
        texts = {n: self._history.sources.text(file, n) for n in range(line - _LINES_BEFORE, line + 1)}
        known = {number: text for number, text in texts.items() if text and text.strip()}
        code = textwrap.dedent("\n".join(known.values())).split("\n")
        return [
            self._name(place.frame),
            *(
                f"{'>' if n == line else ' '} {n:4} | {text[:200]}"
                for n, text in zip(known, code, strict=False)
            ),
        ]

    def _traceback(self, raised: Raised) -> list[str]:
        message = f"{raised.type}: {raised.message}".removesuffix(": ").splitlines()
        return ["Traceback:", *self._frames(raised.stack), *message[:_MAX_MESSAGE_LINES]]

    def _stacks(self) -> list[str]:
        alike: dict[tuple[ThreadStack, ...] | str, list[int]] = {}
        for rank, log in self._history.ranks.items():
            own = tuple(s for s in log.stacks if s.thread == "main" or innermost_user_frame(s.stack))
            status = "" if log.exit_code is None else f" with status {log.exit_code}"
            absent = f"exited{status}" if log.gone else "no stack (stopped, or not yet started)"
            absent = "no record" if log.absent else absent
            alike.setdefault(own or absent, []).append(rank)
        lines = []
        for threads, ranks in list(alike.items())[:_MAX_STACKS]:
            if isinstance(threads, str):
                lines.append(f"{name_ranks(ranks)}: {threads}")
                continue
            for stack, thread in threads:
                kind = {"thread": ", another thread", "child": ", a child process"}.get(thread, "")
                lines += [f"{name_ranks(ranks)}{kind}:", *self._frames(stack)]
        if others := [rank for ranks in list(alike.values())[_MAX_STACKS:] for rank in ranks]:
            lines.append(f"{name_ranks(others)}: see the full report")
        for stack in dict.fromkeys(self._history.bystanders):
            lines += ["a process that is not one of these ranks:", *self._frames(stack)]
        return lines

    def _frames(self, stack: Stack) -> list[str]:
        """Outermost first, with each stretch of library frames folded into a line."""
        start = next((i for i, frame in enumerate(stack) if not frame.library), 0)
        lines = []
        for is_library, run in itertools.groupby(stack[start:], key=lambda frame: bool(frame.library)):
            frames = list(run)
            if is_library:
                libraries = ", ".join(dict.fromkeys(frame.library for frame in frames))
                lines.append(
                    f"  ({count_of(len(frames), 'frame')} of {libraries}, ending in {frames[-1].function})"
                )
                continue
            for frame in frames:
                text = (self._history.sources.text(frame.file, frame.line) or "").strip()[:200]
                lines.append(f"  {self._name(frame)}{f': {text}' if text else ''}")
        return lines

    def _locate(self, call: Call) -> str:
        frame = innermost_user_frame(call.site.stack)
        line = f"{os.path.basename(frame.file)}:{frame.line}" if frame else ""
        place = self._own_doing(call.site.stack) or line
        return f"{place} {call.site.label!r}" if call.site.label else place

    def _name(self, frame: Frame) -> str:
        return _name_frame(frame, self._cwd)


def name_injection(injection: Injection, cwd: str) -> str:
    if not injection.firings:
        return f"Injected {injection.spec}: never fired, as {injection.account}."
    frame = injection.firings[0].site.user_frame
    ranks = name_ranks(firing.rank for firing in injection.firings)
    place = f" at {_name_frame(frame, cwd)}" if frame else ""
    return f"Injected {injection.spec}: fired on {ranks}{place}{injection.account}."


def _name_frame(frame: Frame, cwd: str) -> str:
    return f"{shortened(frame.file, cwd)}:{frame.line} in {frame.function}"


def shortened(path: str, cwd: str) -> str:
    return os.path.normpath(path).removeprefix(os.path.normpath(cwd).rstrip("/") + "/" if cwd else "")


def printable(text: str) -> str:
    """Users' text must not drive the terminal, or a CI runner that reads the log."""
    text = without_controls(text)
    return _WORKFLOW_COMMAND.sub(lambda match: rf"{match[1] or ''}\x{ord(match[0][-1]):x}", text)


def without_controls(text: str) -> str:
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def as_last_seen(output: str) -> str:
    """A job's output without its colours, and with each progress bar in its last state."""
    lines = _COLOUR.sub("", output).split("\n")
    return "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in lines)


def certainty(outcome: str, certain: bool) -> str:
    judged = outcome in (Outcome.HANG, Outcome.DESYNC, Outcome.TIMEOUT)
    return ("certain" if certain else "not certain") if judged else ""


def label(outcome: str, certain: bool) -> str:
    """`HANG (certain)`, `CRASH`."""
    return f"{outcome.upper()} ({certainty(outcome, certain)})".removesuffix(" ()")


def _headline(diagnosis: Diagnosis) -> str:
    return f"{label(diagnosis.outcome, diagnosis.certain)}: {diagnosis.summary}"


def _shows_stacks(diagnosis: Diagnosis) -> bool:
    stopped = diagnosis.outcome in (Outcome.HANG, Outcome.TIMEOUT) and not diagnosis.certain
    return stopped or diagnosis.outcome == Outcome.INTERRUPTED
