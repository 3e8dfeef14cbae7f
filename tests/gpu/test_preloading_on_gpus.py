"""A module that starts CUDA cannot be imported before a fork. One that only asks about it can."""

import pytest

from hangproof.plugin import gpus

NOTE = "import os, torch\nIMPORTED_BY = int(os.readlink('/proc/self'))\n"
TESTS = """
import os, pytest, asks, starts

@pytest.mark.ranks(2, backend="nccl")
@pytest.mark.parametrize("turn", range(2))
def test_it(turn):
    assert starts.ONES.sum().item() == 2 and starts.IMPORTED_BY == os.getpid()
    assert asks.HAS_GPU and asks.IMPORTED_BY == (os.getppid() if turn else os.getpid())
"""


@pytest.mark.slow
@pytest.mark.multigpu
def test_only_the_one_that_asks_is_preloaded(pytester, pytestconfig):
    gpus.require(pytestconfig, 2, "nccl")
    pytester.makepyfile(
        asks=NOTE + "HAS_GPU = torch.cuda.is_available()",
        starts=NOTE + "ONES = torch.ones(2, device='cuda')",
        test_job=TESTS,
    )
    result = pytester.runpytest_subprocess("--durations=1", "--hangproof-require-gpus")
    result.assert_outcomes(passed=2)
    result.stdout.fnmatch_lines(["starts: starts CUDA"])
