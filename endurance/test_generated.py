"""Generated jobs on real ranks, judged against a model of gloo: no false alarm, and no miss."""

import pytest

import hangproof
from generated_jobs import assert_judged_as_the_model_says
from support import write_job


@pytest.mark.timeout(3600)
@pytest.mark.parametrize("first", range(0, 1000, 100))
def test_a_hundred_generated_jobs(folder, repeats, first):
    def run_job(body, nproc, prelude, stall):
        return hangproof.run(write_job(folder, body, prelude), nproc, check=False, stall=stall, timeout=90)

    for seed in range(first, first + repeats(100)):
        assert_judged_as_the_model_says(seed, run_job)
