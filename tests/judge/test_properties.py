"""No correct schedule is flagged, at any prefix, and every deadlock is found."""

from hypothesis import given
from hypothesis import strategies as st

from hangproof.judge import waiting
from hangproof.judge.diagnose import diagnose
from hangproof.judge.referee import Referee
from hangproof.model.diagnosis import Ending
from hangproof.session.verdicts import conclude
from histories import Player, block, call, group_of, leave, new_history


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
        op = draw(st.sampled_from(["all_reduce", "barrier", "all_gather", "broadcast", "message"]))
        if op == "message":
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
    programs = draw(correct_programs())
    program = draw(st.sampled_from([program for program in programs if program]))
    at, to = (draw(st.integers(0, len(program) - 1)) for _ in range(2))
    change = draw(st.sampled_from(["skip", "repeat", "move", "stop"]))
    if change == "stop":
        del program[at:]
    elif change == "skip":
        del program[at]
    else:
        program.insert(to, program[at] if change == "repeat" else program.pop(at))
    return programs


def is_flagged(referee):
    return bool(referee.mismatches() or waiting.endless_waits(referee.history))


@given(correct_programs(), st.randoms())
def test_a_correct_schedule_is_never_flagged(programs, random):
    player = Player(programs)
    referee = Referee(player.history)
    while movable := player.movable():
        player.move(random.choice(movable))
        assert not is_flagged(referee)
    assert all(log.gone for log in player.history.ranks.values())
    assert diagnose(referee, Ending("exited")).outcome == "pass"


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
    assert not is_flagged(Referee(history))
    assert not diagnose(Referee(history), Ending("stall", 60)).certain


@given(disturbed_programs(), st.randoms())
def test_a_schedule_is_flagged_if_and_only_if_it_deadlocks(tmp_path_factory, programs, random):
    player = Player(programs)
    referee = Referee(player.history)
    flagged_on_the_way = False
    while movable := player.movable():
        player.move(random.choice(movable))
        flagged_on_the_way |= is_flagged(referee)
    deadlocked = not all(log.gone for log in player.history.ranks.values())
    assert deadlocked or not flagged_on_the_way
    if deadlocked:
        reason = "proof" if is_flagged(referee) else "stall"
        verdict = conclude(referee, Ending(reason), None, tmp_path_factory.getbasetemp())
        assert verdict.outcome == "hang"
        assert verdict.culprit_ranks
        assert verdict.sites
        # A broadcast may finish without some members, so waiting in one is not always proof.
        assert verdict.certain or any(wait.call.op == "broadcast" for wait in player.history.open_waits())
