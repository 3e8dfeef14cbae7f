"""Tests that look like hangs, and are none. All pass but `test_crash`."""

import datetime
import os
import sys
import threading
import time

import jobs
import pytest
import torch
import torch.distributed as dist

LONGER_THAN_THE_LIMIT = 2.0


def test_without_ranks():
    with open(f"/proc/self/task/{os.getpid()}/children") as children:
        assert not children.read()
    assert len(sys._current_frames()) == threading.active_count()
    assert not os.path.exists(".hangproof")


def test_a_world_of_one():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    assert jobs.total(0) == 1
    dist.destroy_process_group()
    assert not os.path.exists(".hangproof")


def time_out(rank, done):
    group = dist.new_group(timeout=datetime.timedelta(seconds=LONGER_THAN_THE_LIMIT))
    with pytest.raises(RuntimeError):
        dist.barrier(group) if rank else dist.recv(torch.ones(1), 1, group)
    done.wait()


def test_an_expected_timeout():
    assert jobs.run(time_out, jobs.FORK.Barrier(2)) == [0, 0]


def wait_for_ever(rank, ready):
    ready.wait()
    dist.barrier() if rank else time.sleep(1000)


def test_killed_on_purpose():
    ready = jobs.FORK.Barrier(3)
    ranks = jobs.start(wait_for_ever, ready)
    ready.wait()
    for process in ranks:
        process.kill()
        process.join()


def test_several_jobs():
    assert [jobs.run(jobs.total) for _ in range(3)] == [[0, 0]] * 3


@pytest.fixture(scope="module")
def pool():
    pool = jobs.new_pool()
    yield pool
    pool.close()
    pool.join()


def test_an_idle_pool(pool):
    assert pool.map(jobs.total, range(2), 1) == [2, 2]
    time.sleep(LONGER_THAN_THE_LIMIT)
    assert pool.map(jobs.total, range(2), 1) == [2, 2]


def reduce_differently(_):
    dist.all_reduce(torch.ones(1), dist.ReduceOp.MAX if dist.get_rank() else dist.ReduceOp.SUM)


def test_desync():
    assert jobs.run(reduce_differently) == [0, 0]


def test_desync_in_a_pool(pool):
    pool.map(reduce_differently, range(2), 1)


def test_the_pool_goes_on(pool):
    assert pool.map(jobs.total, range(2), 1) == [2, 2]


def fail_in_rank_one(rank):
    dist.barrier()  # or rank 0 may still be connecting, and fail too
    if rank == 1:
        raise ValueError("no such layer")


def test_crash():
    assert jobs.run(fail_in_rank_one) == [0, 0], "its own message"


def test_expected_crash():
    assert jobs.run(fail_in_rank_one) == [0, 1]


@pytest.mark.unwatched
def test_meant_to_hang():
    ranks = jobs.start(jobs.deadlock)
    ranks[0].join(LONGER_THAN_THE_LIMIT)
    assert all(process.is_alive() for process in ranks)
    for process in ranks:
        process.kill()
        process.join()
