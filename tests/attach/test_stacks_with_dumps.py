"""Flight Recorder dumps beside the stacks of live ranks, all built by hand."""

import pickle

import pytest

from hangproof.importers import fetched_dumps
from hangproof.model.attached import RankSample, Snapshot, ThreadSample
from hangproof.model.operations import Raised
from hangproof.session import attached
from sampled_jobs import BACKWARD, call, line, sources_of

SOURCE = """\
for batch in loader:
    loss.backward()
    total += loss.item()
for name, value in metrics.items():
    dist.all_reduce(value)
if rank == 0:
    dist.all_reduce(best)
    best.item()
prepare()
dist.new_group([0, 1])
dist.barrier()
"""


def entry(op, number, is_done=True, backend="gloo"):
    """With no line, it is made on a thread of autograd's."""
    frames = [{"filename": "train.py", "line": number, "name": "<module>"}] if number else []
    return {
        "pg_id": 0,
        "process_group": ("0", "default_pg"),
        "profiling_name": f"{backend}:{op}",
        "input_sizes": [[4]],
        "input_dtypes": ["Float"],
        "state": "completed" if is_done else "scheduled",
        "retired": is_done,
        "thread_name": "python" if number else "pt_autograd_0",
        "frames": frames,
    }


@pytest.fixture
def judged(tmp_path):
    def judge(*ranks, has_gpu=False, handling=None):
        """Each rank is its stack and its entries. None in place of those is a rank that gave no dump."""
        samples, paths, sources = {}, {}, sources_of(SOURCE)
        for rank, (stack, entries) in enumerate(ranks):
            main = ThreadSample(stack, cpu=float(has_gpu), blocked_in="other" if has_gpu else "lock")
            samples[rank] = RankSample(
                rank, (main,), has_gpu=has_gpu, cwd="/job", handling=handling if rank else None
            )
            if entries is not None:
                numbers = (
                    {"record_id": n, "collective_seq_id": n + 1, "time_created_ns": n} for n in range(9)
                )
                content = {
                    "version": "2.10",
                    "pg_config": {},
                    "entries": [a | b for a, b in zip(entries, numbers, strict=False)],
                }
                paths["any", rank] = tmp_path / f"dump-any-{rank}"
                paths["any", rank].write_bytes(pickle.dumps(content))
        snapshot = Snapshot(samples, len(ranks), {}, is_injected=True)
        found = attached.judge(snapshot, fetched_dumps.read(paths, snapshot, {}, sources), sources).finding
        return found.outcome, found.cause, found.culprits, found.places[0].frame.line

    return judge


@pytest.mark.parametrize("stack", [line(2) + BACKWARD, line(3)], ids=["in backward", "past it"])
def test_a_gpus_backward_pass_gets_its_line(judged, stack):
    steps = [entry("all_reduce", 0, backend="nccl")] * 3
    ahead = stack, [*steps, entry("all_reduce", 0, False, "nccl")]
    short = call("barrier", 11), [*steps, entry("all_reduce_barrier", 11, False, "nccl")]
    assert judged(ahead, short, has_gpu=True) == ("hang", "uneven-steps", (1,), 2)


def test_a_rank_that_is_stuck_before_a_call_has_not_skipped_it(judged):
    waiting = call("all_reduce", 7), [entry("all_reduce", 7, False)]
    assert judged(waiting, (line(9), [])) == ("hang", "stalled-rank", (1,), 9)


def test_a_rank_whose_gpu_has_no_collective_to_wait_for_may_be_computing(judged):
    waiting = call("barrier", 11), [entry("all_reduce_barrier", 11, False, "nccl")]
    assert judged(waiting, (line(3), []), has_gpu=True)[:3] == ("inconclusive", "missing-record", ())


def test_a_rank_is_not_blamed_for_giving_no_dump(judged):
    waiting = call("barrier", 11), [entry("barrier", 11, False)]
    assert judged(waiting, waiting, (call("barrier", 11), None))[:3] == ("hang", "stalled-collective", ())


def test_a_rank_in_new_group_is_not_late(judged):
    waiting = call("barrier", 11), [entry("barrier", 11, False)]
    assert judged(waiting, (call("new_group", 10), []))[:3] == ("hang", "group-mismatch", ())


@pytest.mark.parametrize(("more", "fewer", "culprits"), [(1, 1, ()), (1, 2, (0,)), (2, 1, (2,))])
def test_only_a_minority_shows_whose_dictionary_is_odd(judged, more, fewer, culprits):
    longer = call("all_reduce", 5), [entry("all_reduce", 5), entry("all_reduce", 5, False)]
    shorter = call("barrier", 11), [entry("all_reduce", 5), entry("barrier", 11, False)]
    assert judged(*[longer] * more, *[shorter] * fewer)[2:] == (culprits, 5)


def test_an_exception_in_flight(judged):
    ranks = (
        (call("all_reduce", 5), [entry("all_reduce", 5, False)]),
        (call("barrier", 11), [entry("barrier", 11, False)]),
    )
    assert judged(*ranks, handling=Raised("KeyError", "label", line(9))) == (
        "hang",
        "hidden-exception",
        (1,),
        9,
    )
