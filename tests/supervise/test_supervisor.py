"""When the supervisor reports, and when it ends a job. Times are those of the job's own clock, and cost nothing."""

import json
import shutil
import signal

import pytest

from hangproof.session import stored
from scripted_job import ScriptedJob

both_ways = pytest.mark.parametrize("watched", [False, True], ids=["run", "watch"])


def near(seconds, late_by=0.2):
    return pytest.approx(seconds + late_by / 2, abs=late_by / 2)


def mismatched(job):
    zero, one = job.add_ranks()
    zero.enter("barrier", line=3)
    one.enter("all_reduce", line=5)
    return zero, one


def held_up(job):
    """Rank 0 waits in a barrier, and rank 1 is at line 7."""
    zero, one = job.add_ranks()
    zero.enter("barrier", line=9)
    one.line = 7
    return zero, one


def finish(job, seconds, zero, one):
    job.at(
        seconds, lambda: one.enter("barrier", line=9), zero.leave, one.leave, zero.exit, one.exit, job.exit
    )


def outcomes(job):
    return [(result.verdict.outcome, result.left_running) for _, result in job.announced]


@both_ways
def test_a_proof_ends_the_job_at_once_and_the_stored_run_gives_the_same_verdict(tmp_path, watched):
    job = ScriptedJob(tmp_path, watched)
    mismatched(job)
    verdict = job.supervise().verdict
    assert (verdict.outcome, verdict.certain, job.closed_at, job.sent) == ("hang", True, near(0), [])
    assert verdict.exit_codes == ([None, None] if watched else [-9, -9])
    assert stored.explain([job.folder.path]).verdict.report.startswith(
        f"{verdict.report}\n  Note: the source"
    )
    assert json.loads((job.folder.path / "report.json").read_text())["fix"] == verdict.fix
    assert f"Fix: {verdict.fix}" in verdict.report


@both_ways
def test_a_stall_ends_the_job_at_its_limit_with_the_line_of_the_stuck_rank(tmp_path, watched):
    job = ScriptedJob(tmp_path, watched, stall=20)
    held_up(job)
    verdict = job.supervise().verdict
    assert (verdict.cause, verdict.culprit_ranks, verdict.sites[0].line) == ("stalled-rank", [1], 7)
    assert job.closed_at == near(20, late_by=2.2)


@both_ways
@pytest.mark.parametrize("why", ["works", "is suspended"])
def test_a_rank_outlasts_the_stall_limit_if_it(tmp_path, watched, why):
    job = ScriptedJob(tmp_path, watched, stall=5)
    zero, one = held_up(job)
    one.is_busy, job.is_stopped = why == "works", why == "is suspended"
    finish(job, 30, zero, one)
    verdict = job.supervise().verdict
    assert (verdict.outcome, verdict.fix, job.closed_at) == ("pass", None, near(30))


@both_ways
def test_the_timeout_ends_a_job_that_is_working(tmp_path, watched):
    job = ScriptedJob(tmp_path, watched, timeout=12, stall=5)
    held_up(job)[1].is_busy = True
    verdict = job.supervise().verdict
    assert (verdict.outcome, verdict.culprit_ranks, job.closed_at) == ("timeout", [1], near(12))


def test_without_a_stall_limit_a_stall_is_reported_once_and_the_job_may_still_pass(tmp_path):
    job = ScriptedJob(tmp_path, watched=True, stall=None)
    finish(job, 150, *held_up(job))
    job.supervise()
    assert outcomes(job) == [("hang", True), ("pass", False)]
    when, first = job.announced[0]
    assert when == near(60, late_by=2.2)
    assert first.verdict.summary == "rank 1 made no progress for 60 s, while rank 0 waited in barrier"
    assert first.verdict.notes == ["the job has been left running"]


def test_a_second_stall_is_reported_too(tmp_path):
    job = ScriptedJob(tmp_path, watched=True, stall=None)
    zero, one = held_up(job)
    job.at(70, lambda: one.enter("barrier", 9), zero.leave, one.leave, lambda: zero.enter("barrier", 9))
    finish(job, 140, zero, one)
    job.supervise()
    assert outcomes(job) == [("hang", True), ("hang", True), ("pass", False)]


def test_a_timeout_keeps_the_finding_of_a_stall_that_was_left_running(tmp_path):
    job = ScriptedJob(tmp_path, watched=True, timeout=80, stall=None)
    held_up(job)
    assert (job.supervise().verdict.cause, job.closed_at) == ("stalled-rank", near(80))


def test_report_only_ends_nothing_until_it_is_signalled(tmp_path):
    job = ScriptedJob(tmp_path, watched=True, timeout=10, stall=5, report_only=True)
    mismatched(job)
    job.at(40, lambda: job.signals.append(signal.SIGTERM))
    result = job.supervise()
    assert outcomes(job) == [("hang", True), ("hang", False)]
    assert (result.signal, job.sent) == (signal.SIGTERM, [(near(40), signal.SIGTERM)])
    assert job.closed_at == near(40.5), "no handler can run in ranks that are provably blocked"


def test_with_a_grace_a_proof_is_reported_at_once_and_ends_the_job_later(tmp_path):
    job = ScriptedJob(tmp_path, watched=True, grace=10)
    mismatched(job)
    job.supervise()
    assert outcomes(job) == [("hang", True), ("hang", False)]
    assert (job.announced[0][0], job.closed_at) == (near(0), near(10, late_by=2.2))


def test_the_grace_lasts_while_a_rank_still_works(tmp_path):
    job = ScriptedJob(tmp_path, watched=True, grace=10)
    zero, one, two = job.add_ranks(3)
    zero.enter("barrier", line=3)
    one.enter("all_reduce", line=5)
    two.is_busy = True
    job.at(25, lambda: setattr(two, "is_busy", False))
    assert (job.supervise().verdict.outcome, job.closed_at) == ("hang", near(33, late_by=4.2))


def test_a_cycle_becomes_a_proof_when_the_last_thread_that_could_end_it_has_gone(tmp_path):
    job = ScriptedJob(tmp_path, watched=False)
    zero, one = job.add_ranks()
    zero.enter("recv", line=3, peer=1)
    one.enter("recv", line=3, peer=0)
    one.has_an_active_thread = True
    job.at(7, lambda: setattr(one, "has_an_active_thread", False))
    assert (job.supervise().verdict.certain, job.closed_at) == (True, near(7, late_by=0.6))


@both_ways
def test_a_long_wait_for_a_rank_that_works_is_reported_once_and_ends_nothing(tmp_path, watched):
    job = ScriptedJob(tmp_path, watched, stall=5)
    zero, one = held_up(job)
    one.is_busy = True
    finish(job, 30, zero, one)
    job.supervise()
    (when, waiting), (_, last) = job.announced
    assert (when, waiting.left_running, last.verdict.outcome) == (near(5, late_by=0.8), True, "pass")
    assert waiting.verdict.summary.startswith("rank 0 waited for 5 s in barrier for rank 1")


@pytest.mark.parametrize(("restart", "outcome"), [(1, "pass"), (2, "hang")])
def test_hung_ranks_are_killed_for_torchrun_only_while_it_has_restarts_left(tmp_path, restart, outcome):
    job = ScriptedJob(tmp_path, watched=True)
    zero, one = job.add_ranks(job="first", restart=restart, max_restarts=2)
    zero.enter("barrier", line=3)
    one.enter("all_reduce", line=5)

    def start_again():
        ranks = job.add_ranks(job="second", restart=restart + 1, max_restarts=2, opened=1)
        job.at(6, *(rank.exit for rank in ranks), job.exit)

    job.at(5, start_again)
    assert job.supervise().verdict.outcome == outcome
    assert job.sent == ([(near(0), signal.SIGKILL)] if outcome == "pass" else [])


def test_a_failure_of_our_own_leaves_a_watched_job_to_finish(tmp_path, monkeypatch, capsys):
    job = ScriptedJob(tmp_path, watched=True)
    monkeypatch.setattr(job, "stacks", lambda *_, **__: 1 / 0)
    zero, one = mismatched(job)
    job.at(20, zero.exit, one.exit, lambda: job.exit(3))
    result = job.supervise()
    assert (result.verdict.outcome, result.status, job.sent, job.closed_at) == (
        "inconclusive",
        3,
        [],
        near(20),
    )
    assert "ZeroDivisionError" in capsys.readouterr().err


@pytest.mark.parametrize(("killed", "status", "outcome"), [(2, 0, "pass"), (2, 1, "crash"), (1, 0, "crash")])
def test_killed_ranks_are_done_only_if_all_were_killed_and_the_launcher_reports_success(
    tmp_path, killed, status, outcome
):
    job = ScriptedJob(tmp_path, watched=True)
    for rank in job.add_ranks():
        rank.enter("barrier", line=3)
        rank.leave()
        job.at(1, lambda rank=rank: rank.exit(-signal.SIGKILL * (rank.rank < killed)))
    job.at(2, lambda: job.exit(status))
    assert job.supervise().verdict.outcome == outcome


def test_a_record_that_the_job_deleted_is_said_to_be_lost(tmp_path):
    job = ScriptedJob(tmp_path, watched=True)
    job.at(1, lambda: shutil.rmtree(job.folder.path))
    finish(job, 2, *held_up(job))
    verdict = job.supervise().verdict
    assert (verdict.outcome, verdict.summary[:19]) == ("inconclusive", "the record was lost")


def test_a_crash_ends_our_own_ranks_as_torchrun_would(tmp_path):
    job = ScriptedJob(tmp_path, watched=False)
    zero, one = job.add_ranks()
    job.at(2, lambda: one.exit(3))
    job.at(4, lambda: zero.exit(-signal.SIGTERM))
    verdict = job.supervise().verdict
    assert (verdict.summary, verdict.exit_codes) == ("rank 1 exited with status 3", [-15, 3])
    assert (job.sent, job.closed_at) == ([(near(3), signal.SIGTERM)], near(4))


def test_a_rank_of_ours_without_a_ledger_is_no_pass(tmp_path):
    job = ScriptedJob(tmp_path, watched=False)
    (zero,) = job.add_ranks(only=[0])
    job.at(1, zero.exit, lambda: job.exit_codes.update({1: 0}))
    verdict = job.supervise().verdict
    assert (verdict.outcome, verdict.notes) == (
        "inconclusive",
        ["rank 1 could not be judged: there is no ledger"],
    )


def test_a_crash_that_no_launcher_acts_on_ends_the_job_after_ten_seconds(tmp_path):
    job = ScriptedJob(tmp_path, watched=True)
    _, one = held_up(job)
    job.at(2, lambda: one.exit(3))
    verdict = job.supervise().verdict
    assert (verdict.summary, verdict.exit_codes, job.closed_at) == (
        "rank 1 exited with status 3",
        [None, 3],
        near(12),
    )


def test_a_launcher_that_counts_restarts_is_left_to_act_on_a_crash(tmp_path):
    job = ScriptedJob(tmp_path, watched=True)
    zero, one = job.add_ranks(job="first", restart=0)
    zero.enter("barrier", line=9)
    job.at(2, lambda: one.exit(3))

    def restart():
        zero.exit(-signal.SIGTERM)
        job.at(31, *(rank.exit for rank in job.add_ranks(job="second", restart=1, opened=1)), job.exit)

    job.at(30, restart)
    verdict = job.supervise().verdict
    assert (verdict.outcome, job.closed_at) == ("pass", near(31))
    assert verdict.notes[0].startswith("attempt 1 of 2 ended as crash")


def test_only_the_latest_attempts_are_kept(tmp_path):
    job = ScriptedJob(tmp_path, watched=True)
    for n in range(20):
        job.at(n, lambda n=n: [rank.exit(1) for rank in job.add_ranks(job=str(n), opened=n)])
    job.at(21, lambda: job.exit(1))
    assert len(job.supervise().attempts) == 8


@pytest.mark.parametrize(
    ("stage", "status", "ends_at"), [("expected", 0, 31), ("joined", 0, 50), ("joined", 1, 2)]
)
def test_what_a_command_leaves_in_the_background_is_waited_for_only_if_it_is_the_job(
    tmp_path, stage, status, ends_at
):
    job = ScriptedJob(tmp_path, watched=True)
    (rank,) = job.add_ranks(1, stage=stage)
    job.at(1, lambda: job.exit(status))
    job.at(50, rank.exit)
    assert (job.supervise().status, job.closed_at) == (status, near(ends_at))


@pytest.mark.parametrize(
    ("watched", "number", "works", "grace"),
    [
        (False, signal.SIGTERM, True, 5),
        (True, signal.SIGINT, True, 5),
        (True, signal.SIGTERM, False, 30),
        (True, signal.SIGTERM, True, 99),
    ],
)
def test_a_signal_is_passed_on_and_handlers_get_their_time(tmp_path, watched, number, works, grace):
    job = ScriptedJob(tmp_path, watched)
    zero, one = job.add_ranks()
    zero.is_busy = works
    job.at(1, lambda: job.signals.append(number))
    job.at(100, zero.exit, one.exit, job.exit)
    result = job.supervise()
    assert (result.verdict.outcome, result.signal, job.sent) == ("interrupted", number, [(near(1), number)])
    assert job.closed_at == near(1 + grace, late_by=2.2)
    ((when, _),) = job.announced
    assert when == (near(1) if watched else job.closed_at)


@both_ways
def test_a_second_signal_ends_the_wait_for_handlers(tmp_path, watched):
    job = ScriptedJob(tmp_path, watched)
    job.add_ranks()
    for seconds in (1, 2):
        job.at(seconds, lambda: job.signals.append(signal.SIGTERM))
    job.supervise()
    assert job.closed_at == near(2)
