"""Whole jobs on torch's NCCL process groups. These need GPUs, or tests/cuda_stand_in, and skip without."""

import sys

import pytest
import torch

import hangproof
from hangproof.plugin import gpus
from support import assert_names_the_marked_line, by_shell, write_job

pytestmark = pytest.mark.multigpu

PRELUDE = """\
import os, time
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
device = torch.device("cuda", rank)
torch.cuda.set_device(device)
x = torch.ones(4, device=device)
def start(backend="nccl", eager=False, blocking=False):
    os.environ["TORCH_NCCL_BLOCKING_WAIT"] = str(int(blocking))
    dist.init_process_group(backend, device_id=device if eager else None)
def build(name="store"):
    return dist.ProcessGroupNCCL(dist.FileStore(name, -1), rank, world, dist.ProcessGroupNCCL.Options())
def sync(group=None):
    dist.all_reduce(x, group=group)
    x[0].item()
def kernel(seconds):
    torch.cuda._sleep(int(seconds * 2 * 10**9))
def break_links():
    os.environ["STAND_IN_BROKEN_LINKS"] = "1"
def batch(*ops):
    for work in dist.batch_isend_irecv([dist.P2POp(op, torch.ones(4, device=device), peer) for op, peer in ops]):
        work.wait()
"""
END = """
x[0].item()
dist.destroy_process_group()
"""
STALL = 3  # for the jobs that wait for it. Any step of theirs takes well under that
NATIVE = getattr(torch._C, "_distributed_c10d", None)
HAS_NCCL2 = hasattr(NATIVE, "ProcessGroupNCCL2")
NCCL_IS_NCCL2 = HAS_NCCL2 and NATIVE.ProcessGroupNCCL is NATIVE.ProcessGroupNCCL2
LAZY = "nccl-lazy" if NCCL_IS_NCCL2 else "nccl"  # has a communicator for each pair

slow = pytest.mark.slow
needs_nccl2 = pytest.mark.skipif(not HAS_NCCL2, reason="this torch has only the older class")
needs_old_class = pytest.mark.skipif(NCCL_IS_NCCL2, reason="this torch connects every group as it is formed")
on_the_stand_in = pytest.mark.skipif(
    "stand-in" not in sys.prefix, reason="only the stand-in's links can be broken"
)


def job(name, body, *expected, nproc=2, stall=60, marks=()):
    return pytest.param(body, nproc, stall, expected, id=name.replace(" ", "-"), marks=marks)


@pytest.fixture
def run_nccl(run_job, pytestconfig):
    def run(body, nproc=2, **options):
        gpus.require(pytestconfig, nproc)
        return run_job(f"{body}{END}", nproc, PRELUDE, **options)

    return run


CORRECT = [
    job("no backend named", "start(None); sync(); dist.barrier()"),
    job("gloo beside it", "start('cpu:gloo,cuda:nccl'); sync(); dist.all_reduce(torch.ones(1)); dist.barrier()"),
    job("nccl2", "start('nccl2'); sync(); dist.barrier()", marks=needs_nccl2),
    job("nccl-lazy", "start('nccl-lazy'); sync(); (dist.recv if rank else dist.send)(x, 1 - rank)", marks=needs_nccl2),
    job("groups built by hand", """
group, other = build(), build("other")
for each in (group, other, group):
    sync(each)
    each.broadcast(x, 1).wait()
(group.send if rank else group.recv)([x], 1 - rank, 0).wait()
group.barrier().wait()
start(); sync(build("beside the default one"))
"""),
    job("the first Work is not kept", """
import weakref
start()
work = weakref.ref(dist.all_reduce(x, async_op=True))
assert work() is None
"""),
    job("a long kernel after an asynchronous first call",
        f"start(); dist.all_reduce(x, async_op=True).wait(); kernel({2 * STALL})", stall=STALL, marks=slow),
    job("the same on nccl2", f"start('nccl2'); dist.all_reduce(x, async_op=True).wait(); kernel({2 * STALL})",
        stall=STALL, marks=[slow, needs_nccl2]),
    job("the same with blocking waits",
        f"start(blocking=True); dist.all_reduce(x, async_op=True).wait(); kernel({2 * STALL})",
        stall=STALL, marks=slow),
    job("a scaled sum beside a plain one", """
start(eager=True)
dist.all_reduce(x, op=dist._make_nccl_premul_sum(0.5) if rank else dist.ReduceOp.SUM)
assert x[0].item() == 1.5
"""),
    job("a time estimate on one rank", """
start(eager=True)
for _ in range(3):
    sync()
    if rank == 0:
        with dist._time_estimator(group=dist.group.WORLD, device=device):
            sync()
    dist.broadcast(x, 0)
"""),
    job("an aborted call", """
start()
group = dist.new_group()
sync(), sync(group)
if rank == 0:
    dist.all_reduce(torch.ones(4, device=device), group=group)
dist.distributed_c10d._abort_process_group(group)
sync()
time.sleep(0 if rank else 1.5)
"""),
    job("a rejected call on one rank", """
start(); sync()
if rank == 0:
    try:
        dist.broadcast(torch.ones(1), 0)
    except RuntimeError:
        pass
sync()
"""),
    job("small sends that cross", """
start(eager=True); sync()
batch((dist.isend, 1 - rank), (dist.irecv, 1 - rank))
dist.send(x, 1 - rank), dist.recv(x, 1 - rank)
time.sleep(1)
"""),
    job("an asynchronous barrier", """
start(eager=True)
group = dist.new_group()
work = dist.barrier(async_op=True)
dist.barrier(group)
work.wait()
"""),
    job("splits, with a late rank", """
start(eager=True)
time.sleep(rank)
dist.new_group([0])
sync(dist.split_group(split_ranks=[[0, 1]]))
dist.barrier(dist.new_group(backend="gloo"))
"""),
    job("a device mesh", """
from torch.distributed.device_mesh import init_device_mesh
start(eager=True)
mesh = init_device_mesh("cuda", (2, 2), mesh_dim_names=("dp", "tp"))
sync(mesh["dp"].get_group()), sync(mesh["tp"].get_group())
""", nproc=4, marks=slow),
    job("fully_shard", """
from torch.distributed.fsdp import fully_shard
start(eager=True)
model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)).to(device)
for module in (*model, model):
    fully_shard(module)
for _ in range(3):
    model(x).sum().backward()
""", marks=slow),
    job("functional collectives, compiled", """
import torch.distributed._functional_collectives as functional
start(eager=True)
step = torch.compile(lambda t: functional.all_reduce(t * 2, "sum", dist.group.WORLD) + 1, backend="aot_eager")
for _ in range(3):
    assert step(x)[0].item() == 5
""", marks=slow),
    job("blocking waits, then a long kernel", f"start(eager=True, blocking=True); sync(); kernel({2 * STALL})",
        stall=STALL),
    job("a blocking wait behind a long kernel", f"start(blocking=True); sync(); kernel({2 * STALL}); sync()",
        stall=STALL, marks=slow),
    job("a blocking first call behind a long kernel", f"start(blocking=True); kernel({2 * STALL} * rank); sync()",
        stall=STALL, marks=slow),
    job("a blocking Work behind a long kernel",
        f"start(blocking=True); sync(); kernel({2 * STALL}); dist.all_reduce(x, async_op=True).wait()",
        stall=STALL, marks=slow),
    job("a barrier behind a long kernel", f"start(eager=True); kernel({2 * STALL}); dist.barrier()",
        stall=STALL, marks=slow),
]  # fmt: skip


@pytest.mark.parametrize(("body", "nproc", "stall", "_"), CORRECT)
def test_a_correct_job_passes(run_nccl, body, nproc, stall, _):
    verdict = run_nccl(body, nproc, stall=stall)
    assert verdict.outcome == "pass", verdict.report


SKIPS = """
start({backend!r}); sync()
if rank == 0:
    sync()  # here
"""
BLOCKS = """
start({options}); sync()
if rank == 1:
    os.read(os.pipe()[0], 1)  # here
sync()
"""
BEFORE_A_BARRIER = """
start({backend!r})
group = dist.new_group()
sync(), sync(group)
if rank == 0:
    dist.all_reduce(x, group=group)  # here
{then}
"""
BROKEN = [
    job("a skipped call", SKIPS.format(backend="nccl"), "extra-collective", (0,)),
    job("a skipped call on nccl2", SKIPS.format(backend="nccl2"), "extra-collective", (0,), marks=needs_nccl2),
    job("a skipped call on nccl-lazy", SKIPS.format(backend="nccl-lazy"), "extra-collective", (0,),
        marks=needs_nccl2),
    job("a group built by hand", """
group = build(); sync(group)
if rank == 0:
    group.allreduce([x]).wait()  # here
group.broadcast(x, 0).wait()
""", "extra-collective", (0,)),
    job("a gather against a barrier", """
start(); sync()
if rank == 0:
    dist.gather(x, [x.clone(), x.clone()])  # here
dist.barrier()
""", "extra-collective", (0,)),
    job("a scatter against an all_reduce, as the first call", """
start()
if rank == 1:
    dist.scatter(x, src=0)  # here
sync()
""", "extra-collective", (1,), stall=STALL, marks=slow),
    job("an all_to_all against a broadcast", """
start(eager=True); sync()
for step in range(3):
    if step == 2 and rank == 3:
        dist.all_to_all_single(x.clone(), x)  # here
    dist.broadcast(x, 0)
""", "extra-collective", (3,), nproc=4, marks=slow),
    job("a split on one rank", """
start(eager=True); sync()
if rank == 0:
    dist.split_group(split_ranks=[[0, 1]])  # here
dist.barrier()
""", "group-mismatch", (0,)),
    job("a group that only its member forms", """
start(eager=True)
if rank == 0:
    dist.new_group([0])  # here
dist.barrier()
""", "group-mismatch", (0,)),
    job("a split that half of the ranks make", """
start(eager=True)
if rank < 2:
    dist.split_group(split_ranks=[[0, 1]])  # here
sync()
""", "group-mismatch", (0, 1), nproc=4, stall=STALL, marks=slow),
    job("a call that is skipped before a barrier", BEFORE_A_BARRIER.format(backend="nccl", then="dist.barrier()"),
        "extra-collective", (0,), stall=STALL, marks=slow),
    job("the same on nccl2", BEFORE_A_BARRIER.format(backend="nccl2", then="dist.barrier()"),
        "extra-collective", (0,), stall=STALL, marks=needs_nccl2),
    job("the same before an asynchronous barrier",
        BEFORE_A_BARRIER.format(backend="nccl", then="dist.barrier(async_op=True).wait()"),
        "extra-collective", (0,), stall=STALL, marks=slow),
    job("a blocked rank", BLOCKS.format(options=""), "stalled-rank", (1,), stall=STALL, marks=slow),
    job("a blocked rank, with blocking waits", BLOCKS.format(options="eager=True, blocking=True"), "stalled-rank",
        (1,), stall=STALL),
    job("a batch against a plain recv", f"""
start({LAZY!r}); sync()
if rank == 0:
    batch((dist.isend, 1))
else:
    dist.recv(x, 0)  # here
""", "unmatched-message", (0, 1), stall=STALL),
    job("a first batch without every member", """
start()
if rank < 2:
    dist.batch_isend_irecv([dist.P2POp(dist.irecv if rank else dist.isend, x, 1 - rank)])  # here
else:
    time.sleep(100)
""", "unmatched-message", (2, 3), nproc=4, stall=STALL, marks=[slow, needs_old_class]),
    job("broken links", "break_links(); start(); dist.all_reduce(x)  # here", "stalled-collective",
        (), stall=STALL, marks=[slow, on_the_stand_in]),
    job("broken links on nccl2", "break_links(); start('nccl2'); dist.all_reduce(x)  # here", "stalled-collective",
        (), stall=STALL, marks=[needs_nccl2, on_the_stand_in]),
    job("broken links under DDP", """
break_links()
start(eager=True)
DDP(nn.Linear(4, 4).to(device))  # here
""", "stalled-collective", (), stall=STALL, marks=[slow, on_the_stand_in]),
    job("broken links, with blocking waits",
        "break_links(); start(blocking=True); dist.all_reduce(x)  # here", "stalled-collective", (),
        stall=STALL, marks=[slow, on_the_stand_in]),
    job("broken links in a barrier", "break_links(); start(); dist.barrier()  # here",
        "stalled-collective", (), stall=STALL, marks=[slow, on_the_stand_in]),
]  # fmt: skip


@pytest.mark.parametrize(("body", "nproc", "stall", "expected"), BROKEN)
def test_a_broken_job_is_named(run_nccl, body, nproc, stall, expected):
    verdict = run_nccl(body, nproc, stall=stall)
    assert (verdict.outcome, verdict.cause, tuple(verdict.culprit_ranks)) == ("hang", *expected), (
        verdict.report
    )
    marked = (PRELUDE + body).splitlines()
    assert any(marked[site.line - 1].endswith("# here") for site in verdict.sites[:2]), verdict.report


def test_a_rank_whose_last_send_nobody_reads_finishes_its_save(run_nccl, tmp_path):
    verdict = run_nccl("""
start(eager=True)
(dist.recv if rank else dist.send)(x, 1 - rank)
if rank == 0:
    dist.send(x, 1)  # here
    x[0].item()
    time.sleep(2)
    torch.save(x, "last.pt")
""")
    assert (verdict.outcome, verdict.cause) == ("desync", "unmatched-message"), verdict.report
    assert (tmp_path / "last.pt").exists()


@slow
def test_hosts_that_spin_behind_something_unseen_are_reported(run_nccl):
    verdict = run_nccl("start(); sync(); kernel(1000)\nx[0].item()  # here", stall=STALL, timeout=5 * STALL)
    assert (verdict.outcome, verdict.cause, verdict.certain) == ("hang", "stalled-rank", False), (
        verdict.report
    )
    assert "spun" in verdict.summary
    assert_names_the_marked_line(verdict)


@slow
def test_serving_the_store_is_no_progress(tmp_path, pytestconfig):
    """Without torchrun, rank 0 hosts the store, and torch's monitor threads poll it."""
    gpus.require(pytestconfig, 2)
    script = write_job(tmp_path, BLOCKS.format(options="").replace("rank == 1", "rank == 0"), PRELUDE)
    verdict = hangproof.watch(by_shell(script), cwd=tmp_path, out=tmp_path / "run", stall=15, check=False)
    assert (verdict.outcome, verdict.cause, tuple(verdict.culprit_ranks)) == ("hang", "stalled-rank", (0,)), (
        verdict.report
    )
    assert_names_the_marked_line(verdict, script)


@pytest.mark.parametrize(
    ("seed", "nudge", "cause"), [("rank", 0, None), ("rank", 1, "parameter-drift"), ("0", 0, "repeated-data")]
)
def test_comparing_ranks(run_nccl, seed, nudge, cause):
    body = f"""
start()
model = DDP(nn.Linear(4, 4).to(device))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
torch.manual_seed({seed})
for batch in torch.randn(6, 2, 4).to(device):
    model(batch).sum().backward()
    model.module.bias.grad += {nudge} * rank
    optimizer.step()
"""
    verdict = run_nccl(body, compare_ranks=True)
    assert verdict.cause == cause, verdict.report
    assert cause or "parameters at 6 steps and 6 batches" in verdict.notes[-1]
