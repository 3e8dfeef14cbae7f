"""The command line's grammar."""

from __future__ import annotations

import argparse
import importlib
import re
from typing import Any, NoReturn

from hangproof.model.errors import UsageError

_COMMANDS = ("run", "watch", "attach", "status", "explain", "hunt", "repros", "matrix", "bisect", "doctor")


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

    for name in [name for name in _COMMANDS if [name] == argv[:1]] or _COMMANDS:  # import only what is needed
        importlib.import_module(f"hangproof.cli.{name}").add_parser(commands)

    ends = _take_ends(argv) if argv[:1] == ["bisect"] else []
    own, theirs = _split_at_module(argv)
    options = parser.parse_args(own, argparse.Namespace(ends=ends))
    if theirs:
        (options.module if options.module is not None else options.script).extend(theirs)
    return options


def _take_ends(argv: list[str]) -> list[str]:
    """Remove bisect's PACKAGE FROM TO, or argparse would take the options after them for the job's."""
    ends: list[str] = []
    index = 1
    while len(ends) < 3 and index < len(argv) and argv[index] not in ("--", "-m"):
        if argv[index].startswith("-"):
            index += 2 if re.fullmatch(r"--[\w-]+|-n", argv[index]) else 1  # each of its options has a value
        else:
            ends.append(argv.pop(index))
    return ends


def _split_at_module(argv: list[str]) -> tuple[list[str], list[str]]:
    """argparse would take a `--` among a module's own arguments for ours."""
    if argv[:1] in (["run"], ["hunt"], ["matrix"], ["bisect"]) and "-m" in argv:
        end = argv.index("-m") + 2
        return argv[:end], argv[end:]
    return argv, []


def _version() -> str:
    import importlib.metadata  # it is slow to import

    try:
        return importlib.metadata.version("hangproof")
    except importlib.metadata.PackageNotFoundError:
        return "(not installed)"
