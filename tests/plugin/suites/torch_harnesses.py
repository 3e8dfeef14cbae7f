"""torch's own ways to start ranks, each in new interpreters. Those named `hangs` hang."""

import os
import subprocess
import sys
from unittest import mock

import jobs
import torch.distributed as dist
import torch.multiprocessing as mp
from torch.testing._internal.common_distributed import MultiProcContinuousTest, MultiProcessTestCase

SCRIPT = "import jobs; jobs.dist.init_process_group('gloo'); jobs.{}(0); jobs.dist.destroy_process_group()"


class TestMultiProcess(MultiProcessTestCase):
    world_size = 2

    def setUp(self):
        super().setUp()
        self._spawn_processes()

    def test_1_hangs(self):
        jobs.as_rank(self.rank, f"file://{self.file_name}", jobs.deadlock)

    def test_2_after(self):
        jobs.as_rank(self.rank, f"file://{self.file_name}", jobs.total)


class TestContinuous(MultiProcContinuousTest):
    world_size = 2

    @classmethod
    def backend_str(cls):
        return "gloo"

    def test_1_hangs(self):
        jobs.leave_one_out(dist.get_rank())

    def test_2_after(self):
        self.assertEqual(jobs.total(0), 2)


@mock.patch.dict(os.environ, clear=True)
def test_spawn_hangs():
    mp.spawn(jobs.as_rank, (jobs.new_store(), jobs.deadlock), 2)


def torchrun(function):
    options = ["--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--max-restarts=3"]
    rank = ["--no-python", sys.executable, "-c", SCRIPT.format(function)]
    subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *options, *rank],
        env={},
        capture_output=True,
        check=True,
    )


def test_torchrun_hangs():
    torchrun("deadlock")


def test_torchrun_after():
    torchrun("total")
