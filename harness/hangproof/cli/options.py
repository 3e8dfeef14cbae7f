"""Options that several commands share."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any, TypeAlias

from hangproof.model.job import DEFAULT_STALL

Commands: TypeAlias = "argparse._SubParsersAction[Any]"


def add_launch_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-n", dest="nproc", type=int, default=2, metavar="N", help="number of ranks (default: 2)")
    add_backend(parser)
    add("--start", metavar="fork|spawn", help="default: fork, unless that could change what the script does")


def add_limits(parser: argparse.ArgumentParser, timeout: float | None) -> None:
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
    add_out(parser)


def add_target(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, not a script")
    parser.add_argument("script", nargs=argparse.REMAINDER, metavar="SCRIPT")


def add_backend(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--backend", metavar="gloo|nccl", help="passed on as HANGPROOF_BACKEND; using another is inconclusive"
    )


def add_faults(parser: argparse.ArgumentParser, purpose: str = "inject a fault") -> None:
    example = "as in kill:rank=1,op=all_reduce,nth=3; may be repeated"
    parser.add_argument(
        "--fault", dest="faults", action="append", default=[], metavar="SPEC", help=f"{purpose}, {example}"
    )


def add_compare_ranks(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--compare-ranks",
        action="store_true",
        help="also fail if the ranks' weights or monitored metrics differ, or if they train on the same data",
    )


def add_html(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--html", action="store_const", const=True, help="write report.html also if the job passes"
    )


def add_out(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--out",
        type=Path,
        metavar="DIR",
        help="where to keep the run and its reports (default: .hangproof/runs)",
    )
