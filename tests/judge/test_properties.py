"""No correct schedule is flagged, at any prefix, and every deadlock is found."""

from typing import get_args

from hypothesis import given
from hypothesis import strategies as st

from hangproof.judge.attempts import decide
from hangproof.judge.diagnose import diagnose
from hangproof.judge.proofs import matching, wait_graph
from hangproof.model.ending import Ending, Reason
from hangproof.model.frames import Frame
from histories import Player, block, call, group_of, leave, new_history

OPS = ["all_reduce", "barrier", "all_gather", "broadcast"]


@st.composite
def correct_programs(draw):
    """One order for everybody, so no deadlock. A call may come from lines of each rank's own."""
    size = draw(st.integers(2, 4))
    ranks = st.integers(0, size - 1)
    world = group_of(*range(size))
    subsets = draw(st.lists(st.sets(ranks, min_size=2), max_size=2))
    groups = [world, *(group_of(*sorted(members), name=str(i + 1)) for i, members in enumerate(subsets))]
    programs = [[] for _ in range(size)]
    for line in range(1, draw(st.integers(1, 12)) + 1):
        op = draw(st.sampled_from([*OPS, "p2p"]))
        if op == "p2p":
            sender, receiver = draw(st.lists(ranks, min_size=2, max_size=2, unique=True))
            programs[sender].append(("send", world, receiver, line))
            programs[receiver].append(("recv", world, sender, line))
            continue
        group, own_lines = draw(st.sampled_from(groups)), draw(st.booleans())
        root = draw(st.sampled_from(group.members)) if op == "broadcast" else -1
        for rank in group.members:
            programs[rank].append((op, group, root, line + 100 * rank * own_lines))
    return programs


@st.composite
def disturbed_programs(draw):
    """Correct programs, of which one rank's was then changed."""
    programs = draw(correct_programs())
    rank = draw(st.sampled_from([rank for rank, program in enumerate(programs) if program]))
    program = programs[rank]
    at, to = (draw(st.integers(0, len(program) - 1)) for _ in range(2))
    change = draw(st.sampled_from(["skip", "repeat", "move", "stop"]))
    if change == "stop":
        del program[at:]
    elif change == "skip":
        del program[at]
    else:
        program.insert(to, program[at] if change == "repeat" else program.pop(at))
    return programs


def is_flagged(history):
    return bool(matching.mismatches(history) or wait_graph.endless_waits(history))


@given(correct_programs(), st.randoms())
def test_a_correct_schedule_is_never_flagged(programs, random):
    player = Player(programs)
    history = player.history
    while movable := player.movable():
        player.move(random.choice(movable))
        assert not is_flagged(history)
    assert all(log.gone for log in player.history.ranks.values())
    assert diagnose(history, Ending("exited")).outcome == "pass"


@given(correct_programs(), st.data())
def test_a_correct_schedule_is_never_flagged_however_stale_or_missing_each_rank_is(programs, data):
    """Across machines each ledger is seen up to a point of its own."""
    history = new_history(len(programs))
    for rank, program in enumerate(programs):
        seen = data.draw(st.integers(-1, len(program) + 1))
        history.ranks[rank].absent = seen < 0
        made = [
            call(history, rank, op, group, line, peer=peer)
            for op, group, peer, line in program[: max(seen, 0)]
        ]
        if seen > len(program):
            leave(history, rank)
        elif made:
            block(history, made[-1])
    assert not is_flagged(history)
    assert not diagnose(history, Ending("stall", 60)).certain


@given(disturbed_programs(), st.randoms())
def test_a_schedule_is_flagged_if_and_only_if_it_deadlocks(programs, random):
    player = Player(programs)
    history = player.history
    flagged_on_the_way = False
    while movable := player.movable():
        player.move(random.choice(movable))
        flagged_on_the_way |= is_flagged(history)
    deadlocked = not all(log.gone for log in history.ranks.values())
    assert deadlocked or not flagged_on_the_way
    if deadlocked:
        found = diagnose(history, Ending("proof" if is_flagged(history) else "stall"))
        assert found.outcome == "hang"
        assert found.culprits
        assert found.places
        # A broadcast may finish without some members, so waiting in one is not always proof.
        assert found.certain or any(wait.call.op == "broadcast" for wait in history.open_waits())


@given(st.integers(3, 6), st.lists(st.sampled_from(OPS), min_size=1, max_size=10), st.data())
def test_the_one_rank_that_leaves_the_common_path_is_blamed_at_its_line(size, ops, data):
    """All ranks run one program, each call on a line of its own. One skips a call, adds one, or stops early."""
    world, rank = group_of(*range(size)), data.draw(st.integers(0, size - 1))
    common = [(op, world, 0 if op == "broadcast" else -1, 10 * n) for n, op in enumerate(ops, start=1)]
    at = data.draw(st.integers(0, len(common) - 1))
    line, extra = common[at][3], (data.draw(st.sampled_from(OPS[:-1])), world, -1, common[at][3] - 5)
    cause, line, own = data.draw(
        st.sampled_from(
            [
                ("skipped-collective", line, common[:at] + common[at + 1 :]),
                ("skipped-collective", line, common[:at]),
                ("extra-collective", line - 5, [*common[:at], extra, *common[at:]]),
            ]
        )
    )
    player = Player([own if n == rank else common for n in range(size)])
    while movable := player.movable():
        player.move(data.draw(st.sampled_from(movable)))
    found = diagnose(player.history, Ending("proof" if is_flagged(player.history) else "stall"))
    assert (found.cause, found.culprits) == (cause, (rank,))
    assert found.places[0] == (rank, Frame("/nowhere/job.py", line, "main"))


@given(disturbed_programs(), st.randoms())
def test_judging_changes_nothing(programs, random):
    player = Player(programs)
    while movable := player.movable():
        player.move(random.choice(movable))
    before = repr(player.history)
    for reason in get_args(Reason):
        decide([player.history], Ending(reason), None, lost_a_node=False)
    assert repr(player.history) == before
