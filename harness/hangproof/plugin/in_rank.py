"""A pytest session of one test, inside a rank. It reports to its parent and to nobody else.

`pytest.main` would print, write the parent's files again and start from nothing, and pytest has no public
way to run a session step by step. So this follows `_pytest.config._prepareconfig` and
`_pytest.main.wrap_session`, through private names. Those may go when pytest offers such a way.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import os
import sys
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import Any

import pytest
from _pytest.assertion import rewrite
from _pytest.config import get_config

from hangproof.model import ownership
from hangproof.model.errors import UsageError
from hangproof.plugin import (
    debugger,
    fixture_names,
    metadata_cache,
    rank_coverage,
    rank_hooks,
    relaunch,
    seeds,
)
from hangproof.plugin.import_watch import ImportWatch
from hangproof.plugin.rank_plugin import RankPlugin
from hangproof.plugin.request import Request
from hangproof.rank.patching import wrap
from hangproof.rank.paths import loading
from hangproof.rank.startup import stack_dumps
from hangproof.rank.state import state

# The parent has selected the test, and it alone captures, logs, caches and debugs.
_OVERRIDES: dict[str, object] = {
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
_blank_configs: list[pytest.Config] = []


def prepare_config() -> None:
    """Make a config before the fork, so that no rank has to register pytest's built-in plugins."""
    _blank_configs.append(config := get_config())
    fixture_names.fill(config.pluginmanager.get_plugins())


def run_test(request: Request, relaunched: bool = False) -> None:
    """Run the test and its fixtures in this process, and exit with 1 if they raise."""
    is_watched = request.case.is_watched
    if relaunched:
        rank = os.getpid()  # only names its files: the parent reads the first process's reports
    elif is_watched:
        rank = 0
        relaunch.redirect_to(
            functools.partial(run_test, request, relaunched=True), request.scratch / "request"
        )
    else:
        rank = int(os.environ["RANK"])
    state.runs_tests = True
    ownership.run_as_script(str(request.path))
    debugger.install(None if is_watched else rank, request.terminal_lock)
    rank_plugin = RankPlugin(request, rank)
    start_in, imports = os.getcwd(), ImportWatch(request.left_out)
    os.chdir(request.invocation_dir)
    with contextlib.ExitStack() as cleanup:
        with seeds.shared(request.seed), imports.watching():
            cleanup.enter_context(rank_coverage.measured(request.coverage, request.nodeid))
            config = _configure(request, rank_plugin)
            item = rank_plugin.collect(cleanup.enter_context(_session(config)))
        request.send(rank, "imports", imports.found())
        rank_plugin.agree_on_inputs(item)
        os.chdir(start_in)
        if not is_watched:
            _refuse_nested_ranks()
            rank_plugin.join_group()
        config.hook.pytest_runtest_protocol(item=item, nextitem=None)
    if rank_plugin.failed:
        sys.exit(1)


def _configure(request: Request, rank_plugin: RankPlugin) -> pytest.Config:
    config = _new_config(request)
    vars(config)["hangproof_rank"] = rank_plugin
    _add_probes_to_tests(config)
    config.pluginmanager.register(rank_plugin, "hangproof-rank")
    config.pluginmanager.register(_EarlyOverrides())
    with metadata_cache.in_use():
        config.hook.pytest_cmdline_parse(pluginmanager=config.pluginmanager, args=list(request.args))
    _override(config.option)
    vars(config.option).update(request.options)
    rank_hooks.configure(config)
    stack_dumps.record_fatal_signals()  # pytest has just sent them to stderr
    return config


def _new_config(request: Request) -> pytest.Config:
    # A prepared one has every built-in plugin, and `-p no:NAME` can block any of them.
    if not _blank_configs or any(arg.startswith("-p") for arg in request.args):
        return get_config(list(request.args))
    config = _blank_configs.pop()
    config.invocation_params = pytest.Config.InvocationParams(args=request.args, plugins=None, dir=Path.cwd())
    return config


def _add_probes_to_tests(config: pytest.Config) -> None:
    """pytest compiles tests and conftest.py itself, unless it finds their bytecode. So it is made to find ours."""

    def read_bytecode(original: Callable[..., Any], source: Path, *args: Any, **kwargs: Any) -> Any:
        def rewrite_asserts(tree: ast.Module, text: bytes) -> None:
            rewrite.rewrite_asserts(tree, text, str(source), config)

        tag = f"hangproofpytest{pytest.__version__.encode().hex()}"
        code = loading.compile_with_probes(str(source), tag, rewrite_asserts)
        return code or original(source, *args, **kwargs)

    wrap(rewrite, "_read_pyc", read_bytecode)


@contextlib.contextmanager
def _session(config: pytest.Config) -> Iterator[pytest.Session]:
    """A session that prints nothing."""
    plugins = config.pluginmanager
    terminal = plugins.get_plugin("terminalreporter")
    with open(os.devnull, "w") as nowhere:
        if terminal:
            terminal._tw._file = nowhere
            plugins.unregister(terminal)
            plugins.register(_TerminalWithoutHooks(terminal), "terminalreporter")
        session = pytest.Session.from_config(config)
        with fixture_names.in_use():
            rank_hooks.start_session(session)
        yield session


class _TerminalWithoutHooks:
    """Stands in for the terminal reporter, which assertion rewriting and other plugins look up by name."""

    def __init__(self, terminal: object) -> None:
        self._terminal = terminal

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("pytest_", "__")):
            raise AttributeError(name)
        return getattr(self._terminal, name)


def _refuse_nested_ranks() -> None:
    """Make `mp.spawn` raise. Its ranks would inherit this job's rendezvous, and hang in it."""

    def refuse(*args: object, **kwargs: object) -> None:
        __tracebackhide__ = True
        raise UsageError(
            "a test marked `ranks` cannot start ranks of its own (mp.spawn, ddp_spawn). "
            "Use the ranks that it has (strategy='ddp'), or mark it `watched` instead"
        )

    for module in ("torch.multiprocessing", "torch.multiprocessing.spawn"):
        vars(sys.modules[module])["start_processes"] = refuse


class _EarlyOverrides:
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_load_initial_conftests(self, early_config: pytest.Config) -> Generator[None, None, None]:
        _override(early_config.known_args_namespace)  # capturing and coverage start this early
        return (yield)


def _override(options: object) -> None:
    for name, value in _OVERRIDES.items():
        if hasattr(options, name):
            setattr(options, name, value)
