"""What a supervisor and its fork server say to each other, over a socket pair that has no address."""

from __future__ import annotations

import os
import pickle
import socket
import sys
from collections.abc import Sequence
from typing import NamedTuple

from hangproof.model.job import Import
from hangproof.rank.anonymous import anonymous_file
from hangproof.rank.startup.main import Assignment

TERMINAL = "HANGPROOF_TERMINAL"  # tells a rank the descriptors of its job's terminal
_MAX_FDS = 8
_PACKAGE = os.path.join(os.path.dirname(os.path.dirname(os.path.dirname(__file__))), "__init__.py")


class Ready(NamedTuple):
    modules: frozenset[str]  # top-level names that are now imported
    variables: frozenset[str]  # environment variables that the imports read
    can_fork: bool = True  # the imports left CUDA alone
    lacks: tuple[str, ...] = ()  # the file of the compiled recorder, if that had not been built


class Failed(NamedTuple):
    reason: str
    modules: tuple[str, ...] = ()  # those of an `ImportMore` that are to blame


class ImportMore(NamedTuple):
    """The answer is another `Ready`."""

    imports: tuple[Import, ...]
    sys_path: tuple[str, ...]
    env: dict[str, str]
    cwd: str


class StartRank(NamedTuple):
    """Comes with the rank's stdin, stdout and stderr, and then those of the job's terminal, if it has one."""

    assignment: Assignment
    env: dict[str, str]
    cwd: str
    spawn: bool
    namespace: int  # the pid of a process whose mount namespace it joins, or 0


class StartCommand(NamedTuple):
    """Comes with the command's stdin, stdout and stderr."""

    argv: tuple[str, ...]
    env: dict[str, str]
    cwd: str
    outlives_us: bool = False  # it goes on if the supervisor or the server is killed
    namespace: int = 0


class StartStore(NamedTuple):
    """Comes with a listening socket."""


class KillAll(NamedTuple):
    """Kill everything that was started, and whatever that started."""


class Started(NamedTuple):
    pid: int


class Exited(NamedTuple):
    pid: int
    code: int  # minus the signal, if one killed it


class Killed(NamedTuple):
    survivors: tuple[int, ...]


def send(channel: socket.socket, message: object, fds: Sequence[int] = ()) -> None:
    body = in_memory_file(message)  # no limit on its size, and nothing on disk
    try:
        socket.send_fds(channel, [b"m"], [body, *fds])
    finally:
        os.close(body)


def receive(channel: socket.socket) -> tuple[object, list[int]]:
    """The next message and its descriptors. The message is None once the other end has gone."""
    try:
        _, fds, _, _ = socket.recv_fds(channel, 1, _MAX_FDS)
    except ConnectionError:
        return None, []
    if not fds:
        return None, []
    with open(fds[0], "rb") as body:
        return pickle.load(body), fds[1:]


def in_memory_file(content: object) -> int:
    fd = anonymous_file("hangproof")
    with open(fd, "wb", closefd=False) as file:
        pickle.dump(content, file)
    os.lseek(fd, 0, os.SEEK_SET)
    return fd


def python_calling(module: str, call: str, python: str = sys.executable) -> list[str]:
    """A command that runs a function of this very copy of hangproof, and leaves `sys.path` clean."""
    code = (
        "import sys; sys.path[:1] == [''] and sys.path.pop(0); import importlib.util as u; "
        f"s = u.spec_from_file_location('hangproof', {_PACKAGE!a}); "
        "s.loader.exec_module(sys.modules.setdefault('hangproof', u.module_from_spec(s))); "
        f"import {module} as m; m.{call}"
    )
    return [python, "-u", "-c", code]
