"""The catalogue under plain torchrun, in the warm Python. conftest.py says which cases start cold instead."""

import pytest

from hangproof_repros import test_without_hangproof as alone
from hangproof_repros.catalogue import REPORTS, SCENARIOS
from support import ONE_NODE, by_torchrun

pytestmark = pytest.mark.slow


@pytest.fixture
def torchrun(warm_python):
    return by_torchrun(warm_python, *ONE_NODE)


@pytest.mark.parametrize("scenario", [s for s in SCENARIOS if s.alone == "blocks"], ids=lambda s: s.name)
def test_the_bug_blocks(torchrun, scenario, tmp_path):
    alone.test_the_bug_blocks(torchrun, scenario, tmp_path)


@pytest.mark.parametrize(
    "scenario", [s for s in SCENARIOS if s.alone == "ends" and s.cause and s.culprits], ids=lambda s: s.name
)
def test_the_bug_ends_well_with_wrong_numbers(torchrun, scenario, tmp_path):
    alone.test_the_bug_ends_well_with_wrong_numbers(torchrun, scenario, tmp_path)


@pytest.mark.parametrize("scenario", REPORTS, ids=lambda s: s.name)
def test_the_fix_ends(torchrun, scenario, tmp_path):
    alone.test_the_fix_ends(torchrun, scenario, tmp_path)
