"""Run the remaining tests in a new pytest, and report them here.

Ranks that a hook, an import or an earlier test has started cannot be started again in this process. Once they have
been killed, each test is handed to a new pytest with the same arguments. relayed.py is the other end.
"""

from __future__ import annotations

import contextlib
import os
import socket
import subprocess
import sys
import warnings
from collections.abc import Generator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import pytest

from hangproof.plugin import rank_coverage

_START = "import sys; sys.path[:] = sys.argv[2:]; from hangproof.plugin.watch.relayed import main; main()"
_TO_FINISH = 120.0  # seconds, for its fixtures' teardown and its hooks
_SHARED_OPTIONS = ("randomly_seed",)  # what plugins have drawn for this session


class Order(NamedTuple):
    """The first message: how to be like this pytest."""

    args: list[str]
    argv: list[str]
    options: dict[str, object]
    workerinput: dict[str, object] | None
    coverage: rank_coverage.Settings | None


class Relay:
    def __init__(self, config: pytest.Config) -> None:
        self.is_needed = False
        self._config = config
        self._env, self._path, self._argv = dict(os.environ), list(sys.path), list(sys.argv)
        self._child: tuple[subprocess.Popen[bytes], Connection] | None = None

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> bool | None:
        if not self.is_needed or hasattr(self._config, "hangproof_relayed"):
            return None
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        self._run(item, nextitem)
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        return True

    @pytest.hookimpl(tryfirst=True, optionalhook=True)
    def pytest_timeout_set_timer(self) -> bool | None:
        """The new pytest times its tests."""
        return True if self.is_needed else None

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtestloop(self) -> Generator[None, object, object]:
        try:
            return (yield)
        finally:
            self._stop()

    def _run(self, item: pytest.Item, nextitem: pytest.Item | None) -> None:
        phase = "setup"
        try:
            child, connection = self._child = self._child or self._start()
            connection.send((item.nodeid, nextitem and nextitem.nodeid))
            while True:
                match _receive(child, connection):
                    case "report", stored:
                        report = self._config.hook.pytest_report_from_serializable(
                            config=self._config, data=stored
                        )
                        report.nodeid, phase = item.nodeid, "call" if report.when == "setup" else phase
                        item.ihook.pytest_runtest_logreport(report=report)
                    case "warning", category, text, file, line:
                        _warn(
                            item,
                            getattr(sys.modules.get(category[0]), category[1], UserWarning),
                            text,
                            file,
                            line,
                        )
                    case "exit", reason, status:
                        pytest.exit(reason, status)
                    case ("missing",):
                        return _fail(
                            item, phase, "has not collected it: a test's id must be the same in each run"
                        )
                    case "done", has_lost_ranks:
                        if has_lost_ranks:
                            self._stop()
                        return None
                    case other:
                        raise AssertionError(other)
        except (EOFError, OSError):
            _fail(item, phase, f"has ended with status {self._stop()}")

    def _start(self) -> tuple[subprocess.Popen[bytes], Connection]:
        config = self._config
        options = {
            name: getattr(config.option, name) for name in _SHARED_OPTIONS if hasattr(config.option, name)
        }
        # The new pytest would empty ours. The private name may go when hooks can ask for the factory.
        if factory := getattr(config, "_tmp_path_factory", None):
            options["basetemp"] = str(Path(factory.mktemp("after-hang")))
        ours, theirs = socket.socketpair()
        with theirs:
            child = subprocess.Popen(
                [sys.executable, "-c", _START, str(theirs.fileno()), *self._path],
                env=self._env,
                cwd=config.invocation_params.dir,
                pass_fds=[theirs.fileno()],
            )
        connection = Connection(ours.detach())
        args, workerinput = (
            list(map(str, config.invocation_params.args)),
            getattr(config, "workerinput", None),
        )
        connection.send(Order(args, self._argv, options, workerinput, rank_coverage.settings(config)))
        return child, connection

    def _stop(self) -> int | None:
        """Let it finish its session, and return its exit status."""
        if self._child is None:
            return None
        (child, connection), self._child = self._child, None
        with contextlib.suppress(OSError):
            connection.send(None)
        connection.close()
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(_TO_FINISH)
        finally:
            child.kill()
        return child.wait()


def _receive(child: subprocess.Popen[bytes], connection: Connection) -> Any:
    """A rank that it has forked may keep its end open."""
    while not connection.poll(0.2):
        if child.poll() is not None and not connection.poll():
            raise EOFError
    return connection.recv()


def _fail(item: pytest.Item, phase: Any, what: str) -> None:
    text = f"hangproof: after a hang, this test was left to a new pytest, which {what}"
    keywords: Any = dict.fromkeys(item.keywords, 1)
    for report in (
        pytest.TestReport(item.nodeid, item.location, keywords, "failed", text, phase),
        pytest.TestReport(item.nodeid, item.location, keywords, "passed", None, "teardown"),
    ):
        item.ihook.pytest_runtest_logreport(report=report)


def _warn(item: pytest.Item, category: type[Warning], text: str, file: str, line: int) -> None:
    message = warnings.WarningMessage(text, category, file, line)
    item.ihook.pytest_warning_recorded.call_historic(
        kwargs={"warning_message": message, "when": "runtest", "nodeid": item.nodeid, "location": None}
    )
