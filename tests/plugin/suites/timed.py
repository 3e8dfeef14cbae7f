"""Hangs that only a time limit shows. The stall limit is too long to help."""

import time

import jobs
import pytest
import torch.distributed as dist


def sleep_in_rank_one(rank):
    if rank == 1:
        time.sleep(1000)  # the sleep
    dist.barrier()


@pytest.mark.timeout(6, method="thread")
def test_timeout():
    jobs.run(sleep_in_rank_one)


def test_own_limit():
    ranks = jobs.start(sleep_in_rank_one)
    ranks[0].join(4)
    assert not ranks[0].is_alive(), "its own message"


def test_after():
    assert not jobs.FORK.active_children()
