"""Where a run is kept. Every run gets a new folder, so no earlier one is mixed in or lost."""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hangproof.ledger import plain_files, records
from hangproof.model.errors import UsageError

REPORT = "report.json"
PAGE = "report.html"
RUN = "run.json"
SOURCES = "sources.json"
OUT_PREFIX = "run-"
PAGE_MARK = '<meta name="generator" content="hangproof">'


@dataclass(frozen=True)
class RunFolder:
    path: Path
    out: Path | None = None  # the folder that the user named, which gets a copy of the report

    @classmethod
    def create(cls, out: Path | None, home: Path) -> RunFolder:
        """A new folder in `out`, or else under `home`."""
        if out is not None:
            out = prepare_out(out)
            try:
                return cls(_numbered(out, OUT_PREFIX), out)
            except OSError as error:
                raise _unwritable(out, error) from None
        try:
            runs = home / ".hangproof" / "runs"
            runs.mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(FileExistsError), open(runs / ".gitignore", "x") as ignore:
                ignore.write("*\n")
            return cls(_numbered(runs, ""))
        except OSError:  # a read-only working folder is no reason not to run
            return cls(_numbered(Path(tempfile.mkdtemp(prefix="hangproof-")), ""))

    @property
    def ledgers(self) -> Path:
        return self.path / "ledgers"

    @property
    def page(self) -> Path:
        return self.path / PAGE

    def ledger_stems(self) -> list[str]:
        try:
            names = sorted(os.listdir(self.ledgers))
        except OSError:
            return []
        suffix = records.DEFINITIONS
        return [str(self.ledgers / name.removesuffix(suffix)) for name in names if name.endswith(suffix)]

    def siblings(self) -> list[RunFolder]:
        """The runs beside this one. Some may be the other nodes of its job."""
        return [other for other in runs_in(self.path.parent) if other.path != self.path]

    def output(self, rank: int | None, stream: str) -> Path:
        """A watched command's output is not told apart by rank."""
        return self.path / (f"{stream}.log" if rank is None else f"rank-{rank}.{stream}.log")

    def write(self, name: str, content: object) -> None:
        write_json(self.path / name, content)

    def write_report(self, report: dict[str, Any]) -> None:
        self.write(REPORT, report)
        if self.out:
            write_json(self.out / REPORT, report)

    def write_page(self, html: str | None) -> None:
        """None takes away the page of an earlier verdict. Other tools write a report.html too."""
        for page in (folder / PAGE for folder in (self.path, self.out) if folder):
            if is_our_page(page) and html is None:
                page.unlink(missing_ok=True)
            elif html is not None and (is_our_page(page) or not os.path.lexists(page)):
                write_text(page, html)

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)


def runs_in(parent: Path) -> list[RunFolder]:
    """Oldest first."""
    try:
        names = [name for name in os.listdir(parent) if re.fullmatch(rf"({OUT_PREFIX})?\d{{4,9}}", name)]
    except OSError:
        return []
    return [RunFolder(parent / name) for name in sorted(names, key=lambda name: (len(name), name))]


def runs_under(path: Path) -> list[RunFolder]:
    """Those in a folder that a user may name: an --out folder, `.hangproof`, or a working folder."""
    return [run for parent in (path, path / "runs", path / ".hangproof/runs") for run in runs_in(parent)]


def prepare_out(out: Path) -> Path:
    """Make the folder, and take away the copy of an earlier run's report."""
    out = out.absolute()
    report = out / REPORT
    try:
        out.mkdir(parents=True, exist_ok=True)
        if os.path.lexists(report) and not _is_ours(report):
            raise UsageError(
                f"{report} is not a hangproof report and would be overwritten; name another folder"
            )
        report.unlink(missing_ok=True)
        RunFolder(out).write_page(None)
        if (out / RUN).is_file() and RunFolder(out).ledgers.is_dir():
            (out / "keep").touch()  # the user has named this run's folder, so it must not be pruned
    except OSError as error:
        raise _unwritable(out, error) from None
    return out


def is_our_page(page: Path) -> bool:
    if page.is_symlink() or not page.is_file():
        return False
    with contextlib.suppress(OSError):
        return PAGE_MARK.encode() in plain_files.read(page, 512)
    return False


def write_json(path: Path, content: object) -> None:
    write_text(path, json.dumps(content, indent=1) + "\n")


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Readers see the old file or the new one, never a part."""
    partial = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _is_ours(report: Path) -> bool:
    try:
        content = plain_files.read_json(report)
    except FileNotFoundError:
        return not report.is_symlink()  # another node has just taken it away
    except (OSError, ValueError):
        return False
    return isinstance(content, dict) and {"format", "outcome", "culprit_ranks"} <= content.keys()


def _unwritable(out: Path, error: OSError) -> UsageError:
    reason = "it is a file" if isinstance(error, FileExistsError) else (error.strerror or "").lower()
    return UsageError(f"cannot write to the output folder {out}: {reason}")


def _numbered(parent: Path, prefix: str) -> Path:
    taken = (re.fullmatch(rf"{prefix}(\d{{4,9}})", name) for name in os.listdir(parent))
    number = max((int(match[1]) for match in taken if match), default=0)
    while True:
        number += 1
        path = parent / f"{prefix}{number:04}"
        with contextlib.suppress(FileExistsError):
            path.mkdir()
            (path / "ledgers").mkdir()
            return path
