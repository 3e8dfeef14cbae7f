from hangproof.supervise.timers import ProofTimer, StallTimer
from histories import block, call, group_of, new_history


def first_time(condition, seconds=100):
    return next((tick / 10 for tick in range(seconds * 10) if condition(tick / 10)), None)


def test_a_mismatch_that_blocks_is_proof_at_once():
    history = new_history(2)
    call(history, 0, "barrier", group_of(0, 1))
    call(history, 1, "all_reduce", group_of(0, 1))
    assert ProofTimer().is_proven(history, 0.0)


def test_a_late_rank_is_waited_for_but_for_less_than_a_second():
    history, clock = new_history(3), ProofTimer()
    call(history, 0, "barrier", group_of(0, 1, 2))
    call(history, 1, "all_reduce", group_of(0, 1, 2))
    assert 0 < first_time(lambda now: clock.is_proven(history, now)) < 1


def stalls_at(busy, stacks=lambda ranks: "same"):
    history = new_history(2)
    block(history, call(history, 0, "barrier", group_of(0, 1)))
    clock = StallTimer(10, lambda: busy, stacks)
    return first_time(lambda now: clock.has_stalled(history, now))


def test_idle_ranks_stall_at_the_limit():
    assert 10 <= stalls_at(set()) <= 12.5


def test_a_working_rank_never_stalls():
    assert stalls_at({1}) is None


def test_a_waiting_rank_that_spins_stalls_unless_its_stack_moves():
    assert 10 <= stalls_at({0}) <= 12.5
    assert stalls_at({0}, lambda ranks: object()) is None


def test_time_spent_suspended_is_no_stall():
    history, clock = new_history(2), StallTimer(10, lambda: set(), lambda ranks: ())
    assert not any(clock.has_stalled(history, now) for now in (0, 1, 3600, 3601))
