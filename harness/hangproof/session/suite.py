"""Supervise every job that one pytest process starts under `--hangproof-watch`.

The first rank starts this, and it stays until pytest ends. Each job has a run folder and a thread of its own, so
that a hang leaves other ranks alone. Ranks and pytest reach it on one socket, with a line of JSON for each request.
plugin/watch is the other end.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import pickle
import select
import shutil
import socket
import threading
import time
import traceback
from collections.abc import Collection
from pathlib import Path
from typing import Any

import psutil

from hangproof.launch import processes
from hangproof.launch.board import SIGNAL, Board
from hangproof.launch.suite import SuiteRanks
from hangproof.ledger import exits
from hangproof.model.job import Command, Job, Limits
from hangproof.model.suite import Awaits, Judgement, News, Step
from hangproof.rank.forkserver.processes import send
from hangproof.rank.startup.monitored import peer_of
from hangproof.runs.folder import RunFolder
from hangproof.session import live, pages
from hangproof.session.result import Result
from hangproof.supervise.suite import SuiteSupervisor

# In seconds:
_GRACE = 2.0  # a test may be about to end the ranks itself
_TICK = 1.0
_FOR_AN_ANSWER = 3.0  # pytest gives none while it is in C++
_FOR_POOLS = 0.5  # to stop their own workers
_FOR_EXITS = 0.5
_FOR_A_VERDICT = 30.0


class WatchedJob:
    """The ranks that belong together, and the thread that follows them."""

    def __init__(self, server: SuiteServer, step: Step) -> None:
        self.pid, self._server = server.pytest_pid, server
        settings = server.board.settings
        job = Job(
            Command(("pytest", step.nodeid) if step.nodeid else ("pytest",)),
            nproc=None,
            limits=Limits(None, settings.stall),
            env={"PYTEST_CURRENT_TEST": f"{step.nodeid} (call)"},
            cwd=Path(settings.cwd),
            grace=_GRACE,
        )
        self.folder = RunFolder.create(None, Path(settings.home))
        self.ranks = SuiteRanks(job, self.folder, self.pid, self._end)
        self.thread = threading.Thread(target=self._follow, args=(job,), daemon=True)
        self.is_doomed = self.is_known_to_be_doomed = self.is_in_doubt = False
        self.answer: Awaits = "nothing"
        self.is_answered, self.has_looked = threading.Event(), threading.Event()
        self.has_looked.set()
        self.active_in = step

    def step(self) -> Step:
        return self._server.board.step

    def has_joined_in(self, step: Step) -> bool:
        return self.ranks.joined_in.number == step.number

    def other_ranks(self) -> list[int]:
        return [pid for other in self._others() for pid in other.living()]

    def is_interrupted(self) -> bool:
        return self._server.is_interrupted

    def has_failed(self) -> bool:
        return self._server.has_failed

    def is_waiting_for_a_look(self) -> bool:
        if is_waiting := not self.has_looked.is_set():
            self.ranks.wake.set()
        return is_waiting

    def looked(self, active_in: Step, is_asked: bool) -> None:
        self.active_in = active_in
        if is_asked and self.ranks.status is None:
            self.has_looked.set()

    def awaits(self) -> Awaits:
        self._forget_answer()
        self.is_in_doubt = True
        if self.has_looked.is_set():  # or else it waits for us
            self._ask_pytest()
        self.is_in_doubt = False
        return self.answer

    def settle(self) -> None:
        """Wait until the ranks have been looked at once more, and if they are over, judged."""
        if self.ranks.status is None:
            self.has_looked.clear()
            if self.is_in_doubt:
                self.is_answered.set()
            self.ranks.wake.set()
            self.has_looked.wait(_FOR_A_VERDICT)
        deadline = time.monotonic() + _FOR_A_VERDICT
        while self.ranks.status is not None and self.thread.is_alive() and time.monotonic() < deadline:
            if self.is_doomed and not self.is_answered.is_set():
                return
            self.thread.join(0.01)

    def _others(self) -> list[SuiteRanks]:
        return [job.ranks for job in self._server.jobs if job is not self]

    def _forget_answer(self) -> None:
        self.answer = "nothing"
        self.is_answered.clear()

    def _ask_pytest(self) -> None:
        send(self.pid, SIGNAL)
        self.is_answered.wait(_FOR_POOLS if self.pid in self.ranks.processes().ranks else _FOR_AN_ANSWER)
        if self.is_doomed and self.is_known_to_be_doomed:  # it is looking through its objects
            self.is_answered.wait(_FOR_A_VERDICT)
        self.is_answered.set()

    def _end(self) -> None:
        """Kill the ranks, once pytest has seen who holds them."""
        step, ranks = self.step(), self.ranks
        ranks.status = 0
        is_this_tests = bool(step.nodeid) and ranks.joined_in.test == step.test
        spared = {pid for other in self._others() for pid in other.family()}
        doomed = ranks.doomed(ranks.joined_in.began if is_this_tests else None, spared)
        self._forget_answer()
        self.is_doomed = True
        self.has_looked.set()
        self._ask_pytest()
        # That answer says that pytest is terminating a pool of theirs.
        deadline = time.monotonic() + (_FOR_POOLS if self.answer == "the job" else 0.0)
        while ranks.living() and time.monotonic() < deadline:
            time.sleep(0.01)
        ranks.kill_and_wait(doomed)

    def _follow(self, job: Job) -> None:
        supervisor = functools.partial(SuiteSupervisor, self)
        try:
            session = live.Session(
                job, self.folder, self.ranks, when_written=self._tell, supervisor=supervisor
            )
            session.run(self._server.signals)
        except Exception:
            live.warn(f"an internal error has stopped the watching of one job\n{traceback.format_exc()}")
        finally:
            self.ranks.status = 0
            self.has_looked.set()

    def _tell(self, result: Result) -> None:
        verdict, step = result.verdict, self.active_in
        self._server.judgements.append(
            Judgement(
                verdict, step.test, step.nodeid, self.is_doomed, not result.left_running, pages.is_requested()
            )
        )


class SuiteServer:
    def __init__(self, listener: socket.socket, pytest_pid: int, board: Board, link: Path) -> None:
        """`link` is the folder in which launchers look for their ranks' exit files."""
        self.pytest_pid, self.board = pytest_pid, board
        self.jobs: list[WatchedJob] = []
        self.judgements: list[Judgement] = []
        self.signals: list[int] = []
        self.is_interrupted = self.has_failed = False
        self._listener, self._link = listener, link
        self._is_closed = False

    def serve(self) -> None:
        """Until pytest ends."""
        self.board.has_supervisor = True
        life, ticked_at = processes.life_of(self.pytest_pid), time.monotonic()
        while not self._is_closed and life and processes.life_of(self.pytest_pid) == life:
            if select.select([self._listener], [], [], 0.1)[0]:
                with (
                    contextlib.suppress(OSError, ValueError, psutil.Error),
                    self._listener.accept()[0] as peer,
                ):
                    self._answer(peer)
            self._end_finished_jobs(before=self.board.step)
            if time.monotonic() >= ticked_at + _TICK:
                ticked_at = time.monotonic()
                if self.board.wants_ticks or any(job.is_doomed for job in self.jobs):
                    send(self.pytest_pid, SIGNAL)
        if not self._is_closed:  # pytest has been killed, and so cannot end the ranks that it started
            for job in self.jobs:
                job.ranks.kill(job.ranks.doomed(None, ()))
            self._close()

    def _answer(self, peer: socket.socket) -> None:
        pid = peer_of(peer)
        peer.settimeout(_FOR_AN_ANSWER)
        with peer.makefile("rb") as lines:
            request, *arguments = json.loads(lines.readline())
        if request == "register":
            return peer.sendall(os.fsencode(self._register(pid, *arguments)))
        handlers: dict[str, Any] = {
            "news": self._news,
            "answer": self._take_answers,
            "judge": self._judge,
            "interrupt": self._interrupt,
            "close": self._close,
        }
        return peer.sendall(pickle.dumps(handlers[request](*arguments)))

    def _register(self, pid: int, rank: int, world_size: int) -> Path:
        step = self.board.step
        running = [job for job in reversed(self.jobs) if job.ranks.status is None]
        fitting = (
            *(job for job in running if job.ranks.has(pid)),
            *(job for job in running if job.has_joined_in(step)),
            *(job for job in running if job.ranks.lacks(rank, world_size)),
        )
        job = fitting[0] if fitting else WatchedJob(self, step)
        job.ranks.add(pid, rank, world_size, step)
        if not fitting:
            self.jobs, self.board.has_jobs = [*self.jobs, job], True
            job.thread.start()
        note = Path(exits.path(str(self._link), pid))
        note.unlink(missing_ok=True)
        note.symlink_to(exits.path(str(job.folder.ledgers), pid))
        return job.folder.ledgers

    def _end_finished_jobs(self, before: Step | None) -> None:
        """A job outlasts its ranks until the step is over: more may come, or pytest may wait for the dead."""
        for job in self.jobs:
            is_current = before is not None and job.active_in.number == before.number
            is_current = is_current or (before is not None and job.has_joined_in(before))
            if job.ranks.status is None and not is_current and not job.ranks.living():
                job.ranks.status = 0
                job.ranks.wake.set()

    def _news(self) -> News:
        return News(
            doomed=[job.ranks.processes() for job in self.jobs if job.is_doomed],
            in_doubt=[job.ranks.processes() for job in self.jobs if job.is_in_doubt],
        )

    def _take_answers(self, answers: list[tuple[int, Awaits]]) -> None:
        """Each has the pid of a job's first rank."""
        for job in self.jobs:
            for pid, answer in answers:
                if pid == job.ranks.processes().ranks[0]:
                    job.answer = answer
                    job.is_answered.set()

    def _judge(self, has_failed: bool) -> tuple[News, list[Judgement] | None]:
        """All that there is to say by now. The ranks of a test that has failed may be on their way out."""
        deadline, test = time.monotonic() + _FOR_EXITS * has_failed, self.board.step.test
        own = [job for job in self.jobs if job.ranks.joined_in.test == test and not job.is_doomed]
        while time.monotonic() < deadline and any(job.ranks.living() for job in own):
            time.sleep(0.01)
        self.has_failed = has_failed
        self._end_finished_jobs(before=None)
        for job in self.jobs:
            job.settle()
        self.has_failed = False
        if any(job.is_doomed and not job.is_answered.is_set() for job in self.jobs):
            for job in self.jobs:
                job.is_known_to_be_doomed = job.is_doomed
            return self._news(), None
        news, self.jobs = self._news(), [job for job in self.jobs if job.thread.is_alive()]
        judgements, self.judgements = self.judgements, []
        self.board.has_jobs = bool(self.jobs)
        return news, judgements

    def _interrupt(self) -> None:
        self.is_interrupted = True

    def _close(self, kept: Collection[str] = ()) -> None:
        """The runs that pytest has not been told of are of no use to anybody."""
        self._is_closed = True
        unused = [Path(judgement.verdict.run_dir) for judgement in self.judgements if judgement.is_final]
        unused += [
            job.folder.path for job in self.jobs if job.thread.is_alive() and str(job.folder.path) not in kept
        ]
        for folder in (*unused, self._link):
            with contextlib.suppress(OSError):  # renamed, as a thread may be writing to it
                shutil.rmtree(folder.rename(folder.with_name(f".{folder.name}.{os.getpid()}")))
