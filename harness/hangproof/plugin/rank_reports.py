"""Combine the ranks' pytest reports and the verdict into the reports of one test."""

from __future__ import annotations

import sys
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import pytest

from hangproof.model.verdict import Outcome, Verdict, meets
from hangproof.model.wording import name_ranks
from hangproof.plugin.request import FoundImports, Request
from hangproof.plugin.subtests import Subtests
from hangproof.report.escaping import as_last_seen, printable
from hangproof.runs.folder import RunFolder

_MAX_OUTPUT_BYTES = 1 << 20


class RankReport(NamedTuple):
    rank: int
    report: pytest.TestReport
    raised: bool


class RankReports:
    """What the processes of one test reported. A watched test has one process, which counts as rank 0."""

    def __init__(self, item: pytest.Item, request: Request, verdict: Verdict) -> None:
        self.verdict, self.expect = verdict, request.case.expect
        self.imports: list[FoundImports] = []  # of each rank that got as far as the test
        self.quit = ""  # the debugger's reason for ending the run
        self._is_watched = request.case.is_watched
        self._reports: list[RankReport] = []
        self._warnings: list[tuple[str, str, str, str, int]] = []
        self._hypothesis: dict[int, dict[str, str]] = {}
        self._subtests, config = Subtests(item), item.config
        for rank in range(request.case.nproc or 1):
            for subject, content in request.messages(rank):
                match subject:
                    case "report":
                        report = config.hook.pytest_report_from_serializable(config=config, data=content[0])
                        self._reports.append(RankReport(rank, report, content[1]))
                    case "subtest":
                        self._subtests.add(rank, *content)
                    case "warning":
                        self._warnings.append(content)
                    case "imports":
                        self.imports.append(content)
                    case "example" | "seed":
                        self._hypothesis.setdefault(rank, {})[subject] = content
                    case "quit":
                        self.quit = content

    def deciding(self) -> list[RankReport]:
        """The reports that decide the test's outcome. If there are none, the verdict decides it."""
        verdict = self.verdict
        skipped = [entry for entry in self._reports if entry.report.skipped and not entry.raised]
        if skipped and self._skip_stands({entry.rank for entry in skipped}):
            return skipped
        if self.expect and meets(verdict, self.expect):
            return []
        if verdict.outcome == Outcome.PASS and not self.expect:
            return [
                entry for entry in self._reports if entry.report.failed or hasattr(entry.report, "wasxfail")
            ]
        if verdict.outcome == Outcome.CRASH or (self._is_watched and self._ended_cleanly()):
            return [entry for entry in self._reports if entry.raised and not self._lost_its_peer(entry)]
        return []

    def unfinished(self) -> str:
        """Name the processes that exited in the middle of the test, if any did."""
        done = {entry.rank for entry in self._reports if entry.report.when == "teardown"}
        if self._is_watched:
            return "" if done else "the test's process"
        left = set(range(self.verdict.world_size)) - done
        return name_ranks(left) if left else ""

    def copy_to(self, report: pytest.TestReport) -> None:
        """Give the parent's report of a phase the ranks' logs, properties and outcome for that phase."""
        for entry in self._reports:
            if entry.report.when == report.when:
                self._copy_logs_and_properties(entry, report)
        deciding = [entry for entry in self.deciding() if entry.report.when == report.when]
        if not deciding:
            return
        failed = [entry for entry in deciding if entry.report.failed]
        shown = deciding[-1] if self._is_watched else (failed or deciding)[0]
        report.outcome, report.longrepr = shown.report.outcome, shown.report.longrepr
        vars(report).pop("wasxfail", None)
        if hasattr(shown.report, "wasxfail"):
            report.wasxfail = shown.report.wasxfail

        ranks = [entry.rank for entry in deciding]
        longrepr: Any = report.longrepr
        if self._is_watched:
            if self.verdict.culprit_ranks and hasattr(longrepr, "addsection"):
                longrepr.addsection("hangproof", self.verdict.report)
        elif shown.raised and report.failed:
            self._say_which_rank(report, shown.rank, ranks)
        elif isinstance(longrepr, tuple) and len(ranks) < self.verdict.world_size:
            file, line, reason = longrepr
            report.longrepr = (file, line, f"{reason} ({name_ranks(ranks)})")

    def log_subtests(self, item: pytest.Item, report: pytest.TestReport) -> None:
        """Hand them to the other plugins. If any has failed, so has the test, whose report of the call this is."""
        failed = 0
        for subtest, rank, alike in self._subtests.merged():
            if subtest.failed and not self._is_watched:
                self._say_which_rank(subtest, rank, alike)
            failed += subtest.failed
            item.ihook.pytest_runtest_logreport(report=subtest)
        if failed and report.passed:
            report.outcome, report.longrepr = (
                "failed",
                f"contains {failed} failed subtest{'s' * (failed > 1)}",
            )

    def hypothesis(self) -> list[tuple[str, str]]:
        """A section with the example that was running, and its seed, if the test has any."""
        ranks = (rank for rank in (*self.verdict.culprit_ranks, 0) if rank in self._hypothesis)
        said = self._hypothesis.get(next(ranks, 0), {})
        lines = [said[subject] for subject in ("example", "seed") if subject in said]
        return [("Hypothesis", printable("\n".join(lines)))] if lines else []

    def output(self) -> list[tuple[str, str]]:
        """What the processes printed, as sections of a report."""
        folder = RunFolder(Path(self.verdict.run_dir))
        sections = []
        for rank in [None] if self._is_watched else range(self.verdict.world_size):
            for stream in ("stdout", "stderr"):
                if text := _tail(folder.output(rank, stream)):
                    title = f"Captured {stream}" if rank is None else f"Captured {stream} rank {rank}"
                    sections.append((title, text))
        return sections

    def replay_warnings(self, item: pytest.Item) -> None:
        """Put each of the ranks' warnings, once, in pytest's summary."""
        for text, module, name, file, line in dict.fromkeys(self._warnings):
            category = getattr(sys.modules.get(module), name, None) or type(name, (UserWarning,), {})
            warning = warnings.WarningMessage(text, category, file, line)
            arguments = {
                "warning_message": warning,
                "nodeid": item.nodeid,
                "when": "runtest",
                "location": None,
            }
            item.ihook.pytest_warning_recorded.call_historic(kwargs=arguments)

    def _ended_cleanly(self) -> bool:
        return self.verdict.outcome in (Outcome.PASS, Outcome.INCONCLUSIVE)

    def _lost_its_peer(self, entry: RankReport) -> bool:
        """Whether the rank raised only because another had failed."""
        return entry.raised and not self._is_watched and entry.rank not in self.verdict.culprit_ranks

    def _skip_stands(self, skipping: set[int]) -> bool:
        """Whether nothing is wrong, except that other ranks waited for those that skipped."""
        verdict, divergence = self.verdict, self.verdict.first_divergence
        if self._ended_cleanly():
            return True
        if self._is_watched:
            return verdict.outcome == Outcome.CRASH  # the test may skip because its ranks could not run
        if verdict.outcome != Outcome.HANG:
            return False
        if divergence is None:
            return bool(skipping & set(verdict.culprit_ranks))
        calls = divergence["calls"]
        absent = set(divergence["group"]["ranks"]) - {call["rank"] for call in calls}
        return bool(absent & skipping) and len({(call["op"], call["root"]) for call in calls}) == 1

    def _copy_logs_and_properties(self, entry: RankReport, report: pytest.TestReport) -> None:
        if not self._lost_its_peer(entry):
            whose = "" if self._is_watched else f", rank {entry.rank}"
            sections = entry.report.sections
            report.sections += [(name + whose, text) for name, text in sections if name.endswith(report.when)]
        report.user_properties += [p for p in entry.report.user_properties if p not in report.user_properties]

    def _say_which_rank(self, report: pytest.TestReport, shown: int, alike: list[int]) -> None:
        """Add to a failure whose traceback it is, and on which ranks it happened."""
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


def _tail(file: Path) -> str:
    try:
        with file.open("rb") as log:
            skipped = max(file.stat().st_size - _MAX_OUTPUT_BYTES, 0)
            log.seek(skipped)
            text = printable(as_last_seen(log.read().decode(errors="replace")))
    except OSError:
        return ""
    return f"({skipped} earlier bytes are in {file})\n{text}" if skipped else text
