"""Judge what `attach` has collected, on one node or several."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from hangproof.session.result import Result


def explain(paths: Sequence[Path], out: Path | None) -> Result | None:
    """None if these are not folders that `attach` wrote."""
    return None
