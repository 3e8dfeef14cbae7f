"""What the ranks of a function returned. It stays pickled until somebody asks for it."""

from __future__ import annotations

import io
import pickle
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from hangproof.model.errors import HangproofError

# A rank leaves a file that is named after its number, with one of these endings.
VALUE, PROBLEM = ".pickle", ".problem"

Returned = bytes | str | None  # a pickle, or why there is none; None if the function did not return


class Results:
    def __init__(self, by_rank: Sequence[Returned]) -> None:
        self._by_rank = by_rank

    def __reduce__(self) -> tuple[Any, ...]:
        return Results, (self._by_rank,)

    @cached_property
    def values(self) -> list[Any]:
        return [_load(rank, returned) for rank, returned in enumerate(self._by_rank)]


def _load(rank: int, returned: Returned) -> Any:
    if isinstance(returned, str):
        raise HangproofError(f"what rank {rank} returned could not be sent back ({returned})")
    try:
        return None if returned is None else _Unpickler(io.BytesIO(returned)).load()
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise HangproofError(f"what rank {rank} returned cannot be loaded here ({cause})") from error


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        """A rank runs the caller's `__main__` under another name."""
        return super().find_class("__main__" if module == "__mp_main__" else module, name)
