"""What docs/migrating.md says to write, beyond its examples."""

import os
import time
import unittest

import jobs
import pytest
import torch
import torch.distributed as dist

import hangproof


@pytest.mark.ranks(2)
class TestPhases(unittest.TestCase):
    def setUp(self):
        self.rank = dist.get_rank()

    def tearDown(self):
        assert jobs.total(self.rank) == 2

    def test_tensors(self):
        torch.testing.assert_close(torch.tensor(self.rank), torch.tensor(int(os.environ["RANK"])))


@pytest.mark.ranks(2, init=False)
def test_own_file_store(dist_env, tmp_path):
    assert not dist.is_initialized()
    jobs.as_rank(dist_env.rank, f"file://{tmp_path}/store", jobs.total)


@pytest.mark.ranks(2, init=False)
def test_own_port(dist_env):
    os.environ["MASTER_PORT"] = os.environ["FREE_PORT"]
    jobs.as_rank(dist_env.rank, "env://", jobs.total)


@pytest.mark.ranks(2, backend="nccl")
def test_needs_gpus():
    pass


@pytest.mark.ranks(2, timeout=0.5)
def test_too_slow():
    time.sleep(1000)


def save(folder):
    dist.init_process_group("gloo")
    (folder / str(dist.get_rank())).write_text("saved")
    return dist.get_rank()


def load(folder):
    dist.init_process_group("gloo")
    return sorted(os.listdir(folder))


def test_stages(tmp_path):
    assert hangproof.run(save, 2, args=[tmp_path]).results == [0, 1]
    assert hangproof.run(load, 1, args=[tmp_path]).results == [["0", "1"]]


@pytest.mark.ranks(2)
def test_in_rank():
    assert hangproof.in_rank()


@pytest.mark.watched
def test_marked_watched():
    assert jobs.run(jobs.total) == [0, 0]


def test_unmarked():
    assert not hangproof.in_rank()
    assert jobs.run(jobs.total) == [0, 0]
