"""A verdict as a GitHub Actions annotation and job summary."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple, TextIO

from hangproof.model.verdict import Outcome, Verdict
from hangproof.report.escaping import encodable, printable, without_controls
from hangproof.report.phrases import label
from hangproof.runs.folder import RunFolder

MOST_ANNOTATIONS = 10  # GitHub shows no more errors than this for one step
_SUMMARY_BYTES = 1 << 20  # it drops the whole of a longer summary
_REPORT_CHARACTERS = 20_000
_MESSAGE_CHARACTERS = 4_000
_SHOWS_NO_BUG = (Outcome.INCONCLUSIVE, Outcome.INTERRUPTED)


class Brief(NamedTuple):
    """What CI shows of a verdict, in values that xdist can send."""

    outcome: str
    certain: bool
    cause: str
    summary: str
    culprit_ranks: list[int]
    sites: list[tuple[str, int]]
    report: str
    page: str
    test: str = ""
    fix: str = ""
    decision: tuple[str, int] | None = None

    @classmethod
    def of(cls, verdict: Verdict) -> Brief:
        page = RunFolder(Path(verdict.run_dir)).page
        decision = verdict.decision
        return cls(
            str(verdict.outcome),
            verdict.certain,
            str(verdict.cause or ""),
            without_controls(verdict.summary),
            list(verdict.culprit_ranks),
            [(without_controls(site.file), site.line) for site in verdict.sites],
            printable(verdict.report),
            without_controls(str(page)) if page.is_file() else "",
            fix=without_controls(verdict.fix or ""),
            decision=(without_controls(decision["file"]), decision["line"])
            if decision and decision["kind"] != "lead"
            else None,
        )

    @property
    def lines(self) -> list[tuple[str, int]]:
        """The blamed lines in the report's order: where the ranks parted, and then the calls."""
        return [self.decision, *self.sites] if self.decision else self.sites


class Actions:
    """Writes to the log and the job summary under GitHub Actions, and does nothing anywhere else."""

    def __init__(self, env: Mapping[str, str]) -> None:
        self._active = env.get("GITHUB_ACTIONS") == "true"
        self._summary = env.get("GITHUB_STEP_SUMMARY")
        self._workspace = os.path.realpath(env.get("GITHUB_WORKSPACE") or ".") if self._active else ""

    def annotate(self, brief: Brief, stream: TextIO | None) -> None:
        if self._active and stream and brief.outcome != Outcome.PASS:
            line = encodable(annotation(brief, self._workspace), stream.encoding)
            print(f"\n{line}", file=stream, flush=True)

    def summarise(self, brief: Brief) -> None:
        if not self._active or not self._summary:
            return
        with contextlib.suppress(OSError), open(self._summary, "ab") as file:
            texts = (summary(brief, self._workspace, whole).encode() for whole in (True, False))
            file.write(next((text for text in texts if file.tell() + len(text) <= _SUMMARY_BYTES), b""))


def annotation(brief: Brief, workspace: str) -> str:
    """GitHub can only mark a file of the repository, so the first line that is in one is taken."""
    title = f"hangproof: {label(brief.outcome, brief.certain)}{f' in {brief.test}' if brief.test else ''}"
    properties = {"title": title[:255]}
    if place := _place(brief, workspace):
        properties = {"file": place[0], "line": str(place[1]), **properties}
    listed = ",".join(
        f"{name}={_data(value).replace(':', '%3A').replace(',', '%2C')}" for name, value in properties.items()
    )
    message = brief.summary[:_MESSAGE_CHARACTERS] + (f"\nFix: {brief.fix}" if brief.fix else "")
    return f"::{'warning' if brief.outcome in _SHOWS_NO_BUG else 'error'} {listed}::{_data(message)}"


def summary(brief: Brief, workspace: str, whole: bool = True) -> str:
    """Users' text goes only in code, where Markdown has no links, mentions or HTML."""
    test = f" in {_code(brief.test)}" if brief.test else ""
    place = _place(brief, workspace) or next(iter(brief.lines), None)
    parts = [f"### hangproof: {label(brief.outcome, brief.certain)}{test}"]
    parts += [f"At {_code(f'{place[0]}:{place[1]}')}"] if place else []
    if whole:
        report = printable(brief.report[:_REPORT_CHARACTERS])
        fence = _fence(report, 3)
        parts.append(f"{fence}text\n{report}\n{fence}")
    else:
        parts.append(_code(brief.summary))
    return "\n" + "\n\n".join(parts) + "\n"


def _place(brief: Brief, workspace: str) -> tuple[str, int] | None:
    for file, line in brief.lines:
        path = os.path.relpath(os.path.realpath(file), workspace)
        if not path.startswith("../") and not re.search(r"(site|dist)-packages/", path):
            return path, line
    return None


def _data(text: str) -> str:
    text = without_controls(text).replace("##[", r"\x23#[")  # the runner's older form of command
    return text.replace("%", "%25").replace("\n", "%0A")


def _code(text: str) -> str:
    text = without_controls(text[:500]).replace("\n", r"\n")
    return f"{_fence(text, 1)} {text} {_fence(text, 1)}"


def _fence(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])
