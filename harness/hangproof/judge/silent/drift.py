"""Replicated parameters whose checksums differ, and never agree again."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hangproof.judge.blame import decision, forks
from hangproof.judge.blame.rank_set import Blame, RankSet
from hangproof.judge.places import places_of
from hangproof.judge.silent.models import SharedModel, alike, odd_ones
from hangproof.model import signs
from hangproof.model.causes import Cause, Drifted
from hangproof.model.decisions import Decision
from hangproof.model.findings import Finding
from hangproof.model.frames import innermost_user_frame
from hangproof.model.replicas import Ranks, Replica
from hangproof.model.verdict import Outcome


class _Comparison(NamedTuple):
    step: int
    name: str
    sets: list[Ranks]


def is_comparable(copy: Replica) -> bool:
    return len(copy.replicas) > 1 and not copy.styles


def find(model: SharedModel, found_signs: Sequence[signs.Sign]) -> Finding | None:
    is_local_sgd = any(copy.unreduced for copy in model.copies.values()) and model.is_averaged_by_hand
    if is_local_sgd or not all(map(is_comparable, model.copies.values())):
        return None
    sets = alike({rank: copy.replicas for rank, copy in model.copies.items()})
    drifts = [found for ranks in sets if (found := _lasting_difference(model, ranks))]
    if not drifts:
        return None
    first, equal_at = min(drifts, key=lambda found: found[0].step)
    sign = next((sign for sign in found_signs if _explains(sign, first)), None)
    culprits = odd_ones(first.sets)
    decided = _skip_behind(model, sign) if isinstance(sign, signs.StepApart) else None
    own = model.copies[culprits[0]]
    unexplained = own.stepped_at if first.step else own.wrapped_at
    stack = sign.stack if sign else unexplained
    lines = [decided.frame if decided else None, innermost_user_frame(stack)]
    evidence = Drifted(first.name, tuple(first.sets), first.step, equal_at, sign)
    places = places_of((culprits[0], line) for line in lines)
    return Finding(Outcome.DESYNC, evidence, True, culprits, places, decision=decided)


def _lasting_difference(model: SharedModel, ranks: Ranks) -> tuple[_Comparison, int | None] | None:
    """The first difference, and the last step at which that parameter was equal."""
    first, equal_at, apart = None, dict[str, int](), set[str]()
    for each in _comparisons(model, ranks):
        if each.sets[1:]:
            first = first or (each, equal_at.get(each.name))
            apart.add(each.name)
        elif each.name in apart:
            return None  # the job brings its replicas together from time to time, as local SGD does
        else:
            equal_at[each.name] = each.step
    return first


def _comparisons(model: SharedModel, ranks: Ranks) -> Iterator[_Comparison]:
    copies = {rank: model.copies[rank] for rank in ranks}
    for nth in sorted({nth for copy in copies.values() for nth in copy.parameters}):
        if any(nth in copy.right_after for copy in copies.values()) and model.is_averaged_by_hand:
            continue  # the job may have done that afterwards
        found = {rank: copy.parameters[nth] for rank, copy in copies.items() if nth in copy.parameters}
        by_rank = {rank: sums.by_name() for rank, sums in found.items()}
        lowest = next(iter(found.values()))
        for name in lowest.names:
            if len(sums := {rank: own[name] for rank, own in by_rank.items() if name in own}) > 1:
                yield _Comparison(lowest.step, name, alike(sums))


def _explains(sign: signs.Sign, drift: _Comparison) -> bool:
    if isinstance(sign, signs.UnknownToDDP):
        return any(each.name == drift.name for each in sign.parameters)
    if isinstance(sign, signs.DifferentRates):  # rates are looked at less often than parameters
        return drift.step > 0 and sign.step <= drift.step * 9 / 8 + 1
    return sign.step <= drift.step


def _skip_behind(model: SharedModel, sign: signs.StepApart) -> Decision | None:
    """The condition under which some ranks left out a backward pass, or the others an optimizer step."""
    behind = RankSet(model.history, sign.behind, sign.call.rank, sign.call)
    ahead = RankSet(model.history, sign.ahead, sign.later_call.rank, sign.later_call)
    stepped_at = model.copies[ahead.rank].stepped_at
    fork = forks.find(behind, ahead) or forks.before_flag(ahead, behind, stepped_at, sign.later_call.number)
    return (
        decision.of(Blame(Cause.SKIPPED_COLLECTIVE, sign.ahead, behind, ahead, fork=fork)) if fork else None
    )
