"""For each line on the pipe `go-0`, give the CPU time per NCCL all_reduce in a hook on autograd's device thread."""

import time

import torch
import torch.distributed as dist

CALLS = 200
rounds: list[float] = []


def hook(gradient: torch.Tensor) -> None:
    start = time.thread_time()
    for _ in range(CALLS):
        dist.all_reduce(value)
    rounds.append((time.thread_time() - start) / CALLS * 1e6)


def backward(depth: int) -> None:
    if depth > 1:
        return backward(depth - 1)
    weight.sum().backward()


dist.init_process_group("nccl", device_id=torch.device("cuda", 0))
value, weight = torch.zeros(4, device="cuda"), torch.ones(4, device="cuda", requires_grad=True)
weight.register_hook(hook)
dist.all_reduce(value)
with open("go-0") as go, open("done-0", "w") as done:
    for _ in go:
        for _turn in range(2):  # the first fills the processor's caches
            backward(27)
        print(rounds[-1], file=done, flush=True)
dist.destroy_process_group()
