"""The state of this node's rank processes: whether they live, how they ended, and their latest stacks."""

from __future__ import annotations

import signal

from hangproof.launch.launcher import Launcher
from hangproof.ledger import exits
from hangproof.ledger.writer import note_abort
from hangproof.model.ending import Ending
from hangproof.model.history import ThreadCheck, ThreadStack
from hangproof.runs.folder import RunFolder
from hangproof.runs.identity import RankIdentity
from hangproof.runs.node import ProcessStatus
from hangproof.supervise import stacks
from hangproof.supervise.inspector import Inspector


class LocalRanks:
    def __init__(self, folder: RunFolder, launcher: Launcher, inspector: Inspector) -> None:
        self._ledgers, self._launcher, self._inspector = str(folder.ledgers), launcher, inspector
        self._statuses: dict[str, ProcessStatus] = {}  # by stem, as are the two below
        self._started: dict[str, int] = {}
        self._progress_at_stacks: dict[str, int] = {}

    def is_here(self, rank: RankIdentity) -> bool:
        """srun may start a rank on a machine where nothing watches it."""
        return bool(self._launcher.pids) or rank.host == exits.host()

    def is_alive(self, rank: RankIdentity) -> bool:
        if self._launcher.pids:
            return rank.rank not in self._launcher.exit_codes
        life = self._inspector.life_of(rank.pid)
        is_the_same = life is not None and self._started.setdefault(rank.stem, life.started) == life.started
        return life is not None and is_the_same and life.exit_code is None

    def status(self, rank: RankIdentity, progress: int | None = None) -> ProcessStatus:
        """Look at the process now. `progress` is that of its history."""
        if not self.is_here(rank):
            has_ended = self._launcher.status is not None
            return ProcessStatus(gone=has_ended, exit_code=0 if has_ended else None)
        before = self._statuses.get(rank.stem, ProcessStatus())
        if before.gone or not self.is_alive(rank):
            status = self._after_exit(rank, before, progress)
        else:
            status = before._replace(stopped_at=self._launcher_notes(rank)[1])
        self._statuses[rank.stem] = status
        return status

    def set_stacks(self, rank: RankIdentity, threads: list[ThreadStack], progress: int) -> None:
        status = self._statuses.get(rank.stem, ProcessStatus())
        if not status.gone:
            self._statuses[rank.stem] = status._replace(stacks=tuple(threads))
            self._progress_at_stacks[rank.stem] = progress

    def set_thread_check(self, rank: RankIdentity, check: ThreadCheck | None) -> None:
        self._statuses[rank.stem] = self._statuses.get(rank.stem, ProcessStatus())._replace(
            thread_check=check
        )

    def note_ending(self, rank: RankIdentity, ending: Ending) -> None:
        """Say that we are about to kill the rank, so that it is judged as it stands now."""
        exits.add(self._ledgers, rank.pid, exits.STOPPED)
        self._statuses[rank.stem] = self._statuses.get(rank.stem, ProcessStatus())._replace(ended_for=ending)

    def forget(self, rank: RankIdentity) -> None:
        for known in (self._statuses, self._started, self._progress_at_stacks):
            known.pop(rank.stem, None)

    def _after_exit(self, rank: RankIdentity, before: ProcessStatus, progress: int | None) -> ProcessStatus:
        launcher = self._launcher
        life = None if before.gone or launcher.pids else self._inspector.life_of(rank.pid)
        # Read each time, as the job's launcher may be slower than we are.
        noted, stopped_at = self._launcher_notes(rank)
        codes = (
            launcher.exit_codes.get(rank.rank),
            life.exit_code if life else None,
            launcher.status if rank.pid == launcher.command_pid else None,
            noted,
            before.exit_code,
        )
        code = next((code for code in codes if code is not None), None)
        threads = before.stacks if before.gone else tuple(stacks.at_fatal_signal(rank.stem))
        if not threads and stopped_at and self._progress_at_stacks.get(rank.stem) == progress:
            threads = before.stacks  # those of a stall, which torch's watchdog and the launcher have ended
        if not before.gone and (code == -signal.SIGABRT or stacks.was_aborted(rank.stem)):
            note_abort(rank.stem)
        return before._replace(gone=True, exit_code=code, stopped_at=stopped_at, stacks=threads)

    def _launcher_notes(self, rank: RankIdentity) -> tuple[int | None, float]:
        """The exit status that another launcher saw, and when it told the rank to stop."""
        return (None, 0.0) if self._launcher.pids else exits.read(self._ledgers, rank.pid)
