"""Each test's result as a baseline or a matrix has it: one of our outcomes, not only passed or failed."""

from __future__ import annotations

from collections.abc import Generator
from typing import Any

import pytest

from hangproof.model.upgrades import FAIL, SKIPPED, Result
from hangproof.model.verdict import JobFailed, Verdict, as_json

VERDICT = pytest.StashKey[Verdict]()  # of a marked test, from its setup to its teardown
_NAME = "hangproof-outcomes"


def register(config: pytest.Config) -> None:
    if not config.pluginmanager.has_plugin(_NAME):
        config.pluginmanager.register(_AttachVerdicts(), _NAME)


def result_of(report: pytest.TestReport) -> Result | None:
    """The result that the report of one phase gives, or None if it decides nothing."""
    verdict = getattr(report, "hangproof_verdict", None)
    if report.failed or hasattr(report, "hangproof_known"):
        if verdict and Result.of(verdict).failed:
            return Result.of(verdict)
        crash: Any = getattr(report.longrepr, "reprcrash", None)
        lines = (crash.message if crash else report.longreprtext).strip().splitlines()
        return Result(FAIL, summary=lines[0] if lines else "")
    if report.skipped:
        reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else "expected to fail"
        return Result(SKIPPED, summary=reason.removeprefix("Skipped: "))
    if report.when == "call":
        return Result("pass", collectives=getattr(report, "hangproof_collectives", None))
    return None


def verdict_of(item: pytest.Item, call: pytest.CallInfo[None]) -> Verdict | None:
    """The verdict of a marked test, or the one that `hangproof.run` raised in any other."""
    if call.excinfo and isinstance(call.excinfo.value, JobFailed):
        return call.excinfo.value.verdict
    return item.stash.get(VERDICT, None)


class _AttachVerdicts:
    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if verdict := verdict_of(item, call):
            stored: dict[str, Any] = as_json(verdict) | {"stacks": []}
            slugs = {"outcome": str(verdict.outcome), "cause": verdict.cause and str(verdict.cause)}
            vars(report)["hangproof_verdict"] = stored | slugs  # plain data, for xdist to send
        return report
