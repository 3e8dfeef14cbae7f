"""Runs real gloo jobs without hangproof, and has each rank dump its Flight Recorder. Takes a folder.

A job that hangs does so until gloo's timeout, as it would on a cluster. The jobs run side by side.
"""

import contextlib
import datetime
import os
import pickle
import sys
import time
from pathlib import Path

import torch
import torch._dynamo  # dumping imports it, which each rank would then do for itself
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d
from torch.nn.parallel import DistributedDataParallel


def soon_time_out(group=None):
    """Only just before the bug, so that a slow machine trips nothing else."""
    dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=0.5), group)


def extra(rank, x):
    for _ in range(41):
        dist.all_reduce(x)
    soon_time_out()
    if rank == 1:
        dist.broadcast(x, 0)  # extra
    dist.barrier()


def wrapped(rank, x):
    extra(rank, x)


def uneven(rank, x):
    model = DistributedDataParallel(torch.nn.Linear(4, 4))
    for step in range(4 - rank):
        if step == 3:
            soon_time_out()
        model(x).sum().backward()  # uneven


def subgroup(rank, x):
    pair = dist.new_group([0, 2])
    if rank != 1:
        dist.all_reduce(x, group=pair)
        soon_time_out(pair)
        if rank == 2:
            dist.broadcast(x, 0, group=pair)  # subgroup
        dist.barrier(group=pair)


def correct(rank, x):
    pair = dist.new_group([0, 2])
    for root in range(3):
        if rank == root:
            dist.broadcast(x, root)
        else:
            dist.broadcast(x.view(2, 2), root)
        dist.gather(x, [x.clone() for _ in range(3)] if rank == root else None, root)
        dist.scatter(x, [x.clone() for _ in range(3)] if rank == root else None, root)
    dist.all_to_all_single(torch.ones(3 * (rank + 1)), torch.ones(6), [rank + 1] * 3, [1, 2, 3])
    dist.monitored_barrier()
    dist.all_gather_object([None] * 3, "x" * rank)
    dist.all_reduce(torch.eye(3).mul(rank).to_sparse())
    if rank != 1:
        dist.all_reduce(x, group=pair)
        dist.send(x, 2) if rank == 0 else dist.recv(x, 0)
    dist.barrier()
    first = dist.group.WORLD, pair  # a peer may still be reading from their connections
    dist.destroy_process_group()
    join("again", rank, 3)
    dist.all_reduce(x)
    dump("before the end", rank)
    for _ in range(3):
        dist.barrier()
    del first


def many_lines(rank, x):
    """Enough for the pickle to number over 256 values, some of them late."""
    for call in range(300):
        line = "\n" * (call % 7) + "dist.all_reduce(x)"
        exec(compile(line, f"layer_{call // 3 if call < 200 else 0}.py", "exec"))


def join(name, rank, size):
    dist.init_process_group("gloo", f"file://{FOLDER}/{name}.store", rank=rank, world_size=size)


def dump(name, rank):
    while not all(entry["retired"] for entry in pickle.loads(c10d._dump_fr_trace())["entries"]):
        time.sleep(0.01)  # gloo's own thread marks them
    for folder in (FOLDER / name, FOLDER / f"{name}-json"):
        folder.mkdir(exist_ok=True)
    (FOLDER / name / f"trace_{rank}").write_bytes(c10d._dump_fr_trace())
    (FOLDER / f"{name}-json/rank{rank}.json").write_bytes(c10d._dump_fr_trace_json())


def start(job, rank, size):
    if pid := os.fork():
        return pid
    if job is wrapped:
        os.environ["TORCH_FR_BUFFER_SIZE"] = str(16 + rank)
    join(job.__name__, rank, size)
    with contextlib.suppress(RuntimeError):
        job(rank, torch.ones(4))
    dump(job.__name__, rank)
    while len(list(FOLDER.glob(f"{job.__name__}/trace_*"))) < size:
        time.sleep(0.02)
    return os._exit(0)


if __name__ == "__main__":
    FOLDER = Path(sys.argv[1])
    torch.set_num_threads(1)
    sizes = {extra: 3, wrapped: 3, uneven: 2, subgroup: 3, correct: 3, many_lines: 1}
    pids = [start(job, rank, size) for job, size in sizes.items() for rank in range(size)]
    sys.exit(sum(os.waitpid(pid, 0)[1] != 0 for pid in pids))
