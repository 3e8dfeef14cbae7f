"""Training finishes, and the job never exits.

Rank 0's uploader waits for more work, and Python waits for every thread that is not a daemon.
"""

import os
import queue
import sys
import threading

import torch
import torch.distributed as dist

FIXED = "--fixed" in sys.argv
UPLOADS: queue.Queue[str | None] = queue.Queue()


def upload() -> None:
    while name := UPLOADS.get():  # the bug
        print("uploaded", name)


if __name__ == "__main__":
    backend = os.environ.get("HANGPROOF_BACKEND", "gloo")
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if backend == "nccl" else "cpu")
    if backend == "nccl":
        torch.cuda.set_device(device)
    dist.init_process_group(backend, device_id=device if backend == "nccl" else None)
    rank = dist.get_rank()
    if rank == 0:
        threading.Thread(target=upload).start()
    result = torch.ones(1, device=device)
    dist.all_reduce(result)
    UPLOADS.put("last.pt")
    if FIXED:
        UPLOADS.put(None)
    dist.barrier()
    torch.save(result, f"result-{rank}.pt")
    dist.destroy_process_group()
