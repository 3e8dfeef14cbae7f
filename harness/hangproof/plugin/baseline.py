"""`--hangproof-baseline` and `--hangproof-save-baseline`."""

from __future__ import annotations

from collections.abc import Generator
from pathlib import Path

import pytest

from hangproof.model.errors import HangproofError
from hangproof.model.upgrades import Result, is_improvement, is_regression
from hangproof.model.wording import count_of
from hangproof.plugin import outcomes
from hangproof.report.escaping import printable
from hangproof.upgrades import baseline, pytest_results
from hangproof.upgrades.versions import installed_versions


def register(config: pytest.Config) -> None:
    given, wanted = (config.getoption(name) for name in ("hangproof_baseline", "hangproof_save_baseline"))
    folder, in_worker = config.invocation_params.dir, hasattr(config, "workerinput")
    try:
        known = baseline.load(folder / given) if given else None
        if wanted:
            baseline.open_for_saving(folder / wanted)
    except HangproofError as error:
        raise pytest.UsageError(str(error)) from None
    outcomes.register(config)
    save_to = folder / wanted if wanted and not in_worker else None
    config.pluginmanager.register(_Comparison(known, save_to), "hangproof-baseline")


class _Comparison:
    """Compares this session's results with a baseline, and saves them as one."""

    def __init__(self, known: baseline.Baseline | None, save_to: Path | None) -> None:
        self._known, self._save_to = known, save_to
        self._results: dict[str, Result] = {}
        self._saved = ""

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> Generator[None, None, None]:
        """Turn a known failure into an expected one, before anything has counted it."""
        result = outcomes.result_of(report)
        pytest_results.note(self._results, report.nodeid, result)
        before = self._before(report.nodeid)
        if report.failed and result and before and not is_regression(before, result):
            report.outcome, report.wasxfail = "skipped", f"the baseline has {before}"
            vars(report)["hangproof_known"] = True
        return (yield)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._save_to and self._results:
            try:
                baseline.save(self._save_to, [(installed_versions(), self._results)])
                self._saved = f"Saved the baseline {self._save_to}"
            except HangproofError as error:
                self._saved, session.exitstatus = f"error: {error}", pytest.ExitCode.USAGE_ERROR

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        lines = []
        if self._known:
            pairs = [(name, self._before(name), now) for name, now in self._results.items()]
            for heading, applies in (("REGRESSION", is_regression), ("NEWS", is_improvement)):
                lines += [
                    f"{heading} {name}: {before or 'not in the baseline'}, now {now}"
                    for name, before, now in pairs
                    if applies(before, now)
                ]
            regressions = sum(is_regression(before, now) for _, before, now in pairs)
            lines.append(f"{count_of(regressions, 'regression')} in {count_of(len(pairs), 'test')}")
        terminalreporter.section("hangproof baseline")
        for line in filter(None, [*lines, self._saved]):
            terminalreporter.line(printable(line))

    def _before(self, name: str) -> Result | None:
        return self._known.result(name, installed_versions()) if self._known else None
