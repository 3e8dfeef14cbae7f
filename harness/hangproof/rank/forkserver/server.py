"""The fork server: import once, fork a clean child for each job, and outlive none of its processes."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import select
import shutil
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import NoReturn

from hangproof.model.errors import ImportFailed
from hangproof.model.job import STOP_SIGNALS
from hangproof.rank.forkserver import processes, protocol
from hangproof.rank.forkserver.preload import Preloader
from hangproof.rank.sandbox import mounts
from hangproof.rank.startup import forked

# A scheduler may send these to every process. The server must stay to clean up after the ranks.
_SURVIVED = (*STOP_SIGNALS, signal.SIGUSR1, signal.SIGUSR2)
_KILL_SECONDS = 10.0


def main(fd: int, modules: list[str]) -> NoReturn:
    channel = socket.socket(fileno=fd)
    channel.set_inheritable(False)
    preloader = Preloader()
    try:
        with _dying_if_closed(channel):
            ready = preloader.import_frameworks(modules)
    except Exception as error:
        protocol.send(channel, protocol.Failed(f"{type(error).__name__}: {error}"))
        os._exit(1)
    server = Server(channel, preloader)
    try:
        protocol.send(channel, ready)
        server.serve()
    except ImportFailed as error:
        protocol.send(channel, protocol.Failed(str(error), error.modules))
    except ConnectionError:
        pass
    except Exception:
        traceback.print_exc()
    finally:
        if not server.leaves_job_running:
            server.kill_all(report_exits=False)
        for folder in preloader.temporary_folders:
            folder.cleanup()
        os._exit(0)


@contextlib.contextmanager
def _dying_if_closed(channel: socket.socket) -> Iterator[None]:
    """Imports take seconds. SIGIO ends them if the supervisor goes away meanwhile."""
    flags = fcntl.fcntl(channel, fcntl.F_GETFL)
    fcntl.fcntl(channel, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(channel, fcntl.F_SETFL, flags | os.O_ASYNC)
    if select.select([channel], [], [], 0)[0]:
        os._exit(0)
    try:
        yield
    finally:
        fcntl.fcntl(channel, fcntl.F_SETFL, flags)


class Server:
    def __init__(self, channel: socket.socket, preloader: Preloader) -> None:
        self._channel = channel
        self._preloader = preloader
        self._children: set[int] = set()
        self._prepared_with = 0  # this many modules
        self.leaves_job_running = False  # unless the supervisor asks for a kill
        self._woken, self._wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        processes.adopt_orphans()
        signal.set_wakeup_fd(self._wake, warn_on_full_buffer=False)
        self._handlers = {n: signal.signal(n, lambda *_: None) for n in (signal.SIGCHLD, *_SURVIVED)}

    def serve(self) -> None:
        poller = select.poll()
        poller.register(self._channel, select.POLLIN)
        poller.register(self._woken, select.POLLIN)
        while True:
            for fd, _ in poller.poll():
                if fd == self._woken:
                    with contextlib.suppress(BlockingIOError):  # `kill_all` may have emptied it
                        os.read(self._woken, 4096)
                    self._reap(report_exits=True)
                elif not self._handle(*protocol.receive(self._channel)):
                    return

    def kill_all(self, report_exits: bool) -> tuple[int, ...]:
        """Kill every descendant, and return those that would not die. Orphans become our children."""
        deadline = time.monotonic() + _KILL_SECONDS
        for pid in self._children:
            processes.send(pid, signal.SIGKILL)
        pause = 0.001
        while self._reap(report_exits):
            left = processes.descendants()
            if time.monotonic() > deadline:
                return tuple(left)
            for pid in left:
                processes.send(pid, signal.SIGKILL)
            if select.select([self._woken], [], [], pause := min(pause * 2, 0.05))[0]:
                os.read(self._woken, 4096)
        return ()

    def _handle(self, message: object, fds: list[int]) -> bool:
        if isinstance(message, protocol.StartRank):
            if self._prepared_with != len(sys.modules):
                self._prepared_with = len(sys.modules)
                forked.prepare()
            self._fork(lambda: self._become_rank(message, fds))
        elif isinstance(message, protocol.StartCommand):
            self.leaves_job_running = message.outlives_us
            self._fork(lambda: _become_command(message, fds))
        elif isinstance(message, protocol.StartStore):
            self._fork(lambda: _host_store(fds[0]))
        elif isinstance(message, protocol.ImportMore):
            with _dying_if_closed(self._channel):
                ready = self._preloader.import_more(message)
            protocol.send(self._channel, ready)
        elif isinstance(message, protocol.KillAll):
            self.leaves_job_running = False
            protocol.send(self._channel, protocol.Killed(self.kill_all(report_exits=True)))
        for fd in fds:
            os.close(fd)
        return message is not None

    def _reap(self, report_exits: bool) -> bool:
        """Return whether any child is left."""
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return False
            if pid == 0:
                return True
            if report_exits and pid in self._children:
                protocol.send(self._channel, protocol.Exited(pid, os.waitstatus_to_exitcode(status)))
            self._children.discard(pid)

    def _fork(self, become: Callable[[], None]) -> None:
        parent = os.getpid()
        # The supervisor may signal the child before it has put its handlers back.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _SURVIVED)
        pid = os.fork()
        if pid == 0:
            try:
                if not self.leaves_job_running:
                    processes.die_with(parent)
                os.setsid()  # as under torchrun
                self._leave_server()
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)
                become()
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(1)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        self._children.add(pid)
        protocol.send(self._channel, protocol.Started(pid))

    def _leave_server(self) -> None:
        signal.set_wakeup_fd(-1)
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
        self._channel.close()
        os.close(self._woken)
        os.close(self._wake)

    def _become_rank(self, request: protocol.StartRank, streams: list[int]) -> None:
        _set_streams_and_folder(streams[:3], request)
        if terminal := streams[3:]:
            request.env[protocol.TERMINAL] = ",".join(map(str, terminal))
        if request.spawn:
            fd = protocol.in_memory_file(request.assignment)
            os.set_inheritable(fd, True)
            command = protocol.python_calling("hangproof.rank.startup.main", f"run_spawned({fd})")
            os.execve(command[0], command, request.env)
        os.environ.clear()
        os.environ.update({**request.env, **self._preloader.written})
        forked.run(request.assignment)


def _set_streams_and_folder(streams: list[int], request: protocol.StartRank | protocol.StartCommand) -> None:
    for target, stream in enumerate(streams):
        os.dup2(stream, target)
        os.close(stream)
    if request.namespace:
        mounts.join(request.namespace)
    os.chdir(request.cwd)


def _become_command(request: protocol.StartCommand, streams: list[int]) -> None:
    _set_streams_and_folder(streams, request)
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvpe(request.argv[0], request.argv, request.env)
    except OSError as error:
        if error.errno == errno.ENOEXEC:  # a script without "#!", which a shell would run
            program = shutil.which(request.argv[0], path=request.env.get("PATH")) or request.argv[0]
            os.execve("/bin/sh", ["sh", program, *request.argv[1:]], request.env)
        os.write(2, os.fsencode(f"error: cannot run {request.argv[0]}: {error.strerror}\n"))
        os._exit(126)


def _host_store(listener: int) -> None:
    """Be torchrun's agent store, on a port that has been ours since before any rank knew of it."""
    from torch.distributed import TCPStore

    for number in _SURVIVED:
        signal.signal(number, signal.SIG_IGN)
    with socket.socket(fileno=os.dup(listener)) as bound:
        host, port = bound.getsockname()
    arguments = (host, port, None, True, timedelta(seconds=300), False)
    try:
        store = TCPStore(*arguments, master_listen_fd=listener)
    except RuntimeError:
        # torch 2.6 takes a socket only without libuv. Remove this when the oldest supported torch takes it.
        store = TCPStore(*arguments, master_listen_fd=listener, use_libuv=False)
    while store:
        signal.pause()
