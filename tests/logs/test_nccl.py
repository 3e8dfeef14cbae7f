"""Timeouts of NCCL's watchdog: who never came, and who made another call."""

import pytest

from logs.messages import (
    RELEASES,
    STEPS,
    abort,
    answer,
    dump_signal,
    explain,
    prefixed,
    stuck_watchdog,
    timeout,
    timeouts,
    torchrun,
    waited,
)

ENDED = torchrun([-6, -15, -15, -15])


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize("late", [1, 3])
def test_the_one_rank_without_a_timeout_never_arrived(tmp_path, release, late):
    verdict = explain(tmp_path, [*STEPS, *timeouts({0, 1, 2, 3} - {late}, release), *ENDED])
    assert answer(verdict) == ("hang", "stalled-rank", [late], None)
    assert (verdict.world_size, verdict.blame, verdict.backend) == (4, "inferred", "nccl")
    assert "job.log:3" in verdict.report
    assert "hangproof attach" in verdict.fix


@pytest.mark.parametrize("release", RELEASES)
def test_where_all_ranks_wait_alike_nobody_is_blamed(tmp_path, release):
    verdict = explain(tmp_path, [*STEPS, *timeouts(range(4), release), *ENDED])
    assert answer(verdict) == ("hang", "stalled-collective", [], None)


@pytest.mark.parametrize("release", RELEASES[:-1])
def test_the_minority_made_another_call(tmp_path, release):
    lines = [*timeouts([0, 1, 3], release), *timeout(2, release, op="BROADCAST")]
    assert answer(explain(tmp_path, lines)) == ("hang", "different-collectives", [2], None)


@pytest.mark.parametrize(
    ("op", "sizes", "cause", "culprits"),
    [
        ("ALLREDUCE", [8, 8, 6, 8], "argument-mismatch", [2]),
        ("ALLREDUCE", [1, 8, 8, 8], "different-collectives", [0]),
        ("ALLREDUCE", [8, 8, 6, 6], "argument-mismatch", [0, 1, 2, 3]),
        ("ALLTOALL_BASE", [8, 8, 6, 8], "stalled-collective", []),
        ("GATHER", [8, 8, 6, 8], "stalled-collective", []),
    ],
)
def test_sizes_count_only_where_they_must_be_equal(tmp_path, op, sizes, cause, culprits):
    lines = [
        "world_size=4",
        *(line for rank, size in enumerate(sizes) for line in timeout(rank, op=op, size=size)),
    ]
    assert answer(explain(tmp_path, lines)) == ("hang", cause, culprits, None)


def test_a_few_ranks_of_many_do_not_show_which_call_is_odd(tmp_path):
    lines = ["world_size=16", *timeouts([0, 1]), *timeout(2, op="BROADCAST")]
    assert answer(explain(tmp_path, lines)) == ("hang", "different-collectives", [], None)


def test_calls_behind_the_stuck_one_time_out_too(tmp_path):
    lines = [
        "world_size=3",
        *timeout(0, "2.1", seq=43, op="BROADCAST"),
        *timeouts(range(3), "2.1"),
        *timeout(1, "2.1", seq=42),
    ]
    assert answer(explain(tmp_path, lines)) == ("hang", "stalled-collective", [], None)


def test_counters_name_late_ranks_even_in_part_of_a_log(tmp_path):
    lines = [*timeouts([8, 9]), *dump_signal(10, 40, 40, sender=9), *dump_signal(11, 40, 40, sender=9)]
    verdict = explain(tmp_path, [*lines, *dump_signal(12, 41, 40, sender=9)])
    assert (verdict.culprit_ranks, verdict.blame) == ([10, 11], "observed")


def test_one_rank_that_waits_while_all_the_others_are_idle_may_be_right_or_wrong(tmp_path):
    idle = [line for rank in (1, 2, 3) for line in dump_signal(rank, 40, 40, sender=0)]
    verdict = explain(tmp_path, [*timeout(0), *idle])
    assert answer(verdict) == ("hang", "stalled-rank", [], None)
    assert "rank 0 waited in ALLREDUCE 41 (1024 elements), which ranks 1-3 never made" in verdict.summary


def test_a_rank_that_finished_the_call_did_arrive(tmp_path):
    lines = [*STEPS, *timeouts([0, 1, 2], op="BROADCAST"), *dump_signal(3, 41, 41, sender=0), *ENDED]
    assert explain(tmp_path, lines).culprit_ranks == []


def test_the_counters_of_an_idle_group_blame_nobody(tmp_path):
    idle = [line for rank in range(4) for line in dump_signal(rank, 3 + rank, 3 + rank)]
    assert explain(tmp_path, [*timeouts(range(4), group=1), *idle]).culprit_ranks == []


@pytest.mark.parametrize(("seq", "culprits"), [(40, [3]), (42, [])])
def test_a_rank_that_is_left_behind_is_named_but_not_one_that_is_ahead(tmp_path, seq, culprits):
    assert explain(tmp_path, [*timeouts(range(3)), *timeout(3, seq=seq)]).culprit_ranks == culprits


@pytest.mark.parametrize("release", ["2.3", "2.5", "2.14", "2.16"])
@pytest.mark.parametrize(("members", "late"), [([4, 5, 6, 7], 6), ([1, 3, 5, 7], 7), ([4, 5, 6, 7], 4)])
def test_a_rank_within_a_group_is_not_taken_for_a_rank_of_the_job(tmp_path, release, members, late):
    waits = [timeout(rank, release, group=2, group_rank=n) for n, rank in enumerate(members) if rank != late]
    lines = [*STEPS, *(line for wait in waits for line in wait), *torchrun([-15] * 5 + [-6, -15, -15])]
    assert explain(tmp_path, lines).culprit_ranks == [late]


def test_another_call_within_a_group_is_named_by_the_rank_of_the_job(tmp_path):
    waits = [timeout(4 + n, group=2, group_rank=n, size=8 if n == 1 else 9) for n in range(4)]
    assert explain(tmp_path, [line for wait in waits for line in wait]).culprit_ranks == [5]


def test_an_old_release_does_not_say_whose_a_small_group_is(tmp_path):
    lines = ["world_size=8", *timeouts([0, 1, 3], "2.1"), *timeout(2, "2.1", op="BROADCAST")]
    assert explain(tmp_path, [*lines, *torchrun([-15] * 4 + [-6] * 4)]).culprit_ranks == []


@pytest.mark.parametrize("release", ["2.2", "2.3", "2.7"])
def test_two_groups_are_not_compared(tmp_path, release):
    groups = (2, 3) if release == "2.7" else (1, 1)
    waits = [timeout(r, release, group=groups[r // 2], group_rank=r % 2, size=8 + r // 2) for r in range(4)]
    assert explain(tmp_path, [line for wait in waits for line in wait]).culprit_ranks == []


def test_a_rank_that_waits_on_another_group_is_not_the_late_one(tmp_path):
    lines = [*timeouts([0, 1]), *timeout(2, seq=7, group=2, group_rank=0)]
    lines += dump_signal(2, 40, 40) + dump_signal(3, 40, 40, sender=2)
    assert explain(tmp_path, lines).culprit_ranks == [3]


def test_a_rank_that_is_alone_on_another_group_made_another_call(tmp_path):
    lines = [*timeouts([0, 1, 2]), *timeout(3, seq=7, group=1)]
    assert answer(explain(tmp_path, lines)) == ("hang", "different-collectives", [3], None)


@pytest.mark.parametrize(
    ("ops", "cause", "culprits"),
    [
        (["RECV", "RECV"], "unmatched-message", [0, 1]),
        (["SEND", "RECV"], "unmatched-message", []),
        (["ALLREDUCE", "ALLREDUCE", "RECV"], "unmatched-message", []),
        (["COALESCED", "COALESCED", "ALLREDUCE"], "stalled-collective", []),
    ],
)
def test_the_ends_of_a_message_differ_by_design(tmp_path, ops, cause, culprits):
    lines = [
        f"world_size={len(ops)}",
        *(line for rank, op in enumerate(ops) for line in timeout(rank, op=op)),
    ]
    assert answer(explain(tmp_path, lines)) == ("hang", cause, culprits, None)


@pytest.mark.parametrize(
    ("lines", "culprits"),
    [
        ([*timeouts([0, 1, 3]), *stuck_watchdog(2)], [2]),
        ([*STEPS, *stuck_watchdog(0), *ENDED], [0]),
        ([*STEPS, *(stuck_watchdog(rank)[0] for rank in range(4)), *ENDED], []),
        ([*STEPS, *(stuck_watchdog(rank)[0] for rank in (0, 1)), *ENDED], []),
    ],
)
def test_a_stuck_watchdog_is_to_blame_only_if_it_is_the_only_one(tmp_path, lines, culprits):
    verdict = explain(tmp_path, lines)
    assert (verdict.outcome, verdict.culprit_ranks) == ("hang", culprits)


@pytest.mark.parametrize("release", ["1.13", "2.7"])
@pytest.mark.parametrize(
    "finding",
    [
        "\t     [2] finished collective #40, but didn't join collective #41 (count from 1)",
        "\t - To our best knowledge, ranks [2] are the lagging ranks that caused this timeout. They never joined",
    ],
)
def test_the_desync_report_is_believed(tmp_path, release, finding):
    lines = [*timeout(3, release), "\t - [3] Timeout at collective: ALLREDUCE, #41", finding]
    assert explain(tmp_path, lines).culprit_ranks == [2]


def test_the_desync_report_has_the_calls_of_ranks_that_the_log_lacks(tmp_path):
    report = ["#41 started ranks:", "  [0, 1, 3] started ALLREDUCE", "  [2] started BROADCAST"]
    lines = [*timeout(0), *prefixed("\t   ", report), *abort(0)]
    assert answer(explain(tmp_path, lines)) == ("hang", "different-collectives", [2], None)


def test_the_stack_of_the_failed_collective_gives_the_line(tmp_path):
    stack = [
        "[rank1]:[E114 17:26:49.1 ProcessGroupNCCL.cpp:785] Stack trace of the failed collective: ",
        "#0 broadcast from /opt/venv/lib/python3.11/site-packages/torch/distributed/distributed_c10d.py:3781",
        "#1 save from /job/train.py:35",
        "#2 <module> from /job/train.py:90",
    ]
    verdict = explain(tmp_path, [*timeouts([0, 2]), *timeout(1, op="BROADCAST"), *stack])
    assert [(s.rank, s.file, s.line, s.function) for s in verdict.sites] == [(1, "/job/train.py", 35, "save")]


def test_a_group_of_the_first_ranks_is_known_to_be_small_once_the_others_have_spoken(tmp_path):
    lines = [*STEPS, *timeouts([0, 1, 3], group=2)]
    idle = [line for rank in (2, 4, 5, 6, 7) for line in dump_signal(rank, 9, 9, sender=0)]
    ended = torchrun([-6] + [-15] * 7)
    assert explain(tmp_path, [*lines, *ended]).culprit_ranks == []
    assert explain(tmp_path, [*lines, *idle, *ended]).culprit_ranks == [2]


@pytest.mark.parametrize(("function", "culprits"), [("all_gather_tensor", [0]), ("batch_isend_irecv", [])])
def test_the_stack_tells_whether_a_coalesced_call_is_a_collective(tmp_path, function, culprits):
    stack = [
        "[rank0]:[E114 17:26:49.1 ProcessGroupNCCL.cpp:785] Stack trace of the failed collective: ",
        f"#0 {function} from /opt/venv/lib/python3.11/site-packages/torch/distributed/calls.py:9",
        "#1 <module> from /job/train.py:90",
    ]
    lines = ["world_size=3", *timeout(0, op="COALESCED"), *stack, *timeouts([1, 2])]
    assert explain(tmp_path, lines).culprit_ranks == culprits


def test_one_rank_s_traceback_says_nothing_of_the_others_calls(tmp_path):
    error = "torch.distributed.DistBackendError: Watchdog caught collective operation timeout"
    verdict = explain(tmp_path, [*STEPS, *timeouts(range(4), "2.16"), *waited(1, error, "barrier"), *ENDED])
    assert (verdict.culprit_ranks, "rank 1 waited in barrier" in verdict.summary) == ([], True)
