from hypothesis import given
from hypothesis import strategies as st

from hangproof.hunting.candidates import DISTURBANCES, Candidate, Place, sweep, targets_in
from hangproof.hunting.search import shrink
from hangproof.model.faults import parse

POINTS = ["forward", "backward", "step", "batch", "checkpoint", "op=barrier", "metric=loss"]
PLACES = [
    Place(point, f"job.py:{n}", {0: [1, 2, 3], 1: [1, 2, 3], 2: [2]}) for n, point in enumerate(POINTS * 2)
]


@given(st.integers())
def test_every_site_and_kind_comes_once_before_any_comes_again(seed):
    targets = targets_in(PLACES, list(DISTURBANCES))
    order = list(sweep(targets, seed))
    assert [target for target, _ in order[: len(targets)]] == targets
    assert {target.kind for target in targets} == DISTURBANCES.keys()
    assert order == list(sweep(targets, seed))


def test_no_candidate_would_break_any_job():
    assert not any(
        parse(way.spec).breaks_any_job for _, way in sweep(targets_in(PLACES, list(DISTURBANCES)), 0)
    )


@given(st.integers(1, 500), st.integers(0, 500), st.integers(0, 2))
def test_shrinking_keeps_the_one_fault_that_matters_at_its_earliest(earliest, later, place):
    faults = [Candidate("delay", 0, "step", 7), Candidate("clock", 1, "step", 3)]
    faults.insert(place, Candidate("nan", 1, "forward", earliest + later))

    def breaks(tried):
        return any(fault.kind == "nan" and fault.nth >= earliest for fault in tried)

    assert shrink(faults, breaks) == [Candidate("nan", 1, "forward", earliest)]
