"""What the two ways of starting a job share: fork servers, GPUs, output, and leaving no process behind."""

from __future__ import annotations

import abc
import contextlib
import os
import signal
from collections.abc import Iterable, Iterator, Sequence

from hangproof.launch import mount_namespace, pool
from hangproof.launch.leases import Lease
from hangproof.launch.output import OutputPump
from hangproof.launch.pool import ForkServer
from hangproof.model.job import Job
from hangproof.rank.forkserver.processes import send
from hangproof.rank.sandbox import layout
from hangproof.runs.folder import RunFolder


class Launcher(abc.ABC):
    """The processes of one job, from their start to the last kill."""

    knows_status = True  # whether `status` is the command's own, or only says that it is over

    def __init__(self, job: Job, folder: RunFolder, echo: bool | None) -> None:
        """With `echo` of None the job has our own stdout and stderr, so a terminal stays one."""
        self.start_method = ""  # as run.json has it
        self.survivors: list[int] = []  # pids that would not die
        # Where we start the ranks, each by rank:
        self.pids: dict[int, int] = {}
        self.exit_codes: dict[int, int] = {}
        self.hash_seeds: list[str] = []
        # Where a command starts them:
        self.command_pid = 0
        self.root_pid = 0  # the ancestor of all the job's processes
        self.status: int | None = None

        self._job, self._folder, self._echo = job, folder, echo
        self._servers: list[ForkServer] = []
        self._output = OutputPump(bool(echo))
        self._lease = Lease(job.python)
        self._held = contextlib.ExitStack()

    @abc.abstractmethod
    def start(self, signals: Sequence[int]) -> None:
        """Start the job, unless a signal is added to `signals` first."""

    @abc.abstractmethod
    def send(self, number: int, to_group: bool) -> None:
        """Signal what was started. A terminal signals a whole process group, and `kill` the process alone."""

    @abc.abstractmethod
    def _note_exits(self) -> None:
        """Take the exit statuses that the servers have reported."""

    @abc.abstractmethod
    def _live_pids(self) -> Iterable[int]:
        """The processes that would notice each other's deaths."""

    def wait(self, seconds: float) -> None:
        """Sleep until a process that we started exits, or for that long."""
        for server in pool.readable(self._servers, seconds):
            server.receive()
        self._note_exits()

    def kill(self, pids: Sequence[int]) -> None:
        self._freeze(pids)
        for pid in pids:
            send(pid, signal.SIGKILL)

    def wind_down(self, ranks: Sequence[int]) -> None:  # noqa: B027  Our own ranks have no launcher to ask.
        """Before `close`: let whatever started the ranks with these pids clean up after itself."""

    def close(self) -> None:
        """Leave no process."""
        try:
            if self._servers:
                self._freeze(self._live_pids())
                self.survivors = pool.kill_jobs_and_release(self._servers, self._note_exits)
        finally:
            self._servers = []
            self._output.finish()
            self._lease.give_back()
            self._held.close()

    def _new_namespace(self) -> int:
        """The pid of a process in the mount namespace that the job is to run in; 0 if it needs none."""
        if (scratch := self._job.scratch) is None:
            return 0
        shared = (self._folder.path, scratch / layout.COMPILED)
        return self._held.enter_context(mount_namespace.held(scratch, self._job.cwd, *shared)).holder

    def _freeze(self, pids: Iterable[int]) -> None:
        """All stop before any dies, or the last to be killed reports the others' deaths."""
        for pid in pids:
            send(pid, signal.SIGSTOP)

    @contextlib.contextmanager
    def _streams(self, rank: int | None) -> Iterator[list[int]]:
        """Descriptors for a new process's stdin, stdout and stderr, and for the job's terminal."""
        streams = [_own_stream(0)]
        try:
            for number, name in enumerate(("stdout", "stderr"), start=1):
                log = self._folder.output(rank, name)
                streams.append(
                    _own_stream(number) if self._echo is None else self._output.open(rank, name, log)
                )
            if terminal := self._job.terminal:
                streams += [os.dup(terminal.stdin), os.dup(terminal.stdout)]
            yield streams
        finally:
            for fd in streams:
                os.close(fd)


def _own_stream(number: int) -> int:
    """A copy of our stdin, stdout or stderr."""
    with contextlib.suppress(OSError):
        if os.get_inheritable(number):  # if it was closed, its number has gone to one of our own files
            return os.dup(number)
    return os.open(os.devnull, os.O_RDWR)
