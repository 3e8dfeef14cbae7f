"""`hangproof status`."""

from __future__ import annotations

from hangproof.cli.options import Commands


def add_parser(commands: Commands) -> None:
    commands.add_parser("status")
