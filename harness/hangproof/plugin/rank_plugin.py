"""The plugin of a rank's own session: find the one test, join the group, and send the reports to the parent."""

from __future__ import annotations

import functools
import time
import warnings
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest
from _pytest.runner import runtestprotocol

from hangproof.plugin import parameters, rank_hooks
from hangproof.plugin.examples import Examples
from hangproof.plugin.fixtures import DistEnv
from hangproof.plugin.peers import Peers
from hangproof.plugin.request import Request
from hangproof.rank.startup.main import record_failure


class RankPlugin:
    def __init__(self, request: Request, rank: int) -> None:
        import torch

        self._request = request
        self._rank = rank
        self.dist_env: DistEnv | None = None  # a watched test has none
        if request.case.nproc and (backend := request.case.backend):
            gpus = request.case.gpus  # the job sees only its own: one for each rank, or one for all
            device = torch.device("cuda", rank % gpus) if gpus else torch.device("cpu")
            self.dist_env = DistEnv(rank, request.case.nproc, backend, device)
        self.failed = False
        self._collection_errors: list[str] = []
        self._send = functools.partial(request.send, rank)
        self._is_named_alike = True
        self._is_in_a_phase = False

    def collect(self, session: pytest.Session) -> pytest.Item:
        """Collect the requested test, and no other."""
        request = self._request
        # Left alone, each rank's `tmp_path_factory` would make a numbered folder and prune the parent's.
        # The private names may go when pytest lets a plugin set the base folder of a running session.
        factory = getattr(session.config, "_tmp_path_factory", None)
        if factory:
            factory._basetemp = request.scratch / f"rank-{self._rank}"
            factory._basetemp.mkdir()
        session.config.args = [str(request.path)]
        for item in session.perform_collect():
            return item
        reason = "\n".join(self._collection_errors) or "Every process must collect the same tests."
        raise RuntimeError(f"rank {self._rank} did not collect {request.nodeid}. {reason}")

    def agree_on_inputs(self, item: pytest.Item) -> None:
        request = self._request
        peers = Peers(request.scratch, self._rank, request.case.nproc or 1)
        parameters.agree(item, request.parameters, self._is_named_alike, peers)
        # A watched test is one process, unless Lightning runs it again. The same seed does no harm there.
        item.config.pluginmanager.register(Examples(request.seed, peers, self._send))

    def join_group(self) -> None:
        """Select this rank's GPU, and form the default group unless the test wants to."""
        import torch
        import torch.distributed as dist

        env = self.dist_env
        assert env
        if env.device.type == "cuda":
            torch.cuda.set_device(env.device)
        if not self._request.case.init:
            return
        store, *_ = next(dist.rendezvous("env://"))
        own = dist.PrefixStore("hangproof", store)  # leaves the usual keys free, should the test init again
        bound: dict[str, Any] = {"device_id": env.device} if env.backend == "nccl" else {}
        dist.init_process_group(env.backend, store=own, rank=env.rank, world_size=env.world_size, **bound)
        # A short test could end, and close its sockets, while a peer is still connecting.
        own.set(f"joined/{env.rank}", "")
        own.wait([f"joined/{rank}" for rank in range(env.world_size)])

    @pytest.fixture
    def tmp_path(self) -> Path:
        """One folder for all ranks."""
        return self._request.tmp_path

    @pytest.hookimpl(tryfirst=True)
    def pytest_ignore_collect(self) -> bool:
        """Skip the neighbours of the test's file and folders, which pytest visits and may be thousands."""
        return True

    @pytest.hookimpl(tryfirst=True)
    def pytest_pycollect_makeitem(
        self, collector: pytest.Collector, name: str, obj: object
    ) -> list[Any] | None:
        """Build no other test: a file may have thousands."""
        return [] if name != self._request.function and not isinstance(obj, type) else None

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(
        self, config: pytest.Config, items: list[pytest.Item]
    ) -> Generator[None, None, None]:
        """Plugins that split or sample the tests must not drop the one that we were given."""
        wanted = self._request.nodeid.partition("::")[2]  # the file's part depends on how it was named
        # xdist's loadgroup may add "@" and the group's name to an id.
        collected = [item for item in items if f"{wanted}@".startswith(f"{item.nodeid.partition('::')[2]}@")]
        collected = sorted(collected, key=lambda item: len(item.nodeid))[-1:]
        if not collected:
            self._is_named_alike = False
            collected = [item for item in items if parameters.position_of(item) == self._request.position][:1]
        rank_hooks.skip_collection_finish(config)
        items[:] = collected
        result = yield
        items[:] = collected
        return result

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._collection_errors.append(report.longreprtext)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if self._is_in_a_phase:  # a subtest, after which the test goes on
            return report
        raised = call.excinfo is not None and (report.failed or hasattr(report, "wasxfail"))
        if call.excinfo and raised:
            record_failure(call.excinfo.value)
        self.failed |= raised
        self._send("report", (_serialized(item.config, report), raised))
        return report

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        self._is_in_a_phase, self._config = True, item.config
        try:
            return (yield)
        finally:
            self._is_in_a_phase = False

    pytest_runtest_setup = pytest_runtest_teardown = pytest_runtest_call

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """Only subtests are logged here."""
        self._send("subtest", (_serialized(self._config, report), time.monotonic()))

    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage, when: str) -> None:
        if when == "runtest":
            seen, category = warning_message, warning_message.category
            fields = (str(seen.message), category.__module__, category.__name__, seen.filename, seen.lineno)
            self._send("warning", fields)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> bool:
        """Run the phases without logging them, which plugins would act on. pytest has no public call for that."""
        try:
            runtestprotocol(item, log=False, nextitem=None)
        except pytest.exit.Exception as stop:
            if self._request.terminal_lock.exists():  # the debugger's `quit`
                self._send("quit", stop.msg)
            raise
        return True

    @pytest.hookimpl(tryfirst=True, optionalhook=True)
    def pytest_timeout_set_timer(self) -> bool:
        return True  # the supervisor keeps the time


def _serialized(config: pytest.Config, report: pytest.TestReport) -> object:
    return _plain(config.hook.pytest_report_to_serializable(config=config, report=report))


def _plain(value: object) -> object:
    """The value in built-in types, so that the parent can load it without importing anything."""
    if value is None or type(value) in (str, int, float, bool, bytes):
        return value
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_plain, value))
    if isinstance(value, dict):
        return {str(name): _plain(item) for name, item in value.items()}
    return str(value)
