"""Whom `explain` blames, on the dumps of simulated NCCL jobs."""

import pickle
import random

import pytest

from hangproof.session import stored
from simulated_dumps import Job, Step, random_job


def explain(job, folder):
    fired = job.write(folder)
    return fired, stored.explain([folder], folder).verdict


def scripted(*programs, **options):
    """A job in which each rank makes the given calls."""

    class Scripted(Job):
        def groups_of(self, rank):
            return [("default_pg", tuple(self.ranks)), *(step.group for step in programs[rank])]

        def program(self, rank):
            return programs[rank]

    return Scripted(1, len(programs), 1, steps=1, **options)


def on(*members, op="all_reduce", name="G", **options):
    return Step(op, (name, members), **options)


@pytest.mark.parametrize("seed", range(60))
def test_no_innocent_rank_is_named(tmp_path, seed):
    fired, verdict = explain(random_job(random.Random(seed)), tmp_path)
    assert not verdict.certain
    assert set(verdict.culprit_ranks) <= fired


@pytest.mark.parametrize("seed", range(20))
def test_nor_one_whose_dump_was_lost(tmp_path, seed):
    chance = random.Random(seed)
    job = random_job(chance, ["host"], most_faults=2)
    job.lost = [chance.choice([rank for rank in job.ranks if rank not in job.faults])]
    fired, verdict = explain(job, tmp_path)
    assert set(verdict.culprit_ranks) <= fired


@pytest.mark.parametrize("seed", range(20))
def test_a_rank_that_stops_or_dies_alone_is_named(tmp_path, seed):
    fired, verdict = explain(random_job(random.Random(seed), ["host", "death"], most_faults=1), tmp_path)
    assert set(verdict.culprit_ranks) == fired


@pytest.mark.parametrize("seed", range(15))
def test_a_correct_job_is_not_called_broken(tmp_path, seed):
    _, verdict = explain(random_job(random.Random(seed), most_faults=0), tmp_path)
    assert (verdict.outcome, verdict.culprit_ranks) == ("inconclusive", [])


@pytest.mark.parametrize("only_active", [False, True])
def test_two_hangs_are_both_told(tmp_path, only_active):
    job = Job(2, 2, 1, faults={1: ("host", 14), 2: ("host", 16)}, only_active=only_active)
    _, verdict = explain(job, tmp_path)
    assert verdict.summary == (
        "rank 1 never reached the all_gather that rank 0 waited in; "
        "rank 2 never reached the all_gather that rank 3 waited in"
    )
    assert verdict.report.startswith(f"HANG (not certain): {verdict.summary}\n")
    assert verdict.culprit_ranks == [1, 2]
    assert [(site.rank, site.line) for site in verdict.sites[:2]] == [(1, 2), (2, 4)]
    assert "the hang of rank 2 is at /job/train.py:4" in verdict.report
    assert "no stack" not in verdict.report


def test_of_many_hangs_three_are_told_and_all_culprits_named(tmp_path):
    _, verdict = explain(Job(2, 5, 1, faults=dict.fromkeys(range(0, 10, 2), ("host", 14))), tmp_path)
    assert verdict.summary.endswith("; and 2 more hangs, with ranks 0, 2, 4, 6 and 8 to blame in all")


@pytest.mark.parametrize("only_active", [False, True])
def test_ranks_whose_peers_finished_their_calls_are_named(tmp_path, only_active):
    job = Job(4, 1, 1, faults={1: ("error", 18), 3: ("error", 18)}, only_active=only_active)
    _, verdict = explain(job, tmp_path)
    assert verdict.culprit_ranks == [1, 3]
    assert "each of ranks 1 and 3 has not finished several calls that its peers have" in verdict.report


@pytest.mark.parametrize(("timing", "culprits"), [(True, [2]), (False, [])])
def test_only_timing_shows_whose_kernel_never_ends(tmp_path, timing, culprits):
    _, verdict = explain(Job(faults={2: ("kernel", 18)}, timing=timing), tmp_path)
    assert (verdict.outcome, verdict.culprit_ranks) == ("hang", culprits)


def test_a_rank_without_a_dump_is_named_beside_another_culprit(tmp_path):
    _, verdict = explain(Job(2, 2, 1, faults={0: ("host", 14), 2: ("death", 14)}), tmp_path)
    assert verdict.culprit_ranks == [0, 2]


def test_but_not_where_most_dumps_are_missing(tmp_path):
    _, verdict = explain(Job(4, 1, 1, faults={1: ("death", 14)}, lost=(2, 3)), tmp_path)
    assert (verdict.outcome, verdict.culprit_ranks) == ("hang", [])
    assert verdict.summary.endswith("there is no record of ranks 1-3")


def test_a_roots_own_line_is_no_divergence(tmp_path):
    Job(3, 1, 1, faults={1: ("host", 12)}).write(tmp_path)
    dump = pickle.loads((tmp_path / "trace_0").read_bytes())
    dump["entries"][11]["frames"][0]["line"] = 50
    (tmp_path / "trace_0").write_bytes(pickle.dumps(dump))
    assert stored.explain([tmp_path]).verdict.culprit_ranks == [1]


def test_a_root_whose_broadcast_was_buffered_still_waits(tmp_path):
    _, verdict = explain(Job(2, 1, 1, faults={1: ("host", 11)}), tmp_path)
    assert (verdict.outcome, verdict.culprit_ranks) == ("hang", [1])


def test_an_unanswered_isend_does_not_excuse_a_rank(tmp_path):
    def stage(rank, sends):
        pipe, own = (rank % 2, rank % 2 + 2), on(rank & 2, (rank & 2) + 1)
        message = on(*pipe, op="send" if sends else "recv", peer=rank ^ 2, is_async=sends)
        return [message, own, own, on(0, 1, 2, 3)] if sends else [on(0, 1, 2, 3, then_syncs=True), message]

    job = scripted(*(stage(rank, rank < 2) for rank in range(4)), faults={1: ("host", 2)})
    assert explain(job, tmp_path)[1].culprit_ranks == [1]


@pytest.mark.parametrize("ring", [2000, 3])
def test_ranks_that_both_receive_first_wait_for_each_other(tmp_path, ring):
    def program(rank):
        return [*[on(0, 1)] * 4, *(on(0, 1, op=op, peer=1 - rank) for op in ("recv", "send"))]

    _, verdict = explain(scripted(program(0), program(1), ring=ring), tmp_path)
    assert (verdict.cause, verdict.culprit_ranks) == ("unmatched-message", [0, 1])


def test_groups_in_opposite_orders_do_not_blame_a_bystander(tmp_path):
    a, b, everyone = on(0, 1, name="A"), on(0, 1, name="B"), on(0, 1, 2)
    _, verdict = explain(scripted([a, b, a, b, everyone], [a, b, b, a, everyone], [everyone]), tmp_path)
    assert verdict.outcome == "hang"
    assert set() < set(verdict.culprit_ranks) <= {0, 1}


def test_a_mismatch_does_not_hide_a_hang_elsewhere(tmp_path):
    Job(3, 3, 1, faults={1: ("kernel", 14), 4: ("kernel", 14), 7: ("host", 14)}).write(tmp_path)
    for rank in (1, 4):
        dump = pickle.loads((tmp_path / f"trace_{rank}").read_bytes())
        dump["entries"][14]["profiling_name"] = "nccl:all_reduce"
        (tmp_path / f"trace_{rank}").write_bytes(pickle.dumps(dump))
    verdict = stored.explain([tmp_path]).verdict
    assert (verdict.certain, verdict.culprit_ranks) == (True, [1, 4, 7])


def test_a_call_that_nccl_retired_at_its_timeout_is_unfinished(tmp_path):
    Job(2, 1, 1, faults={1: ("host", 12)}).write(tmp_path)
    dump = pickle.loads((tmp_path / "trace_0").read_bytes())
    dump["entries"] = [{**entry, "retired": True} for entry in dump["entries"]]
    (tmp_path / "trace_0").write_bytes(pickle.dumps(dump))
    assert stored.explain([tmp_path]).verdict.culprit_ranks == [1]


@pytest.mark.parametrize(("backend", "unmarked"), [("nccl", [3]), ("nccl2", [1, 1]), ("nccl-lazy", [4, 1])])
def test_calls_that_are_not_yet_marked_as_finished_are_no_hang(tmp_path, backend, unmarked):
    Job(2, 1, 1, backend=backend).write(tmp_path)
    for rank, count in enumerate(unmarked):
        dump = pickle.loads((tmp_path / f"trace_{rank}").read_bytes())
        for entry in dump["entries"][-count:]:
            entry.update(retired=False, state="scheduled")
        (tmp_path / f"trace_{rank}").write_bytes(pickle.dumps(dump))
    verdict = stored.explain([tmp_path]).verdict
    assert (verdict.outcome, verdict.backend) == ("inconclusive", "nccl")
