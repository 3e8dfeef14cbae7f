import pytest

from hangproof.judge import attempts
from hangproof.judge.diagnose import diagnose
from hangproof.judge.proofs import matching, wait_graph
from hangproof.model.ending import Ending
from hangproof.model.history import KEPT_CALLS, State
from hangproof.report import causes, notes
from hangproof.runs.trimming import trim
from histories import block, call, group_of, leave, new_history

PAIR = group_of(0, 1)


def test_a_call_that_may_yet_be_rejected_proves_nothing_until_its_rank_dies():
    history = new_history(2)
    call(history, 0, "all_reduce", PAIR)
    call(history, 1, "all_reduce", PAIR, count=5, state=State.CALLED)
    assert matching.mismatches(history) == []
    leave(history, 1, -6)
    assert [mismatch.what for mismatch in matching.mismatches(history)] == ["size"]


def test_a_rejected_call_gives_its_sequence_number_back():
    history = new_history(2)
    history.withdraw(call(history, 0, "all_gather", PAIR, state=State.CALLED))
    for rank in (0, 1):
        call(history, rank, "barrier", PAIR)
    assert matching.mismatches(history) == []
    assert history.ranks[0].collectives == 1


@pytest.mark.parametrize(
    ("first_wait", "proven"), [({}, True), ({"timeout": 5}, False), ({"other_threads": 1}, False)]
)
def test_a_cycle_is_proof_only_if_nothing_else_can_end_it(first_wait, proven):
    history = new_history(2)
    block(history, call(history, 0, "send", PAIR, peer=1), **first_wait)
    block(history, call(history, 1, "send", PAIR, peer=0))
    assert bool(wait_graph.endless_waits(history)) == proven


def test_nothing_is_proven_from_an_incomplete_ledger():
    history = new_history(2)
    block(history, call(history, 0, "barrier", PAIR))
    leave(history, 1)
    assert wait_graph.endless_waits(history)
    history.ranks[1].gap = "recording stopped"
    assert not wait_graph.endless_waits(history)


def test_a_receiver_of_a_broadcast_needs_only_the_root():
    history = new_history(3)
    for rank in (0, 1):
        block(history, call(history, rank, "broadcast", group_of(0, 1, 2), peer=0))
    leave(history, 2)
    assert wait_graph.endless_waits(history) == []


def test_ranks_that_agree_and_still_wait_blame_no_rank():
    history = new_history(2)
    for rank in (0, 1):
        block(history, call(history, rank, "all_reduce", PAIR))
    found = diagnose(history, Ending("stall", 60))
    assert (found.cause, found.certain, found.culprits) == ("stalled-collective", False, ())


def test_another_backend_than_the_one_asked_for_is_inconclusive():
    history = new_history(2)
    for rank in (0, 1):
        call(history, rank, "barrier", PAIR)
        leave(history, rank)
    found = diagnose(history, Ending("exited"), backend="nccl")
    assert (found.outcome, causes.words_of(found).summary) == (
        "inconclusive",
        "the job was asked to use nccl, but used gloo",
    )


def test_a_long_history_stays_bounded_and_keeps_an_early_swap():
    history = new_history(2)
    for rank, lines in enumerate([(1, 2), (2, 1)]):
        for line in lines:
            call(history, rank, "all_reduce", PAIR, line)
    for step in range(5 * KEPT_CALLS):
        for rank in (0, 1):
            call(history, rank, "barrier", PAIR, 3)
        if step % 1000 == 0:
            trim(history)
            assert matching.mismatches(history) == []
    assert len(history.paired[PAIR]) <= 2 * KEPT_CALLS + 1000
    assert len(history.ranks[0].calls) <= 2 * KEPT_CALLS
    for rank in (0, 1):
        leave(history, rank)
    assert diagnose(history, Ending("exited")).cause == "reordered-collectives"


@pytest.mark.parametrize("lost", [{"absent": True}, {"gap": "recording stopped"}])
def test_a_history_stays_bounded_beside_a_rank_that_is_not_recorded(lost):
    history, trio = new_history(3), group_of(0, 1, 2)
    vars(history.ranks[2]).update(lost)
    for step in range(5 * KEPT_CALLS):
        for rank in (0, 1):
            call(history, rank, "barrier", trio)
        call(history, 0, "send", trio, peer=2)
        if step % 1000 == 0:
            trim(history)
            assert matching.mismatches(history) == []
    assert len(history.paired[trio]) <= 2 * KEPT_CALLS + 1000
    assert sum(map(len, history.open_p2p.values())) <= 2 * KEPT_CALLS


def test_ranks_that_are_present_can_prove_a_hang_without_those_that_are_not():
    history = new_history(3)
    history.ranks[2].absent = True
    block(history, call(history, 0, "barrier", group_of(0, 1, 2)))
    assert wait_graph.endless_waits(history) == []
    leave(history, 1)
    found = diagnose(history, Ending("proof"))
    assert (found.certain, found.culprits, *map(notes.describe, found.notes)) == (
        True,
        (1,),
        "there is no record of rank 2",
    )


def test_a_history_stays_bounded_when_the_job_goes_on_after_a_mismatch():
    history = new_history(2)
    for step in range(5 * KEPT_CALLS):
        for rank in (0, 1):
            call(history, rank, "all_reduce", PAIR, dtype="int32" if (rank, step) == (1, 3) else "float32")
        if step % 1000 == 999:
            trim(history)
            assert [mismatch.one.seq for mismatch in matching.mismatches(history)] == [3]
    assert len(history.paired[PAIR]) <= 2 * KEPT_CALLS + 1000


def test_a_rank_left_in_new_group_after_a_stranger_took_its_place():
    history = new_history(3)
    ours, theirs = (group_of(*members, name="1")._replace(backend="") for members in ((0, 1), (1, 2)))
    call(history, 0, "new_group", ours, state=State.DONE)
    block(history, call(history, 1, "new_group", ours))
    call(history, 2, "new_group", theirs, line=2, state=State.DONE)
    for rank in (0, 2):
        block(history, call(history, rank, "barrier", group_of(0, 1, 2), line=3))
    found = diagnose(history, Ending("stall", 60))
    assert (found.cause, found.certain, found.culprits) == ("group-mismatch", False, (2,))


def test_a_stall_is_not_put_down_to_an_earlier_attempt_whose_launcher_ended_a_rank():
    earlier, stuck = new_history(2), new_history(2)
    leave(earlier, 0)
    leave(earlier, 1, code=-9)
    earlier.ranks[1].stopped_at = 1.0
    decided = attempts.decide([earlier, stuck], Ending("stall", 10), None, lost_a_node=False)
    assert (decided.finding.outcome, decided.finding.cause) == ("hang", "stalled-rank")
