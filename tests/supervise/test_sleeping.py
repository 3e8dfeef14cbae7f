"""While every rank gets on, the supervisor reads their ledgers less often."""

import functools

import pytest

from hangproof.supervise.monitor import Monitor
from scripted_job import ScriptedJob

POLL = 0.05


def call(rank, times=1):
    for _ in range(times):
        rank.enter("all_reduce", 3)
        rank.leave()


@pytest.fixture
def job(tmp_path):
    """Its ranks have just made a call, and the monitor has read it."""
    job = ScriptedJob(tmp_path, watched=False)
    job.start([])
    job.monitor = Monitor(job._job, job.folder, job, job, lambda: job.now)
    for rank in job.add_ranks():
        call(rank)
    job.monitor.refresh()
    job.monitor.sleep(10, [])
    for rank in job.ranks:
        call(rank)
    job.monitor.refresh()
    yield job
    job.close()


def polls_slept(job, *turns):
    """Each turn is what happens to each rank in one poll."""
    started = job.now
    for number, turn in enumerate(turns):
        job.at(started + (number + 0.5) * POLL, *(functools.partial(turn, rank) for rank in job.ranks))
    job.monitor.sleep(POLL, job.signals)
    return round((job.now - started) / POLL)


def test_a_busy_job_is_still_read_every_second(job):
    assert polls_slept(job, *[call] * 30) in (16, 17)


def test_a_wait_of_all_ranks_that_ends_at_once_does_not_end_the_sleep(job):
    for rank in job.ranks:
        job.at(job.now + 2 * POLL + 0.002, rank.leave)
    assert polls_slept(job, call, lambda rank: rank.enter("all_reduce", 3), call, call) == 5


@pytest.mark.parametrize(
    "turn",
    [
        lambda rank: None,
        lambda rank: rank.rank and call(rank),
        lambda rank: rank.enter("send", 4, 1 - rank.rank),
        lambda rank: (call(rank), rank.rank and rank.exit(1)),
        lambda rank: call(rank, 100),
        lambda rank: rank.move_another_thread(),
    ],
    ids=[
        "all stand still",
        "one stands still",
        "all wait",
        "one exits",
        "the ring might wrap",
        "only another thread moves",
    ],
)
def test_the_sleep_ends_in_the_poll_in_which(job, turn):
    assert polls_slept(job, call, call, turn, call) == 3


def test_a_signal_ends_the_sleep(job):
    assert polls_slept(job, call, lambda rank: (call(rank), job.signals.append(2)), call) == 2


def test_a_job_that_had_not_advanced_is_read_at_each_poll(job):
    polls_slept(job)
    job.monitor.refresh()
    assert polls_slept(job, call, call, call) == 1
