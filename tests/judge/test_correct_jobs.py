"""Correct jobs that look suspicious. None may be called broken."""

from pathlib import Path

import pytest

from recordings import first_proof

JOBS = {
    "slow rank": """
if rank == 0:
    time.sleep(1.2)
dist.barrier()
""",
    "join": """
model = DDP(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)))
for epoch in range(2):
    with model.join():
        for batch in torch.randn(2 + (rank + epoch) % 2 * 2, 3, 4):
            model(batch).sum().backward()
dist.barrier()
""",
    "uneven all_to_all": """
mine, theirs = [rank + 1] * world, list(range(1, world + 1))
dist.all_to_all_single(torch.empty(sum(theirs)), torch.ones(sum(mine)), theirs, mine)
""",
    "one collective from different lines": """
for _ in range(3):
    if rank == 0:
        dist.broadcast(x, src=0)
        dist.gather(x, [x.clone() for _ in range(world)])
    else:
        dist.broadcast(torch.empty(4), src=0)
        dist.gather(x)
""",
    "ranks take turns": """
for turn in range(2 * world):
    if rank == turn % world:
        dist.all_reduce(x)
    else:
        dist.all_reduce(torch.zeros(4))
""",
    "ranks take turns under separate conditions": """
def contribute():
    dist.all_reduce(x)
def follow():
    dist.all_reduce(torch.zeros(4))
for turn in range(world):
    if rank == turn:
        contribute()
    if rank != turn:
        follow()
""",
    "each is the root once": """
def tell():
    dist.broadcast(x, src=rank)
def listen(root):
    dist.broadcast(x, src=root)
for root in range(rank):
    listen(root)
tell()
for root in range(rank + 1, world):
    listen(root)
""",
    "shapes differ": "dist.all_reduce(torch.ones(2, 3) if rank else torch.ones(6))\n",
    "bytes of a tensor": "dist.broadcast(x.view(torch.uint8) if rank else x, src=0)\n",
    "list and flat gathers": """
if rank:
    dist.all_gather([torch.empty(4) for _ in range(world)], x)
else:
    dist.all_gather_into_tensor(torch.empty(4 * world), x)
""",
    "objects of different sizes": """
dist.all_gather_object([None] * world, "x" * 100 * rank)
dist.gather_object("y" * rank, [None] * world if rank == 0 else None)
dist.scatter_object_list([None], ["z" * n for n in range(world)] if rank == 0 else None)
""",
    "irecv that is never waited for": """
if rank == 0:
    request = dist.irecv(torch.empty(4), 1)
dist.barrier()
""",
    "recv from anyone": """
for _ in range(1, world) if rank == 0 else ():
    dist.recv(x)
if rank:
    time.sleep(0.3)
    dist.send(x, 0)
dist.barrier()
""",
    "batched ring": """
ops = [dist.P2POp(dist.isend, x, (rank + 1) % world), dist.P2POp(dist.irecv, x.clone(), (rank - 1) % world)]
for request in dist.batch_isend_irecv(ops):
    request.wait()
""",
    "rejected call": """
if rank == 0:
    try:
        dist.all_gather([torch.zeros(n + 1) for n in range(world)], torch.zeros(1))
    except (RuntimeError, ValueError):
        pass
dist.all_reduce(x)
""",
    "caught timeout of a wait": """
from datetime import timedelta
if rank == 0:
    work = dist.all_reduce(x, async_op=True)
    try:
        work.wait(timedelta(seconds=1))
    except RuntimeError:
        pass
    for peer in range(1, world):
        dist.send(torch.ones(1), peer)
    work.wait()
else:
    dist.recv(torch.ones(1), 0)
    dist.all_reduce(x)
""",
    "caught timeout of a group": """
from datetime import timedelta
probe = dist.new_group()
probe.set_timeout(timedelta(seconds=1))
if rank == 0:
    try:
        dist.all_reduce(x, group=probe)
    except RuntimeError:
        pass
dist.barrier()
""",
    "timeout that is lowered after the first call": """
from datetime import timedelta
probe = dist.new_group()
dist.barrier(probe)
dist.distributed_c10d._set_pg_timeout(timedelta(seconds=1), probe)
if rank == 0:
    try:
        dist.barrier(probe)
    except RuntimeError:
        pass
dist.barrier()
""",
    "empty tensors of different types": """
found = torch.tensor([]) if rank else torch.empty(0, dtype=torch.long)
dist.all_gather([found.clone() for _ in range(world)], found)
dist.all_reduce(found)
dist.barrier()
""",
    "barriers that trade places": """
def in_turn(first):
    if rank != first:
        dist.barrier()
    print("cached")
    if rank == first:
        dist.barrier()
in_turn(0)
in_turn(world - 1)
""",
    "signal that reloads the settings": """
import signal
def main():
    signal.signal(signal.SIGHUP, lambda *_: print("reloaded"))
    for step in range(4):
        if (rank, step) == (0, 1):
            signal.raise_signal(signal.SIGHUP)
        dist.all_reduce(x)
raise SystemExit(main())
""",
    "caught loss of a peer": """
dist.barrier()
if rank == 0:
    try:
        dist.recv(x, 1)
    except RuntimeError:
        time.sleep(1)
""",
    "wait that another thread ends": """
import threading
def answer():
    time.sleep(1)
    dist.send(x, (rank + 1) % world)
thread = threading.Thread(target=answer)
thread.start()
dist.recv(torch.empty(4), (rank - 1) % world)
thread.join()
dist.barrier()
""",
    "two groups started in opposite orders": """
a, b = dist.new_group(), dist.new_group()
works = [dist.all_reduce(x.clone(), group=g, async_op=True) for g in ((a, b) if rank else (b, a))]
for work in works:
    work.wait()
""",
    "overlapping sub-groups": """
groups = [([a, b], dist.new_group([a, b])) for a in range(world) for b in range(a)]
for members, group in groups:
    if rank in members:
        dist.broadcast(x, src=members[0], group=group)
dist.barrier()
""",
    "new groups under the same names": """
store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
for phase in range(2):
    dist.barrier()
    dist.destroy_process_group()
    if rank == 0:
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        dist.all_reduce(x)
        dist.destroy_process_group()
    dist.init_process_group("gloo", store=dist.PrefixStore(str(phase), store), rank=rank, world_size=world)
    dist.all_reduce(torch.ones(phase + 1))
""",
    "accumulation and one rank's evaluation": """
model = DDP(nn.Linear(4, 1))
for step in range(3):
    with model.no_sync():
        for _ in range(rank + 1):
            model(x).sum().backward()
    model(x).sum().backward()
    if rank == 0:
        with torch.no_grad():
            model(x)
""",
    "unused parameters, declared": """
model = DDP(nn.ModuleList([nn.Linear(4, 1) for _ in range(world)]), find_unused_parameters=True)
model.module.forward = lambda batch: model.module[rank](batch)
for _ in range(3):
    model(x).sum().backward()
""",
    "collective in a handler on every rank": """
try:
    raise ValueError(rank)
except ValueError:
    dist.all_reduce(x)
finally:
    dist.barrier()
""",
    "meta tensor on one rank": """
if rank == 0:
    dist.all_reduce(torch.ones(4, device="meta"))
dist.barrier()
""",
    "sparse": "dist.all_reduce(torch.eye(4)[:, rank:][:, :1].expand(4, 4).contiguous().to_sparse())\n",
    "last call is not waited for": "dist.barrier()\ntime.sleep(0.3 * rank)\ndist.all_reduce(x, async_op=rank == 0)\n",
}


@pytest.mark.parametrize("nproc", [2, 3])
@pytest.mark.parametrize("body", JOBS.values(), ids=JOBS)
@pytest.mark.replay
def test_every_prefix(replay_job, body, nproc):
    verdict = replay_job(body, nproc)
    assert (verdict.outcome, verdict.cause, verdict.sites) == ("pass", None, []), verdict.report
    # That job does wait for a rank that has exited. The supervisor gives gloo time to raise the error.
    may_exit = body != JOBS["caught loss of a peer"]
    assert first_proof(Path(verdict.run_dir), may_exit) is None


@pytest.mark.parametrize("body", JOBS.values(), ids=JOBS)
def test_passes(run_job, body):
    verdict = run_job(body)
    assert (verdict.outcome, verdict.cause, verdict.sites) == ("pass", None, []), verdict.report


@pytest.mark.parametrize(
    "work",
    [
        "while time.monotonic() < end:\n        sum(range(1000))",
        "subprocess.run([sys.executable, '-c', f'import time\\nwhile time.monotonic() < {end}: pass'])",
        "for shard in range(35):\n        print(shard)\n        time.sleep(0.1)",
    ],
    ids=["cpu", "child's cpu", "output"],
)
def test_work_outside_collectives_is_progress(run_job, work):
    body = f"import subprocess\nend = time.monotonic() + 3.5\nif rank == 0:\n    {work}\ndist.barrier()\n"
    assert run_job(body, stall=2).outcome == "pass"


def test_a_socket_that_a_child_keeps_open_delays_the_error_and_is_no_hang(run_job):
    verdict = run_job("""
        dist.barrier()
        if rank == 1:
            time.sleep(1.5 * (os.fork() == 0))
            os._exit(0)
        try:
            dist.recv(x, 1)
        except RuntimeError:
            pass
    """)
    assert verdict.outcome == "pass", verdict.report


def test_a_call_on_a_group_that_is_then_aborted_need_not_be_answered(run_job):
    verdict = run_job("""
        from datetime import timedelta
        side = dist.new_group(timeout=timedelta(seconds=1))
        if rank == 0:
            dist.all_reduce(x, group=side, async_op=True)
        side.abort()
        dist.barrier()
    """)
    assert verdict.outcome == "pass", verdict.report
