"""What pytest's own process asks of the ranks of one test."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from hangproof.plugin import rank_coverage
from hangproof.plugin.marker import Case


@dataclass(frozen=True)
class Request:
    nodeid: str
    path: Path
    function: str
    case: Case
    args: tuple[str, ...]
    invocation_dir: Path
    tmp_path: Path
    scratch: Path  # for the ranks' reports and their own temporary folders
    coverage: rank_coverage.Settings | None

    def reports_file(self, rank: int) -> Path:
        return self.scratch / f"rank-{rank}.reports"
