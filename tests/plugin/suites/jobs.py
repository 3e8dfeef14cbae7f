"""What the suites in this folder share. They know nothing of hangproof, and fork where that is not the point."""

import datetime
import multiprocessing
import os
import tempfile

import torch
import torch.distributed as dist

FORK = multiprocessing.get_context("fork")


def new_store():
    return f"file://{tempfile.mkdtemp(dir=os.getcwd())}/store"


def join(rank, store, seconds=1800):
    timeout = datetime.timedelta(seconds=seconds)
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=2, timeout=timeout)


def as_rank(rank, store, function, *args):
    join(rank, store)
    function(rank, *args)
    dist.destroy_process_group()


def start(function, *args):
    store = new_store()
    ranks = [FORK.Process(target=as_rank, args=(rank, store, function, *args)) for rank in range(2)]
    for process in ranks:
        process.start()
    return ranks


def run(function, *args):
    ranks = start(function, *args)
    for process in ranks:
        process.join()
    return [process.exitcode for process in ranks]


def new_pool():
    pool, store = FORK.Pool(2), new_store()
    pool.starmap(join, [(rank, store) for rank in range(2)], chunksize=1)
    return pool


def total(_):
    value = torch.ones(1)
    dist.all_reduce(value)
    return value.item()


def deadlock(_):
    if dist.get_rank() == 0:
        dist.all_reduce(torch.ones(1))  # the extra call
    dist.barrier()


def leave_one_out(_):
    total(_)  # so that no worker of a pool takes both tasks
    if dist.get_rank() == 0:
        dist.barrier()  # the lone call


def raise_in_rank_one(_):
    total(_)
    if dist.get_rank() == 1:
        raise ValueError("no such layer")
    dist.barrier()
