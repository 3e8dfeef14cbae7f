"""Groups that a job builds by hand, as in `ProcessGroupGloo(store, rank, size)`."""

import textwrap

import pytest

from support import assert_names_the_marked_line, write_job

PRELUDE = """\
import contextlib, os, sys, threading, time
from datetime import timedelta
import torch, torch.distributed as dist
rank, world, x = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), torch.ones(4)
SHORT = timedelta(seconds=0.1)
def build(name="all", at=None, size=None, **options):
    store = dist.FileStore(name + ".store", -1)
    return dist.ProcessGroupGloo(store, rank if at is None else at, size or world, **options)
def wrapped(backend):
    group = dist.ProcessGroup(dist.HashStore(), backend.rank(), backend.size())
    group._set_default_backend(dist.ProcessGroup.BackendType.GLOO)
    group._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, backend)
    return group
"""

# Each with its number of ranks.
CORRECT = {
    "each way to make a call": (
        2,
        """
        group, parts = build(), [x.clone(), x.clone()]
        one, largest = dist.BroadcastOptions(), dist.AllreduceOptions()
        one.rootRank, largest.reduceOp = 1, dist.ReduceOp.MAX
        (group.broadcast([x], one) if rank else group.broadcast(x, root=1)).wait()
        (group.allreduce([x], largest) if rank else group.allreduce(x, dist.ReduceOp.MAX)).wait()
        (group.allreduce(tensors=[x]) if rank else group.allreduce(x, op=dist.ReduceOp.SUM)).wait()
        dist.reduce(x, group=group, group_dst=1) if rank else group.reduce(x, 1, dist.ReduceOp.SUM).wait()
        (group.gather([], x, 0) if rank else group.gather([parts], [x])).wait()
        (group.scatter(x, [], 0) if rank else group.scatter([x], [parts])).wait()
        (group.allgather(parts, x) if rank else group.allgather([parts], [x])).get_future().wait()
        group.alltoall_base(torch.ones(2 + 2 * rank), torch.ones(3), [1 + rank] * 2, [1, 2]).wait()
        (group.send([x], 0, 7) if rank else group.recv([x], srcRank=1, tag=7)).wait()
        (group.send([x], 0, tag=8) if rank else group.recv_anysource([x], 8)).wait()
        group.monitored_barrier()
        dist.barrier(group)
        """,
    ),
    "calls that torch refuses": (
        2,
        """
        group = build()
        for args in [([],), (None,), ([x, x.double()],), (x, 5), (x, "0"), (x, 1 << 70), ()] * rank:
            try:
                group.broadcast(*args)
            except (RuntimeError, TypeError, ValueError):
                continue
            raise AssertionError(args)
        group.barrier().wait()
        """,
    ),
    "short timeouts": (
        2,
        """
        groups, last = [build(str(n)) for n in range(3)], build()
        groups[0]._set_default_timeout(SHORT)
        groups[1]._set_default_timeout(SHORT)
        if rank:
            for call in (
                lambda: groups[0].allreduce(x).wait(),
                lambda: groups[1].allreduce(x).get_future().wait(),
                lambda: groups[2].allreduce(x, timeout=SHORT).wait(),
                lambda: build("alone", timeout=SHORT),
            ):
                with contextlib.suppress(RuntimeError):
                    call()
                    sys.exit("no timeout")
        last.barrier().wait()
        """,
    ),
    "another order, and a part of the job": (
        3,
        """
        group = build(at=[0, 2, 1][rank])
        if rank:
            pair = build("pair", 2 - rank, 2)
            (pair.send([x], 1, 0) if rank == 2 else pair.recv([x], 0, 0)).wait()
        if rank != 1:
            (group.send([x], 1, 0) if rank == 0 else group.recv([x], 0, 0)).wait()
        build("last").barrier().wait()
        """,
    ),
    "a slow peer that is no rank": (
        2,
        """
        dist.init_process_group("gloo", store=dist.FileStore("default", 2), rank=rank, world_size=2)
        if rank == 0:
            if os.fork() == 0:
                time.sleep(1)
                build(at=1).allreduce(x).wait()
                os._exit(0)
            group = build()
            with contextlib.suppress(RuntimeError):  # the child may hang up first
                group.allreduce(x).wait()
        dist.barrier()
        """,
    ),
    "calls on the backend and on a group around it": (
        2,
        """
        backend = build()
        group = wrapped(backend)
        for _ in range(3):
            (backend if rank else group).allreduce([x]).wait()
        torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1), process_group=group)(x).backward()
        backend.barrier().wait()
        """,
    ),
}

# Each with its number of ranks, and the rank to blame.
BROKEN = {
    "an extra call": (
        3,
        1,
        """
        group = build()
        if rank == 1:
            group.allreduce([x]).wait()  # here
        group.barrier().wait()
        """,
    ),
    "a future, in a part of the job": (
        3,
        2,
        """
        group = build()
        if rank:
            pair = build("pair", 2 - rank, 2)
            if rank == 2:
                pair.allreduce([x]).get_future().wait()  # here
        group.barrier().wait()
        """,
    ),
    "a group around the backend": (
        3,
        0,
        """
        group = wrapped(build())
        if rank == 0:
            dist.all_reduce(x, group=group)  # here
        dist.barrier(group)
        """,
    ),
    "a group that one rank never builds": (
        2,
        0,
        """
        def main():
            if rank == 0:
                dist.ProcessGroupGloo(dist.FileStore("store", 2), rank, 2)  # here
        main()
        """,
    ),
}


def spawned(body, nproc):
    """A script that starts its ranks itself, and gives them no launcher's variables."""
    rest = PRELUDE.replace('int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])', f"index, {nproc}")
    main = textwrap.indent(rest + textwrap.dedent(body), "    ")
    return f"""\
import multiprocessing, torch
def main(index):
{main}
ranks = [multiprocessing.get_context("fork").Process(target=main, args=[n]) for n in range({nproc})]
[each.start() for each in ranks]
[each.join() for each in ranks]
raise SystemExit(any(each.exitcode for each in ranks))
"""


@pytest.fixture(params=["run", pytest.param("watch", marks=pytest.mark.exhaustive)])
def job(request):
    if request.param == "watch":
        return request.getfixturevalue("watch_job")
    return lambda body, nproc: request.getfixturevalue("run_job")(body, nproc, PRELUDE)


@pytest.fixture
def watch_job(watch, warm_python, tmp_path):
    return lambda body, nproc: watch([*warm_python, write_job(tmp_path, "", spawned(body, nproc))])


@pytest.mark.parametrize("name", CORRECT)
def test_a_correct_job_passes(job, name):
    nproc, body = CORRECT[name]
    verdict = job(body, nproc)
    assert (verdict.outcome, verdict.backend, verdict.world_size) == ("pass", "gloo", nproc), verdict.report
    assert verdict.collectives


@pytest.mark.parametrize("name", BROKEN)
def test_a_hang_is_proven_and_placed(job, request, name):
    nproc, culprit, body = BROKEN[name]
    if "never builds" in name and "watch_job" in request.fixturenames:
        pytest.skip("nothing says that the other process was to be a rank")
    verdict = job(body, nproc)
    assert (verdict.outcome, verdict.certain, verdict.culprit_ranks) == ("hang", True, [culprit]), (
        verdict.report
    )
    assert_names_the_marked_line(verdict)


def test_a_watched_process_becomes_a_rank_by_building_a_group(watch_job):
    nproc, culprit, body = BROKEN["an extra call"]
    verdict = watch_job(body, nproc)
    assert (verdict.outcome, verdict.certain, verdict.culprit_ranks) == ("hang", True, [culprit]), (
        verdict.report
    )
    assert_names_the_marked_line(verdict)


WATCHED = {
    "a default group comes later": """
        group = build()
        work = group.allreduce(x) if rank else None
        if rank:
            work.wait()
        dist.init_process_group("gloo", "file://" + os.path.abspath(f"alone-{rank}"), rank=0, world_size=1)
        if rank == 0:
            time.sleep(1)
            group.allreduce(x).wait()
        group.barrier().wait()
        """,
    "a process joins a job from outside": """
        if rank < 2:
            dist.init_process_group("gloo", "file://" + os.path.abspath("two"), rank=rank, world_size=2)
        group = build()
        group.barrier().wait()
        """,
    "pairs whose leaders meet": """
        pair = build(f"pair-{rank // 2}", rank % 2, 2)
        if rank % 2 == 0:
            time.sleep(rank / 2)
            leaders = build("leaders", rank // 2, 2)
            leaders.allreduce(x).wait()
        pair.barrier().wait()
        """,
}


@pytest.mark.slow
@pytest.mark.parametrize(("name", "nproc"), list(zip(WATCHED, (2, 3, 4), strict=True)))
def test_a_group_may_span_watched_jobs(watch_job, name, nproc):
    verdict = watch_job(WATCHED[name], nproc)
    assert verdict.outcome == "pass", verdict.report
