"""The job ends with status 0, and each metric is summed with some other one.

Python orders a set of strings differently in each process. One line reduces every metric, so the
ranks pair them by that order.
"""

import os
import sys

import torch
import torch.distributed as dist

FIXED = "--fixed" in sys.argv


if __name__ == "__main__":
    backend = os.environ.get("HANGPROOF_BACKEND", "gloo")
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if backend == "nccl" else "cpu")
    if backend == "nccl":
        torch.cuda.set_device(device)
    dist.init_process_group(backend, device_id=device if backend == "nccl" else None)
    rank = dist.get_rank()
    metrics = {f"class_{number}": torch.tensor(float(number), device=device) for number in range(16)}
    names = set(metrics)
    for name in sorted(names) if FIXED else names:
        dist.all_reduce(metrics[name])  # the bug
    dist.barrier()
    torch.save({name: value.item() for name, value in metrics.items()}, f"result-{rank}.pt")
    dist.destroy_process_group()
