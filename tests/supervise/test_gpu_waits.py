"""When the supervisor reports or ends a job whose hosts wait for their GPUs, on the job's own clock."""

import functools

import pytest

from scripted_job import ScriptedJob
from supervise.test_supervisor import both_ways, near, outcomes


def agreed(job):
    """Both ranks have queued one all_reduce."""
    ranks = job.add_ranks()
    for rank in ranks:
        rank.enqueue("all_reduce", line=3)
    return ranks


def spin(ranks, line):
    for rank in ranks:
        rank.line, rank.is_busy = line, True


@both_ways
def test_hosts_that_spin_are_reported_once_and_left_to_finish(tmp_path, watched):
    job = ScriptedJob(tmp_path, watched, stall=20)
    spin(ranks := agreed(job), line=4)
    job.at(100, *(rank.exit for rank in ranks), job.exit)
    assert job.supervise().verdict.outcome == "pass"
    assert (outcomes(job)[:-1], job.announced[0][0]) == ([("hang", True)], near(20, late_by=4.2))
    assert job.announced[0][1].verdict.summary == "ranks 0 and 1 spun on one line for 20 s"


def test_hosts_that_still_spin_at_the_time_limit_have_hung(tmp_path):
    job = ScriptedJob(tmp_path, False, stall=20, timeout=50)
    spin(agreed(job), line=4)
    verdict = job.supervise().verdict
    assert (verdict.cause, verdict.sites[0].line, job.closed_at) == ("stalled-rank", 4, near(50))


def test_hosts_that_compute_on_other_lines_are_not_reported(tmp_path):
    job = ScriptedJob(tmp_path, False, stall=20, timeout=100)
    ranks = agreed(job)
    for turn in range(10):
        job.at(10 * turn, functools.partial(spin, ranks, line=4 + turn % 2))
    job.supervise()
    assert outcomes(job) == [("timeout", False)]


def test_hosts_that_sleep_in_an_agreed_call_may_be_behind_a_long_kernel(tmp_path):
    job = ScriptedJob(tmp_path, False, stall=20)
    for rank in agreed(job):
        rank.enter("all_reduce", line=5)
        job.at(100, rank.leave, rank.exit)
    job.supervise()
    assert outcomes(job) == [("hang", True), ("pass", False)]


@pytest.mark.parametrize("is_rejected", [False, True])
def test_a_call_that_keeps_its_host_counts_once_it_has_lasted(tmp_path, is_rejected):
    job = ScriptedJob(tmp_path, False)
    zero, one = agreed(job)
    zero.enqueue("gather", line=5, peer=0, returns=False)
    one.enqueue("all_reduce", line=6)
    if is_rejected:
        job.at(0.3, zero.reject, lambda: zero.enqueue("all_reduce", line=6))
        job.at(5, zero.exit, one.exit)
    verdict = job.supervise().verdict
    assert (verdict.outcome, job.closed_at) == (("pass", near(5)) if is_rejected else ("hang", near(0.6)))


def test_a_first_call_may_be_rejected_after_its_group_has_taken_long_to_connect(tmp_path):
    job = ScriptedJob(tmp_path, False)
    zero, one = job.add_ranks()
    zero.enqueue("broadcast", line=5, peer=0, returns=False)
    one.enqueue("all_reduce", line=6, returns=False)
    job.at(10, zero.reject, lambda: zero.enqueue("all_reduce", line=6), one.leave)
    job.at(15, zero.exit, one.exit)
    assert (job.supervise().verdict.outcome, job.closed_at) == ("pass", near(15))


@pytest.mark.parametrize(("exits_at", "outcome", "ends_at"), [(15, "desync", 15), (500, "hang", 20)])
def test_a_sender_whose_peer_has_left_is_reported_at_once_but_gets_the_stall_limit(
    tmp_path, exits_at, outcome, ends_at
):
    job = ScriptedJob(tmp_path, False, stall=20)
    zero, one = agreed(job)
    zero.enqueue("send", line=5, peer=1)
    one.exit()
    job.at(exits_at, zero.exit)
    verdict = job.supervise().verdict
    assert (verdict.outcome, verdict.cause) == (outcome, "unmatched-message")
    assert (job.announced[0][0], job.closed_at) == (near(0.6), near(ends_at, late_by=2.2))
