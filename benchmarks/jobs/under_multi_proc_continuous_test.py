import torch
import torch.distributed as dist
from torch.testing._internal import common_distributed


class TestSum(common_distributed.MultiProcContinuousTest):
    world_size = 2

    @classmethod
    def backend_str(cls) -> str:
        return "gloo"

    def _sum(self) -> None:
        total = torch.ones(4)
        dist.all_reduce(total)
        assert total.sum() == 8

    test_0 = test_1 = test_2 = test_3 = test_4 = test_5 = test_6 = _sum
