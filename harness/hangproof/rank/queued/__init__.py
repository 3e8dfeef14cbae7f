"""A test aid: a backend named `queued`, with NCCL's timing, over real processes and CPU tensors.

    hangproof run -m hangproof.rank.queued [--eager] train.py [ARGS...]

It is not NCCL, and no report calls it that. It is a test aid for the torch in the Makefile, and imitates this:

- Calls return at once, and complete in order per group. A synchronous call returns no Work.
- A mismatch or a lost peer raises nothing, and never completes. A watchdog aborts the rank at the group's timeout.
- Operators on a tensor that is still on its way are queued too. The host spins only where it needs a value, in a
  barrier, or when it is 1,024 launches ahead.
- A group's first call blocks until its members connect. With `--eager`, forming it does, as with `device_id=`.
- It does not buffer small messages, and has one stream for computation.
"""

from __future__ import annotations

import functools
import os
import runpy
import sys
import time

import torch.distributed as dist

from hangproof.model.operations import TEST_BACKEND
from hangproof.rank.queued import backend, deferral
from hangproof.rank.queued.device import DEVICE, Graph
from hangproof.rank.record import accelerators, async_calls

__all__ = ["DEVICE", "Graph", "install", "long_kernel", "run_script", "synchronize"]

synchronize = DEVICE.drain


def install(eager: bool = False) -> None:
    """With `eager`, groups connect as they are formed, as NCCL's do when given a `device_id`."""
    DEVICE.eager, DEVICE.index = eager, int(os.environ.get("LOCAL_RANK", 0))
    if TEST_BACKEND not in accelerators.IMITATIONS:
        accelerators.IMITATIONS[TEST_BACKEND] = DEVICE
        async_calls.follow_graphs(Graph)
        backend.install()
        deferral.install()


def run_script(path: str, *args: str) -> None:
    """The script gets this backend if it reads HANGPROOF_BACKEND, or takes the default for the CPU."""
    if path == "--eager":
        install(eager=True)
        path, args = args[0], args[1:]
    else:
        install()
    os.environ["HANGPROOF_BACKEND"] = dist.Backend.default_device_backend_map["cpu"] = TEST_BACKEND
    sys.argv, sys.path[0] = [path, *args], os.path.dirname(os.path.abspath(path))
    runpy.run_path(os.path.abspath(path), run_name="__main__")
    synchronize()


def long_kernel(seconds: float) -> None:
    """Keep the device busy. The host goes on at once."""
    DEVICE.compute(functools.partial(time.sleep, seconds), [])
