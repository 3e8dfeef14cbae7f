"""A pytest session of one test, inside a rank. It reports to its parent and to nobody else."""

from __future__ import annotations

import contextlib
import os
import pickle
import sys
import warnings
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest
from _pytest.config import get_config
from _pytest.runner import runtestprotocol

from hangproof.model.errors import UsageError
from hangproof.plugin import RANK_PLUGIN, measuring
from hangproof.plugin.fixtures import DistEnv
from hangproof.plugin.marker import Case
from hangproof.rank import attach
from hangproof.rank import recorder as recording

# The parent has selected the test, and it alone captures, logs, caches and debugs.
_OPTIONS: dict[str, object] = {
    "keyword": "",
    "markexpr": "",
    "deselect": None,
    "pyargs": False,
    "lf": False,
    "failedfirst": False,
    "newfirst": False,
    "stepwise": False,
    "stepwise_skip": False,
    "stepwise_reset": False,
    "cacheclear": False,
    "maxfail": 0,
    "usepdb": False,
    "trace": False,
    "debug": None,
    "setupshow": False,
    "xmlpath": None,
    "report_log": None,
    "htmlpath": None,
    "pastebin": None,
    "log_file": os.devnull,
    "capture": "no",
    "numprocesses": 0,
    "dist": "no",
    "tx": [],
    "cov_source": [],
}
blank_configs: list[pytest.Config] = []  # made before the fork


@dataclass(frozen=True)
class Request:
    nodeid: str
    path: Path
    function: str
    case: Case
    args: tuple[str, ...]
    invocation_dir: Path
    tmp_path: Path
    scratch: Path  # for the ranks' reports and their own temporary folders
    coverage: measuring.Settings | None

    def reports_file(self, rank: int) -> Path:
        return self.scratch / f"rank-{rank}.reports"


def run_test(request: Request) -> None:
    rank_plugin = RankPlugin(request)
    start_in = os.getcwd()
    os.chdir(request.invocation_dir)
    with measuring.coverage(request.coverage, request.nodeid), contextlib.ExitStack() as cleanup:
        config = _new_config(request)
        cleanup.callback(config._ensure_unconfigure)
        config.pluginmanager.register(rank_plugin, RANK_PLUGIN)
        config.hook.pytest_cmdline_parse(pluginmanager=config.pluginmanager, args=list(request.args))
        _override(config.option)
        config._do_configure()
        attach.record_fatal_signals()  # pytest has just sent them to stderr
        session = cleanup.enter_context(_session(config))
        item = rank_plugin.collect(session)
        os.chdir(start_in)
        _refuse_nested_ranks()
        rank_plugin.join_group()
        config.hook.pytest_runtest_protocol(item=item, nextitem=None)
    if rank_plugin.failed:
        sys.exit(1)


def _new_config(request: Request) -> pytest.Config:
    # A blank one has every built-in plugin, and `-p no:NAME` can block any of them.
    if not blank_configs or any(arg.startswith("-p") for arg in request.args):
        return get_config(list(request.args))
    config = blank_configs.pop()
    config.invocation_params = pytest.Config.InvocationParams(args=request.args, plugins=None, dir=Path.cwd())
    return config


@contextlib.contextmanager
def _session(config: pytest.Config) -> Iterator[pytest.Session]:
    plugins = config.pluginmanager
    terminal = plugins.get_plugin("terminalreporter")
    with open(os.devnull, "w") as nowhere:
        if terminal:
            terminal._tw._file = nowhere
            plugins.unregister(terminal)  # but assertion rewriting asks it how to highlight
            plugins.register(_Silent(terminal), "terminalreporter")
        session = pytest.Session.from_config(config)
        config.hook.pytest_sessionstart(session=session)
        yield session
        # Other plugins write their files at this point, which is the parent's business.
        others = [plugin for plugin in plugins.get_plugins() if plugin not in plugins._conftest_plugins]
        plugins.subset_hook_caller("pytest_sessionfinish", others)(session=session, exitstatus=0)


class _Silent:
    """The terminal reporter without its hooks."""

    def __init__(self, terminal: object) -> None:
        self._terminal = terminal

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("pytest_", "__")):
            raise AttributeError(name)
        return getattr(self._terminal, name)


def _refuse_nested_ranks() -> None:
    """They would inherit this job's rendezvous, and hang in it."""

    def refuse(*args: object, **kwargs: object) -> None:
        __tracebackhide__ = True
        raise UsageError(
            "a test marked `ranks` cannot start ranks of its own (mp.spawn, ddp_spawn). "
            "Use the ranks that it has (strategy='ddp'), or drop the marker"
        )

    for module in ("torch.multiprocessing", "torch.multiprocessing.spawn"):
        vars(sys.modules[module])["start_processes"] = refuse


def _override(options: object) -> None:
    for name, value in _OPTIONS.items():
        if hasattr(options, name):
            setattr(options, name, value)


class RankPlugin:
    def __init__(self, request: Request) -> None:
        import torch

        self._request = request
        self._rank = int(os.environ["RANK"])
        device = torch.device("cuda", self._rank) if request.case.backend == "nccl" else torch.device("cpu")
        self.dist_env = DistEnv(self._rank, request.case.nproc, request.case.backend, device)
        self.failed = False
        self._collection_errors: list[str] = []

    def collect(self, session: pytest.Session) -> pytest.Item:
        request = self._request
        factory = getattr(session.config, "_tmp_path_factory", None)
        if factory:
            factory._basetemp = request.scratch / f"rank-{self._rank}"
            factory._basetemp.mkdir()
        session.config.args = [str(request.path)]
        for item in session.perform_collect():
            return item
        reason = "\n".join(self._collection_errors) or "Its id must be the same in every process."
        raise RuntimeError(f"rank {self._rank} did not collect {request.nodeid}. {reason}")

    def join_group(self) -> None:
        import torch
        import torch.distributed as dist

        env = self.dist_env
        if env.backend == "nccl":
            torch.cuda.set_device(env.device)
        if not self._request.case.init:
            return
        store, *_ = next(dist.rendezvous("env://"))
        own = dist.PrefixStore("hangproof", store)  # leaves the usual keys free, should the test init again
        dist.init_process_group(env.backend, store=own, rank=env.rank, world_size=env.world_size)
        # A short test could end, and close its sockets, while a peer is still connecting.
        own.set(f"joined/{env.rank}", "")
        own.wait([f"joined/{rank}" for rank in range(env.world_size)])

    @pytest.fixture
    def tmp_path(self) -> Path:
        """One folder for all ranks."""
        return self._request.tmp_path

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_load_initial_conftests(self, early_config: pytest.Config) -> Generator[None, None, None]:
        _override(early_config.known_args_namespace)
        return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_pycollect_makeitem(
        self, collector: pytest.Collector, name: str, obj: object
    ) -> list[Any] | None:
        """Build no other test: a file may have thousands."""
        return [] if name != self._request.function and not isinstance(obj, type) else None

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None, None, None]:
        """Plugins that split or sample the tests must not drop the one that we were given."""
        wanted = self._request.nodeid.partition("::")[2]  # the file's part depends on how it was named
        # xdist's loadgroup may add "@" and the group's name to an id.
        collected = [item for item in items if f"{wanted}@".startswith(f"{item.nodeid.partition('::')[2]}@")]
        collected = sorted(collected, key=lambda item: len(item.nodeid))[-1:]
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
        raised = call.excinfo is not None and (report.failed or hasattr(report, "wasxfail"))
        if call.excinfo and raised and recording.active:
            recording.active.failed(call.excinfo.value)
        self.failed |= raised
        data = item.config.hook.pytest_report_to_serializable(config=item.config, report=report)
        self._send({"report": _plain(data), "raised": raised})
        return report

    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage, when: str) -> None:
        if when == "runtest":
            seen, category = warning_message, warning_message.category
            self._send(
                {
                    "warning": (
                        str(seen.message),
                        category.__module__,
                        category.__name__,
                        seen.filename,
                        seen.lineno,
                    )
                }
            )

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> bool:
        runtestprotocol(item, log=False, nextitem=None)
        return True

    @pytest.hookimpl(tryfirst=True, optionalhook=True)
    def pytest_timeout_set_timer(self) -> bool:
        return True  # the supervisor keeps the time

    def _send(self, message: dict[str, Any]) -> None:
        """At once, as the rank may hang in the next phase."""
        with self._request.reports_file(self._rank).open("ab") as file:
            file.write(pickle.dumps(message))


def _plain(value: object) -> object:
    """The value, if the parent can load it without importing anything."""
    if value is None or type(value) in (str, int, float, bool, bytes):
        return value
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_plain, value))
    if isinstance(value, dict):
        return {str(name): _plain(item) for name, item in value.items()}
    return str(value)
