"""Keep with a snapshot what `explain` needs on another machine: the source, and how the job was started."""

from __future__ import annotations

import contextlib
import os
import re
import shlex
import time
import tokenize
from collections.abc import Collection, Iterable
from pathlib import Path

from hangproof.attaching.candidates import Candidate
from hangproof.launch import processes
from hangproof.ledger import records
from hangproof.model.frames import Frame
from hangproof.report.page_model import LINES_AFTER, LINES_BEFORE
from hangproof.runs.folder import RUN, RunFolder
from hangproof.runs.redaction import ALLOWED_VARIABLES, without_secrets
from hangproof.runs.sources import SourceStore

_MAX_FILE_BYTES = 4 << 20
_SITE_FOLDER = re.compile(r"(.*/python(3\.\d+)t?/(?:site|dist)-packages)/torch/")
_PACKAGES = re.compile(
    r"(torch|lightning|pytorch_lightning|accelerate|transformers|deepspeed)-(.+)\.dist-info"
)


def read_sources(sources: SourceStore, frames: Iterable[Frame], pid: int) -> list[str]:
    """Read the files as that process sees them, as it may be in a container.

    Return those of the user's that have changed since it started. They are left out, as their lines may have moved.
    """
    edited, started = [], _start_of(pid)
    for file, library in {
        frame.file: frame.library for frame in frames if frame.file.startswith("/")
    }.items():
        path = f"/proc/{pid}/root{file}"
        with contextlib.suppress(OSError, SyntaxError, ValueError):
            if os.path.getmtime(path) > started:
                edited += [] if library else [file]
            elif os.path.isfile(path) and os.path.getsize(path) <= _MAX_FILE_BYTES:
                with tokenize.open(path) as source:
                    sources.add_files({file: source.read()})
    return sorted(edited)


def keep_lines(sources: SourceStore, frames: Collection[Frame]) -> None:
    """Look up all that a verdict on several nodes could need, so that the store has it."""
    sources.keep(frames)
    for frame in (frame for frame in frames if not frame.library):
        for around in {frame.line, *(control.header for control in sources.controls(frame))}:
            for line in range(around - LINES_BEFORE, around + LINES_AFTER + 1):
                sources.text(frame.file, line)


def write_metadata(folder: RunFolder, rank: Candidate) -> None:
    variables = rank.variables
    content = {
        "format": records.FORMAT,
        "backend": None,
        "cwd": rank.cwd,
        "replay": shlex.join(without_secrets(rank.command, Path(rank.cwd))),
        "environment": {name: variables[name] for name in sorted(ALLOWED_VARIABLES & variables.keys())},
        "versions": _versions(rank),
    }
    folder.write(RUN, content)


def _versions(rank: Candidate) -> dict[str, str]:
    """Those of the job's own environment."""
    with contextlib.suppress(OSError):
        libraries = Path(f"/proc/{rank.pid}/maps").read_text(errors="replace")
        path = next(
            (line[line.index("/") :] for line in libraries.splitlines() if "/libtorch_python.so" in line), ""
        )
        if site := _SITE_FOLDER.match(path):
            found = filter(
                None, map(_PACKAGES.fullmatch, sorted(os.listdir(f"/proc/{rank.pid}/root{site[1]}")))
            )
            return {"python": site[2], **{name[1].replace("_", "-"): name[2] for name in found}}
    return {}


def _start_of(pid: int) -> float:
    """By the clock of the files, and a second late, as a launcher may write a script as it starts it."""
    life = processes.life_of(pid)
    age = time.clock_gettime(time.CLOCK_BOOTTIME) - life.started / os.sysconf("SC_CLK_TCK") if life else 0.0
    return time.time() - age + 1.0
