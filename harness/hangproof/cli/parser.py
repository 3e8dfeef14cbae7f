"""The command line's grammar."""

from __future__ import annotations

import argparse
import importlib.metadata
from pathlib import Path
from typing import Any, NoReturn

from hangproof.cli import explain, hunt, repros, run, watch
from hangproof.model.errors import UsageError
from hangproof.model.job import DEFAULT_BUDGET, DEFAULT_STALL, DEFAULT_TIMEOUT


class _Parser(argparse.ArgumentParser):
    def __init__(self, **kwargs: Any) -> None:
        super().__init__(allow_abbrev=False, **kwargs)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see `{self.prog} --help`)")


def parse(argv: list[str]) -> argparse.Namespace:
    parser = _Parser(prog="hangproof", description="Name the rank and the line that hang a PyTorch job.")
    parser.add_argument(
        "--version", action="version", version=f"hangproof {_version() if '--version' in argv else ''}"
    )
    commands = parser.add_subparsers(metavar="COMMAND", required=True)

    launch = commands.add_parser(
        "run",
        help="launch a script as torchrun would, and judge it",
        usage="hangproof run [OPTIONS] (SCRIPT | -m MODULE) [ARGS...]",
        description="Launch a script as torchrun would, and judge it. All that follows the script is its own.",
    )
    _add_launch_options(launch)
    _add_limits(launch, timeout=None)
    _add_faults(launch)
    _add_target(launch)
    launch.set_defaults(command=run.run)

    watching = commands.add_parser(
        "watch",
        help="run any launcher, and judge the ranks that it starts",
        usage="hangproof watch [OPTIONS] -- COMMAND...",
        description="Run a command, such as torchrun, and judge the ranks that it starts. On several "
        "machines, run it once on each, with one shared --out.",
    )
    add = watching.add_argument
    _add_backend(watching)
    add("--timeout", type=float, metavar="S", help="end the job after S seconds")
    add(
        "--stall",
        type=float,
        metavar="S",
        help=f"end it after S seconds without progress (default: report after {DEFAULT_STALL:g}, and go on)",
    )
    add("--report-only", action="store_true", help="never end the job, whatever is found")
    _add_out(watching)
    _add_faults(watching)
    add("-n", dest="nproc", help=argparse.SUPPRESS)
    add("--start", help=argparse.SUPPRESS)
    add("words", nargs=argparse.REMAINDER, metavar="COMMAND")
    watching.set_defaults(command=watch.watch)

    hunting = commands.add_parser(
        "hunt",
        help="search for a fault that makes a passing job hang",
        usage="hangproof hunt [OPTIONS] (SCRIPT [ARGS...] | -m MODULE [ARGS...] | -- COMMAND...)",
        description="Run a job again and again, each time with one of the disturbances that real clusters and "
        "real data produce, until it hangs. Its writes go to a scratch folder.",
    )
    add = hunting.add_argument
    add(
        "--budget",
        type=float,
        default=DEFAULT_BUDGET,
        metavar="SECONDS",
        help=f"how long to search (default: {DEFAULT_BUDGET:g})",
    )
    add("--seed", type=int, metavar="S", help="repeat an earlier hunt")
    add(
        "--kind",
        dest="kinds",
        action="append",
        default=[],
        metavar="KIND",
        help="try only this kind; may be repeated",
    )
    _add_launch_options(hunting)
    add(
        "--timeout",
        type=float,
        metavar="S",
        help="for each trial (default: from the length of the clean run)",
    )
    add("--stall", type=float, metavar="S", help="for each trial (default: from the length of the clean run)")
    _add_out(hunting)
    _add_faults(hunting, "try this fault first")
    _add_target(hunting)
    hunting.set_defaults(command=hunt.hunt)

    explaining = commands.add_parser(
        "explain",
        help="judge a stored run again, or merge the folders of several nodes",
        description="Judge a stored run again. Several folders are merged as the nodes of one job.",
    )
    explaining.add_argument("--out", type=Path, metavar="DIR", help="write report.json there")
    explaining.add_argument(
        "paths", nargs="+", type=Path, metavar="PATH", help="a run folder, or an --out folder"
    )
    explaining.set_defaults(command=explain.explain)

    catalogue = commands.add_parser("repros", help="run the catalogue of reported hangs, each beside its fix")
    _add_launch_options(catalogue)
    _add_limits(catalogue, timeout=DEFAULT_TIMEOUT)
    catalogue.add_argument("-v", "--verbose", action="store_true", help="print each report too")
    catalogue.add_argument(
        "pattern", nargs="?", default="", metavar="PATTERN", help="part of a name, or a glob"
    )
    catalogue.set_defaults(command=repros.repros, stall=None)

    own, theirs = _split_at_module(argv)
    options = parser.parse_args(own)
    if theirs:
        (options.module if options.module is not None else options.script).extend(theirs)
    return options


def _split_at_module(argv: list[str]) -> tuple[list[str], list[str]]:
    """argparse would take a `--` among a module's own arguments for ours."""
    if argv[:1] in (["run"], ["hunt"]) and "-m" in argv:
        end = argv.index("-m") + 2
        return argv[:end], argv[end:]
    return argv, []


def _add_launch_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-n", dest="nproc", type=int, default=2, metavar="N", help="number of ranks (default: 2)")
    _add_backend(parser)
    add("--start", metavar="fork|spawn", help="default: fork, unless that could change what the script does")


def _add_limits(parser: argparse.ArgumentParser, timeout: float | None) -> None:
    def default(seconds: float | None) -> str:
        return f" (default: {seconds:g})" if seconds else ""

    add = parser.add_argument
    add(
        "--timeout",
        type=float,
        default=timeout,
        metavar="S",
        help=f"end the job after S seconds{default(timeout)}",
    )
    add(
        "--stall",
        type=float,
        default=DEFAULT_STALL,
        metavar="S",
        help=f"end it after S seconds without progress{default(DEFAULT_STALL)}",
    )
    _add_out(parser)


def _add_target(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, not a script")
    parser.add_argument("script", nargs=argparse.REMAINDER, metavar="SCRIPT")


def _add_backend(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--backend", metavar="gloo|nccl", help="passed on as HANGPROOF_BACKEND; using another is inconclusive"
    )


def _add_faults(parser: argparse.ArgumentParser, purpose: str = "inject a fault") -> None:
    example = "as in kill:rank=1,op=all_reduce,nth=3; may be repeated"
    parser.add_argument(
        "--fault", dest="faults", action="append", default=[], metavar="SPEC", help=f"{purpose}, {example}"
    )


def _add_out(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--out",
        type=Path,
        metavar="DIR",
        help="where to keep the run and report.json (default: .hangproof/runs)",
    )


def _version() -> str:
    try:
        return importlib.metadata.version("hangproof")
    except importlib.metadata.PackageNotFoundError:
        return "(not installed)"
