"""Names the rank and the line that hang a multi-process PyTorch job.

This module and `hangproof.strategies` are the whole public API. It loads lazily, as pytest imports it in every project.
PYTEST_DONT_REWRITE: a rank has imported it before pytest starts.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from hangproof.api import hunt, run, watch
    from hangproof.model.errors import HangproofError, UsageError
    from hangproof.model.verdict import JobFailed, Site, Verdict
    from hangproof.plugin.fixtures import DistEnv
    from hangproof.rank.state import in_rank

__all__ = [
    "DistEnv",
    "HangproofError",
    "JobFailed",
    "Site",
    "UsageError",
    "Verdict",
    "hunt",
    "in_rank",
    "run",
    "watch",
]

_HOMES = {
    "DistEnv": "plugin.fixtures",
    "HangproofError": "model.errors",
    "JobFailed": "model.verdict",
    "Site": "model.verdict",
    "UsageError": "model.errors",
    "Verdict": "model.verdict",
    "hunt": "api",
    "in_rank": "rank.state",
    "run": "api",
    "watch": "api",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'hangproof' has no attribute {name!r}")
    return getattr(importlib.import_module(f"hangproof.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
