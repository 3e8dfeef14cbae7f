"""Ranks that ran different sharded modules in one forward pass."""

from __future__ import annotations

from collections.abc import Sequence

from hangproof.judge.blame import alignment
from hangproof.judge.blame.rank_set import RankSet
from hangproof.model.history import Call, History

_PASSES_BACK = 2  # the collectives may go on matching until the pass's backward, or into the next pass


def first_difference(history: History, call: Call, peer: int) -> tuple[RankSet, RankSet] | None:
    """The ranks that ran what `call.rank` did, and those that ran what `peer` did."""
    ours, theirs = history.ranks[call.rank].modules, history.ranks[peer].modules
    for number in sorted(ours.keys() & theirs.keys())[-_PASSES_BACK:]:
        a, b = ours[number], theirs[number]
        at = next((at for at in range(max(len(a), len(b))) if _name(a, at) != _name(b, at)), None)
        if at is None:
            continue
        sets = []
        for rank, own, other in ((call.rank, a, b), (peer, b, a)):
            log = history.ranks[rank]
            ran = {each: history.ranks[each].modules.get(number, []) for each in history.present(call.group)}
            ranks = tuple(each for each, modules in ran.items() if _name(modules, at) == _name(own, at))
            # A rank that ran no more modules has gone on to its next collective, unless it is still in the last.
            later = (each for each in log.calls if own and each.number > own[-1].number)
            instead = (
                own[at] if at < len(own) else next((c for c in later if not _in_module(c, own[-1])), None)
            )
            if instead is None:
                return None
            sets.append(RankSet(history, ranks, rank, instead, alignment.detour(own, other, at)))
        return sets[0], sets[1]
    return None


def _name(modules: Sequence[Call], at: int) -> str | None:
    return modules[at].site.label if at < len(modules) else None


def _in_module(call: Call, module: Call) -> bool:
    return call.site.user_frame == module.site.user_frame
