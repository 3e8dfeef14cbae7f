"""Keep a picture of a watched job up to date: this node's ranks, and those that other nodes tell of."""

from __future__ import annotations

import contextlib
import os
import signal
import time
from collections.abc import Hashable

from hangproof.judge import attempts
from hangproof.judge.referee import Referee
from hangproof.launch import processes
from hangproof.launch.command import Command
from hangproof.ledger import exits
from hangproof.ledger.writer import note_abort
from hangproof.model.diagnosis import Ending
from hangproof.model.frames import innermost_user_frame
from hangproof.runs import metadata
from hangproof.runs.attempt import Attempt
from hangproof.runs.folder import RunFolder
from hangproof.runs.identity import Seat
from hangproof.runs.index import Census
from hangproof.runs.node import Fate, NodeState
from hangproof.supervise import inspection, pauses, peers

_EXCHANGE_SECONDS = 0.1
_ALONE_SECONDS = 1.0  # between saves, when no other node is known
_KEPT_ATTEMPTS = 8
_OUTSIDE = ""  # stands for the processes that are no ranks


class Lookout:
    def __init__(self, command: Command, folder: RunFolder) -> None:
        self.census, self.state = Census(), NodeState()
        self.census.nodes[str(folder.path)] = self.state
        self.peers = peers.Peers(folder, self.census)
        self._command, self._folder = command, folder
        self._fates: dict[str, Fate] = {}  # by stem
        self._started: dict[str, int] = {}  # tells a process from a later one with its pid
        self._looked_at: dict[str, int] = {}  # each rank's progress when its stacks were taken
        self._referees: dict[Attempt, Referee] = {}
        self._activity = inspection.Activity()
        self._exchanged = 0.0
        self._frozen = False

    @property
    def referees(self) -> list[Referee]:
        """One for each attempt that this node took part in, oldest first."""
        return list(self._referees.values())

    @property
    def current(self) -> Attempt | None:
        running = [attempt for attempt in self._referees if attempts.is_running(attempt.history)]
        # A rank may keep a helper with a group of its own, such as an inference server, idle beside it.
        waiting = [attempt for attempt in running if any(attempt.history.open_waits())]
        return next(reversed(waiting or running or self._referees), None)

    def living(self) -> dict[str, int]:
        """The pid of each of this node's running ranks, by stem."""
        return {
            seat.stem: seat.pid
            for attempt in self._referees
            for rank, seat in attempt.seating.items()
            if self._is_here(seat) and not attempt.history.ranks[rank].gone
        }

    def spans_nodes(self) -> bool:
        attempt = self.current
        return attempt is not None and sum(map(self._is_own, attempt.seating.values())) < len(
            attempt.history.ranks
        )

    def refresh(self, now: float) -> None:
        if not self._frozen:
            self.census.discover(self._folder, lambda seat: self._fate(seat).gone)
        exchange = self.spans_nodes() and now - self._exchanged >= _EXCHANGE_SECONDS
        if exchange:
            current = self.current
            self.peers.refresh(self.state, searching=bool(current and current.history.absent), now=now)
        own = [a for a in self.census.attempts if any(map(self._is_own, a.seating.values()))]
        self._referees = {attempt: self._referees.get(attempt) or Referee(attempt.history) for attempt in own}
        for attempt in own:
            attempt.read(self._fate)
        if not self.state.ending:
            if any(peer.looks > self.state.looks for peer in self.peers.states.values()):
                self.take_stacks(children=True)
            elif exchange or now - self._exchanged >= _ALONE_SECONDS:
                self.save()
            self._forget_old_attempts()
        self._exchanged = now if exchange or now - self._exchanged >= _ALONE_SECONDS else self._exchanged

    def busy_ranks(self, now: float) -> set[int]:
        """Of the current attempt. -1 stands for the other processes, while one may yet become a rank."""
        attempt, pids = self.current, self.living()
        busy = self._activity.busy({**pids, _OUTSIDE: self._command.guardian}, now)
        ranks = {seat.stem: rank for rank, seat in attempt.seating.items()} if attempt else {}
        logs = attempt.history.ranks.values() if attempt else ()
        gathering = any(log.absent for log in logs) and not any(log.formed for log in logs)
        return {ranks.get(stem, -1) for stem in busy if stem != _OUTSIDE or gathering or not pids}

    def is_paused(self, ask_stacks: bool) -> bool:
        attempt = self.current
        paused = attempt is not None and pauses.is_paused(attempt.history, self.living().values(), ask_stacks)
        if ask_stacks:
            self.busy_ranks(time.monotonic())  # writing a stack is I/O, and must not count as progress
        return paused

    def sample(self, ranks: set[int]) -> Hashable:
        seating, living = self.current.seating if self.current else {}, self.living()
        pids = {
            rank: living[seat.stem] for rank, seat in seating.items() if rank in ranks and seat.stem in living
        }
        return tuple(map(tuple, inspection.take_stacks(pids, children=False).values()))

    def take_stacks(self, children: bool, ending: Ending | None = None) -> None:
        """With an ending, this node's part of the picture stays as it is from then on."""
        attempt = self.current
        ranks = {seat.stem for seat in attempt.seating.values()} if attempt else set()
        pids = {stem: pid for stem, pid in self.living().items() if stem in ranks or not children}
        taken = inspection.take_stacks({**pids, _OUTSIDE: self._command.guardian}, children, mute=_OUTSIDE)
        self.busy_ranks(time.monotonic())  # writing a stack is I/O, and must not count as progress
        self.state.bystanders = [stack for stack, _ in taken.pop(_OUTSIDE) if innermost_user_frame(stack)]
        for stem, fate in self._fates.items():
            if not fate.gone:
                self._fates[stem] = fate._replace(stacks=tuple(taken.get(stem, ())))
        for attempt in self._referees:
            attempt.read(self._fate)
        self._looked_at = self._progress()
        self.state.looks = max([self.state.looks + 1, *(peer.looks for peer in self.peers.states.values())])
        if ending:
            self._keep_sources()
        self.state.ending = ending
        self.save()
        self._frozen = ending is not None

    def thaw(self) -> None:
        """Follow the ranks again, as they are stopped. The stored picture stays."""
        self._frozen = False

    def save(self) -> None:
        state = self.state
        fates = {name: fate for a in self._referees for name, fate in a.fates(self._folder).items()}
        if self.spans_nodes():
            moved = (name for name, fate in fates.items() if fate != state.fates.get(name))
            peers.flush(os.path.join(self._folder.ledgers, name) for name in moved)
        state.fates = fates
        state.jobs = peers.job_names(filter(self._is_own, self.census.seats.values()))
        state.peers = [os.path.basename(name) for name in self.peers.states]
        state.beats += 1
        with contextlib.suppress(OSError):  # a full disk must not stop the job
            state.save(self._folder)

    def wait_for_peers(self, seconds: float, ended: bool) -> None:
        """Until each has shown its stacks, or has ended too."""
        deadline = time.monotonic() + seconds
        while (now := time.monotonic()) < deadline:
            if all(not ended and peer.looks >= self.state.looks for peer in self.peers.listening(now)):
                break
            time.sleep(_EXCHANGE_SECONDS / 2)
            self.refresh(time.monotonic())
        for peer in self.peers.states.values():
            self.census.sources.add(peer.sources)

    def shrink(self) -> None:
        for seat in filter(self._is_here, self.census.seats.values()):
            if not self._is_alive(seat):
                metadata.shrink(seat.stem)

    def _keep_sources(self) -> None:
        """Without the other nodes there may be no verdict here to say which lines matter."""
        attempt = self.current
        if attempt and self.spans_nodes():
            for rank, reader in attempt.readers.items():
                stacks = attempt.history.ranks[rank].stacks
                self.census.sources.keep(
                    {*reader.frames(), *(f for s in stacks for f in s.stack if not f.library)}
                )
        self.state.sources = self.census.sources.as_json()

    def _forget_old_attempts(self) -> None:
        over = [attempt for attempt in self._referees if not attempts.is_running(attempt.history)]
        if len(over) > _KEPT_ATTEMPTS:
            found = [
                a for a in over if attempts.is_unnoticed(attempts.judge(self._referees[a], Ending("exited")))
            ]
            faulted = [a for a in over if any(log.firings for log in a.history.ranks.values())]
            oldest = next((a for a in over[:-1] if a not in (*found[:1], *faulted)), None)
            if oldest is None:
                return
            for seat in filter(self._is_here, oldest.seating.values()):
                metadata.shrink(seat.stem)
                self._fates.pop(seat.stem, None)
            self.census.forget(oldest)
            del self._referees[oldest]

    def _progress(self) -> dict[str, int]:
        return {
            seat.stem: attempt.history.ranks[rank].progress
            for attempt in self._referees
            for rank, seat in attempt.seating.items()
        }

    def _is_own(self, seat: Seat) -> bool:
        return seat.folder == str(self._folder.path)

    def _is_here(self, seat: Seat) -> bool:
        """srun may start a rank on a machine where nothing watches it."""
        return self._is_own(seat) and seat.host == exits.host()

    def _is_alive(self, seat: Seat) -> bool:
        process = processes.inspect(seat.pid)
        if process is None or self._started.setdefault(seat.stem, process.started) != process.started:
            return False
        return process.exit_code is None

    def _fate(self, seat: Seat) -> Fate:
        if self._frozen or not self._is_own(seat):
            return self.census.stored_fate(seat)
        fate, ledgers = self._fates.get(seat.stem, Fate()), str(self._folder.ledgers)
        if not self._is_here(seat):
            ended = self._command.status is not None
            return Fate(gone=ended, exit_code=0 if ended else None)
        if fate.gone or not self._is_alive(seat):
            process = None if fate.gone else processes.inspect(seat.pid)
            noted, stopped_at = exits.read(ledgers, seat.pid)  # again: the launcher may be slower than we are
            seen = [
                process and process.exit_code,
                self._command.status if seat.pid == self._command.pid else None,
            ]
            code = next((code for code in (*seen, noted, fate.exit_code) if code is not None), None)
            stacks = fate.stacks if fate.gone else tuple(inspection.last_words(seat.stem))
            if (
                stopped_at
                and fate.stacks
                and self._looked_at.get(seat.stem) == self._progress().get(seat.stem)
            ):
                stacks = (
                    stacks or fate.stacks
                )  # of a stall, which torch's watchdog and the launcher have ended
            if not fate.gone and (code == -signal.SIGABRT or inspection.was_aborted(seat.stem)):
                note_abort(seat.stem)
            fate = Fate(None, True, code, stopped_at, stacks)
        else:
            fate = fate._replace(stopped_at=exits.read(ledgers, seat.pid)[1])
        self._fates[seat.stem] = fate
        return fate
