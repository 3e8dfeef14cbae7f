"""Inject faults. Nothing here is loaded unless the job has some, or a hunt is learning its points."""

from __future__ import annotations

import json
import os

from hangproof.model import faults
from hangproof.rank.faults import collectives, data, lightning, storage, traps

_installed = False


def install() -> None:
    global _installed
    if not _installed:
        _installed = True
        for part in (collectives, data, storage, lightning):
            part.install()


def arm(rank: int, attempt: int) -> None:
    """When the process first forms a group. Points count from here."""
    install()
    specs = json.loads(os.environ[faults.VARIABLE])
    traps.set_all(
        (number, fault)
        for number, fault in enumerate(faults.parse_all(specs))
        if fault.attempt == attempt and rank in (fault.ranks or (rank,))
    )
