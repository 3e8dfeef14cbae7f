"""Each test's result as a baseline or a matrix has it: one of our outcomes, not only passed or failed."""

from __future__ import annotations

import sys
from collections.abc import Generator
from typing import Any

import pytest

from hangproof.model.errors import JobFailed
from hangproof.model.upgrades import FAIL, SKIPPED, Result
from hangproof.model.verdict import Verdict, as_json

_NAME = "hangproof-outcomes"


def register(config: pytest.Config) -> None:
    if not config.pluginmanager.has_plugin(_NAME):
        config.pluginmanager.register(_Outcomes(), _NAME)


def result_of(report: pytest.TestReport) -> Result | None:
    """None for a phase that decides nothing."""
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
    return (
        Result("pass", collectives=getattr(report, "hangproof_collectives", None))
        if report.when == "call"
        else None
    )


def verdict_of(item: pytest.Item, call: pytest.CallInfo[None]) -> Verdict | None:
    if call.excinfo and isinstance(call.excinfo.value, JobFailed):
        return call.excinfo.value.verdict
    parent = sys.modules.get("hangproof.plugin.parent")
    results = item.stash.get(parent._RESULTS, None) if parent else None
    return results.verdict if results else None


class _Outcomes:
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
