"""No false alarm and no miss, on real ranks. endurance/ goes on to 1,000 seeds."""

import pytest

from generated_jobs import GeneratedJob, assert_judged_as_the_model_says

SEEDS = [pytest.param(n, marks=pytest.mark.slow if n < 10 else pytest.mark.exhaustive) for n in range(30)]


@pytest.mark.parametrize("seed", SEEDS)
def test_the_verdict_agrees_with_the_model(run_job, seed):
    assert_judged_as_the_model_says(seed, run_job)


def test_the_seeds_give_both_kinds_of_job():
    assert 10 <= sum(GeneratedJob(seed).finishes() for seed in range(len(SEEDS))) <= 20
