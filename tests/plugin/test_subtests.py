"""Subtests are reported one by one, and once for all ranks."""

import pytest

pytestmark = pytest.mark.skipif(pytest.version_tuple < (9,), reason="pytest has subtests from version 9")

TESTS = """
import unittest

pytestmark = pytest.mark.ranks(2)

def test_fixture(subtests, dist_env):
    for dtype, fails_on in {"fp16": [0, 1], "bf16": [1], "fp32": []}.items():
        with subtests.test(dtype=dtype):
            dist.barrier()
            assert dist_env.rank not in fails_on

def test_passes(subtests):
    for _ in range(2):
        with subtests.test("alike"):
            dist.barrier()

class Classic(unittest.TestCase):
    def test_method(self):
        for rank in range(2):
            with self.subTest("named", rank=rank):
                self.assertNotEqual(rank, dist.get_rank())

def test_then_hangs(subtests, dist_env):
    with subtests.test("first"):
        assert dist_env.rank == 0
        dist.all_reduce(torch.ones(1))
    dist.barrier()
"""


def test_each_has_its_label_and_its_ranks(project):
    result = project(TESTS).runpytest("-vv")
    result.assert_outcomes(failed=8, passed=1)
    assert result.stdout.str().count("SUBPASSED[alike]") == 2
    result.stdout.fnmatch_lines(
        [
            "*_ test_fixture (dtype='fp16') _*",
            "Failed on ranks 0 and 1 of 2; this is rank ?.",
            "SUBFAILED(dtype='bf16') *test_fixture - [[]rank 1] *assert 1 not in*",
            "FAILED *test_fixture - contains 2 failed subtests",
            "SUBFAILED[[]named] (rank=0) *test_method - [[]rank 0] AssertionError: 0 == 0",
            "SUBFAILED[[]named] (rank=1) *test_method - [[]rank 1] AssertionError: 1 == 1",
            "SUBFAILED[[]first] *test_then_hangs - [[]rank 1] *assert 1 == 0",
            "FAILED *test_then_hangs - *HANG (certain)*",
        ]
    )
