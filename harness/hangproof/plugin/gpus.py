"""Tests that need GPUs: their marks, and what becomes of them on a machine with too few."""

from __future__ import annotations

import pytest

from hangproof.launch import devices


def marks(needed: int) -> list[str]:
    """The marks of a test that needs this many GPUs."""
    return ["gpu", "multigpu"][:needed]


def are_required(config: pytest.Config) -> bool:
    return bool(config.getoption("hangproof_require_gpus"))


def require(config: pytest.Config, needed: int, backend: str | None = "nccl") -> None:
    """Skip the running test if there are too few, or fail it under --hangproof-require-gpus."""
    __tracebackhide__ = True
    if shortfall := devices.shortfall(needed, backend):
        if are_required(config):
            pytest.fail(f"{shortfall}, and --hangproof-require-gpus forbids a skip", pytrace=False)
        pytest.skip(shortfall)
