"""The files that a matrix and a bisection leave."""

from __future__ import annotations

import json
import os
import tempfile
from pathlib import Path

from hangproof.model.errors import UsageError
from hangproof.model.upgrades import Bisection, Matrix
from hangproof.report import bisection as bisection_report
from hangproof.report import matrix as matrix_report
from hangproof.runs.folder import REPORT
from hangproof.upgrades import files

HOME = Path(".hangproof")
JSON, MARKDOWN = "matrix.json", "matrix.md"


def default_folder() -> Path:
    """`.hangproof`, or a temporary folder: a read-only working folder is no reason to lose the result."""
    writable = os.access(HOME if HOME.exists() else ".", os.W_OK)
    return HOME if writable else Path(tempfile.mkdtemp(prefix="hangproof-"))


def check_for_matrix(folder: Path) -> None:
    """Refuse a folder that cannot be written, or where a file of the user's would be lost."""
    for path, mark in ((folder / JSON, '"exit_status"'), (folder / MARKDOWN, matrix_report.TITLE)):
        files.check_writable(path)
        if path.exists() and mark.encode() not in files.read_bytes(path, "file")[:100]:
            raise UsageError(f"{path} is not hangproof's and would be overwritten; name another folder")


def write_matrix(matrix: Matrix, folder: Path) -> None:
    files.write_text(folder / JSON, json.dumps(matrix_report.as_json(matrix), indent=1) + "\n")
    files.write_text(folder / MARKDOWN, matrix_report.as_markdown(matrix))


def write_bisection(found: Bisection, folder: Path) -> None:
    files.write_text(folder / REPORT, json.dumps(bisection_report.as_json(found), indent=1) + "\n")
