"""Ranks that did the same thing at a divergence, and what they had done before it."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from itertools import chain, takewhile

from hangproof import frameworks
from hangproof.judge.blame import launches
from hangproof.model.causes import DivergenceCause
from hangproof.model.frames import Frame, Stack
from hangproof.model.history import Call, History
from hangproof.model.operations import MODULE_FORWARD, STORE_WAIT, Raised
from hangproof.model.paths import Path, Turn
from hangproof.model.source import Control, Sources


@dataclass(frozen=True)
class RankSet:
    history: History
    ranks: tuple[int, ...]
    rank: int  # the one that stands for them
    call: Call | None  # None if they left without another call
    detour: int | None = None  # calls that they made before the one that the other set made here

    @property
    def sources(self) -> Sources:
        return self.history.sources

    @property
    def path(self) -> Path:
        return self.history.ranks[self.rank].path

    @property
    def stack(self) -> Stack:
        return self._after_launch(self.call.site.stack) if self.call else ()

    @property
    def forwards(self) -> int:
        """DDP forward passes since their previous call."""
        return self.call.forwards if self.call else self.history.ranks[self.rank].forwards

    @cached_property
    def earlier(self) -> list[Call]:
        """The calls that the same thread made before."""
        log = self.history.ranks[self.rank]
        is_a_module = self.call is not None and self.call.operation is MODULE_FORWARD
        known = chain.from_iterable(log.modules.values()) if is_a_module else log.known_calls
        calls = takewhile(lambda call: call is not self.call, known)
        thread = self.call.thread if self.call else 0
        return [call for call in calls if call.thread == thread and call.op != STORE_WAIT]

    @property
    def previous(self) -> Stack:
        """The stack of their previous call."""
        return self._after_launch(self.earlier[-1].site.stack) if self.earlier else ()

    @cached_property
    def _launch(self) -> Stack:
        return launches.own_frames(self.history, self.rank)

    def _after_launch(self, stack: Stack) -> Stack:
        """So that one depth means the same in both sets' stacks."""
        return stack[len(self._launch) :] if stack[: len(self._launch)] == self._launch else stack

    @property
    def exception(self) -> Raised | None:
        """One of their own that was in flight during the call."""
        raised = self.call.handling if self.call else None
        is_own = raised and raised.type != "GeneratorExit" and not frameworks.is_symptom(raised)
        return raised if is_own else None

    def has_gone_on_with(self, peer: int) -> bool:
        """Whether the peer lacks their call, but has made a later one of theirs on another group."""
        call, calls_at = self.call, self.history.calls_at
        if call is None or not call.is_collective or peer in calls_at(call.group, call.seq):
            return False
        later = takewhile(
            lambda each: each.number > call.number, reversed(self.history.ranks[self.rank].calls)
        )
        together = (each for each in later if each.is_collective and each.thread == call.thread)
        return any(
            (theirs := calls_at(each.group, each.seq).get(peer))
            and theirs.site.identity == each.site.identity
            for each in together
        )

    def has_made(self, call: Call) -> bool:
        return any(earlier.site.identity == call.site.identity for earlier in self.earlier)

    def always_went_on_to(self, call: Call | None) -> bool:
        """Whether, each earlier time that the ranks were here, that call came next."""
        sites = [earlier.site.identity for earlier in self.earlier]
        repeats = [0] * len(sites)
        for i in range(1, len(sites)):
            repeats[i] = repeats[i - 1] + 1 if sites[i] == sites[i - 1] else 0
        here = [i for i in range(len(sites) - 1) if sites[i] == sites[-1]]
        exactly = [i for i in here if repeats[i] == repeats[-1]]
        return call is not None and {sites[i + 1] for i in exactly or here} == {call.site.identity}


@dataclass(frozen=True)
class Fork:
    """A condition that led one rank to its call, and another past it."""

    caller: int
    stack: Stack  # of that call
    depth: int  # of the frame that has the condition
    control: Control
    own: Turn | None = None  # the caller's turn there, if it was recorded
    theirs: Turn | None = None
    has_two_calls: bool = False  # the other way has a call of its own

    @property
    def frame(self) -> Frame:
        return self.stack[self.depth]._replace(line=self.control.header)

    @property
    def is_observed(self) -> bool:
        return bool(self.own or self.theirs)

    def is_about_rank(self, other: int) -> bool:
        """By the source, or as one of its names had each rank's own number."""
        ours, theirs = (turn.values if turn else {} for turn in (self.own, self.theirs))
        pairs = ((value, theirs.get(name)) for name, value in ours.items() if type(value) is int)
        return self.control.is_about_rank or (self.control.kind == "branch" and (self.caller, other) in pairs)


@dataclass(frozen=True)
class Blame:
    """The cause of a divergence, and the ranks that left the common path."""

    cause: DivergenceCause
    culprits: tuple[int, ...]
    callers: RankSet  # the set whose call is unmatched, where that can be told
    others: RankSet
    swallowed: Raised | None = None  # what the others caught, and so skipped the call
    fork: Fork | None = None
    is_a_retry: bool = False  # it is the callers that caught it, and so made the call again


def both(one: RankSet, other: RankSet) -> tuple[int, ...]:
    return tuple(sorted({*one.ranks, *other.ranks}))
