"""The catalogue under plain torchrun, in the warm Python. conftest.py says which cases start cold instead."""

import pytest

from hangproof_repros import catalogue
from hangproof_repros import test_without_hangproof as alone
from hangproof_repros.catalogue import REPORTS, SCENARIOS
from support import ONE_NODE, by_torchrun

pytestmark = pytest.mark.slow
# The others spend their time on imports, and run none of our code. `make test-exhaustive` has them.
PLAIN = [scenario for scenario in SCENARIOS if not scenario.needs_lightning and not scenario.needs_package]


@pytest.fixture
def torchrun(warm_python):
    return by_torchrun(warm_python, *ONE_NODE)


@pytest.mark.parametrize("scenario", [s for s in PLAIN if s.alone == "blocks"], ids=lambda s: s.name)
def test_the_bug_blocks(torchrun, scenario, tmp_path):
    alone.test_the_bug_blocks(torchrun, scenario, tmp_path)


@pytest.mark.parametrize(
    "scenario", [s for s in PLAIN if s.alone == "ends" and s.culprits], ids=lambda s: s.name
)
def test_the_bug_ends_well_with_wrong_numbers(torchrun, scenario, tmp_path):
    alone.test_the_bug_ends_well_with_wrong_numbers(torchrun, scenario, tmp_path)


@pytest.mark.parametrize("scenario", [s for s in PLAIN if s in REPORTS], ids=lambda s: s.name)
def test_the_fix_ends(torchrun, scenario, tmp_path):
    alone.test_the_fix_ends(torchrun, scenario, tmp_path)


LOSES_THE_RACE = """
import atexit, sys, time, torch, torch.distributed as dist

@atexit.register
def last_call():
    dist.all_reduce(torch.ones(4), async_op=True)
    end = time.monotonic() + 0.5
    while time.monotonic() < end:  # gloo's thread now waits for the GIL, to free the tensor
        pass

dist.init_process_group("gloo")
sys.setswitchinterval(1000)
dist.barrier()
"""


@pytest.mark.exhaustive
def test_torchs_race_at_exit_is_not_taken_for_a_fix_that_failed(tmp_path, monkeypatch):
    (tmp_path / "race.py").write_text(LOSES_THE_RACE)
    monkeypatch.setattr(catalogue, "SCRIPTS", tmp_path)
    with alone.torchrun(alone.TORCHRUN, catalogue.Scenario("race", None), tmp_path, "--fixed") as launcher:
        assert launcher.wait() == 0
