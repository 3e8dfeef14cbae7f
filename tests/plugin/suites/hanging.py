"""Each test hangs, in another way, but for those named `after`."""

import contextlib
import time

import jobs
import psutil
import pytest
import torch.distributed as dist
import torch.multiprocessing as mp


def test_spawn():
    mp.start_processes(jobs.as_rank, (jobs.new_store(), jobs.deadlock), 2, start_method="fork")


def test_swallowed_and_stuck_again():
    results = jobs.FORK.Queue()
    jobs.start(jobs.deadlock)
    with contextlib.suppress(BaseException):
        results.get()
    with contextlib.suppress(BaseException):
        results.get()


def sleep_in_rank_one(rank):
    if rank == 1:
        time.sleep(1000)  # the sleep
    dist.barrier()


def test_unproven():
    jobs.run(sleep_in_rank_one)


def test_results_never_come():
    jobs.start(jobs.raise_in_rank_one)
    jobs.FORK.Queue().get()


def test_pytest_is_a_rank():
    store = jobs.new_store()
    jobs.FORK.Process(target=jobs.as_rank, args=(1, store, jobs.deadlock)).start()
    jobs.as_rank(0, store, jobs.deadlock)


@pytest.fixture
def hangs_before():
    jobs.run(jobs.deadlock)


def test_setup(hangs_before):
    pass


@pytest.fixture
def hangs_after():
    yield
    jobs.run(jobs.deadlock)


def test_teardown(hangs_after):
    pass


@pytest.mark.xfail(reason="known")
def test_xfail():
    jobs.run(jobs.deadlock)


def test_a_pool_of_its_own():
    pool = jobs.new_pool()
    try:
        pool.starmap_async(jobs.deadlock, [(0,), (1,)]).get(600)
    finally:
        pool.map(jobs.total, range(2), 1)
        pool.close()
        pool.join()


def test_after(pytestconfig):
    assert not psutil.Process().children()
    assert not dist.is_initialized()
    assert jobs.run(jobs.total) == [0, 0]
    assert not hasattr(pytestconfig, "hangproof_relayed")
