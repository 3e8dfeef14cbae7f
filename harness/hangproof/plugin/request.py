"""What pytest's own process asks of the ranks of one test, and how they answer."""

from __future__ import annotations

import pickle
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from hangproof.model.job import Import
from hangproof.plugin import rank_coverage
from hangproof.plugin.marker import Case
from hangproof.plugin.parameters import Position

Subject = Literal["report", "subtest", "warning", "imports", "example", "seed", "quit"]


class FoundImports(NamedTuple):
    """What a rank has imported in collecting its test."""

    fit: list[Import]  # for a fork server, in an order in which they can be imported
    unfit: dict[str, str]  # each with what it does. Those that only import one of them are left out


@dataclass(frozen=True)
class Request:
    nodeid: str
    path: Path
    function: str
    position: Position
    parameters: dict[str, bytes]  # pickled
    case: Case
    args: tuple[str, ...]
    options: dict[str, object]  # what a plugin chose for the whole session, and would choose anew in a rank
    seed: int
    left_out: tuple[str, ...]  # modules that no fork server is to import
    invocation_dir: Path
    tmp_path: Path
    scratch: Path  # for the ranks' messages and their own temporary folders
    coverage: rank_coverage.Settings | None

    @property
    def terminal_lock(self) -> Path:
        return self.scratch / "terminal"

    def send(self, rank: int, subject: Subject, content: object) -> None:
        """Write a message for the parent at once, as the rank may hang in its next step."""
        with self._messages_file(rank).open("ab") as file:
            file.write(pickle.dumps((subject, content)))

    def messages(self, rank: int) -> Iterator[tuple[Subject, Any]]:
        """The whole messages of a rank. It may have been killed at any point."""
        try:
            with self._messages_file(rank).open("rb") as stream:
                while True:
                    yield pickle.load(stream)
        except (FileNotFoundError, EOFError, pickle.UnpicklingError):
            return

    def _messages_file(self, rank: int) -> Path:
        return self.scratch / f"rank-{rank}.reports"
