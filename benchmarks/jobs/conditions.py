"""Steps of 50 ms that each pass argv[1] conditions. It prints the CPU time of that part, in milliseconds."""

import statistics
import sys
import time

import torch
import torch.distributed as dist


class Layer:
    def __init__(self) -> None:
        self.dropout, self.training, self.heads = 0.1, True, 8

    def forward(self, batch: torch.Tensor, mask: torch.Tensor | None) -> int:
        work = 0
        if mask is not None:
            work += 1
        if self.training and self.dropout > 0:
            work += 1
        if batch.dim() == 2 and self.heads > 1:
            work += 1
        return work


def step() -> float:
    start = time.thread_time()
    for layer in layers:
        layer.forward(batch, None)
    used = time.thread_time() - start
    for _ in range(4):
        dist.all_reduce(batch)
    time.sleep(0.05)
    return used * 1000


dist.init_process_group("gloo")
layers, batch = [Layer() for _ in range(int(sys.argv[1]) // 4)], torch.zeros(2, 2)
print(statistics.mean([step() for _ in range(200)]))
dist.destroy_process_group()
