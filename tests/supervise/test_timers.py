import pytest

from hangproof.model.history import State
from hangproof.supervise.activity import Work
from hangproof.supervise.timers import ProofTimer, StallTimer
from histories import block, call, group_of, new_history


def first_time(condition, seconds=100):
    return next((tick / 10 for tick in range(seconds * 10) if condition(tick / 10)), None)


def test_a_mismatch_that_blocks_is_proof_at_once():
    history = new_history(2)
    call(history, 0, "barrier", group_of(0, 1))
    call(history, 1, "all_reduce", group_of(0, 1))
    assert ProofTimer().is_proven(history, 0.0, check_threads=print)


def test_a_late_rank_is_waited_for_but_for_less_than_a_second():
    history, clock = new_history(3), ProofTimer()
    call(history, 0, "barrier", group_of(0, 1, 2))
    call(history, 1, "all_reduce", group_of(0, 1, 2))
    assert 0 < first_time(lambda now: clock.is_proven(history, now, check_threads=print)) < 1


def stalls_at(work, stacks=lambda ranks: "same", backend="gloo"):
    """Rank 0 waits for rank 1."""
    history = new_history(2)
    block(history, call(history, 0, "barrier", group_of(0, 1, backend=backend)))
    clock = StallTimer(10, lambda: work, stacks)
    return first_time(lambda now: clock.has_stalled(history, now))


def test_idle_ranks_stall_at_the_limit():
    assert 10 <= stalls_at({}) <= 12.5


def test_a_working_rank_never_stalls():
    assert stalls_at({1: Work(by_main_thread=True)}) is None
    assert stalls_at({1: Work(by_helpers=True)}) is None


def test_the_helpers_of_a_waiting_rank_are_no_progress():
    assert 10 <= stalls_at({0: Work(by_helpers=True)}) <= 12.5


def test_a_waiting_rank_that_spins_stalls_unless_its_stack_moves():
    spinning = {0: Work(by_main_thread=True)}
    assert 10 <= stalls_at(spinning, backend="nccl") <= 12.5
    assert stalls_at(spinning, lambda ranks: object(), backend="nccl") is None


@pytest.mark.parametrize(
    ("backend", "is_awaited", "stalls"),
    [("gloo", False, False), ("nccl", True, False), ("nccl", False, True)],
)
def test_cpu_time_beside_an_async_call_is_work_unless_nccl_may_spin(backend, is_awaited, stalls):
    history = new_history(2)
    call(history, 1, "all_reduce", group_of(0, 1, name="async", backend=backend))
    if is_awaited:
        block(history, call(history, 0, "barrier", group_of(0, 1)))
    clock = StallTimer(10, lambda: {1: Work(by_main_thread=True)}, lambda ranks: "same")
    assert (first_time(lambda now: clock.has_stalled(history, now)) is not None) == stalls


@pytest.mark.parametrize(
    ("is_batched", "peers_state", "stalls"),
    [(True, State.CALLED, True), (True, State.ACCEPTED, False), (False, State.CALLED, False)],
)
def test_a_batch_may_spin_while_its_peer_connects(is_batched, peers_state, stalls):
    history, group = new_history(2), group_of(0, 1, backend="nccl")
    send = call(history, 0, "send", group, peer=1)
    send.operation = send.operation._replace(is_batched=is_batched)
    call(history, 1, "recv", group, peer=0, state=peers_state)
    clock = StallTimer(10, lambda: {0: Work(by_main_thread=True)}, lambda ranks: "same")
    assert (first_time(lambda now: clock.has_stalled(history, now)) is not None) == stalls


def test_time_spent_suspended_is_no_stall():
    history, clock = new_history(2), StallTimer(10, dict, lambda ranks: ())
    assert not any(clock.has_stalled(history, now) for now in (0, 1, 3600, 3601))
