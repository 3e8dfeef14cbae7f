"""Count GPUs without starting CUDA, or importing torch, in this process."""

from __future__ import annotations

import functools
import glob
import os
import subprocess
import sys
from collections.abc import Mapping

_DEVICE_FILES = ("/dev/nvidia[0-9]*", "/dev/kfd", "/dev/dxg")
_ASK_TORCH = "import torch; print(torch.cuda.device_count() if torch.distributed.is_nccl_available() else 0)"


def nccl_shortfall(nproc: int, env: Mapping[str, str] | None = None) -> str | None:
    """Why NCCL cannot run this many ranks here, if it cannot."""
    found = _count_gpus({**os.environ, **(env or {})}.get("CUDA_VISIBLE_DEVICES"))
    if found >= nproc:
        return None
    return f"NCCL needs a GPU for each rank: {nproc} needed, {found} found"


@functools.cache
def _count_gpus(visible: str | None) -> int:
    if not any(glob.glob(pattern) for pattern in _DEVICE_FILES):
        return 0
    env = os.environ if visible is None else {**os.environ, "CUDA_VISIBLE_DEVICES": visible}
    try:
        answer = subprocess.run([sys.executable, "-c", _ASK_TORCH], env=env, capture_output=True, timeout=120)
        return int(answer.stdout.split()[-1])
    except (subprocess.TimeoutExpired, ValueError, IndexError):
        return 0
