"""A framework's flag, such as `should_stop`, that only one set of ranks has set."""

from __future__ import annotations

from typing import NamedTuple

from hangproof import frameworks
from hangproof.judge.blame.rank_set import Blame, RankSet
from hangproof.model.history import Flag


class SetByOne(NamedTuple):
    setters: RankSet
    others: RankSet
    flag: Flag


def behind(blame: Blame) -> SetByOne | None:
    """The flag by which the culprits left the common path, if any."""
    found = (only_in(*sets) for sets in ((blame.others, blame.callers), (blame.callers, blame.others)))
    return next((each for each in found if each and each.setters.rank in blame.culprits), None)


def only_in(these: RankSet, rest: RankSet) -> SetByOne | None:
    """A flag that stops training stays set. Any other acts in the step that sets it."""
    theirs = rest.history.ranks[rest.rank].flags
    for flag in reversed(these.history.ranks[these.rank].flags):
        lasts, call = frameworks.stops_training(flag.site.label), these.call
        is_current = call is None or (flag.number < call.number and (lasts or flag.step == call.step))
        same = [other.step for other in theirs if other.site.label == flag.site.label]
        if is_current and (lasts or call) and flag.step not in same:
            return SetByOne(these, rest, flag)
    return None
