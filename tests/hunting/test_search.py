from hypothesis import given, settings
from hypothesis import strategies as st

from hangproof.hunting.candidates import DISTURBANCES, Candidate, Place, Target, sizes_of, sweep, targets_in
from hangproof.hunting.search import shrink
from hangproof.model.faults import parse

POINTS = ["forward", "backward", "step", "batch", "checkpoint", "op=barrier", "metric=loss", "read", "lookup"]
PLACES = [
    Place(point, f"job.py:{n}", {0: [1, 2, 3], 1: [1, 2, 3], 2: [2]}) for n, point in enumerate(POINTS * 2)
]


class Aim:
    def __init__(self, *unturned):
        self.unturned, self.feeding = list(unturned), list(unturned)

    def priority(self, target):
        return (0 if target in self.unturned else 2, 0)

    def feeds_a_guard(self, target):
        return target in self.feeding

    def may_turn(self, target):
        return target in self.unturned


@settings(max_examples=10)
@given(st.integers())
def test_every_site_and_kind_comes_once_before_any_comes_again(seed):
    targets = targets_in(PLACES, list(DISTURBANCES))
    order = list(sweep(targets, seed, Aim()))
    assert {target for target, _ in order[: len(targets)]} == set(targets)
    assert [target.kind for target, _ in order[: len(DISTURBANCES)]] == list(DISTURBANCES)
    assert order == list(sweep(targets, seed, Aim()))


def test_what_feeds_an_unturned_guard_has_every_second_trial_until_that_is_turned():
    targets = targets_in(PLACES, list(DISTURBANCES))
    aimed = next(target for target in targets if target.kind == "uniform-batch")
    trials = sweep(targets, 0, aim := Aim(aimed))
    first = [next(trials) for _ in range(7)]
    assert [target == aimed for target, _ in first] == [True, True, False, True, False, True, False]
    aim.unturned.clear()
    rest = list(trials)
    assert aimed not in [target for target, _ in rest[: len(targets) - 4]]
    assert sorted(way for _, way in first + rest) == sorted(way for _, way in sweep(targets, 0, Aim()))


def test_a_rank_is_late_by_more_than_the_others_need_to_reach_their_next_collective():
    sizes = [sizes_of(Target("delay", Place("lookup", "", lead=lead)))[0] for lead in (-1, 0.001, 0.3, 20)]
    assert sizes == ["seconds=0.25", "seconds=0.25", "seconds=1", "seconds=64"]


def test_no_candidate_would_break_any_job():
    assert not any(
        parse(way.spec).breaks_any_job for _, way in sweep(targets_in(PLACES, list(DISTURBANCES)), 0, Aim())
    )


@given(st.integers(1, 500), st.integers(0, 500), st.integers(0, 2))
def test_shrinking_keeps_the_one_fault_that_matters_at_its_earliest(earliest, later, place):
    faults = [Candidate("delay", 0, "step", 7), Candidate("clock", 1, "step", 3)]
    faults.insert(place, Candidate("nan", 1, "forward", earliest + later))

    def breaks(tried):
        return any(fault.kind == "nan" and fault.nth >= earliest for fault in tried)

    assert shrink(faults, breaks) == [Candidate("nan", 1, "forward", earliest)]
