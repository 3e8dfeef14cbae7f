"""The arguments that `hangproof matrix` and `hangproof bisect` share."""

from __future__ import annotations

import argparse
from pathlib import Path

from hangproof.cli.options import add_faults, add_launch_options, add_target
from hangproof.model.errors import UsageError
from hangproof.model.job import DEFAULT_STALL, DEFAULT_TIMEOUT, Command, Module, Program, Script
from hangproof.upgrades.cases import Case, JobOptions, case_for
from hangproof.upgrades.outputs import HOME

TARGET = "SCRIPT [ARGS...] | -m MODULE [ARGS...] | -- COMMAND..."


def add_options(parser: argparse.ArgumentParser, written: str) -> None:
    add = parser.add_argument
    add("--base", metavar="PATH", help="the Python to build environments on (default: this one)")
    add("--pins", action="append", default=[], type=Path, metavar="FILE", help="what else some releases need")
    add_launch_options(parser)
    each_run = "for each run (default: {:g}{})".format
    add("--timeout", type=float, default=DEFAULT_TIMEOUT, metavar="S", help=each_run(DEFAULT_TIMEOUT, ""))
    add("--stall", type=float, metavar="S", help=each_run(DEFAULT_STALL, "; none for a command"))
    add("--out", type=Path, metavar="DIR", help=f"where to keep {written} and the runs (default: {HOME})")
    add_faults(parser)
    add_target(parser)


def job_options(options: argparse.Namespace) -> JobOptions:
    return JobOptions(**{name: getattr(options, name) for name in JobOptions._fields})


def case_of(options: argparse.Namespace) -> Case | None:
    """The job that the command line names, if it names one."""
    target: Program
    if options.module == []:
        raise UsageError("name a module after -m")
    if options.module:
        target = Module(options.module[0], tuple(options.module[1:]))
    elif options.script == ["--"]:
        raise UsageError("name a command after `--`")
    elif options.script[:1] == ["--"]:
        target = Command(tuple(options.script[1:]))
    elif options.script:
        target = Script(options.script[0], tuple(options.script[1:]))
    else:
        return None
    return case_for(target, job_options(options))


def runs_folder(options: argparse.Namespace) -> Path | None:
    return options.out.absolute() / "runs" if options.out else None
