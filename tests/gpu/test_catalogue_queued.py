"""With NCCL's timing, each bug gets the cause, rank and line that it gets on gloo, and correct jobs pass."""

import pytest

import hangproof
from hangproof.rank import queued
from hangproof_repros.catalogue import SCENARIOS
from hangproof_repros.test_catalogue import assert_as_expected
from judge.test_correct_jobs import JOBS

# The catalogue's NCCL cases give a `device_id`. These take another path where a group connects in its first call.
ALSO_LAZY = ("log_dir_rank_zero", "groups_in_opposite_order", "new_group_members_only")
# Only their order is wrong, which proves nothing where calls are queued.
UNPROVABLE_HERE = ("groups_in_opposite_order", "send_before_recv")
ONLY_ON_GLOO = (
    "recv from anyone",
    "irecv that is never waited for",
    "rejected call",
    "caught timeout of a wait",
    "caught timeout of a group",
    "caught loss of a peer",
    "wait that another thread ends",
)


def cases():
    for scenario in SCENARIOS:
        yield pytest.param(scenario, True, id=f"{scenario.name}-eager")
        if scenario.name in ALSO_LAZY:
            yield pytest.param(scenario, False, id=f"{scenario.name}-lazy")


@pytest.mark.parametrize("fixed", [False, True], ids=["bug", "fix"])
@pytest.mark.parametrize(("scenario", "eager"), list(cases()))
def test_scenario(scenario, eager, fixed, tmp_path):
    pytest.importorskip("pytorch_lightning")  # here, so that one set of fork servers has it for all the cases
    provable = scenario.provable and not (eager and scenario.name in UNPROVABLE_HERE)
    verdict = hangproof.run(
        queued.run_script,
        args=[*["--eager"] * eager, str(scenario.script), *["--fixed"] * fixed],
        cwd=tmp_path,
        out=tmp_path / "run",
        stall=3600 if fixed or provable else 2,
        timeout=120,
        env={"PYTHONHASHSEED": "random"},
        check=False,
    )
    assert_as_expected(scenario, verdict, fixed, tmp_path)
    assert "nccl" not in (verdict.backend or "")
    assert not fixed or "queued" in verdict.backend


@pytest.mark.parametrize("name", [name for name in JOBS if name not in ONLY_ON_GLOO])
def test_correct_job(run_queued, name):
    verdict = run_queued(f"{JOBS[name]}queued.synchronize()\n", eager=True)
    assert verdict.outcome == "pass", verdict.report
