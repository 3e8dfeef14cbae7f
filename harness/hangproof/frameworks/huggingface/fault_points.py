"""A save by safetensors, as a checkpoint point."""

from __future__ import annotations

from hangproof.rank.faults import checkpoints
from hangproof.rank.patching import when_imported, wrap


def install() -> None:
    when_imported(
        "safetensors.torch", lambda module: wrap(module, "serialize_file", checkpoints.saves_to_file)
    )
