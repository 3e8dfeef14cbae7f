"""The judge's rules for NCCL, on histories that are built by hand."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hangproof.judge import attempts
from hangproof.judge.diagnose import diagnose, is_provable
from hangproof.judge.proofs import device_waits, stream_replay, wait_graph
from hangproof.model.ending import Ending
from hangproof.model.history import Placement, State
from hangproof.model.operations import Raised
from hangproof.report import causes, notes
from histories import Player, block, enqueue, group_of, leave, new_history

PAIR = group_of(0, 1, backend="nccl")
GROUPS = [group_of(*members, name=str(members), backend="nccl") for members in ((0, 1, 2), (0, 1), (1, 2))]
STALL = Ending("stall", 60)


@st.composite
def programs(draw):
    """Calls that all have their counterparts, which some ranks then make in another order, or leave out."""
    found = [[], [], []]
    for line in range(draw(st.integers(1, 8))):
        if draw(st.booleans()):
            group = draw(st.sampled_from(GROUPS))
            for rank in group.members:
                found[rank].append(("all_reduce", group, -1, line))
        else:
            sender, receiver, _ = draw(st.permutations(range(3)))
            found[sender].append(("send", GROUPS[0], receiver, line))
            found[receiver].append(("recv", GROUPS[0], sender, line))
    changed = draw(st.sets(st.integers(0, 2)))
    return [
        draw(st.permutations(calls))[draw(st.integers(0, 1)) :] if rank in changed else calls
        for rank, calls in enumerate(found)
    ]


def places(history):
    return {wait.call.rank: (wait.call.op, wait.call.site) for wait in history.open_waits()}


@given(programs())
def test_each_device_is_stuck_where_gloo_would_have_blocked_its_host(programs):
    player, history = Player(programs), new_history(3)
    while movable := player.movable():
        player.move(movable[0])
    for rank, program in enumerate(programs):
        for op, group, peer, line in program:
            enqueue(history, rank, op, group, line, peer)
    assert places(stream_replay.as_devices_see_it(history)) == places(player.history)
    assert not wait_graph.endless_waits(history), "an order alone is no proof"
    assert [len(log.calls) for log in history.ranks.values()] == list(map(len, programs))


def aborted_after(seconds, answered):
    history = new_history(2)
    for rank in (0, 1) if answered else (0,):
        enqueue(history, rank, "all_reduce", PAIR, time=1000.0)
    leave(history, 0, code=-6)
    history.ranks[0].exiting, history.ranks[0].aborted_at = False, 1000.0 + seconds
    return diagnose(history, Ending("exited"))


@pytest.mark.parametrize(
    ("seconds", "answered", "cause", "culprits"),
    [
        (660, False, "stalled-rank", (1,)),
        (660, True, "stalled-collective", ()),
        (30, False, "killed", (0,)),
        (3000, True, "killed", (0,)),
    ],
)
def test_an_abort_is_the_watchdogs_only_if_its_time_fits(seconds, answered, cause, culprits):
    found = aborted_after(seconds, answered)
    assert (found.cause, found.culprits) == (cause, culprits)
    assert any("watchdog" in notes.describe(note) for note in found.notes) == (cause != "killed")


@pytest.mark.parametrize(
    ("raised_after", "cause"), [(None, "stalled-rank"), (660, "stalled-rank"), (30, "exception")]
)
def test_a_rank_that_the_watchdog_lets_out_of_its_barrier_was_still_waiting(raised_after, cause):
    history = new_history(2)
    enqueue(history, 0, "barrier", PAIR, time=1000.0).state = State.DONE
    leave(history, 0, code=-6)
    history.ranks[0].aborted_at = 1661.0
    if raised_after:
        history.ranks[0].failure = Raised("ValueError", "the loss is NaN", (), time=1000.0 + raised_after)
    found = diagnose(history, Ending("exited"))
    assert (found.cause, found.culprits) == (cause, (1,) if cause == "stalled-rank" else (0,))


def test_a_host_that_is_still_in_another_call_has_not_agreed():
    history = new_history(2)
    enqueue(history, 0, "gather", PAIR, line=3, peer=0, state=State.CALLED)
    enqueue(history, 1, "all_reduce", PAIR, line=5)
    assert not is_provable(history), "torch may yet reject the gather"
    for ending in (STALL, Ending("proof")):
        found = attempts.judge(history, ending).finding
        assert {found.evidence.call.op, found.evidence.other_call.op} == {"gather", "all_reduce"}


def test_a_backend_queues_if_torch_said_so_whatever_its_name():
    history, group = new_history(2), group_of(0, 1, backend="xccl")._replace(is_on_device=True)
    enqueue(history, 0, "all_reduce", group)
    leave(history, 1)
    assert is_provable(history)


@pytest.mark.parametrize(
    ("op", "peer", "runs_on"),
    [("send", 1, True), ("broadcast", 0, True), ("reduce", 1, True), ("recv", 1, False), ("broadcast", 1, False),
     ("all_reduce", -1, False)],
)  # fmt: skip
def test_only_a_rank_that_gives_data_may_run_on_without_its_peer(op, peer, runs_on):
    history = new_history(2)
    enqueue(history, 0, op, PAIR, peer=peer)
    leave(history, 1)
    assert is_provable(history)
    assert device_waits.may_run_on(history) == runs_on
    assert diagnose(history, Ending("proof")).certain != runs_on


def test_a_wait_is_behind_a_kernel_only_if_no_peer_is_lacking():
    history = new_history(2)
    block(history, enqueue(history, 0, "barrier", PAIR))
    assert device_waits.ranks_behind_a_kernel(history) == set()
    enqueue(history, 1, "barrier", PAIR)
    assert device_waits.ranks_behind_a_kernel(history) == {0}


def starting_on(*devices):
    history = new_history(2)
    for rank, device in enumerate(devices):
        log = history.ranks[rank]
        log.starting = enqueue(history, rank, "all_reduce", PAIR, state=State.CALLED)
        log.placements.append(Placement(log.starting, device))
        block(history, log.starting)
    return history


def test_a_connection_that_never_ends_is_the_machines_unless_the_ranks_share_a_gpu():
    found = diagnose(starting_on("GPU-a", "GPU-b"), STALL)
    assert causes.words_of(found).summary == (
        "ranks 0 and 1 agreed on all_reduce, the first NCCL collective, but it did not finish in 60 s"
    )
    assert diagnose(starting_on("", ""), STALL).cause == "stalled-collective"
    found = diagnose(starting_on("GPU-a", "GPU-a"), STALL)
    assert (found.cause, found.culprits, found.certain) == ("shared-device", (0, 1), False)


def test_ranks_that_connected_on_one_gpu_are_not_accused():
    history = starting_on("GPU-a", "GPU-a")
    for log in history.ranks.values():
        log.starting.state, log.starting = State.ACCEPTED, None
        log.waits.clear()
        leave(history, log.rank)
    assert diagnose(history, Ending("exited")).outcome == "pass"


def test_a_collective_behind_an_unanswered_message_is_not_the_machines():
    history = new_history(2)
    enqueue(history, 0, "send", PAIR, line=7, peer=1).held_at = 0
    for rank, log in history.ranks.items():
        log.starting = enqueue(history, rank, "barrier", PAIR, state=State.CALLED)
        block(history, log.starting)
    found = diagnose(history, STALL)
    assert (found.cause, found.culprits, found.places[0].frame.line) == ("unmatched-message", (0,), 7)
