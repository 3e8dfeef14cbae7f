"""Find a job's logs, refuse what is no log, and turn the rest into text."""

from __future__ import annotations

import contextlib
import io
import json
import os
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from hangproof.model.errors import UsageError

STANDARD_INPUT = Path("-")
MAX_BYTES = 4 << 30  # of all the files together
MAX_FILES = 4096
_CHUNK = 1 << 18
_SAMPLE, _HEADER = 8000, 128
_CONTROL = re.compile(r"[\x01-\x06\x0e-\x1a\x1c-\x1f]")
_LOG_NAME = re.compile(r"\.(log|out|err)(\.\d+)?$|^std(err|out)|(rank|log|spy|stack).*\.txt$|spy.*\.json$")
# torchrun's --log-dir holds RUN/attempt_N/LOCAL_RANK/stderr.log.
_NESTED = ("*/std*.log", "*/*/std*.log", "*/*/*/std*.log")
_OTHER_TEXT = frozenset(".py .ipynb .sh .csv .tsv .yaml .yml .toml .html .xml".split())
_COMPRESSED = frozenset(".gz .bz2 .xz .zst".split())
_WANTED = "is not a log, a Flight Recorder dump or a hangproof run folder"


class NoLog(UsageError):
    """One file cannot be read as a log."""


def in_folder(folder: Path) -> list[Path]:
    try:
        found = [file for file in folder.iterdir() if _LOG_NAME.search(file.name)]
        found += [file for pattern in _NESTED for file in folder.glob(pattern)]
        return sorted(file for file in found if file.is_file())
    except OSError as error:
        raise UsageError(f"cannot read {folder}: {error.strerror}") from None


def check_limits(paths: Sequence[Path]) -> None:
    if len(paths) > MAX_FILES:
        raise UsageError(f"{len(paths):,} logs are over the limit of {MAX_FILES:,}; join them with `cat`")
    if sum(map(size_of, paths)) > MAX_BYTES:
        raise _too_large(name_of(paths[0]) if len(paths) == 1 else f"the total of the {len(paths)} logs")


def size_of(path: Path) -> int:
    try:
        return 0 if path == STANDARD_INPUT else os.path.getsize(path)
    except OSError:
        return 0


def name_of(path: Path) -> str:
    return "standard input" if path == STANDARD_INPUT else str(path)


def not_a_log(path: Path, why: str) -> NoLog:
    return NoLog(f"{name_of(path)} {_WANTED}: {why}")


def chunks_of(path: Path) -> Iterator[str]:
    """The text of a file in UTF-8 or UTF-16. Ranks cut into each other's characters, so bad bytes are replaced."""
    if path.suffix.lower() in _OTHER_TEXT:
        raise not_a_log(path, f"its name ends in {path.suffix}")
    try:
        with _opened(path) as raw:
            buffered = io.BufferedReader(raw)  # type: ignore[type-var]
            encoding = json.detect_encoding(buffered.peek(4)[:4])
            text = io.TextIOWrapper(buffered, encoding, errors="replace", newline="")
            chunk, size = text.read(_CHUNK), 0
            _check_text(path, chunk[:_SAMPLE])
            while chunk:
                if (size := size + len(chunk)) > MAX_BYTES:
                    raise _too_large(name_of(path))
                yield chunk
                chunk = text.read(_CHUNK)
    except OSError as error:
        raise NoLog(f"cannot read {name_of(path)}: {error.strerror}") from None


def _opened(path: Path) -> contextlib.AbstractContextManager[BinaryIO]:
    if path != STANDARD_INPUT:
        return open(path, "rb")
    if sys.stdin is None:
        raise NoLog("cannot read standard input: it is closed")
    return sys.stdin.buffer


def _check_text(path: Path, sample: str) -> None:
    """A binary format has zeros in its header. Further on, a network file system may leave some in a log."""
    has_controls = len(_CONTROL.findall(sample)) * 20 > len(sample)
    if (
        "\0" in sample[:_HEADER]
        or has_controls
        or sample.count("\N{REPLACEMENT CHARACTER}") * 3 > len(sample)
    ):
        if path.suffix in _COMPRESSED:
            raise not_a_log(path, "it is compressed. Unpack it into `hangproof explain -`")
        raise not_a_log(path, "it is not text in UTF-8 or UTF-16")


def _too_large(name: str) -> UsageError:
    return UsageError(
        f"{name} is over the limit of {MAX_BYTES >> 30} GiB. The failure is at the end, as a rule: "
        "try `tail -c 1G FILE | hangproof explain -`"
    )
