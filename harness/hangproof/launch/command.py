"""Start a command, or a test, that starts ranks of its own. A fork server runs it, and cleans up after it."""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import time
from collections.abc import Sequence

from hangproof.launch import environment, pool, processes, targets
from hangproof.launch.launcher import Launcher
from hangproof.model.errors import HangproofError, UsageError
from hangproof.model.job import Command, Function, Job
from hangproof.rank.forkserver import protocol
from hangproof.rank.forkserver.processes import send
from hangproof.rank.startup.main import Assignment

_FOR_A_LAUNCHER = 3.0  # seconds to act on SIGTERM
_FOR_ITS_HELPERS = 0.5  # to act on its death
_WIND_DOWN_SECONDS = 10.0


def check(job: Job) -> None:
    """Refuse a program that the shell would not find."""
    if not isinstance(job.target, Command):
        return
    program = job.target.words[0]
    path = job.cwd / program if os.sep in program else program
    if shutil.which(path, path={**os.environ, **job.env}.get("PATH")):
        return
    if (job.cwd / program).is_file():
        runner = "python" if program.endswith(".py") else "sh"
        raise UsageError(f"{program} is not a program on PATH, or not executable; try `{runner} {program}`")
    raise UsageError(f"no such command: {program}")


class CommandLauncher(Launcher):
    def start(self, signals: Sequence[int]) -> None:
        job, cwd = self._job, str(self._job.cwd)
        self.start_method = "watch"
        if not self._lease.take(job.gpus_to_reserve, job.env, signals):
            return
        own, mark = environment.outside_any_watch({**job.env, **self._lease.env}), os.urandom(16).hex()
        modules = targets.modules_for(job.target) if isinstance(job.target, Function) else ()
        server = pool.acquire(job.python, modules, own, cwd, job.target)
        self._servers.append(server)
        if not pool.wait_until_ready([server], signals, job.target):
            return
        env = environment.for_watch(own, job, str(self._folder.ledgers), mark)
        server.job_mark = f"{environment.MARK}={mark}"
        namespace = self._new_namespace()
        request: protocol.StartCommand | protocol.StartRank
        if isinstance(job.target, Command):
            request = protocol.StartCommand(job.target.words, env, cwd, job.report_only, namespace)
        else:
            request = protocol.StartRank(
                Assignment(targets.for_rank(job.target), None, 0, ""),
                env,
                cwd,
                not server.can_fork,
                namespace,
            )
        with self._streams(None) as streams:
            server.ask(request, streams)
        self.command_pid, self.root_pid = server.wait_for_start(), server.process.pid
        self._output.start()

    def send(self, number: int, to_group: bool) -> None:
        with contextlib.suppress(OSError):
            if to_group and self.command_pid:
                os.killpg(self.command_pid, number)
            elif self.command_pid and self.status is None:
                os.kill(self.command_pid, number)

    def wait(self, seconds: float) -> None:
        try:
            super().wait(seconds)
        except HangproofError:
            if not self._job.report_only:  # and so the command has died with its server
                raise
            self._servers = []
        if not self._servers and self.command_pid and self.status is None:
            life = processes.life_of(self.command_pid)
            self.status = life.exit_code if life else 0  # nobody has seen it, so the ranks' statuses decide

    def wind_down(self, ranks: Sequence[int]) -> None:
        """Send SIGTERM from the top down, so that each process can stop its own, as srun cancels its step.

        The ranks are killed meanwhile. They cannot run a handler, and torchrun would give them 30 s.
        """
        if not isinstance(self._job.target, Command):
            return
        self._freeze(ranks)
        asked, deadline = set(ranks), time.monotonic() + _WIND_DOWN_SECONDS
        generation = self._terminate_next(asked)
        self.kill(ranks)
        while generation and time.monotonic() < deadline:
            self._wait_for(generation, _FOR_A_LAUNCHER)
            self._wait_for(self._live_pids(), _FOR_ITS_HELPERS)
            generation = self._terminate_next(asked)

    def _terminate_next(self, asked: set[int]) -> list[int]:
        """Signal the processes whose ancestors have all been asked already."""
        left = set(self._live_pids()) - asked
        generation = [pid for pid in left if processes.parent_of(pid) not in left]
        for pid in generation:
            send(pid, signal.SIGTERM)
        asked.update(generation)
        return generation

    def _wait_for(self, pids: list[int], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while any(map(processes.is_alive, pids)) and time.monotonic() < deadline:
            self.wait(0.01)

    def _note_exits(self) -> None:
        for server in self._servers:
            self.status = server.exits.get(self.command_pid)

    def _live_pids(self) -> list[int]:
        return processes.descendants(self.root_pid) if self.root_pid else []
