"""Make many collectives, and write down the memory and the disk in use after each tenth of them."""

import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist


def megabytes(pid: int) -> float:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmRSS:")[2].split()[0]) / 1000


calls, supervisor = int(sys.argv[1]), int(sys.argv[2])
dist.init_process_group("gloo")
value, samples = torch.zeros(4), []
for _ in range(10):
    for _ in range(calls // 10):
        dist.all_reduce(value)
    disk = sum(file.stat().st_blocks * 512 for file in Path("runs").rglob("rank-*")) / 1e6
    samples.append({"supervisor": megabytes(supervisor), "rank": megabytes(os.getpid()), "disk": disk})
if dist.get_rank() == 0:
    Path("samples").write_text(json.dumps(samples))
dist.barrier()
dist.destroy_process_group()
