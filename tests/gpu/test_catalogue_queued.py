"""With NCCL's timing, each bug gets the cause, rank and line that it gets on gloo, and correct jobs pass."""

import pytest

from gpu.queued_scenarios import CASES, run_and_check
from judge.test_correct_jobs import JOBS

ONLY_ON_GLOO = (
    "recv from anyone",
    "irecv that is never waited for",
    "rejected call",
    "caught timeout of a wait",
    "caught timeout of a group",
    "timeout that is lowered after the first call",
    "caught loss of a peer",
    "wait that another thread ends",
)


def marks_of(case):
    """Every case is replayed in tests/judge, and runs on gloo and on the stand-in. `make test` runs a few here."""
    is_quick = case.scenario.name in ("uneven_sampler", "new_group_members_only")
    return [] if is_quick else [pytest.mark.exhaustive]


@pytest.mark.parametrize("case", [pytest.param(case, marks=marks_of(case)) for case in CASES], ids=str)
def test_scenario(case, tmp_path):
    run_and_check(case, tmp_path)


@pytest.mark.parametrize("name", [name for name in JOBS if name not in ONLY_ON_GLOO])
def test_correct_job(run_queued, name):
    verdict = run_queued(f"{JOBS[name]}queued.synchronize()\n", eager=True)
    assert verdict.outcome == "pass", verdict.report
