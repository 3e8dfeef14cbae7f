"""Training hangs once a logging thread is added.

The thread and the main loop use one group, so their calls pair in whichever order they come. Here rank
0's thread goes first and the others' go second; events fix what is otherwise left to chance.
"""

import os
import sys
import threading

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
    group = dist.new_group(backend="gloo") if FIXED else None
    my_turn, called = threading.Event(), threading.Event()

    def log() -> None:
        my_turn.wait()
        work = dist.barrier(group, async_op=True)
        called.set()
        if work:
            work.wait()

    logger = threading.Thread(target=log)
    logger.start()
    if rank == 0:
        my_turn.set()
        called.wait()
    result = torch.ones(4, device=device)
    reducing = dist.all_reduce(result, async_op=True)  # the bug
    my_turn.set()
    if reducing:
        reducing.wait()
    logger.join()
    dist.barrier()
    torch.save(result, f"result-{rank}.pt")
    dist.destroy_process_group()
