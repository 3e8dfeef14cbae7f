import pytest
import torch
import torch.distributed as dist


@pytest.mark.ranks(2)
@pytest.mark.parametrize("repeat", range(32))
def test_sum(repeat: int) -> None:
    total = torch.ones(4)
    dist.all_reduce(total)
    assert total.sum() == 8
