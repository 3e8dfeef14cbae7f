"""Ledgers are sorted into attempts without a common clock."""

from hypothesis import given
from hypothesis import strategies as st

from hangproof.ledger.writer import Writer
from hangproof.runs.identity import RankIdentity, group_into_attempts, read_identity


def process(name, rank, size=2, folder="a", **facts):
    return RankIdentity(name, folder, rank, size, **facts)


def names(processes):
    return [
        sorted(process.stem for process in members.values()) for members in group_into_attempts(processes)
    ]


@given(st.integers(1, 4), st.integers(1, 4), st.booleans(), st.randoms())
def test_restarts_are_told_apart_whatever_the_clocks_and_the_order_of_arrival(size, count, one_store, random):
    clocks = {"a": random.randrange(10**6), "b": random.randrange(10**6)}
    processes = []
    for attempt in range(count):
        for rank in random.sample(range(size), size):
            folder, job = "ab"[rank % 2], "job" if one_store else f"job {attempt}"
            join_order = len(processes) if one_store else len(processes) % size
            opened = clocks[folder] + len(processes)
            processes.append(
                process(
                    f"{attempt}/{rank}", rank, size, folder, job=job, join_order=join_order, opened=opened
                )
            )
    random.shuffle(processes)
    assert names(processes) == [[f"{attempt}/{rank}" for rank in range(size)] for attempt in range(count)]


def test_the_newest_process_with_a_ranks_variables_stands_in_until_one_joins():
    processes = [
        process("joined", 0, job="job"),
        process("prepare", 1, stage="expected", opened=1),
        process("train", 1, stage="expected", opened=2),
    ]
    assert names(processes) == [["joined", "train"]]
    assert names([*processes, process("real", 1, job="job", join_order=2)]) == [["joined", "real"]]


def test_a_launcher_that_has_rank_variables_itself_is_no_attempt():
    workers = [process(f"worker {rank}", rank, 4, job="job", restart=0) for rank in range(4)]
    assert len(group_into_attempts([process("agent", 0, stage="expected"), *workers])) == 1


def test_a_worker_of_another_torchrun_does_not_fill_a_vacancy():
    ours = process("ours", 0, job="job", parent=10, is_sole=True, restart=0)
    theirs = process("theirs", 1, stage="expected", parent=20, is_sole=True, restart=0)
    assert names([ours, theirs]) == [["ours"]]


def test_a_header_that_makes_no_sense_gives_no_identity(tmp_path):
    for name, header in {"far": (2, 2), "huge": (0, 10**9), "text": ("0", 2)}.items():
        Writer(str(tmp_path / name), dict(zip(("rank", "world_size"), header, strict=True))).close()
        assert read_identity(str(tmp_path / name), "a") is None
