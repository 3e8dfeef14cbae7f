"""A rank that is always late is named, with what it costs. Jitter, and those who only pass a delay on, are not."""

import random

import pytest

from hangproof.judge import slow_ranks
from hangproof.model.notes import SlowRanks
from hangproof.report import notes
from histories import call, group_of, new_history


class Job:
    """Ranks that work for a time, and then meet in blocking collectives."""

    def __init__(self, size, backend="gloo"):
        self.history, self.clocks = new_history(size), [1000.0] * size
        self.world = group_of(*range(size), backend=backend)

    def work(self, seconds_of):
        self.clocks = [clock + seconds_of(rank) for rank, clock in enumerate(self.clocks)]

    def meet(self, group=None, line=1, blocks=True):
        group = group or self.world
        end = max(self.clocks[rank] for rank in group.members)
        for rank in group.members:
            call(self.history, rank, "all_reduce", group, line).time = self.clocks[rank]
            self.clocks[rank] = end if blocks else self.clocks[rank]

    def train(self, seconds_of, steps=50):
        for _ in range(steps):
            self.work(seconds_of)
            self.meet()
        return self

    def slow(self):
        return sorted(slow.call.rank for slow in slow_ranks.find(self.history))


def test_a_late_rank_is_named_with_its_line_and_its_cost():
    found = slow_ranks.find(Job(4).train(lambda rank: 0.15 if rank == 2 else 0.1).history)
    assert notes.describe(SlowRanks(found)) == (
        "rank 2 is slow: it comes about 50 ms after the others to all_reduce at job.py:1, "
        "which cost 2.4 s in 7.3 s (33%)"
    )


def test_two_late_ranks_are_both_named():
    assert Job(8).train(lambda rank: 0.2 if rank in (1, 6) else 0.1).slow() == [1, 6]


@pytest.mark.parametrize("size", [2, 3, 8])
@pytest.mark.parametrize("steps", [10, 30, 100])
def test_jitter_names_nobody(size, steps):
    chance = random.Random(size * steps)
    jobs = (Job(size).train(lambda _: chance.uniform(0.01, 0.1), steps) for _ in range(30))
    assert not any(job.slow() for job in jobs)


@pytest.mark.parametrize("seed", range(5))
def test_a_late_rank_is_found_in_jitter(seed):
    chance = random.Random(seed)
    assert Job(4).train(lambda rank: chance.gauss(0.1, 0.01) + 0.04 * (rank == 3)).slow() == [3]


def test_a_slow_start_and_a_rare_checkpoint_name_nobody():
    job = Job(2)
    for _ in range(4):
        job.work(lambda rank: 30 * (rank == 0))
        job.train(lambda _: 0.1, steps=20)
    assert job.slow() == []


def test_a_small_cost_names_nobody():
    assert Job(2).train(lambda rank: 1 + 0.02 * rank).slow() == []


def test_ranks_that_take_turns_name_nobody():
    job = Job(2)
    for _ in range(30):
        for worker in (0, 1):
            job.work(lambda rank, worker=worker: 0.1 * (rank == worker))
            job.meet(line=worker + 1)
    assert job.slow() == []


def test_buckets_that_are_all_late_count_once():
    job = Job(2)
    for _ in range(40):
        job.work(lambda rank: 0.1 + 0.1 * rank)
        for bucket in range(4):
            job.work(lambda _: 0.001)
            job.meet(blocks=bucket == 3)
    (found,) = slow_ranks.find(job.history)
    assert (found.call.rank, found.seconds / found.out_of) == (1, pytest.approx(0.5, abs=0.01))


def mesh(slow):
    job = Job(4)
    rows, columns = [(0, 1), (2, 3)], [(0, 2), (1, 3)]
    for _ in range(30):
        job.work(lambda rank: 0.2 if rank == slow else 0.1)
        for members in rows + columns:
            job.meet(group_of(*members, name=str(members)), line=1 if members in rows else 2)
    return job


def test_a_rank_that_has_waited_for_the_slow_one_is_not_named():
    assert mesh(slow=0).slow() == [0]


def test_nor_is_one_that_has_waited_for_another_machine():
    job = mesh(slow=0)
    for rank, log in job.history.ranks.items():
        log.host = f"node {rank % 2}"
    assert 1 not in job.slow()


def test_a_later_stage_of_a_pipeline_is_not_named():
    job = Job(2)
    for _ in range(30):
        call(job.history, 0, "send", job.world, peer=1)
        call(job.history, 1, "recv", job.world, peer=0)
        job.work(lambda rank: 0.1 * (rank + 1))
        job.meet()
    assert job.slow() == []


def test_a_clock_that_is_ahead_names_nobody_and_hides_nobody():
    job = Job(4).train(lambda rank: 0.15 if rank == 1 else 0.1)
    for rank in (2, 3):
        job.history.ranks[rank].host = "another"
        for made in job.history.ranks[rank].calls:
            made.time += 0.5
    assert job.slow() == [1]


def test_hosts_that_run_ahead_wait_for_nobody():
    job = Job(2, "nccl")
    job.work(lambda rank: 0.5 * rank)
    for _ in range(100):
        job.work(lambda _: 0.05)
        job.meet(blocks=False)
    assert job.slow() == []


def test_under_nccl_the_note_says_what_the_times_are():
    found = slow_ranks.find(Job(2, "nccl").train(lambda rank: 0.1 + 0.1 * rank).history)
    assert "may have cost" in notes.describe(SlowRanks(found))
    assert "their GPUs may still have been busy" in notes.describe(SlowRanks(found))


def test_a_real_job_names_its_slow_rank_on_a_pass(run_job):
    verdict = run_job("""
        model = DDP(nn.Linear(4, 4))
        for _ in range(20):
            time.sleep(0.06 * rank)
            model(x).sum().backward()
    """)
    assert (verdict.outcome, verdict.slow_ranks, verdict.culprit_ranks) == ("pass", [1], []), verdict.report
    assert "rank 1 is slow" in verdict.report
