"""Warm fork servers, kept between jobs. Each rank index has its own, and so its own hash seed."""

from __future__ import annotations

import atexit
import contextlib
import os
import select
import signal
import socket
import subprocess
import threading
import time
import weakref
from collections.abc import Callable, Mapping, Sequence

import psutil

from hangproof.launch import environment, processes
from hangproof.model.errors import HangproofError, ImportFailed
from hangproof.model.job import Function, Import
from hangproof.rank import variables
from hangproof.rank.anonymous import anonymous_file
from hangproof.rank.forkserver import protocol
from hangproof.rank.forkserver.processes import send

_MAX_IDLE = 16
_IMPORT_SECONDS = 600.0
_EXIT_SECONDS = 15.0
_SERVER_ID = "HANGPROOF_SERVER"


class ForkServer:
    """The supervisor's end of one server."""

    def __init__(self, python: str, modules: Sequence[str], env: Mapping[str, str], cwd: str) -> None:
        self.python, self.modules = python, tuple(modules)
        self.hash_seed = environment.hash_seed(env)
        self.ready: protocol.Ready | None = None
        self.imports: set[Import] = set()  # those that it was asked for later
        self.exits: dict[int, int] = {}
        self.started: list[int] = []
        self.job_mark = ""  # a NAME=VALUE that only the current job's processes inherit
        self._id = os.urandom(16).hex()
        self.env, self.cwd = dict(env), cwd  # of its latest job
        self._log = open(anonymous_file("hangproof-server"), "rb")  # noqa: SIM115
        self.channel, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.channel.settimeout(None)
        _all.add(self)
        with theirs:
            self.process = subprocess.Popen(
                protocol.python_calling(
                    "hangproof.rank.forkserver.server", f"main({theirs.fileno()}, {list(modules)!r})", python
                ),
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                env=self._own_env(),
                cwd=cwd,
                start_new_session=True,  # Ctrl-C and a kill of our process group must leave it to clean up
            )

    def _own_env(self) -> dict[str, str]:
        """It is no part of a job. Its children would inherit a responder thread and a sandbox."""
        return {**self.env, "PYTHONHASHSEED": self.hash_seed, _SERVER_ID: self._id, variables.WATCH: ""}

    def suits(self, modules: Sequence[str], env: Mapping[str, str], cwd: str, imports: set[Import]) -> bool:
        """Whether a new process would make the same of these imports as this server did."""
        if self.ready is None or tuple(modules) != self.modules or self.process.poll() is not None:
            return False
        read = self.ready.variables
        fixed = environment.fixed_at_import(self.env, self.cwd, read)
        return self.imports <= imports and environment.fixed_at_import(env, cwd, read) == fixed

    def import_more(self, function: Function) -> None:
        """Ask for those of the function's imports that it lacks. It is not ready until it has them."""
        if missing := tuple(each for each in function.imports if each not in self.imports):
            self.imports.update(missing)
            self.ready = None
            self.ask(protocol.ImportMore(missing, function.sys_path, self._own_env(), self.cwd))

    @property
    def is_outdated(self) -> bool:
        """Whether the compiled recorder has been built since the server looked for it."""
        if self.ready is None or not any(map(os.path.exists, self.ready.lacks)):
            return False
        from hangproof.rank.record.native import stored  # only now, as it is slow to import

        return any(map(stored.is_whole, self.ready.lacks))

    @property
    def can_fork(self) -> bool:
        return self.ready is not None and self.ready.can_fork

    def ask(self, message: object, fds: Sequence[int] = ()) -> None:
        with contextlib.suppress(ConnectionError):  # receiving says why
            protocol.send(self.channel, message, fds)

    def wait_for_start(self) -> int:
        """The pid of the process that the server was asked to start."""
        while not isinstance(answer := self.receive(), protocol.Started):
            pass
        return answer.pid

    def receive(self) -> object:
        """Wait for the next message, and take note of what it says."""
        message, _ = protocol.receive(self.channel)
        if isinstance(message, protocol.Ready):
            self.ready = message
        elif isinstance(message, protocol.Started):
            self.started.append(message.pid)
        elif isinstance(message, protocol.Exited):
            self.exits[message.pid] = message.code
        elif isinstance(message, protocol.Failed) and message.modules:
            raise ImportFailed(message.reason, *message.modules)
        elif isinstance(message, protocol.Failed):
            raise ImportFailed(f"cannot import {', '.join(self.modules)}: {message.reason}")
        elif message is None:
            raise HangproofError(f"the fork server died{self.last_output()}")
        return message

    def last_output(self) -> str:
        said = os.pread(self._log.fileno(), 1 << 20, 0).decode(errors="replace").strip()[-500:]
        return f", saying: {said}" if said else ""

    def close(self) -> None:
        """The server takes its processes with it. If it was killed, they have to be found."""
        self.channel.close()
        self._log.close()
        if self.ready is None:
            self.process.kill()
        deadline = time.monotonic() + _EXIT_SECONDS
        while self.process.poll() is None and time.monotonic() < deadline:
            time.sleep(0.001)  # `wait` doubles its pauses, and so may take twice as long as the server
        if self.process.returncode and self.started:
            self._kill_orphans()

    def _kill_orphans(self) -> None:
        """Kill what a dead server had started: by its session, or by a variable that it inherited."""
        marks = {(_SERVER_ID, self._id), tuple(self.job_mark.split("=", 1))}
        pids = psutil.pids()
        # A pid that is in use again is someone else's.
        sessions = set(self.started) - (self.exits.keys() & pids)
        for pid in pids:
            if processes.session_of(pid) in sessions or marks & processes.environment_of(pid).items():
                send(pid, signal.SIGKILL)


_all: weakref.WeakSet[ForkServer] = weakref.WeakSet()
_idle: list[ForkServer] = []  # least recently used first
_lock = threading.Lock()


def acquire(
    python: str, modules: Sequence[str], env: Mapping[str, str], cwd: str, target: object = None
) -> ForkServer:
    """A server for the caller alone, with no module that the target has not asked for. A new one is not yet ready."""
    imports = set(target.imports if isinstance(target, Function) else ())
    with _lock:
        own = (server for server in reversed(_idle) if server.python == python)
        warm = next((server for server in own if server.suits(modules, env, cwd, imports)), None)
        if warm:
            _idle.remove(warm)
    if warm and not warm.is_outdated:
        warm.env, warm.cwd = dict(env), cwd
        return warm
    if warm:
        warm.close()
    return ForkServer(python, modules, env, cwd)


def wait_until_ready(servers: Sequence[ForkServer], signals: Sequence[int], target: object = None) -> bool:
    """Wait until they have imported their modules, and those of the target. False if a signal comes first."""
    if not _wait(servers, signals):
        return False
    for server in servers:
        if isinstance(target, Function) and server.modules and server.can_fork:
            server.import_more(target)
    return _wait(servers, signals)


def prepare_latest(count: int, function: Function) -> None:
    """Have the servers of the latest job make the function's imports now, and not when they are next needed."""
    with _lock:
        servers, _idle[-count:] = _idle[-count:], []
    try:
        wait_until_ready(servers, (), function)
    except BaseException:
        close_all(servers)
        raise
    _release(servers)


def _wait(servers: Sequence[ForkServer], signals: Sequence[int]) -> bool:
    deadline = time.monotonic() + _IMPORT_SECONDS
    while cold := [server for server in servers if server.ready is None]:
        if signals:
            return False
        if time.monotonic() > deadline:
            raise HangproofError(f"importing {', '.join(cold[0].modules)} took over {_IMPORT_SECONDS:g} s")
        for server in readable(cold, 0.05):
            server.receive()
    return True


def kill_jobs_and_release(
    servers: Sequence[ForkServer], before_release: Callable[[], None] = lambda: None
) -> list[int]:
    """Kill all that these servers started, and return the pids that would not die. The callback can read the exits."""
    clean: list[ForkServer] = []
    survivors: list[int] = []
    try:
        started = [server for server in servers if server.ready]
        for server in started:
            server.ask(protocol.KillAll())
        for server in started:
            with contextlib.suppress(HangproofError):
                while not isinstance(answer := server.receive(), protocol.Killed):
                    pass
                survivors += answer.survivors
                clean += [] if answer.survivors else [server]
        before_release()
    finally:
        close_all([server for server in servers if server not in clean])
        _release(clean)
    return survivors


def _release(servers: Sequence[ForkServer]) -> None:
    """Take back servers whose processes have all ended."""
    with _lock:
        for server in servers:
            server.exits.clear()
            server.started.clear()
        _idle.extend(servers)
        too_many = _idle[: -max(_MAX_IDLE, len(servers))]
        del _idle[: len(too_many)]
    close_all(too_many)


def readable(servers: Sequence[ForkServer], seconds: float) -> list[ForkServer]:
    """Wait up to that long for a message, and return the servers that have one."""
    poller = select.poll()
    for server in servers:
        poller.register(server.channel, select.POLLIN)
    fds = {fd for fd, _ in poller.poll(seconds * 1000)}
    return [server for server in servers if server.channel.fileno() in fds]


def close_all(servers: Sequence[ForkServer]) -> None:
    for server in servers:
        server.channel.close()  # first, so that they all stop at once
    for server in servers:
        server.close()


@atexit.register
def shut_down(which: Callable[[ForkServer], object] = lambda _: True) -> None:
    """Close the idle servers, or some of them."""
    with _lock:
        servers = list(filter(which, _idle))
        _idle[:] = [server for server in _idle if server not in servers]
    close_all(servers)


def _forget_in_child() -> None:
    # A child that kept a channel open would hide the supervisor's death from the server.
    global _lock
    _lock = threading.Lock()
    for server in _all:
        server.channel.close()
    _inherited.extend(_idle)
    _idle.clear()


_inherited: list[ForkServer] = []  # kept, as Popen's destructor would warn about a process that is not ours
os.register_at_fork(after_in_child=_forget_in_child)
