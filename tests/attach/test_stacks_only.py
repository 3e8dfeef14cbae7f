"""The rules for one look at each rank's stacks."""

import pytest

from hangproof.judge.stacks_only import diagnose_stacks
from hangproof.model.history import ThreadStack
from hangproof.report import text
from hangproof.report.document import as_text
from sampled_jobs import BACKWARD, LOADER, call, history_of, library, line

SOURCE = """\
for batch in loader:
    loss.backward()
    dist.all_reduce(loss)
    total += loss.item()
if rank == 0:
    dist.all_reduce(best)
dist.barrier()
prepare()
work.wait()
store.wait(["ready"])
"""


def judged(*stacks, source=SOURCE):
    history = history_of(stacks, source)
    found = diagnose_stacks(history)
    assert not found.certain
    assert as_text(text.render(history, found, "/job", None)).startswith(found.outcome.upper())
    return found


def summary(found):
    return found.outcome, found.cause, found.culprits, found.places[0].frame.line


@pytest.mark.parametrize("source", [SOURCE, None])
def test_a_rank_that_waits_for_data_holds_the_others_up(source):
    found = judged(call("all_reduce", 3), line(1) + LOADER, source=source)
    assert summary(found) == ("hang", "stalled-rank", (1,), 1)


def test_a_call_under_a_condition_on_the_rank_is_extra():
    assert summary(judged(call("all_reduce", 6), call("barrier", 7))) == ("hang", "extra-collective", (0,), 6)


def test_a_call_on_a_subgroup_belongs_under_a_condition_on_the_rank():
    source = SOURCE.replace("(best)", "(best, group=leaders)")
    assert judged(call("all_reduce", 6), call("barrier", 7), source=source).culprits == ()


def test_of_two_ranks_in_different_calls_neither_is_named_without_a_reason():
    found = judged(call("all_reduce", 6), call("barrier", 7), source=None)
    assert summary(found) == ("hang", "different-collectives", (), 6)


def test_the_rank_that_is_apart_from_most_is_named_as_a_guess():
    found = judged(*[line(2) + BACKWARD] * 3, call("barrier", 7))
    assert (found.culprits, found.is_blame_observed) == ((3,), False)


def test_a_condition_on_the_rank_around_what_most_do_does_not_turn_the_blame():
    source = SOURCE.replace("rank == 0", "rank != 3")
    assert judged(*[call("all_reduce", 6)] * 3, call("barrier", 7), source=source).culprits == (3,)


def test_most_of_those_seen_are_not_most_of_the_job():
    assert judged(*[call("all_reduce", 3)] * 2, call("barrier", 7), *[None] * 5).culprits == ()


def test_a_rank_is_not_blamed_for_being_unseen():
    found = judged(*[call("all_reduce", 3)] * 3, None)
    assert summary(found) == ("inconclusive", "missing-record", (), 3)


@pytest.mark.parametrize("stack", [call("all_reduce", 3), line(2) + BACKWARD, line(8), line(1) + LOADER])
def test_ranks_in_one_place_may_be_working(stack):
    found = judged(stack, stack)
    assert (found.outcome, found.culprits) == ("inconclusive", ())


def test_ranks_at_two_places_in_a_step_may_be_working():
    assert judged(line(2) + BACKWARD, line(4)).outcome == "inconclusive"


@pytest.mark.parametrize(
    ("stack", "source"),
    [
        (line(4), SOURCE),
        (line(4), None),
        (line(9), SOURCE),
        (line(8) + library("torch/cuda/__init__.py:synchronize"), None),
    ],
)
def test_a_rank_that_may_be_waiting_for_a_collective_is_not_called_stalled(stack, source):
    assert judged(stack, call("barrier", 7), source=source).culprits == ()


def test_where_hosts_block_in_their_calls_any_other_line_is_outside():
    assert summary(judged(call("all_reduce", 3), line(8), source=None)) == ("hang", "stalled-rank", (1,), 8)


def test_a_wait_for_a_key():
    assert summary(judged(call("all_reduce", 3), line(10))) == ("hang", "store-wait", (1,), 10)


def test_ranks_that_all_send():
    assert summary(judged(call("send", 8), call("send", 8))) == ("hang", "unmatched-message", (0, 1), 8)


def test_a_rank_that_joins_a_thread_waits_where_that_thread_does():
    history = history_of([line(8) + library("threading.py:join"), call("barrier", 7)], SOURCE)
    history.ranks[0].stacks.append(ThreadStack(call("all_reduce", 3), "thread"))
    assert summary(diagnose_stacks(history)) == ("hang", "different-collectives", (), 3)


def test_no_stacks_at_all():
    found = judged(None, None)
    assert (found.outcome, found.culprits, found.places) == ("inconclusive", (), ())
