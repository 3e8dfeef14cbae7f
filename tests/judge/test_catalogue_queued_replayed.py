"""The catalogue with NCCL's timing, from stored runs. tests/gpu/test_catalogue_queued.py runs the jobs."""

from pathlib import Path

import pytest

from gpu.queued_scenarios import CASES, run_and_check


@pytest.mark.replay
@pytest.mark.parametrize("case", CASES, ids=str)
def test_scenario(replay_run, case, tmp_path):
    scenario = case.scenario
    job = (scenario.script.read_text(), case.eager, case.fixed)
    verdict = replay_run(job, lambda: run_and_check(case, tmp_path))
    if case.fixed:
        assert (verdict.outcome, "queued" in verdict.backend) == ("pass", True)
        return
    assert verdict.cause == scenario.cause and verdict.outcome in scenario.outcomes
    assert scenario.culprits is None or verdict.culprit_ranks == list(scenario.culprits(2))
    assert (Path(verdict.sites[0].file).name, verdict.sites[0].line) == (scenario.script.name, scenario.line)
