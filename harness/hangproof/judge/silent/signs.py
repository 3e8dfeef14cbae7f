"""Signs, in any run's record, that the replicas of a model are drifting apart."""

from __future__ import annotations

import math
from collections.abc import Iterator

from hangproof import frameworks
from hangproof.judge.silent.models import SharedModel, alike
from hangproof.model import signs
from hangproof.model.history import Call
from hangproof.model.operations import Group

_MOST_CALLS = 200_000  # of all ranks together, to be looked through


def of(model: SharedModel) -> list[signs.Sign]:
    if model.is_meant_to_differ:
        return []
    found = [_no_reduction(model), _a_step_apart(model), _unknown_parameter(model), _different_rates(model)]
    return sorted(filter(None, found), key=lambda sign: sign.step)


def _no_reduction(model: SharedModel) -> signs.NoReduction | None:
    steps = {rank: copy.unreduced for rank, copy in model.copies.items() if copy.unreduced}
    if not steps or model.is_averaged_by_hand:
        return None
    rank = min(steps, key=lambda rank: steps[rank].step)
    step, under_no_sync, stack = steps[rank]
    return signs.NoReduction(tuple(steps), step, under_no_sync, model.copies[rank].bypassed_at or stack)


def _a_step_apart(model: SharedModel) -> signs.StepApart | None:
    """The first reduction that some ranks made in a later optimizer step than others, and had not before."""
    logs = [model.history.ranks[rank] for rank in model.copies]
    if model.first.wrapper != "DDP" or len({log.training.has_other_optimizer for log in logs}) > 1:
        return None
    for group in (group for group in model.history.paired if group.members == model.first.replicas):
        before: dict[int, int] = {}
        for calls in _reductions(model, group):
            sets = alike({rank: call.step - before.get(rank, call.step) for rank, call in calls.items()})
            if sets[1:]:
                if model.is_averaged_by_hand:  # as where one rank steps, and sends the result
                    return None
                behind, *_, ahead = sorted(sets, key=lambda own: calls[own[0]].step - before[own[0]])
                return signs.StepApart(behind, calls[behind[0]], ahead, calls[ahead[0]])
            before = {rank: call.step for rank, call in calls.items()}
    return None


def _reductions(model: SharedModel, group: Group) -> Iterator[dict[int, Call]]:
    history, is_reduction = model.history, dict[int, bool]()
    latest = sorted(history.paired[group])[-max(_MOST_CALLS // len(group.members), 1) :]
    for seq in sorted({*history.early.get(group, {}), *latest}):
        calls = dict(history.calls_at(group, seq))
        for site in (call.site for call in calls.values() if call.site.identity not in is_reduction):
            is_reduction[site.identity] = frameworks.reduces_gradients(site.stack)
        if calls.keys() == model.copies.keys() and all(is_reduction[c.site.identity] for c in calls.values()):
            yield calls


def _unknown_parameter(model: SharedModel) -> signs.UnknownToDDP | None:
    if not model.first.unknown or model.is_averaged_by_hand:
        return None
    reduced = {call.count for call in model.own_calls}
    # The loss that a job reduces for its log has one element too. Inside the module, that is the likelier reading.
    unknown = [
        each
        for each in model.first.unknown
        if math.prod(each.shape) not in reduced or (each.name and math.prod(each.shape) == 1)
    ]
    return signs.UnknownToDDP(tuple(unknown), model.first.wrapped_at) if unknown else None


def _different_rates(model: SharedModel) -> signs.DifferentRates | None:
    for key, rate in sorted(model.first.rates.items()):
        rates = {rank: copy.rates[key].value for rank, copy in model.copies.items() if key in copy.rates}
        if (sets := alike({rank: repr(value) for rank, value in rates.items()}))[1:]:
            values = tuple((ranks, rates[ranks[0]]) for ranks in sets)
            return signs.DifferentRates(values, rate.step, model.first.stepped_at)
    return None
