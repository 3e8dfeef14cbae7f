"""The processes of one job, from start to the last kill."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import replace

from hangproof.launch import environment, pool, processes, targets
from hangproof.launch.leases import Lease
from hangproof.launch.output import OutputPump
from hangproof.launch.pool import ForkServer
from hangproof.model.errors import HangproofError
from hangproof.model.job import Command, Job
from hangproof.rank.forkserver import protocol
from hangproof.rank.startup.main import Assignment, modules_in
from hangproof.runs.folder import RunFolder


class Ranks:
    def __init__(self, job: Job, folder: RunFolder, echo: bool) -> None:
        self.pids: dict[int, int] = {}
        self.exit_codes: dict[int, int] = {}
        self.forked = False
        self.hash_seeds: list[str] = []
        self.survivors: list[int] = []
        self._store = 0
        self._job, self._folder = job, folder
        self._servers: list[ForkServer] = []
        self._output = OutputPump(echo)
        self._lease = Lease(job.python)

    def start(self, reused: bool, signals: Sequence[int]) -> None:
        """Start every rank, unless a signal arrives first. `reused` says that more jobs will follow."""
        # A lone `hangproof run` has the GPUs that its caller gave it, as torchrun would.
        if not self._lease.take(self._job.gpus_to_reserve if reused else 0, self._job.env, signals):
            return
        job, folder = replace(self._job, env={**self._job.env, **self._lease.env}), self._folder
        assert job.nproc and not isinstance(job.target, Command)
        with socket.create_server((environment.LOOPBACK, 0), backlog=1024) as listener:
            port, run_id = listener.getsockname()[1], str(uuid.uuid4())
            envs = [
                environment.for_rank(job, rank, port, run_id, str(folder.path / f"rank-{rank}.error.json"))
                for rank in range(job.nproc)
            ]
            if not self._warm_up(targets.modules_to_preload(job, reused), envs, signals):
                return
            store = self._servers[-1].request(protocol.StartStore(), [listener.fileno()])
            assert isinstance(store, protocol.Started)
            self._store = store.pid
        for rank, (server, env) in enumerate(zip(self._servers, envs, strict=True)):
            self.hash_seeds.append(server.hash_seed if self.forked else environment.hash_seed(env))
            if not self.forked:
                env["PYTHONHASHSEED"] = self.hash_seeds[rank]
            server.job_mark = f"TORCHELASTIC_RUN_ID={run_id}"
            assignment = Assignment(job.target, rank, job.nproc, str(folder.ledgers))
            with self._streams(rank) as streams:
                protocol.send(
                    server.channel,
                    protocol.StartRank(assignment, env, str(job.cwd), not self.forked),
                    streams,
                )
        self._output.start()
        for rank, server in enumerate(self._servers):
            while not isinstance(answer := server.receive(), protocol.Started):
                pass
            self.pids[rank] = answer.pid

    def wait(self, seconds: float) -> None:
        """Sleep until a rank exits, or for that long."""
        for server in pool.readable(self._servers, seconds):
            server.receive()
        self._note_exits()
        if self._servers and self._servers[-1].exits.get(self._store) == 1:
            raise HangproofError(f"cannot host the job's store{self._servers[-1].last_words()}")

    def close(self) -> None:
        """Leave no process."""
        for rank in self.pids.keys() - self.exit_codes.keys() if self._servers else ():
            processes.send(self.pids[rank], signal.SIGSTOP)  # or the last to be killed reports its lost peers
        try:
            self.survivors = pool.sweep_and_release(self._servers, self._note_exits)
        finally:
            self._servers = []
            self._output.finish()
            self._lease.give_back()

    def _note_exits(self) -> None:
        for rank, server in enumerate(self._servers):
            if self.pids.get(rank) in server.exits:
                self.exit_codes[rank] = server.exits[self.pids[rank]]

    def _warm_up(self, modules: tuple[str, ...], envs: list[dict[str, str]], signals: Sequence[int]) -> bool:
        for env in envs:
            self._servers.append(pool.acquire(self._job.python, modules, env, str(self._job.cwd)))
        if not pool.wait_until_ready(self._servers, signals):
            return False
        imported = self._servers[0].ready.modules if self._servers[0].ready else frozenset()
        shadowed = any(
            modules_in(folder) & imported - {"hangproof"} for folder in targets.search_path(self._job)
        )
        can_fork = all(server.ready and server.ready.can_fork for server in self._servers)
        self.forked = bool(modules) and can_fork and not shadowed
        return True

    @contextlib.contextmanager
    def _streams(self, rank: int) -> Iterator[list[int]]:
        streams = [own_stream(0)]
        try:
            for name in ("stdout", "stderr"):
                streams.append(self._output.open(rank, name, self._folder.output(rank, name)))
            yield streams
        finally:
            for fd in streams:
                os.close(fd)


def own_stream(number: int) -> int:
    """A copy of our stdin, stdout or stderr."""
    try:
        if os.get_inheritable(number):  # if it was closed, its number has gone to one of our own files
            return os.dup(number)
    except OSError:
        pass
    return os.open(os.devnull, os.O_RDWR)
