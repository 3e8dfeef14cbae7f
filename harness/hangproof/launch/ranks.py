"""Start a job's ranks as torchrun would, each from a fork server of its own."""

from __future__ import annotations

import contextlib
import os
import socket
import uuid
from collections.abc import Sequence
from dataclasses import replace

from hangproof.launch import devices, environment, pool, targets
from hangproof.launch.launcher import Launcher
from hangproof.model.errors import HangproofError, UsageError
from hangproof.model.job import Command, Job
from hangproof.rank.forkserver import protocol
from hangproof.rank.startup.main import Assignment, modules_in
from hangproof.runs.folder import RunFolder


def check(job: Job) -> None:
    """Refuse a target that is missing or does not parse, and ranks that this machine cannot run."""
    assert job.nproc
    targets.check(job)
    if job.backend == "nccl" and (shortfall := devices.shortfall(job.nproc, "nccl", job.env, job.python)):
        raise UsageError(f"{shortfall}; gloo runs on CPU")
    environment.hash_seed(environment.for_rank(job, job.nproc - 1, 0, "", ""))


class RankLauncher(Launcher):
    def __init__(self, job: Job, folder: RunFolder, echo: bool | None, reused: bool) -> None:
        """`reused` says that this process will run more jobs."""
        super().__init__(job, folder, echo)
        self.start_method = "spawn"
        self._reused = reused
        self._store_pid = 0

    def start(self, signals: Sequence[int]) -> None:
        # A lone `hangproof run` has the GPUs that its caller gave it, as torchrun would.
        if not self._lease.take(self._job.gpus_to_reserve if self._reused else 0, self._job.env, signals):
            return
        job, folder = replace(self._job, env={**self._job.env, **self._lease.env}), self._folder
        assert job.nproc
        with socket.create_server((environment.LOOPBACK, 0), backlog=1024) as listener:
            port, run_id = listener.getsockname()[1], str(uuid.uuid4())
            envs = [
                environment.for_rank(job, rank, port, run_id, str(folder.path / f"rank-{rank}.error.json"))
                for rank in range(job.nproc)
            ]
            modules = targets.modules_to_preload(job, self._reused)
            for env in envs:
                self._servers.append(pool.acquire(job.python, modules, env, str(job.cwd), job.target))
            if not pool.wait_until_ready(self._servers, signals, job.target):
                return
            self._start_ranks(job, envs, run_id, forks=bool(modules) and self._can_fork())
            # Last, as the ranks have much to do before they need it. The port keeps an early one waiting.
            self._servers[-1].ask(protocol.StartStore(), [listener.fileno()])
        self._output.start()
        for rank, server in enumerate(self._servers):
            self.pids[rank] = server.wait_for_start()
        self._store_pid = self._servers[-1].wait_for_start()

    def wait(self, seconds: float) -> None:
        super().wait(seconds)
        if self._servers and self._servers[-1].exits.get(self._store_pid) == 1:
            raise HangproofError(f"cannot host the job's store{self._servers[-1].last_output()}")

    def send(self, number: int, to_group: bool) -> None:
        for pid in self._live_pids():
            with contextlib.suppress(OSError):
                (os.killpg if to_group else os.kill)(pid, number)

    def _start_ranks(self, job: Job, envs: Sequence[dict[str, str]], run_id: str, forks: bool) -> None:
        assert not isinstance(job.target, Command)
        namespace, self.start_method = self._new_namespace(), "fork" if forks else "spawn"
        for rank, (server, env) in enumerate(zip(self._servers, envs, strict=True)):
            self.hash_seeds.append(server.hash_seed if forks else environment.hash_seed(env))
            if not forks:
                env["PYTHONHASHSEED"] = self.hash_seeds[rank]
            server.job_mark = f"TORCHELASTIC_RUN_ID={run_id}"
            assignment = Assignment(targets.for_rank(job.target), rank, len(envs), str(self._folder.ledgers))
            with self._streams(rank) as streams:
                server.ask(protocol.StartRank(assignment, env, str(job.cwd), not forks, namespace), streams)

    def _note_exits(self) -> None:
        for rank, server in enumerate(self._servers):
            if self.pids.get(rank) in server.exits:
                self.exit_codes[rank] = server.exits[self.pids[rank]]

    def _live_pids(self) -> list[int]:
        return [pid for rank, pid in self.pids.items() if rank not in self.exit_codes]

    def _can_fork(self) -> bool:
        """Not if the servers have started CUDA, or imported a module that the job has its own copy of."""
        imported = self._servers[0].ready.modules - {"hangproof"} if self._servers[0].ready else set()
        is_shadowed = any(modules_in(folder) & imported for folder in targets.search_path(self._job))
        return all(server.can_fork for server in self._servers) and not is_shadowed
