"""The catalogue's bugs and fixes, from stored runs. repros/hangproof_repros/test_catalogue.py runs them."""

from pathlib import Path

import pytest

from hangproof_repros.catalogue import SCENARIOS
from hangproof_repros.test_catalogue import assert_as_expected, run_scenario
from recordings import first_proof

pytestmark = [
    pytest.mark.replay,
    pytest.mark.parametrize("nproc", [2, 4]),
    pytest.mark.parametrize("scenario", SCENARIOS, ids=lambda scenario: scenario.name),
]


@pytest.fixture
def replay_scenario(replay_run, tmp_path):
    def replay(scenario, nproc, fixed):
        def run():
            verdict = run_scenario(scenario, "gloo", nproc, fixed, tmp_path)
            assert_as_expected(scenario, verdict, fixed, tmp_path)
            return verdict

        return replay_run((scenario.script.read_text(), nproc, fixed), run)

    return replay


def test_bug(replay_scenario, scenario, nproc):
    verdict = replay_scenario(scenario, nproc, fixed=False)
    assert (verdict.cause, verdict.world_size) == (scenario.cause, nproc)
    assert verdict.outcome in scenario.outcomes
    assert scenario.culprits is None or verdict.culprit_ranks == list(scenario.culprits(nproc))
    assert (Path(verdict.sites[0].file).name, verdict.sites[0].line) == (scenario.script.name, scenario.line)


def test_fix(replay_scenario, scenario, nproc):
    verdict = replay_scenario(scenario, nproc, fixed=True)
    assert (verdict.outcome, verdict.world_size) == ("pass", nproc)
    assert first_proof(Path(verdict.run_dir)) is None
