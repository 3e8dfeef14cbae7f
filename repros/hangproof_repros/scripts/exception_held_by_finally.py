"""One rank raises, and no traceback is ever printed.

Its `finally` enters a barrier while the others wait in all_reduce, so the exception never gets out.
"""

import os
import sys

import torch
import torch.distributed as dist

FIXED = "--fixed" in sys.argv


def loss_of(record: dict[str, float]) -> float:
    if FIXED and "label" not in record:
        return 0.0
    return (record["value"] - record["label"]) ** 2  # the bug


if __name__ == "__main__":
    backend = os.environ.get("HANGPROOF_BACKEND", "gloo")
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if backend == "nccl" else "cpu")
    if backend == "nccl":
        torch.cuda.set_device(device)
    dist.init_process_group(backend, device_id=device if backend == "nccl" else None)
    rank = dist.get_rank()
    records = [{"value": 1.0, "label": step % 2} for step in range(4)]
    if rank == 1:
        del records[2]["label"]
    try:
        for record in records:
            result = torch.tensor(loss_of(record), device=device)
            dist.all_reduce(result)
    finally:
        dist.barrier()
    dist.barrier()
    torch.save(result, f"result-{rank}.pt")
    dist.destroy_process_group()
