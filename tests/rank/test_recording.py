"""The recorder sees every collective, and changes nothing."""

from pathlib import Path

import pytest

from hangproof.runs.loading import read_histories


def calls_of(verdict, rank=0):
    (history,) = read_histories(Path(verdict.run_dir))
    return [call for call in history.ranks[rank].calls if call.op != "init_process_group"]


def test_each_kind_of_call_with_its_arguments(run_job):
    verdict = run_job("""
        parts = lambda: [torch.ones(4), torch.ones(4)]
        dist.all_reduce(x.double(), op=dist.ReduceOp.MAX)
        dist.broadcast(x, src=1)
        dist.reduce(x, dst=1)
        dist.all_gather(parts(), x)
        dist.gather(x, None if rank else parts())
        dist.scatter(x, None if rank else parts())
        dist.reduce_scatter(x, parts())
        dist.all_to_all_single(x.clone(), x)
        dist.recv(x, 0) if rank else dist.send(x, 1)
        with torch.inference_mode():
            dist.barrier()
    """)
    seen = [
        (c.op, c.own_count, c.operation.dtype, c.operation.reduce_op, c.operation.peer)
        for c in calls_of(verdict)
    ]
    assert seen == [
        ("all_reduce", 4, "float64", "MAX", -1),
        ("broadcast", 4, "float32", "", 1),
        ("reduce", 4, "float32", "SUM", 1),
        ("all_gather", 4, "float32", "", -1),
        ("gather", 4, "float32", "", 0),
        ("scatter", 4, "float32", "", 0),
        ("reduce_scatter", 4, "float32", "SUM", -1),
        ("all_to_all", 4, "float32", "", -1),
        ("send", 4, "float32", "", 1),
        ("barrier", -1, "", "", -1),
    ]
    assert [call.site.user_frame.line for call in calls_of(verdict)] == [*range(11, 20), 21]


def test_as_many_collectives_as_gloo_counted_ddps_own_included(run_job):
    verdict = run_job("""
        model = DDP(nn.Sequential(nn.Linear(4, 300), nn.BatchNorm1d(300), nn.Linear(300, 900)), bucket_cap_mb=0.001)
        for _ in range(3):
            model(torch.randn(2, 4)).sum().backward()
        print(dist.group.WORLD._get_sequence_number_for_group())
    """)
    assert verdict.collectives == int((Path(verdict.run_dir) / "rank-0.stdout.log").read_text())
    assert sum(call.op == "all_reduce" for call in calls_of(verdict)) > 3


@pytest.mark.parametrize(
    "body",
    [
        """
        import weakref
        tensor = torch.ones(4)
        work = dist.all_reduce(tensor, async_op=True)
        work.wait()
        dist.barrier()
        alive = [weakref.ref(tensor), weakref.ref(work), weakref.ref(dist.group.WORLD)]
        del tensor, work
        dist.destroy_process_group()
        assert [reference() for reference in alive] == [None] * 3
        """,
        """
        from torch._dynamo.utils import counters
        @torch.compile(backend="eager")
        def step(value):
            dist.barrier()
            return value + 1
        for _ in range(3):
            step(x)
        assert counters["frames"]["total"] > 0
        ours = [code for code in torch._dynamo.convert_frame.input_codes.seen if "hangproof/" in code().co_filename]
        assert not ours, [code() for code in ours]
        """,
    ],
    ids=["keeps nothing alive", "is not compiled"],
)
def test_the_recorder(run_job, body):
    verdict = run_job(body)
    assert verdict.outcome == "pass", verdict.report


def test_a_recorder_that_cannot_write_warns_once_and_lets_the_job_finish(run_job):
    verdict = run_job("""
        import resource
        dist.barrier()
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
        dist.all_reduce(x)
        dist.all_reduce(x)
        print(x[0].item())
    """)
    assert (verdict.outcome, verdict.cause, verdict.exit_codes) == ("inconclusive", "missing-record", [0, 0])
    assert (Path(verdict.run_dir) / "rank-1.stdout.log").read_text() == "4.0\n"
    assert (Path(verdict.run_dir) / "rank-1.stderr.log").read_text().count("hangproof: warning") == 1


def test_a_group_is_freed_after_its_reducer_and_not_by_it(run_job):
    verdict = run_job("""
        import weakref
        own = dist.new_group()
        reducer, group = DDP(nn.Linear(4, 1), process_group=own).reducer, weakref.ref(own)
        dist.barrier()
        dist.destroy_process_group(own)
        del own
        __import__("gc").collect()
        assert group() is not None
        del reducer
        assert group() is None
    """)
    assert verdict.outcome == "pass", verdict.report
