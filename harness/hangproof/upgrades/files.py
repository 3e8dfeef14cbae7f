"""Files that people keep and edit: read them however they were saved, and replace them whole."""

from __future__ import annotations

import codecs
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
    return _decode(read_bytes(path, what)).replace("\r\n", "\n").replace("\r", "\n")


def _decode(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", "replace")
    if 0 in data[:2]:
        return data.decode("utf-16-le" if data[0] else "utf-16-be", "replace")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return data.decode("cp1252", "replace")


def write_text(path: Path, text: str) -> None:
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
    """Find out before a long run, not after it."""
    folder = next(parent for parent in path.resolve().parents if parent.exists())
    if path.is_dir():
        raise UsageError(f"cannot write {path}: it is a folder")
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise UsageError(f"cannot write {path}: {folder} is not a writable folder")
