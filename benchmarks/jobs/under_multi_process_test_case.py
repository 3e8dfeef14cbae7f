import torch
import torch.distributed as dist
from torch.testing._internal.common_distributed import MultiProcessTestCase


class TestSum(MultiProcessTestCase):
    @property
    def world_size(self) -> int:
        return 2

    def setUp(self) -> None:
        super().setUp()
        self._spawn_processes()

    def _sum(self) -> None:
        dist.init_process_group("gloo", store=dist.FileStore(self.file_name, 2), rank=self.rank, world_size=2)
        total = torch.ones(4)
        dist.all_reduce(total)
        assert total.sum() == 8
        dist.destroy_process_group()

    test_0 = test_1 = test_2 = test_3 = test_4 = test_5 = test_6 = _sum
