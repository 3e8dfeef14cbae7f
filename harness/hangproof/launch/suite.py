"""The ranks of one job that a test suite has started. Each has announced itself, and they are killed if they hang."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Collection, Iterable, Sequence

import psutil

from hangproof.launch import processes
from hangproof.launch.launcher import Launcher
from hangproof.model.job import Job
from hangproof.model.suite import Processes, Step
from hangproof.rank.variables import WATCH
from hangproof.runs.folder import RunFolder

# pytest keeps these for all its tests, whichever happened to start them.
_SHARED = ("multiprocessing.forkserver", "multiprocessing.resource_tracker", "torch_shm_manager")
_FOR_THE_KILL = 5.0  # seconds


class SuiteRanks(Launcher):
    """pytest itself may be one of them. It is never killed, and does not keep the job alive."""

    knows_status = False

    def __init__(self, job: Job, folder: RunFolder, pytest_pid: int, end: Callable[[], None]) -> None:
        """`end` is called when the ranks have hung."""
        super().__init__(job, folder, echo=None)
        self.pytest_pid = self.root_pid = pytest_pid
        self.joined_in = Step()  # when the latest process announced itself
        self.wake = threading.Event()
        self._end = end
        self._numbers: set[int] = set()
        self._world_size = 0
        # The start of each process, by its pid. Another thread reads these, so they are replaced and not changed.
        self._ranks: dict[int, int] = {}
        self._launchers: dict[int, int] = {}

    def add(self, pid: int, rank: int, world_size: int, step: Step) -> None:
        if pid == self.pytest_pid:
            self.root_pid = 0
        elif self.has(pid):
            return
        self.joined_in, self._world_size = step, world_size or self._world_size
        self._numbers.add(rank)
        self._ranks = self._ranks | {pid: 0} | _starts([pid])
        above = [parent.pid for parent in psutil.Process(pid).parents()]
        if self.pytest_pid in above:
            self._launchers = self._launchers | _starts(above[: above.index(self.pytest_pid)])

    def has(self, pid: int) -> bool:
        return pid != self.pytest_pid and pid in self._ranks and bool(_living({pid: self._ranks[pid]}))

    def lacks(self, rank: int, world_size: int) -> bool:
        """Whether it could be a rank of this job that is late. A size of 0 is not known."""
        fits = not self._world_size or (world_size in (0, self._world_size) and rank < self._world_size)
        return fits and rank not in self._numbers

    def living(self) -> list[int]:
        return [pid for pid in _living(self._ranks) if pid != self.pytest_pid]

    def processes(self) -> Processes:
        began = min((tick for pid, tick in self._ranks.items() if pid != self.pytest_pid), default=0)
        return Processes(tuple(self._ranks), tuple(self._launchers), began)

    def family(self) -> set[int]:
        """The living ranks and their launchers."""
        return {*self.living(), *_living(self._launchers)}

    def doomed(self, since: int | None, spared: Collection[int]) -> list[int]:
        """What goes with the ranks: their launchers, the children of both, and all that pytest has started `since`.

        `spared` are the ranks and launchers of other jobs.
        """
        own = self.family()
        if since is not None:
            started = _starts(processes.descendants(self.pytest_pid))
            own |= {pid for pid, tick in started.items() if tick >= since}
        heads = {pid for pid in own if pid not in spared and not _is_shared(pid)}
        below = {child for pid in heads for child in processes.descendants(pid)}
        others = {child for pid in spared if not _is_shared(pid) for child in processes.descendants(pid)}
        return list({*self.living(), *((heads | below) - others - set(spared))})

    def kill_and_wait(self, pids: Sequence[int]) -> None:
        self.kill(pids)
        deadline = time.monotonic() + _FOR_THE_KILL
        while (left := list(filter(processes.is_alive, pids))) and time.monotonic() < deadline:
            time.sleep(0.005)
        self.survivors = left

    def start(self, signals: Sequence[int]) -> None:
        self.start_method = "pytest"

    def wait(self, seconds: float) -> None:
        self.wake.wait(seconds)
        self.wake.clear()

    def wind_down(self, ranks: Sequence[int]) -> None:
        self._end()

    def send(self, number: int, to_group: bool) -> None:
        """The suite's processes get the terminal's signals themselves."""

    def _note_exits(self) -> None:
        """The ranks are not our children."""

    def _live_pids(self) -> Iterable[int]:
        return ()


def _starts(pids: Iterable[int]) -> dict[int, int]:
    return {pid: life.started for pid in pids if (life := processes.life_of(pid))}


def _living(starts: dict[int, int]) -> list[int]:
    return [pid for pid, started in starts.items() if processes.life_of(pid) == (started, None)]


def _is_shared(pid: int) -> bool:
    """What a fork server has forked has the same command line."""
    if processes.environment_of(pid).get(WATCH) == "":  # one of our own, for `hangproof.run`
        return True
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(pid)
        words, parent = process.cmdline(), process.parent()
        return any(name in " ".join(words) for name in _SHARED) and not (parent and parent.cmdline() == words)
    return False
