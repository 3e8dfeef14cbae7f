"""What `hangproof matrix` and `hangproof bisect` share."""

from __future__ import annotations

import argparse
import contextlib
import os
import sys
import tempfile
from pathlib import Path

from hangproof.cli.options import add_faults, add_launch_options
from hangproof.model.errors import UsageError
from hangproof.model.job import DEFAULT_STALL, DEFAULT_TIMEOUT, Module, check_nproc
from hangproof.report.text import printable
from hangproof.session import live
from hangproof.upgrades import building, environments, pins
from hangproof.upgrades.cases import Case

TARGET = "SCRIPT [ARGS...] | -m MODULE [ARGS...] | -- COMMAND..."
HOME = Path(".hangproof")


def add_options(parser: argparse.ArgumentParser, written: str) -> None:
    add = parser.add_argument
    add("--base", metavar="PATH", help="the Python to build environments on (default: this one)")
    add("--pins", action="append", default=[], type=Path, metavar="FILE", help="what else some releases need")
    add_launch_options(parser)
    add(
        "--timeout",
        type=float,
        default=DEFAULT_TIMEOUT,
        metavar="S",
        help=f"for each run (default: {DEFAULT_TIMEOUT:g})",
    )
    add(
        "--stall",
        type=float,
        metavar="S",
        help=f"for each run (default: {DEFAULT_STALL:g}; none for a command)",
    )
    add("--out", type=Path, metavar="DIR", help=f"where to keep {written} and the runs (default: {HOME})")
    add_faults(parser)


def case_of(options: argparse.Namespace) -> Case | None:
    if options.module is not None:
        kind, words = "module", options.module
    elif options.script[:1] == ["--"]:
        kind, words = "command", options.script[1:]
    elif options.script:
        kind, words = "script", options.script
    else:
        return None
    if not words:
        raise UsageError("name a module after -m" if kind == "module" else "name a command after `--`")
    case = with_options(options, kind, words)
    check(case)
    return case


def check(case: Case) -> None:
    """Whatever would be wrong in every environment is refused now, before any is built."""
    check_nproc(case.nproc)
    if case.kind == "command":
        case.watched(case.words, {}, Path.cwd())  # its program may be only in the other environments
    elif not isinstance((job := case.job(Path.cwd())).target, Module):  # so may a module
        live.check(job)


def with_options(options: argparse.Namespace, kind: str, words: list[str]) -> Case:
    return Case(
        kind,
        words,
        options.nproc,
        options.backend,
        options.start,
        options.timeout,
        options.stall,
        options.faults,
    )


def builder_of(options: argparse.Namespace) -> building.Builder:
    return building.Builder(environments.find_python(options.base), pins.load(options.pins), say)


def default_out() -> Path:
    """A read-only working folder is no reason to lose the result."""
    writable = os.access(HOME if HOME.exists() else ".", os.W_OK)
    return HOME if writable else Path(tempfile.mkdtemp(prefix="hangproof-"))


def runs_folder(options: argparse.Namespace) -> Path | None:
    return options.out.absolute() / "runs" if options.out else None


def say(line: str) -> None:
    with contextlib.suppress(OSError):
        print(printable(line), file=sys.stderr, flush=True)
