"""The command line's grammar."""

from __future__ import annotations

import argparse
import importlib.metadata
from typing import Any, NoReturn

from hangproof.cli import doctor, explain, hunt, repros, run, watch
from hangproof.model.errors import UsageError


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

    for module in (run, watch, hunt, explain, repros, doctor):
        module.add_parser(commands)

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


def _version() -> str:
    try:
        return importlib.metadata.version("hangproof")
    except importlib.metadata.PackageNotFoundError:
        return "(not installed)"
