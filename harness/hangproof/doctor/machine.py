"""Describe this machine without running a job."""

from __future__ import annotations

import contextlib
import importlib.metadata
import os
import platform
import shutil

from hangproof.launch import devices
from hangproof.model.doctor import Hardware, SharedMemory, Software


def software(found: devices.Inventory) -> Software:
    versions = {"Python": platform.python_version(), **found.versions}
    for package in ("hangproof", "pytorch-lightning", "lightning", "pytest"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return Software(versions)


def hardware(found: devices.Inventory) -> Hardware:
    return Hardware(
        backends=found.backends,
        gpus=[(gpu.name, gpu.memory, gpu.identity) for gpu in found.gpus],
        visible_devices=os.environ.get(devices.VISIBLE),
        built_with_cuda=bool(found.versions.get("CUDA")),
        cores=len(os.sched_getaffinity(0)),
    )


def shared_memory() -> SharedMemory:
    try:
        usage = shutil.disk_usage("/dev/shm")
    except OSError as error:
        return SharedMemory(problem=str(error.strerror))
    return SharedMemory(usage.total, usage.free)
