"""pytest's entry point. Every project loads it, so the rest is imported only for a marked test.

PYTEST_DONT_REWRITE: a rank has imported it before pytest starts.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Generator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from hangproof.plugin.failures import Publisher
    from hangproof.plugin.fixtures import DistEnv

BRIEF = "hangproof_brief"  # an attribute of a test's report
RANK_PLUGIN = "hangproof-rank"
JOB_MARKERS = frozenset({"ranks", "watched"})
_PARENT_PLUGIN = "hangproof-parent"
_MARKERS = (
    "ranks(n, backend='gloo', device='cpu', timeout=None, stall=60, init=True, start=None, expect=None, "
    "faults=()): run the test in each of n new processes. n and backend may be lists.",
    "watched(backend=None, gpus=None, timeout=None, stall=60, expect=None, faults=()): "
    "run the test once, in a new process, and judge the ranks that it starts.",
    "multigpu: needs two or more GPUs. hangproof adds it to its NCCL cases.",
)


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("hangproof").addoption
    add(
        "--hangproof-require-gpus",
        action="store_true",
        help="fail the tests that would skip for lack of GPUs",
    )
    add(
        "--hangproof-baseline", metavar="FILE", help="fail only for results that are worse than those in FILE"
    )
    add("--hangproof-save-baseline", metavar="FILE", help="save this run's results in FILE")


def pytest_configure(config: pytest.Config) -> None:
    for marker in _MARKERS:
        config.addinivalue_line("markers", marker)
    if config.pluginmanager.has_plugin(RANK_PLUGIN):
        return
    config.pluginmanager.register(_Failures(config), "hangproof-failures")
    if config.getoption("hangproof_baseline") or config.getoption("hangproof_save_baseline"):
        from hangproof.plugin import baseline

        baseline.register(config)


class _Failures:
    """Hands the diagnosis of a failed test to JUnit XML and to GitHub Actions."""

    def __init__(self, config: pytest.Config) -> None:
        self._in_worker = hasattr(config, "workerinput")
        self._env = dict(os.environ)  # tests may change it
        self._folder = config.invocation_params.dir
        self._publisher: Publisher | None = None

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if call.excinfo and "hangproof.model.errors" in sys.modules:
            from hangproof.plugin import failures

            failures.attach_raised(report, call.excinfo.value)
        return report

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if self._publisher is None and hasattr(report, BRIEF) and not self._in_worker:
            from hangproof.plugin import failures

            self._publisher = failures.Publisher({"GITHUB_WORKSPACE": str(self._folder), **self._env})
        if self._publisher:
            self._publisher.take(report)

    def pytest_sessionfinish(self) -> None:
        if self._publisher:
            self._publisher.finish()


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if metafunc.definition.get_closest_marker("ranks"):
        from hangproof.plugin import marker

        marker.parametrize(metafunc)


def pytest_itemcollected(item: pytest.Item) -> None:
    _take_over_if_marked(item)  # now, so that `-m multigpu` sees the mark


def pytest_collection_finish(session: pytest.Session) -> None:
    for item in session.items:  # again, for markers that a conftest.py has added since
        _take_over_if_marked(item)


def is_ours(item: pytest.Item) -> bool:
    return any(mark.name in JOB_MARKERS for mark in item.iter_markers())


def _take_over_if_marked(item: pytest.Item) -> None:
    plugins = item.config.pluginmanager
    if is_ours(item) and not plugins.has_plugin(RANK_PLUGIN):
        from hangproof.plugin import parent

        if not plugins.has_plugin(_PARENT_PLUGIN):
            plugins.register(parent.ParentPlugin(), _PARENT_PLUGIN)
        parent.take_over(item)


@pytest.fixture
def dist_env(request: pytest.FixtureRequest) -> DistEnv:
    """This process's rank, world_size, backend and device, in a test marked `ranks`."""
    in_rank = request.config.pluginmanager.get_plugin(RANK_PLUGIN)
    if in_rank is None or in_rank.dist_env is None:
        pytest.fail("the dist_env fixture needs @pytest.mark.ranks(n) on the test", pytrace=False)
    env: DistEnv = in_rank.dist_env
    return env
