"""`hangproof doctor`."""

from __future__ import annotations

import argparse
import importlib.metadata
import platform
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from hangproof.cli.options import Commands


def add_parser(commands: Commands) -> None:
    commands.add_parser("doctor", help="say what this machine can run").set_defaults(command=doctor)


def doctor(options: argparse.Namespace) -> int:
    print(f"Python {platform.python_version()}, torch {importlib.metadata.version('torch')}")
    return 0
