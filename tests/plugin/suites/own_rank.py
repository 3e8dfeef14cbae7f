"""pytest is rank 0 of a job that hangs. The test after each must not meet what is left of its groups."""

import gc
import socket

import jobs
import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn  # its default arguments would hold the first group for good

gc.disable()  # or it is a matter of chance who collects the garbage

with socket.create_server(("127.0.0.1", 0)) as probe:
    ADDRESS = probe.getsockname()


def with_pytest_as_rank_zero(function):
    store = "tcp://{}:{}".format(*ADDRESS)
    jobs.FORK.Process(target=jobs.as_rank, args=(1, store, function)).start()
    jobs.as_rank(0, store, function)


def in_a_subgroup(rank):
    group = dist.new_group()
    if rank == 0:
        dist.all_reduce(torch.ones(1), group=group)
    dist.barrier(group)


def in_backward(rank):
    trainer = {"model": torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))}
    trainer["trainer"] = trainer
    if rank == 0:
        trainer["model"](torch.ones(1)).backward()
    dist.barrier()


def collect(_):
    gc.collect()


@pytest.fixture
def hangs_before():
    with_pytest_as_rank_zero(jobs.deadlock)


@pytest.fixture
def check_nothing_is_left():
    """In a fixture, as pytest keeps the last test's exception until the next one is called."""
    socket.create_server(ADDRESS).close()
    assert jobs.run(collect) == [0, 0]


def test_default_group():
    with_pytest_as_rank_zero(jobs.deadlock)


def test_after_default_group(check_nothing_is_left):
    pass


def test_subgroup():
    with_pytest_as_rank_zero(in_a_subgroup)


def test_after_subgroup(check_nothing_is_left):
    pass


def test_ddp():
    with_pytest_as_rank_zero(in_backward)


def test_after_ddp(check_nothing_is_left):
    pass


def test_setup(hangs_before):
    pass


def test_after_setup(check_nothing_is_left):
    pass
