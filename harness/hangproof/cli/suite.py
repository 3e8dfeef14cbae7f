"""The supervisor that the first rank starts under `pytest --hangproof-watch`."""

from __future__ import annotations

import contextlib
import os
import socket
import sys
from pathlib import Path

from hangproof.launch import board, processes
from hangproof.rank.startup.monitored import SUITE_LOG
from hangproof.session.suite import SuiteServer


def main() -> None:
    """The arguments are a listening socket, the folder to make for this session, and the pid of pytest."""
    listener, link, pytest_pid = socket.socket(fileno=int(sys.argv[1])), Path(sys.argv[2]), int(sys.argv[3])
    files = processes.open_files(pytest_pid)
    path = next((path for name, path in files.items() if name.endswith(link.name + board.SUFFIX)), None)
    if path is None:  # the rank has outlived the session
        sys.exit(2)
    shared = board.Board(os.open(path, os.O_RDWR))
    link.mkdir(mode=0o700, exist_ok=True)
    with contextlib.suppress(OSError):
        os.chdir(shared.settings.cwd)
    # A test may be reading the rank's stderr to its end.
    os.dup2(os.open(link / SUITE_LOG, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600), 2)
    if os.fork():  # so that we are not the rank's child: it may wait for those, or kill them
        os._exit(0)
    SuiteServer(listener, pytest_pid, shared, link).serve()
    os._exit(0)
