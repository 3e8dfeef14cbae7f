"""Have every rank below this pytest announce itself to a supervisor, and put requests to that."""

from __future__ import annotations

import contextlib
import os
import sys
import tempfile
from json import dumps
from pickle import loads
from typing import Any

from hangproof.launch.board import Board
from hangproof.model.suite import Awaits, Judgement, News, Settings
from hangproof.plugin.watch import environment
from hangproof.rank import variables, watched
from hangproof.rank.startup import ledger_files, monitored
from hangproof.rank.state import state

_NO_NEWS = News([], [])


class Connection:
    """The variables are set once, as suites check that no test has changed the environment."""

    def __init__(self, settings: Settings) -> None:
        self.pid, self.is_busy = os.getpid(), False
        self.kept: set[str] = set()  # the run folders that reports point to
        name = f"{monitored.SUITE_PREFIX}{self.pid}-{os.urandom(8).hex()}"
        folder = os.path.abspath(tempfile.gettempdir())
        self.board, self._link = Board.create(name, settings), os.path.join(folder, name)
        self._address = monitored.address_of(self._link)
        path = [entry for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]
        added = {
            variables.MONITOR: folder,
            variables.MONITORED: f"{self.pid}:{self._link}",
            variables.SUITE: sys.executable,
            "PYTHONPATH": os.pathsep.join(dict.fromkeys([watched.HOOK_FOLDER, *path])),
        }
        self._env_before = {name: os.environ.get(name) for name in (*added, variables.WATCH)}
        os.environ.pop(variables.WATCH, None)
        os.environ.update(added)
        environment.pass_on(added)
        # An xdist worker has been attached as it started, to its controller's supervisor.
        self._link_before, state.watch_folder = state.watch_folder, ""
        watched.begin()

    def news(self) -> News:
        news: News = self._ask("news") or _NO_NEWS
        return news

    def answer(self, answers: dict[int, Awaits]) -> None:
        """Each is for a job, by the pid of its first rank."""
        self._ask("answer", list(answers.items()))

    def judge(self, has_failed: bool) -> tuple[News, list[Judgement] | None]:
        """The verdicts that have not been fetched. None if a job is doomed, and needs an answer first."""
        found: tuple[News, list[Judgement] | None] = self._ask("judge", has_failed) or (_NO_NEWS, [])
        return found

    def interrupt(self) -> None:
        self._ask("interrupt")

    def warnings(self) -> str:
        """What the supervisor has printed."""
        with contextlib.suppress(OSError), open(os.path.join(self._link, monitored.SUITE_LOG)) as log:
            return log.read().strip()
        return ""

    def leave_job(self) -> None:
        """If pytest has been a rank of a job that is over, stop recording it."""
        if state.join_stage[0] == self.pid and not self.board.has_jobs:
            ledger_files.close_ledger()
            state.join_stage = (0, "")

    def close(self) -> None:
        if self.board.has_supervisor:
            self._ask("close", sorted(self.kept))
        self.leave_job()
        state.watch_folder = self._link_before or self._link
        for name, value in self._env_before.items():
            os.environ.pop(name, None)
            os.environ.update({} if value is None else {name: value})
        environment.pass_on({})
        self.board.close()

    def _ask(self, *request: object) -> Any:
        """None if the supervisor has gone. The next rank starts another."""
        self.is_busy = True
        try:
            return loads(monitored.ask(self._address, dumps(request) + "\n"))
        except (OSError, EOFError):
            self.board.has_jobs = False
            return None
        finally:
            self.is_busy = False
