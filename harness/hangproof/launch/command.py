"""The processes of a watched command, from start to the last kill. A server is their guardian."""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
from collections.abc import Iterator, Sequence

from hangproof.launch import environment, pool, processes, targets
from hangproof.launch.leases import Lease
from hangproof.launch.output import OutputPump
from hangproof.launch.pool import ForkServer
from hangproof.launch.ranks import own_stream
from hangproof.model.errors import UsageError
from hangproof.model.job import Command as Words
from hangproof.model.job import Function, Job
from hangproof.rank.forkserver import protocol
from hangproof.rank.startup.main import Assignment
from hangproof.runs.folder import RunFolder


def check(job: Job) -> None:
    if not job.cwd.is_dir():
        raise UsageError(f"no such working folder: {job.cwd}")
    if not isinstance(job.target, Words):
        return
    program = job.target.words[0]
    path = job.cwd / program if os.sep in program else program
    if not shutil.which(path, path={**os.environ, **job.env}.get("PATH")):
        if (job.cwd / program).is_file():
            runner = "python" if program.endswith(".py") else "sh"
            raise UsageError(
                f"{program} is not a program on PATH, or not executable; try `{runner} {program}`"
            )
        raise UsageError(f"no such command: {program}")


class Command:
    def __init__(self, job: Job, folder: RunFolder, echo: bool | None) -> None:
        """With `echo` of None the command has our own stdout and stderr, and a terminal stays one."""
        self.pid = self.guardian = 0
        self.status: int | None = None
        self.survivors: list[int] = []
        self._job, self._folder, self._echo = job, folder, echo
        self._server: ForkServer | None = None
        self._output = OutputPump(bool(echo))
        self._lease = Lease(job.python)

    def start(self, signals: Sequence[int]) -> None:
        job, cwd = self._job, str(self._job.cwd)
        if not self._lease.take(job.gpus_to_reserve, job.env, signals):
            return
        own, mark = environment.outside_any_watch({**job.env, **self._lease.env}), os.urandom(16).hex()
        modules = targets.modules_for(job.target) if isinstance(job.target, Function) else ()
        server = self._server = pool.acquire(job.python, modules, own, cwd)
        if not pool.wait_until_ready([server], signals):
            return
        env = environment.for_watch(own, job, str(self._folder.ledgers), mark)
        server.job_mark = f"{environment.MARK}={mark}"
        request: object
        if not isinstance(job.target, Words):
            spawn = not (server.ready and server.ready.can_fork)
            request = protocol.StartRank(Assignment(job.target, None, 0, ""), env, cwd, spawn)
        else:
            request = protocol.StartCommand(job.target.words, env, cwd)
        with self._streams() as streams:
            started = server.request(request, streams)
        assert isinstance(started, protocol.Started)
        self.pid, self.guardian = started.pid, server.process.pid
        self._output.start()

    def wait(self, seconds: float) -> None:
        """Sleep until the command exits, or for that long."""
        if self._server is None:  # a signal came while it waited for GPUs
            return
        if pool.readable([self._server], seconds):
            self._server.receive()
        self.status = self._server.exits.get(self.pid)

    def send(self, number: int, to_group: bool) -> None:
        """A terminal signals the whole group, and `kill` the process alone."""
        with contextlib.suppress(OSError):
            if to_group and self.pid:
                os.killpg(self.pid, number)
            elif self.pid and self.status is None:
                os.kill(self.pid, number)

    def close(self) -> None:
        """Leave no process."""
        server, self._server = self._server, None
        try:
            if server:
                # All stop before any dies, or the last to be killed reports the others' deaths.
                for process in processes.descendants(server.process.pid, processes.everything()):
                    processes.send(process.pid, signal.SIGSTOP)
                self.survivors = pool.sweep_and_release([server])
        finally:
            self._output.finish()
            self._lease.give_back()

    @contextlib.contextmanager
    def _streams(self) -> Iterator[list[int]]:
        streams = [own_stream(0)]
        try:
            for number, name in enumerate(("stdout", "stderr"), start=1):
                if self._echo is None:
                    streams.append(own_stream(number))
                else:
                    streams.append(self._output.open(None, name, self._folder.output(None, name)))
            yield streams
        finally:
            for fd in streams:
                os.close(fd)
