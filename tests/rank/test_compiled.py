"""The compiled recorder writes the ledger that the Python one writes."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import hangproof
from hangproof.ledger import definitions, paths, records
from hangproof.rank.forkserver import protocol
from hangproof.rank.record import native
from support import marked_lines, write_job

pytestmark = pytest.mark.slow

BUILD = protocol.python_calling("hangproof.rank.record.native.build", "main()")
PRELUDE = """\
import sys
import torch, torch.distributed as dist
from datetime import timedelta
from torch import nn
from hangproof.rank import queued
from hangproof.rank.record import recorder
if sys.argv[1] == "queued":
    queued.install()
dist.init_process_group("gloo")
rank, x = dist.get_rank(), torch.ones(4)
in_python, called = [], recorder.Recorder.called
recorder.Recorder.called = lambda *args, **kwargs: in_python.append(1) or called(*args, **kwargs)
"""
VARIED = """
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)))
for turn in range(24):
    dist.all_reduce(torch.ones(1 + turn, dtype=[torch.float32, torch.int64][turn % 2]))
    dist.all_reduce(x.clone(), [dist.ReduceOp.MIN, dist.ReduceOp.MAX, dist.ReduceOp.SUM][turn % 3])
    dist.broadcast(x, turn % 2)
    dist.all_gather([x.clone(), x.clone()], x)
    dist.all_to_all_single(x.clone(), x, *([[2, 2]] * 2 if turn % 2 else []))
    dist.all_reduce(x.clone(), async_op=True).wait(*[timedelta(seconds=90)] * (turn % 2))
    (dist.send if rank else dist.recv)(x, 1 - rank)
    messages = [dist.P2POp(op, x.clone(), 1 - rank, tag=turn % 2) for op in (dist.isend, dist.irecv)]
    for work in dist.batch_isend_irecv(messages):
        work.wait()
    dist.all_reduce(torch.ones(turn % 2))
    dist.barrier()
    model(torch.ones(2, 4)).sum().backward()
    if turn % 8 == 0:
        metrics = {name: torch.ones(1) for name in ("loss", "error")}
        for name in metrics:
            dist.all_reduce(metrics[name])
        group = dist.new_group()  # it may get the address of the one before
        for _ in range(3):
            dist.all_reduce(x, group=group)
        dist.barrier()
        dist.destroy_process_group(group)
        del group
    try:
        1 / (turn % 5)
    except ZeroDivisionError:
        dist.barrier()
    if sys.argv[1] == "gloo":
        try:
            dist.all_gather([x.clone(), torch.ones(4 + turn % 2)], x)
        except RuntimeError:
            pass
if sys.argv[1] == "gloo":
    by_hand = dist.ProcessGroupGloo(dist.PrefixStore("by hand", dist.group.WORLD.get_group_store()), rank, 2)
    around = dist.ProcessGroup(dist.HashStore(), rank, 2)
    around._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, by_hand)
    for group in (by_hand, around) * 4:
        group.allreduce([x]).wait()
        group.broadcast([x]).get_future().wait()
for _ in range(700):  # past the end of the part of the ring that is reserved
    dist.all_reduce(x.zero_())
dist.barrier()
open(f"in-python-{rank}", "w").write(str(len(in_python)))
"""


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    if not shutil.which("c++") and not os.environ.get("CI"):
        pytest.skip("needs a C++ compiler")
    folder = tmp_path_factory.mktemp("cache")
    subprocess.run(BUILD, env={**os.environ, "HANGPROOF_CACHE": str(folder)}, check=True)
    return folder


def plain():
    """Ask just before the job: an earlier one may have built the recorder in the background."""
    return {native.SWITCH: "0"} if os.path.exists(native.path_for(torch)) else {}


def using(cache):
    return {"HANGPROOF_CACHE": str(cache)}


def ledger_of(verdict, rank):
    """Each record with what its numbers stand for, and without its time."""
    (path,) = Path(verdict.run_dir).glob(f"ledgers/rank-{rank}-*{records.RECORDS}")
    lines = re.sub(rb"127.0.0.1:\d+", b"", path.with_suffix(records.DEFINITIONS).read_bytes()).splitlines()
    named = {number: value for number, _, value in map(definitions.decode, lines)}
    return [
        (
            kind,
            thread,
            named.get(site),
            named[detail] if kind == records.CALLED else None,
            index,
            count,
            time > 0 if site else None,  # a plain wait has one only while the rank has other threads
        )
        for _, kind, thread, site, detail, index, count, time, _ in records.RECORD.iter_unpack(
            path.read_bytes()
        )
        if kind not in (records.STARTED, records.FINISHED)  # a thread writes those, when it gets to it
    ]


def test_both_recorders_agree(cache, tmp_path):
    def run(script, backend, env):
        return hangproof.run(
            script, args=[backend], start="fork", cwd=tmp_path, out=tmp_path, env=env, check=False
        )

    compiled, script = using(cache), write_job(tmp_path, VARIED, PRELUDE)
    for backend in ("gloo", "queued"):
        ledgers, in_python = [], []
        for env in (plain(), compiled):
            verdict = run(script, backend, env)
            assert verdict.outcome == "pass", verdict.report
            ledgers.append(ledger_of(verdict, 0) + ledger_of(verdict, 1))
            in_python.append(json.loads((tmp_path / "in-python-0").read_text()))
        for in_one, in_the_other in zip(*ledgers, strict=True):
            assert in_one == in_the_other
        assert in_python[1] < in_python[0] / 5

    body = """
        for turn in range(9):
            if turn < 8 or rank == 0:
                dist.all_reduce(x)  # here
            dist.barrier()
    """
    verdict = run(script := write_job(tmp_path, body, PRELUDE), "gloo", compiled)
    assert (verdict.outcome, verdict.certain, verdict.culprit_ranks) == ("hang", True, [1])
    assert [verdict.sites[0].line] == marked_lines(script)


LOOPS = """
import threading
from hangproof.rank.paths import probes
probes._MOST_SAVED = probes._PER_RECORD = 60.0  # so that no probe is switched off for the time that it takes
passes, passed = [], probes.PathRecorder.passed
probes.PathRecorder.passed = lambda *args: passes.append(1) or passed(*args)
def reduce(count, every=1, depth=0):
    for n in range(count):
        n % every or dist.all_reduce(x)
        depth and reduce(2, 1, depth - 1)
def count_to(limit):
    for _ in range(limit):
        limit == 3 and (thread := threading.Thread(target=count_to, args=[5]), thread.start(), thread.join())
reduce(45_000, every=100)  # past the end of the ring
reduce(3, depth=2)  # the same loop, in other frames
count_to(3)  # and on another thread
count_to(5000)  # it makes no collective, and is switched off
(thread := threading.Thread(target=reduce, args=[1000, 100]), thread.start(), thread.join())
for size in (1, 2, 2):
    reduce(size)
print(len(passes))
"""


def test_both_recorders_write_the_same_turns(cache, run_job):
    turns, in_python = [], []
    for start, env in (("fork", plain()), ("fork", using(cache)), ("spawn", using(cache))):
        verdict = run_job(LOOPS, 1, start=start, env=env)
        assert verdict.outcome == "pass", verdict.report
        (path,) = Path(verdict.run_dir).glob(f"ledgers/*{paths.SUFFIX}")
        turns.append(path.read_bytes())
        in_python.append(int(Path(verdict.run_dir, "rank-0.stdout.log").read_text()))
    assert turns[0] == turns[1] == turns[2] and not turns[0].startswith(b"1 ")
    assert in_python[0] > 45_000 and max(in_python[1:]) < 500


def test_both_recorders_count_what_else_could_make_a_call(cache, run_job):
    body = """
        import threading
        from torch.distributed import rpc
        reduce = lambda: [dist.all_reduce(x) for _ in range(3)]
        reduce()
        (future := torch.futures.Future()).then(print)
        reduce()
        (timer := threading.Timer(90, print)).start()
        reduce()
        options = rpc.TensorPipeRpcBackendOptions(init_method=f"file://{os.getcwd()}/store-{os.getpid()}")
        rpc.init_rpc("only", rank=0, world_size=1, rpc_backend_options=options)
        reduce()
        rpc.shutdown()
        timer.cancel()
    """
    for env in (plain(), using(cache)):
        verdict = run_job(body, 1, start="fork", env={**env, "TP_SOCKET_IFNAME": "lo"})
        assert verdict.outcome == "pass", verdict.report
        (path,) = Path(verdict.run_dir).glob(f"ledgers/*{records.RECORDS}")
        found = list(records.RECORD.iter_unpack(path.read_bytes()))
        sums = {number for number, kind, *_, count, _, _ in found if kind == records.CALLED and count == 4}
        others = [n for _, kind, _, _, n, call, *_ in found if kind == records.WAITING and call in sums]
        assert others == [0, 0, 0, 1, 1, 1, 2, 2, 2, 3, 3, 3]


def test_each_field_that_the_cpp_uses_exists(cache, run_job):
    body = """
        from hangproof.rank.record.async_calls import QueuedCall
        from hangproof.rank.state import state
        own = state.recorder
        objects = [state, own, own.writer, own.sites, own.local, own.thread, own.groups.states[0], QueuedCall(0, 0)]
        objects += [state.paths, state.paths._file]
        by_class = {type(each).__name__: each for each in objects}
        fields = state.call_cache.fields()
        assert {owner for owner, _ in fields} == by_class.keys()
        for owner, name in fields:
            getattr(by_class[owner], name)
    """
    verdict = run_job(body, env=using(cache))
    assert verdict.outcome == "pass", verdict.report


def test_a_missing_compiler_is_named(tmp_path):
    env = {**os.environ, "HANGPROOF_CACHE": str(tmp_path), "CXX": "no-such-compiler"}
    done = subprocess.run(
        [sys.executable, "-m", "hangproof", "doctor", "--compile"], env=env, capture_output=True, text=True
    )
    assert done.returncode == 2 and "no C++ compiler called no-such-compiler" in done.stderr
