"""Turn the ranks' reports and the verdict into the result of one test."""

from __future__ import annotations

import pickle
import sys
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import pytest

from hangproof.model.verdict import Outcome, Verdict, meets
from hangproof.model.wording import name_ranks
from hangproof.plugin import failures
from hangproof.report.text import as_last_seen, printable
from hangproof.runs.folder import RunFolder
from hangproof.session import pages

_MAX_OUTPUT_BYTES = 1 << 20


class RankReport(NamedTuple):
    rank: int
    report: pytest.TestReport
    raised: bool


@dataclass
class Results:
    verdict: Verdict
    expect: str | None
    reports: list[RankReport] = field(default_factory=list)
    warned: list[tuple[str, str, str, str, int]] = field(default_factory=list)
    keeps_folder: bool = field(default_factory=pages.is_requested)

    def load(self, config: pytest.Config, rank: int, file: Path) -> None:
        for message in _messages(file):
            if "warning" in message:
                self.warned.append(message["warning"])
            else:
                report = config.hook.pytest_report_from_serializable(config=config, data=message["report"])
                self.reports.append(RankReport(rank, report, message["raised"]))

    def deciding(self) -> list[RankReport]:
        """The reports that speak for the test, the most responsible rank's first. None, if the verdict does."""
        verdict = self.verdict
        skipped = [entry for entry in self.reports if entry.report.skipped and not entry.raised]
        if skipped and verdict.outcome != Outcome.CRASH:
            # Ranks that wait for one that skipped are no finding.
            left = {entry.rank for entry in skipped}
            if verdict.outcome in (Outcome.PASS, Outcome.INCONCLUSIVE) or self._only_missed(left):
                return skipped
        if self.expect and meets(verdict, self.expect):
            return []
        if verdict.outcome == Outcome.CRASH:
            raised = [entry for entry in self.reports if entry.raised and entry.rank in verdict.culprit_ranks]
            return sorted(raised, key=lambda entry: not entry.report.failed)
        if verdict.outcome == Outcome.PASS and not self.expect:
            unusual = [
                entry for entry in self.reports if entry.report.failed or hasattr(entry.report, "wasxfail")
            ]
            return sorted(unusual, key=lambda entry: not entry.report.failed)
        return []

    def unfinished(self) -> str:
        """Who left with status 0 in the middle of the test, if anyone did."""
        done = {entry.rank for entry in self.reports if entry.report.when == "teardown"}
        left = set(range(self.verdict.world_size)) - done
        return name_ranks(left) if left else ""

    def adopt(self, report: pytest.TestReport) -> None:
        """Make the parent's report of a phase say what the ranks' reports do."""
        self._adopt(report)
        if report.failed:
            failures.attach(report, self.verdict, is_ordinary=bool(self.deciding()))

    def _adopt(self, report: pytest.TestReport) -> None:
        for entry in (entry for entry in self.reports if entry.report.when == report.when):
            if not entry.raised or entry.rank in self.verdict.culprit_ranks:  # not a peer's lost connection
                logged = [(name, text) for name, text in entry.report.sections if name.endswith(report.when)]
                report.sections += [(f"{name}, rank {entry.rank}", text) for name, text in logged]
            report.user_properties += [
                p for p in entry.report.user_properties if p not in report.user_properties
            ]
        deciding = [entry for entry in self.deciding() if entry.report.when == report.when]
        if not deciding:
            return
        first = deciding[0]
        _take_on(report, first.report)
        if first.raised and report.failed:
            self._say_which_rank(report, first.rank, [entry.rank for entry in deciding])
        elif isinstance(report.longrepr, tuple) and len(deciding) < self.verdict.world_size:
            file, line, reason = report.longrepr
            report.longrepr = (file, line, f"{reason} ({name_ranks(entry.rank for entry in deciding)})")

    def output(self) -> list[tuple[str, str]]:
        sections = []
        for rank in range(self.verdict.world_size):
            for stream in ("stdout", "stderr"):
                if text := _tail(Path(self.verdict.run_dir) / f"rank-{rank}.{stream}.log"):
                    sections.append((f"Captured {stream} rank {rank}", text))
        return sections

    def replay_warnings(self, item: pytest.Item) -> None:
        for text, module, name, file, line in dict.fromkeys(self.warned):
            category = getattr(sys.modules.get(module), name, None) or type(name, (UserWarning,), {})
            warning = warnings.WarningMessage(text, category, file, line)
            arguments = {
                "warning_message": warning,
                "nodeid": item.nodeid,
                "when": "runtest",
                "location": None,
            }
            item.ihook.pytest_warning_recorded.call_historic(kwargs=arguments)

    def _only_missed(self, left: set[int]) -> bool:
        """Whether all that is wrong is that the other ranks waited for these."""
        verdict, divergence = self.verdict, self.verdict.first_divergence
        if verdict.outcome != Outcome.HANG:
            return False
        if divergence is None:
            return bool(left & set(verdict.culprit_ranks))
        absent = set(divergence["group"]["ranks"]) - {call["rank"] for call in divergence["calls"]}
        return bool(absent & left) and len({(call["op"], call["root"]) for call in divergence["calls"]}) == 1

    def _say_which_rank(self, report: pytest.TestReport, shown: int, alike: list[int]) -> None:
        headline = f"Failed on {name_ranks(alike)} of {self.verdict.world_size}"
        headline += f"; this is rank {shown}." if len(set(alike)) > 1 else "."
        if (page := RunFolder(Path(self.verdict.run_dir)).page).exists():
            headline += printable(f"\nFull report: {page}")
        longrepr: Any = report.longrepr
        if hasattr(longrepr, "addsection"):
            longrepr.addsection("hangproof", headline)
            if longrepr.reprcrash:
                longrepr.reprcrash.message = f"[rank {shown}] {longrepr.reprcrash.message}"
        else:
            report.longrepr = f"{longrepr}\n\n{headline}"


class WatchedResults(Results):
    """There is one report, that of the test's own process."""

    def deciding(self) -> list[RankReport]:
        verdict = self.verdict
        if verdict.outcome not in (Outcome.PASS, Outcome.INCONCLUSIVE, Outcome.CRASH):
            return []
        if skipped := [entry for entry in self.reports if entry.report.skipped and not entry.raised]:
            return skipped
        if self.expect and meets(verdict, self.expect):
            return []
        passed = verdict.outcome == Outcome.PASS and not self.expect
        return [
            e
            for e in self.reports
            if e.raised or (passed and (e.report.failed or hasattr(e.report, "wasxfail")))
        ]

    def unfinished(self) -> str:
        return "" if any(entry.report.when == "teardown" for entry in self.reports) else "the test's process"

    def _adopt(self, report: pytest.TestReport) -> None:
        for entry in (entry for entry in self.reports if entry.report.when == report.when):
            report.sections += [
                (name, text) for name, text in entry.report.sections if name.endswith(report.when)
            ]
            report.user_properties += [
                p for p in entry.report.user_properties if p not in report.user_properties
            ]
            if entry in self.deciding():
                _take_on(report, entry.report)
                longrepr: Any = report.longrepr
                if self.verdict.culprit_ranks and hasattr(longrepr, "addsection"):
                    longrepr.addsection("hangproof", self.verdict.report)

    def output(self) -> list[tuple[str, str]]:
        texts = {name: _tail(Path(self.verdict.run_dir) / f"{name}.log") for name in ("stdout", "stderr")}
        return [(f"Captured {name}", text) for name, text in texts.items() if text]


def _take_on(report: pytest.TestReport, theirs: pytest.TestReport) -> None:
    report.outcome, report.longrepr = theirs.outcome, theirs.longrepr
    vars(report).pop("wasxfail", None)
    if hasattr(theirs, "wasxfail"):
        report.wasxfail = theirs.wasxfail


def _messages(file: Path) -> list[dict[str, Any]]:
    messages = []
    try:
        with file.open("rb") as stream:
            while True:
                messages.append(pickle.load(stream))
    except (
        FileNotFoundError,
        EOFError,
        pickle.UnpicklingError,
    ):  # the rank may have been killed at any point
        return messages


def _tail(file: Path) -> str:
    try:
        with file.open("rb") as log:
            skipped = max(file.stat().st_size - _MAX_OUTPUT_BYTES, 0)
            log.seek(skipped)
            text = printable(as_last_seen(log.read().decode(errors="replace")))
    except OSError:
        return ""
    return f"({skipped} earlier bytes are in {file})\n{text}" if skipped else text
