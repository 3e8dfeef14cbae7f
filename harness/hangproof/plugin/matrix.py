"""`hangproof matrix -- pytest` loads this through PYTEST_PLUGINS, to hear of each test.

That pytest may be in any environment. So this, and all that it imports for an ordinary test, needs only
pytest and the standard library.

PYTEST_DONT_REWRITE
"""

from __future__ import annotations

import os
import sys
from collections.abc import Generator
from pathlib import Path

import pytest

_OLDEST_PYTHON = (3, 10)  # so the rest of hangproof is imported late


def pytest_configure(config: pytest.Config) -> None:
    if sys.version_info[:2] < _OLDEST_PYTHON:
        return  # the command's own result has to do
    from hangproof.plugin import outcomes
    from hangproof.upgrades import pytest_results

    # Removed, as a pytest that a test starts is that test's business.
    file = os.environ.pop(pytest_results.VARIABLE, None)
    if (file or hasattr(config, "workerinput")) and not hasattr(config, "hangproof_rank"):
        if file:
            pytest_results.append(file)
        outcomes.register(config)
        config.pluginmanager.register(_ResultWriter(file))


class _ResultWriter:
    """Writes each result to the matrix's file. An xdist worker has none, and leaves that to its controller."""

    def __init__(self, file: str | None) -> None:
        self._file = file

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        from hangproof.plugin import outcomes

        report = yield
        verdict = outcomes.verdict_of(item, call)
        if verdict and verdict.outcome == "pass" and call.when == "call":  # its folder is about to be removed
            from hangproof.upgrades import collectives

            vars(report)["hangproof_collectives"] = collectives.profile(Path(verdict.run_dir))
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        from hangproof.plugin import outcomes
        from hangproof.upgrades import pytest_results

        if self._file and (result := outcomes.result_of(report)):
            pytest_results.append(self._file, report.nodeid, result)
