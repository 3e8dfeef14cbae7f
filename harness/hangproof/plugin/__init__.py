"""pytest's entry point. Every project loads it, so the rest is imported only for a marked test.

`parent.py` runs a marked test as a job, and `in_rank.py` is the pytest session inside each of its ranks.
There, the config has the attribute `hangproof_rank`, as an xdist worker's has `workerinput`.

PYTEST_DONT_REWRITE: a rank has imported it before pytest starts.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from hangproof.plugin.ci import Publisher
    from hangproof.plugin.fixtures import DistEnv

_MARKERS = (
    "ranks(n, backend='gloo', device='cpu', timeout=None, stall=60, init=True, start=None, expect=None, "
    "faults=(), compare_ranks=False): run the test in each of n new processes. n and backend may be lists.",
    "watched(backend=None, gpus=None, timeout=None, stall=60, expect=None, faults=(), compare_ranks=False): "
    "run the test once, in a new process, and judge the ranks that it starts.",
    "unwatched: under --hangproof-watch, let this test's ranks hang, as it means them to.",
    "gpu: needs one GPU or more. hangproof adds it to its NCCL and CUDA cases.",
    "multigpu: needs two or more GPUs. hangproof adds it to its NCCL cases.",
)


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("hangproof").addoption
    add(
        "--hangproof-watch",
        action="store_true",
        help="supervise the ranks that unmarked tests start: a hung test fails with a report",
    )
    add(
        "--hangproof-require-gpus",
        action="store_true",
        help="fail the tests that would skip for lack of GPUs",
    )
    add(
        "--hangproof-baseline", metavar="FILE", help="fail only for results that are worse than those in FILE"
    )
    add("--hangproof-save-baseline", metavar="FILE", help="save this run's results in FILE")
    parser.addini(
        "hangproof_stall", "under --hangproof-watch, the seconds without progress that end a test (60)"
    )
    parser.addini(
        "hangproof_preload",
        "modules for the fork servers to import, or after a minus sign, to leave to each rank",
        type="args",
    )


def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    if early_config.known_args_namespace.hangproof_watch and not hasattr(early_config, "hangproof_rank"):
        from hangproof.plugin import watch

        watch.start(early_config)


def pytest_configure(config: pytest.Config) -> None:
    for marker in _MARKERS:
        config.addinivalue_line("markers", marker)
    if hasattr(config, "hangproof_rank"):
        return
    config.pluginmanager.register(_CiReporting(config), "hangproof-failures")
    if config.getoption("capture", "no") not in ("no", "tee-sys"):
        config.pluginmanager.register(_Notices(), "hangproof-notices")
    if config.getoption("hangproof_baseline") or config.getoption("hangproof_save_baseline"):
        from hangproof.plugin import baseline

        baseline.register(config)


class _CiReporting:
    """Hands the diagnosis of a failed test to JUnit XML and to GitHub Actions."""

    def __init__(self, config: pytest.Config) -> None:
        self._in_worker = hasattr(config, "workerinput") or hasattr(config, "hangproof_relayed")
        self._env = dict(os.environ)  # tests may change it
        self._folder = config.invocation_params.dir
        self._publisher: Publisher | None = None

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if call.excinfo and "hangproof.model.errors" in sys.modules:
            from hangproof.plugin import ci

            ci.attach_raised(report, call.excinfo.value)
        return report

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if self._publisher is None and hasattr(report, "hangproof_brief") and not self._in_worker:
            from hangproof.plugin import ci

            self._publisher = ci.Publisher({"GITHUB_WORKSPACE": str(self._folder), **self._env})
        if self._publisher:
            self._publisher.add(report)

    def pytest_sessionfinish(self) -> None:
        if self._publisher:
            self._publisher.finish()


class _Notices:
    """Shows in the summary what a supervisor has said only once. It travels on a report, which xdist sends."""

    def __init__(self) -> None:
        self._lines: list[str] = []

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if said := getattr(sys.modules.get("hangproof.session.notices"), "said", None):
            vars(report)["hangproof_notices"] = said.copy()
            said.clear()
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._lines += getattr(report, "hangproof_notices", ())

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        for line in self._lines:
            terminalreporter.write_line(line)


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if metafunc.definition.get_closest_marker("ranks"):
        from hangproof.plugin import marker

        marker.parametrize(metafunc)


def pytest_itemcollected(item: pytest.Item) -> None:
    _take_over_if_marked(item)  # now, so that `-m multigpu` sees the mark


def pytest_collection_finish(session: pytest.Session) -> None:
    for item in session.items:  # again, for markers that a conftest.py has added since
        _take_over_if_marked(item)


def _take_over_if_marked(item: pytest.Item) -> None:
    is_marked = any(mark.name in ("ranks", "watched") for mark in item.iter_markers())
    if is_marked and not hasattr(item.config, "hangproof_rank"):
        from hangproof.plugin import parent

        parent.take_over(item)


@pytest.fixture
def dist_env(request: pytest.FixtureRequest) -> DistEnv:
    """This process's rank, world_size, backend and device, in a test marked `ranks`."""
    in_rank = getattr(request.config, "hangproof_rank", None)
    if in_rank is None or in_rank.dist_env is None:
        pytest.fail("the dist_env fixture needs @pytest.mark.ranks(n) on the test", pytrace=False)
    env: DistEnv = in_rank.dist_env
    return env
