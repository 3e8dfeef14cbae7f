"""The ranks of a job under HANGPROOF_MONITOR. They announce themselves, and we start, signal and end nothing."""

from __future__ import annotations

import contextlib
import os
import select
import socket
import threading
import time
from collections.abc import Iterable, Sequence

import psutil

from hangproof.launch import processes
from hangproof.launch.launcher import Launcher
from hangproof.model.job import Job
from hangproof.rank.startup.monitored import peer_of
from hangproof.runs.folder import RunFolder

_POLL_SECONDS = 0.05
_FOR_THE_FIRST_RANK = 10.0  # seconds. It has started us, but may have been killed since


class MonitoredRanks(Launcher):
    """`status` becomes 0 when the last rank has gone, and from then on a new rank needs a new supervisor."""

    knows_status = False

    def __init__(self, job: Job, folder: RunFolder, listener: socket.socket) -> None:
        super().__init__(job, folder, echo=None)
        self._listener = listener
        self._started: dict[int, int | None] = {}  # by pid
        self._ancestors: set[int] = set()  # under srun, torchrun has a rank's variables too

    def start(self, signals: Sequence[int]) -> None:
        self.start_method = "monitor"
        # In a thread, as a rank waits for the answer, and the supervisor may be busy for seconds.
        threading.Thread(target=self._serve, daemon=True).start()

    def send(self, number: int, to_group: bool) -> None:
        """Whoever signals us, as a scheduler does, signals the job too."""

    def _note_exits(self) -> None:
        """The ranks are not our children."""

    def _live_pids(self) -> Iterable[int]:
        return ()

    def _serve(self) -> None:
        deadline = time.monotonic() + _FOR_THE_FIRST_RANK
        try:
            while self._has_ranks() if self._started else time.monotonic() < deadline:
                if select.select([self._listener], [], [], _POLL_SECONDS)[0]:
                    with contextlib.suppress(OSError, psutil.Error), self._listener.accept()[0] as connection:
                        self._answer(connection)
        finally:
            self._listener.close()
            self.status = 0

    def _answer(self, connection: socket.socket) -> None:
        pid = peer_of(connection)
        life = processes.life_of(pid)
        self._started[pid] = life and life.started
        self._ancestors.update(parent.pid for parent in psutil.Process(pid).parents())
        connection.sendall(os.fsencode(self._folder.ledgers))

    def _has_ranks(self) -> bool:
        ranks = (pid for pid in reversed(self._started) if pid not in self._ancestors)
        return any(processes.life_of(pid) == (self._started[pid], None) for pid in ranks)
