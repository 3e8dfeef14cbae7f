"""What the types cannot say of each entry in the table of fault kinds."""

import re
from pathlib import Path

import pytest

from hangproof.faults.kinds import KINDS
from hangproof.faults.parts import Options
from hangproof.hunting.candidates import DISTURBANCES, Candidate
from hangproof.model.faults import parse
from hangproof.model.verdict import Cause

MANUAL = (Path(__file__).parents[2] / "docs/hunting.md").read_text().partition("### Kinds")[2]


@pytest.mark.parametrize("name", KINDS)
def test_a_kind_is_documented_with_its_keys(name):
    (row,) = (row for row in MANUAL.splitlines() if re.match(rf"\|[^|]*`{name}`[^|]*\|[^|]*\|[^|]*\|$", row))
    documented = set(re.findall(r"`(\w+)`", row.split("|")[3]))
    assert documented == set(KINDS[name].keys) <= set(Options._fields)


@pytest.mark.parametrize("name", DISTURBANCES)
def test_a_hunt_can_write_each_spec_of_a_kind(name):
    hunted = DISTURBANCES[name]
    assert hunted.points and hunted.sizes
    for point in hunted.points:
        assert point in KINDS[name].acts_on or not KINDS[name].acts_on
        aimed = "metric=loss" if point == "metric" else point
        for size in (*hunted.sizes, hunted.slow_size):
            assert parse(Candidate(name, 0, aimed, 2, size).spec).point == aimed


def test_what_the_judge_knows_of_the_kinds():
    faults = [parse(name) for name in KINDS]
    assert {fault.kind: Cause(fault.cause) for fault in faults if fault.cause} == {
        "skip": Cause.SKIPPED_COLLECTIVE,
        "duplicate": Cause.EXTRA_COLLECTIVE,
        "disconnect": Cause.DISCONNECTED,
    }
    assert parse("torn-write").leaves_no_stack and not parse("segfault").leaves_no_stack
    assert parse("freeze").breaks_any_job and not parse("freeze:seconds=1").breaks_any_job
    assert parse("exit:code=0").breaks_any_job and not parse("exit").breaks_any_job
