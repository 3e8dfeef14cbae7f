import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank, value = dist.get_rank(), torch.ones(4)
dist.barrier()
time.sleep(float(sys.argv[2]) + 0.2 * rank)
Path(f"blocked-{rank}").write_text(repr(time.time()))
if sys.argv[1] == "cycle":
    dist.send(value, 1 - rank)
elif rank == 0:
    dist.all_reduce(value)
dist.barrier()
