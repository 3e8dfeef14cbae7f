"""Ask torch what it can run. This starts CUDA's driver, so it gets a process of its own."""

from __future__ import annotations

import json


def main() -> None:
    import torch
    import torch.distributed as dist

    names = ("gloo", "nccl") if dist.is_available() else ()
    backends = [name for name in names if getattr(dist, f"is_{name}_available")()]
    gpus = []
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        gpu = torch.cuda.get_device_properties(index)
        gpus.append([str(getattr(gpu, "uuid", "")), gpu.name, gpu.total_memory])
    nccl = ".".join(map(str, torch.cuda.nccl.version())) if "nccl" in backends else ""
    versions = {"torch": torch.__version__, "CUDA": torch.version.cuda, "NCCL": nccl}
    print(f"\n{json.dumps({'versions': versions, 'backends': backends, 'gpus': gpus})}")
