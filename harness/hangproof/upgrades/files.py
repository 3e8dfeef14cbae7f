"""Read and replace the files that people keep and edit. `what` names a file in errors."""

from __future__ import annotations

import io
import json
import os
import shutil
from pathlib import Path

from hangproof.model.errors import HangproofError, UsageError
from hangproof.runs.folder import replacing

MAX_BYTES = 16 << 20


def read_bytes(path: Path, what: str) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"cannot read the {what} {path}: {(error.strerror or '').lower()}") from None
    if len(data) > MAX_BYTES:
        raise UsageError(f"the {what} {path} is over the limit of {MAX_BYTES >> 20} MiB")
    return data


def read_text(path: Path, what: str) -> str:
    """The text of a file in UTF-8 or UTF-16, with or without a byte order mark."""
    data = read_bytes(path, what)
    try:
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UsageError(
            f"the {what} {path} is not UTF-8 or UTF-16 at line {line}: save it as UTF-8"
        ) from None


def write_text(path: Path, text: str) -> None:
    """Replace the file whole or not at all, and keep its permissions."""
    target = path.resolve()
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with replacing(target) as partial:
            partial.write_text(text, encoding="utf-8", errors="backslashreplace")
            if target.exists():
                shutil.copymode(target, partial)
    except OSError as error:
        raise HangproofError(f"cannot write {path}: {(error.strerror or '').lower()}") from None


def check_writable(path: Path) -> None:
    """Refuse a path that could not be written, so that a long run does not find out at its end."""
    folder = next(parent for parent in path.resolve().parents if parent.exists())
    if path.is_dir():
        raise UsageError(f"cannot write {path}: it is a folder")
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise UsageError(f"cannot write {path}: {folder} is not a writable folder")
