"""Delete old runs from `.hangproof/runs`. docs/reports.md states the rule."""

from __future__ import annotations

import contextlib
import os
import re
import time
from pathlib import Path

from hangproof.ledger import plain_files, records
from hangproof.runs.folder import RUN, RunFolder, is_our_page, runs_in

KEPT_RUNS = 50
KEPT_SECONDS = 24 * 3600
_OUR_FILE = re.compile(
    r"\.?((report|run|node|sources|attach)\.json|report\.html)(\.[0-9a-f]{8})?"
    r"|(rank-\d+\.)?std(out|err)\.log|rank-\d+\.error\.json|dump-[\w-]+-\d+"
)
_OUR_LEDGER = re.compile(
    r"rank-\d+-\d+-[0-9a-f]{4}\.(records|definitions|paths|cells|stacks|signals|gave-up)|.+-\d+\.exit|rank-\d+\.attempt-\d+"
)


def prune(runs: Path) -> None:
    unnamed = [folder for folder in runs_in(runs) if folder.path.name.isdecimal()]
    for folder in unnamed[:-KEPT_RUNS]:
        # Another run may be pruning too, and a run matters more than tidiness.
        with contextlib.suppress(OSError, ValueError, RecursionError):
            if files := _files_if_expired(folder, time.time() - KEPT_SECONDS):
                for file in sorted(files, key=lambda file: file.name == RUN):  # last, as it marks the folder
                    os.unlink(file)
                folder.ledgers.rmdir()
                folder.path.rmdir()


def _files_if_expired(folder: RunFolder, cutoff: float) -> list[os.DirEntry[str]]:
    """None unless all that is in the folder is ours. A live supervisor keeps touching its folder."""
    status = folder.path.lstat()
    if status.st_mtime > cutoff or status.st_uid != os.getuid():
        return []
    if folder.path.is_symlink() or folder.ledgers.is_symlink():
        return []
    found = [(file, _OUR_FILE) for file in os.scandir(folder.path) if file.name != folder.ledgers.name]
    found += [(file, _OUR_LEDGER) for file in os.scandir(folder.ledgers)]
    if not all(ours.fullmatch(file.name) and file.is_file(follow_symlinks=False) for file, ours in found):
        return []
    if folder.page.exists() and not is_our_page(folder.page):
        return []
    described = plain_files.read_json(folder.path / RUN)
    if not isinstance(described, dict) or described.get("format") != records.FORMAT:
        return []
    return [file for file, _ in found]
