"""Keep the picture of a running job up to date: this node's ranks, and those that other nodes tell of."""

from __future__ import annotations

import contextlib
import functools
import math
import operator
import os
from collections.abc import Callable, Collection, Hashable, Sequence

from hangproof.judge.attempts import judge, went_unnoticed
from hangproof.launch.launcher import Launcher
from hangproof.ledger import paths, records, ring
from hangproof.ledger.reader import Reader
from hangproof.model.ending import Ending
from hangproof.model.frames import Frame, innermost_user_frame, user_frames
from hangproof.model.history import History
from hangproof.model.job import Job
from hangproof.model.source import Block
from hangproof.runs.attempt import Attempt
from hangproof.runs.folder import RunFolder
from hangproof.runs.identity import RankIdentity
from hangproof.runs.index import LedgerIndex
from hangproof.runs.node import NodeState, ProcessStatus
from hangproof.runs.sources import SourceSaver
from hangproof.supervise import peers
from hangproof.supervise.activity import Work
from hangproof.supervise.inspector import Inspector
from hangproof.supervise.ledger_ends import LedgerEnds
from hangproof.supervise.local_ranks import LocalRanks
from hangproof.supervise.long_job import LongJob

_EXCHANGE_SECONDS = 0.1  # between saves, when the job spans nodes
_SAVE_SECONDS = 1.0
_KEPT_ATTEMPTS = 8
_SETTLING_SECONDS = 2.0
_LONGEST_SLEEP = 0.8
_FOR_A_WAIT_TO_END = 0.005  # all the ranks of a healthy job wait at once too, but mostly not for long


class Monitor:
    def __init__(
        self,
        job: Job,
        folder: RunFolder,
        launcher: Launcher,
        inspector: Inspector | None,
        clock: Callable[[], float],
        long_job: LongJob | None = None,
    ) -> None:
        self.index, self.state = LedgerIndex(), NodeState()
        self.inspector = inspector or Inspector(self._blocks_around)
        self.index.nodes[str(folder.path)] = self.state
        if job.nproc:
            self.index.expect(job.nproc)
        self.attempts = list(self.index.attempts)  # those that this node took part in, oldest first
        self.peers = peers.Peers(folder, self.index, may_have_any=job.is_watched)
        # The pids of other jobs' ranks below the same root, and when one of those or the root last did any work.
        self.other_ranks: Callable[[], Collection[int]] = tuple
        self.worked_elsewhere_at = -math.inf
        self._job, self._folder, self._launcher, self._clock = job, folder, launcher, clock
        self._local = LocalRanks(folder, launcher, self.inspector)
        self._source_saver = SourceSaver(folder, self.index.sources)
        self._long_job = long_job or LongJob(job, None)
        self._saved_at = clock()
        self._settled_at = clock() + _SETTLING_SECONDS
        self._advances: list[int] = []  # of each rank, as of the last sleep
        self._is_frozen = False

    @property
    def current(self) -> Attempt | None:
        """The attempt that matters now."""
        if len(self.attempts) == 1:  # the usual case, and this is asked several times in each poll
            return self.attempts[0]
        running = [attempt for attempt in self.attempts if attempt.history.is_running]
        # A rank may keep a helper with a group of its own, such as an inference server, idle beside it.
        waiting = [attempt for attempt in running if any(attempt.history.open_waits())]
        return next(reversed(waiting or running or self.attempts), None)

    @property
    def history(self) -> History:
        """That of the current attempt."""
        return self.current.history if self.current else History({}, self.index.sources)

    def living(self, attempt: Attempt | None = None) -> list[RankIdentity]:
        """This node's running ranks, of one attempt or of all."""
        attempts = [attempt] if attempt else self.attempts
        return [r for a in attempts for r in self._local_ranks(a) if not a.history.ranks[r.rank].gone]

    def may_have_ranks(self) -> bool:
        """Whether a process that joined a group here is running. This reads no ledger."""
        own = (
            rank for rank in self.index.identities.values() if self._is_own(rank) and rank.stage == "joined"
        )
        return any(self._local.is_here(rank) and self._local.is_alive(rank) for rank in own)

    def spans_nodes(self) -> bool:
        attempt = self.current if self._job.is_watched else None
        return attempt is not None and sum(map(self._is_own, attempt.members.values())) < len(
            attempt.history.ranks
        )

    def sleep(self, seconds: float, signals: Sequence[int]) -> None:
        """Sleep until it is worth refreshing: for `seconds`, and for as long again while every rank gets on.

        A refresh costs much the same for few records as for many, and a busy job pays for it.
        """
        launcher, started = self._launcher, self._clock()
        launcher.wait(seconds)
        if not (readers := self._readers_of_busy_ranks(started)):
            return
        exits = (len(launcher.exit_codes), launcher.status)
        with contextlib.suppress(OSError), contextlib.closing(LedgerEnds(readers)) as ends:
            while not signals and self._clock() < started + _LONGEST_SLEEP and ends.have_moved():
                launcher.wait(_FOR_A_WAIT_TO_END if ends.all_wait else seconds)
                if exits != (len(launcher.exit_codes), launcher.status):
                    return

    def refresh(self) -> None:
        """Read what is new, here and on the other nodes, and tell them of it."""
        now = self._clock()
        has_every_ledger = not self._job.is_watched and self.index.has_final_identities(self._job.nproc)
        if not (self._is_frozen or has_every_ledger):
            self.index.discover(self._folder, lambda rank: self._local.status(rank).gone)
        spans_nodes = self.spans_nodes()
        is_due = now - self._saved_at >= (_EXCHANGE_SECONDS if spans_nodes else _SAVE_SECONDS)
        if is_due:
            self._saved_at = now
            if spans_nodes:
                self.peers.refresh(self.state, searching=bool(self.history.absent), now=now)
        if self._job.is_watched:
            self.attempts = [a for a in self.index.attempts if any(map(self._is_own, a.members.values()))]
        self._read()
        self._source_saver.update(reader for attempt in self.attempts for reader in attempt.readers.values())
        if self.state.ending:
            return
        self._long_job.update(now, self._recorded_rank)
        if any(peer.stack_dumps > self.state.stack_dumps for peer in self.peers.states.values()):
            self.take_stacks(children=True)
        elif is_due and self._job.is_watched:  # other nodes may be looking for this one
            self.save()
        self._forget_an_old_attempt()

    def work(self) -> dict[int, Work]:
        """What the current attempt's ranks have done since the last call. Negative keys are other processes."""
        history, root = self.history, self._launcher.root_pid
        ranks = {rank.pid: rank.rank for rank in self.living(self.current)}
        waiting: dict[int, Collection[int]] = {rank.pid: () for rank in self.living()}
        waiting |= {pid: history.ranks[rank].waits.keys() for pid, rank in ranks.items()}
        others = dict.fromkeys(self.other_ranks(), ())
        work = self.inspector.work({**others, **waiting, **({root: ()} if root else {})}, self._clock())
        elsewhere = [work.pop(pid, Work()) for pid in others.keys() - waiting.keys()]
        if work.get(root, Work()).is_heavy or any(done.by_main_thread for done in elsewhere):
            self.worked_elsewhere_at = self._clock()
        # A launcher's little chores count only while it may yet start a rank. A driver may compute between tasks.
        logs = history.ranks.values()
        is_starting = not waiting or (any(log.absent for log in logs) and not any(log.formed for log in logs))
        if root in work and not is_starting and not (work[root].is_heavy and self._are_ranks_done()):
            del work[root]
        return {ranks.get(pid, -pid): done for pid, done in work.items()}

    def check_threads(self, attempt: Attempt, ranks: set[int]) -> None:
        """Find which threads of these ranks could yet make a call."""
        local = [rank for rank in self.living(attempt) if rank.rank in ranks]
        checks = self.inspector.check_threads([rank.pid for rank in local])
        for rank in local:
            self._local.set_thread_check(rank, checks.get(rank.pid))
        self._read()

    def has_restarts_left(self) -> bool:
        """Whether torchrun would start the current attempt's ranks again, if they died."""
        living = self.living(self.current)
        return bool(living) and all((rank.restart or 0) < (rank.max_restarts or 0) for rank in living)

    def is_in_a_notebook(self) -> bool:
        living = self.living(self.current)
        return bool(living) and all(rank.in_notebook for rank in living)

    def kill_for_restart(self, ending: Ending) -> None:
        living = self.living(self.current)
        for rank in living:
            self._local.note_ending(rank, ending)
        self._read()
        self._launcher.kill([rank.pid for rank in living])

    def is_paused(self, ask_stacks: bool) -> bool:
        """Whether somebody has paused the job on purpose."""
        pids = [rank.pid for rank in self.living()]
        undisturbed = not any(log.gone or log.firings for log in self.history.ranks.values())
        if self.inspector.is_suspended(pids, may_all_be_stopped=undisturbed):
            return True
        if not ask_stacks:
            return False
        return self.inspector.is_at_a_prompt(pids)

    def has_been_debugged(self) -> bool:
        return self._job.terminal is not None and self._job.terminal.lock.exists()

    def sample_stacks(self, ranks: set[int], only_main: bool = False) -> Hashable:
        """A value that changes with these ranks' stacks."""
        pids = [rank.pid for rank in self.living(self.current) if rank.rank in ranks]
        by_rank = self.inspector.stacks(pids, children=False).values()
        return tuple(tuple(threads[:1] if only_main else threads) for threads in by_rank)

    def take_stacks(self, children: bool, ending: Ending | None = None) -> None:
        """Add the stacks to the picture, and save it. With an ending, this node's part then stays as it is."""
        if ending:
            self._long_job.stop()
        living, root = self.living(self.current if children else None), self._launcher.root_pid
        is_last = ending is not None and ending.reason != "exited" and not ending.signal
        others = self.other_ranks() if root else ()  # named, so that they do not count as the root's
        taken = self.inspector.stacks(
            [*(rank.pid for rank in living), *others], children, root, is_last and not others
        )
        self.state.other_stacks = [stack for stack, _ in taken.get(root, ()) if innermost_user_frame(stack)]
        for attempt in self.attempts:
            for rank in self.living(attempt):
                threads, log = taken[rank.pid] if rank in living else [], attempt.history.ranks[rank.rank]
                self._local.set_stacks(rank, threads, log.progress)
                log.stacks = threads
                self.index.sources.read_files(frame.file for stack, _ in threads for frame in stack)
        if self._job.is_watched:  # its launcher may have stopped ranks meanwhile
            self._read()
        if ending is None:
            self.work()  # a child's answer is I/O, and must not count as progress
        elif self.spans_nodes():
            self._keep_all_sources()
        dumps = [peer.stack_dumps for peer in self.peers.states.values()]
        self.state.stack_dumps = max([self.state.stack_dumps + 1, *dumps])
        self.state.ending = ending
        self.save(with_sources=ending is not None)
        self._is_frozen = ending is not None

    def follow_again(self) -> None:
        """Follow the ranks after the ending, while they are stopped. The saved picture stays."""
        self._is_frozen = False

    def wait_for_peers(self, seconds: float, to_end: bool, may_be_dead: bool = False) -> None:
        """Wait until the other nodes have taken their stacks too, or have ended.

        With `may_be_dead`, also until each has shown that it lives, or counts as silent.
        """
        started = self._clock()
        while True:
            now = self._clock()
            is_behind = any(
                to_end or p.stack_dumps < self.state.stack_dumps for p in self.peers.listening(now)
            )
            is_in_doubt = may_be_dead and self.peers.unheard_since(started, now)
            if not is_in_doubt and not (is_behind and now < started + seconds):
                break
            self._launcher.wait(_EXCHANGE_SECONDS / 2)
            self.refresh()
        self.state.lost = [os.path.basename(name) for name in self.peers.silent(now)]
        for peer in self.peers.states.values():
            self.index.sources.add(peer.sources)

    def save(self, with_sources: bool = False) -> None:
        """Write node.json."""
        state = self.state
        statuses = {
            m.name: a.status(m.rank) for a in self.attempts for m in a.members.values() if self._is_own(m)
        }
        if self.spans_nodes():
            changed = (name for name, status in statuses.items() if status != state.statuses.get(name))
            peers.flush(os.path.join(self._folder.ledgers, name) for name in changed)
        state.statuses = statuses
        state.jobs = peers.job_names(filter(self._is_own, self.index.identities.values()))
        state.peers = [os.path.basename(name) for name in self.peers.states]
        state.heartbeat += 1
        if with_sources:
            state.sources = self.index.sources.as_json()
        with contextlib.suppress(OSError):  # a full disk must not stop the job
            state.save(self._folder)

    def shrink_ledgers(self) -> None:
        for rank in self.index.identities.values():
            if self._is_own(rank) and self._local.is_here(rank) and not self._local.is_alive(rank):
                ring.shrink(rank.stem + records.RECORDS)
                paths.shrink(rank.stem)
                with contextlib.suppress(OSError):
                    os.remove(rank.stem + records.CELLS)

    def _readers_of_busy_ranks(self, now: float) -> list[Reader]:
        """None unless the job has settled, is all on this node, and each rank's main thread has just advanced."""
        attempt = self.current
        before, self._advances = self._advances, [log.advances for log in self.history.ranks.values()]
        has_advanced = len(before) == len(self._advances) and all(map(operator.lt, before, self._advances))
        if not (attempt and has_advanced) or now < self._settled_at or self.spans_nodes():
            return []
        return list(attempt.readers.values())

    def _recorded_rank(self) -> int | None:
        living = self.living(self.current)
        return next((rank.pid for rank in living if self.history.ranks[rank.rank].formed), None)

    def _are_ranks_done(self) -> bool:
        return all(log.has_destroyed_default_group or not log.running for log in self.history.ranks.values())

    def _is_own(self, rank: RankIdentity) -> bool:
        return rank.folder == str(self._folder.path)

    def _blocks_around(self, frame: Frame) -> tuple[Block, ...]:
        self.index.sources.read_files([frame.file])
        return self.index.sources.blocks(frame)

    def _local_ranks(self, attempt: Attempt) -> list[RankIdentity]:
        """The attempt's processes on this machine."""
        recorded = [m for m in attempt.members.values() if self._is_own(m) and self._local.is_here(m)]
        return recorded + self._without_ledger(attempt)

    def _without_ledger(self, attempt: Attempt) -> list[RankIdentity]:
        """Ranks that we started, and that have not opened a ledger: not yet, or for lack of space."""
        size, folder = len(self._launcher.pids), self._folder
        return [
            RankIdentity(str(folder.ledgers / f"rank-{rank}"), str(folder.path), rank, size, pid)
            for rank, pid in self._launcher.pids.items()
            if rank not in attempt.members
        ]

    def _read(self) -> None:
        for attempt in self.attempts:
            attempt.read(functools.partial(self._status, attempt))
            for rank in self._without_ledger(attempt):
                status = self._local.status(rank)
                attempt.set_status(
                    rank.rank, status._replace(gap="there is no ledger" if status.gone else "")
                )

    def _status(self, attempt: Attempt, rank: RankIdentity) -> ProcessStatus:
        if self._is_frozen or not self._is_own(rank):
            return self.index.stored_status(rank)
        return self._local.status(rank, attempt.history.ranks[rank.rank].progress)

    def _keep_all_sources(self) -> None:
        """Without the other nodes there may be no verdict here to say which lines matter."""
        assert self.current
        for rank, reader in self.current.readers.items():
            stacks = self.history.ranks[rank].stacks
            self.index.sources.keep(
                {*reader.frames(), *(f for stack, _ in stacks for f in user_frames(stack))}
            )

    def _forget_an_old_attempt(self) -> None:
        """Bound the memory of a job that restarts for ever, but keep what a verdict could need."""
        over = [attempt for attempt in self.attempts if not attempt.history.is_running]
        if len(over) <= _KEPT_ATTEMPTS:
            return
        unnoticed = [a for a in over if went_unnoticed(judge(a.history, Ending("exited")))]
        faulted = [a for a in over if any(log.firings for log in a.history.ranks.values())]
        if oldest := next((a for a in over[:-1] if a not in (*unnoticed[:1], *faulted)), None):
            for rank in self._local_ranks(oldest):
                ring.shrink(rank.stem + records.RECORDS)
                self._local.forget(rank)
            self.index.forget(oldest)
            self.attempts.remove(oldest)
