"""A pytest that runs the tests which relay.py names, and sends it the reports. It prints and saves nothing."""

from __future__ import annotations

import contextlib
import os
import sys
import warnings
from collections.abc import Generator
from multiprocessing.connection import Connection
from typing import Any

import pytest

from hangproof.plugin import outcomes, rank_coverage
from hangproof.plugin.watch.relay import Order

# The first pytest selects the tests, decides when to stop, and writes the files.
_OVERRIDES: dict[str, object] = {
    **dict.fromkeys(
        ("lf", "stepwise", "stepwise_skip", "stepwise_reset", "cacheclear", "usepdb", "distload"), False
    ),
    **dict.fromkeys(("xmlpath", "report_log", "htmlpath", "pastebin", "debug"), None),
    **dict.fromkeys(("hangproof_baseline", "hangproof_save_baseline"), None),
    "keyword": "",
    "markexpr": "",
    "maxfail": 0,
    "log_file": os.devnull,
    "numprocesses": 0,
    "dist": "no",
    "tx": [],
    "cov_source": [],
}


def main() -> None:
    fd = int(sys.argv[1])
    os.set_inheritable(fd, False)
    connection = Connection(fd)
    order: Order = connection.recv()
    sys.argv = order.argv
    with rank_coverage.measured(order.coverage and order.coverage._replace(per_test=False), ""):
        status = pytest.main(order.args, plugins=[_Relayed(connection, order)])
    sys.exit(status)


class _Relayed:
    def __init__(self, connection: Connection, order: Order) -> None:
        self._connection, self._order = connection, order

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_load_initial_conftests(self, early_config: pytest.Config) -> Generator[None, None, None]:
        self._config = early_config
        vars(early_config)["hangproof_relayed"] = True
        if self._order.workerinput:  # suites choose their ports by it
            vars(early_config).update(workerinput=self._order.workerinput, workeroutput={})
        self._override(early_config.known_args_namespace)  # coverage starts this early
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, object, object]:
        self._override(config.option)
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionstart(self) -> Generator[None, None, None]:
        outcomes.register(self._config)
        if self._config.pluginmanager.has_plugin("terminalreporter"):
            # Tests may print, under `-s`, so it is the writer that is silenced. It has no public way for that.
            nowhere = self._config.get_terminal_writer()._file = open(os.devnull, "w")  # noqa: SIM115
            self._config.add_cleanup(nowhere.close)
        return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        items = {item.nodeid: item for item in session.items}
        relay: Any = self._config.pluginmanager.get_plugin("hangproof-relay")

        def find(nodeid: str | None) -> pytest.Item | None:
            """xdist may have added a group's name."""
            return items.get(nodeid or "") or items.get((nodeid or "").rpartition("@")[0])

        with contextlib.suppress(EOFError, ConnectionError):
            while nodeids := self._connection.recv():
                item, nextitem = map(find, nodeids)
                if item:
                    self._config.hook.pytest_runtest_protocol(item=item, nextitem=nextitem)
                self._send(("done", relay.is_needed) if item else ("missing",))
        return True

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        stored = self._config.hook.pytest_report_to_serializable(config=self._config, report=report)
        stored["user_properties"] = [(name, _plain(value)) for name, value in report.user_properties]
        self._send(("report", stored))

    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage, when: str) -> None:
        if when == "runtest":  # the first pytest has had the others itself
            found = warning_message
            category = (found.category.__module__, found.category.__name__)
            self._send(("warning", category, str(found.message), found.filename, found.lineno))

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        if isinstance(excinfo.value, pytest.exit.Exception):
            self._send(("exit", excinfo.value.msg, excinfo.value.returncode))

    def _send(self, message: tuple[object, ...]) -> None:
        with contextlib.suppress(ConnectionError):  # the first pytest has been interrupted
            self._connection.send(message)

    def _override(self, options: object) -> None:
        for name, value in (_OVERRIDES | self._order.options).items():
            if hasattr(options, name):
                setattr(options, name, value)


def _plain(value: object) -> object:
    return value if isinstance(value, str | int | float | None) else str(value)
