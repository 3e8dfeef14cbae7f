"""`--hangproof-watch`: supervise the ranks that an unmodified suite starts.

Tests and fixtures run in pytest's own process, as they do without the flag. The first rank starts a supervisor,
session/suite.py, which kills ranks that hang and then signals pytest.

    connection.py   how ranks come to be watched, and requests to the supervisor
    environment.py  the same for ranks that are given an environment of their own
    hooks.py        what pytest does at each step, and when the signal comes
    interrupts.py   when a wait for dead ranks has lasted long enough
    verdicts.py     what a verdict makes of a test's report
    workers.py      the suite's side of `multiprocessing`: who holds the ranks, and who waits for them
    relay.py        the remaining tests in a new pytest, if the ranks cannot be had again in this one
    relayed.py      that new pytest
"""

from __future__ import annotations

import os

import pytest

from hangproof.model.errors import UsageError
from hangproof.model.job import DEFAULT_STALL, check_seconds
from hangproof.model.suite import Settings
from hangproof.plugin.watch import connection, hooks, relay
from hangproof.rank import variables
from hangproof.rank.startup import launchers


def start(config: pytest.Config) -> None:
    """Call this before any conftest.py is loaded, as one may start ranks."""
    if os.environ.get(variables.WATCH) or (os.environ.get(variables.SUITE) and launchers.has_peers()):
        return  # it is watched already: by `hangproof watch`, for a marked test, or as a rank that Lightning starts
    if "TORCHELASTIC_RUN_ID" in os.environ:
        raise pytest.UsageError(
            "--hangproof-watch is for tests that start their own ranks, and this pytest is a rank of torchrun. "
            "Leave the flag out, and run `hangproof watch -- torchrun ... -m pytest ...`"
        )
    settings = Settings(str(config.rootpath), str(config.invocation_params.dir), _stall(config))
    successor = relay.Relay(config)  # first, as it keeps the environment
    supervisor = connection.Connection(settings)
    config.add_cleanup(supervisor.close)
    config.pluginmanager.register(hooks.Watch(config, supervisor, successor), "hangproof-watch")
    config.pluginmanager.register(successor, "hangproof-relay")


def _stall(config: pytest.Config) -> float:
    given = config.getini("hangproof_stall") or DEFAULT_STALL
    try:
        check_seconds("hangproof_stall", seconds := float(given))
    except (UsageError, ValueError):
        raise pytest.UsageError(
            f"hangproof_stall must be a positive number of seconds, not {given!r}"
        ) from None
    return seconds
