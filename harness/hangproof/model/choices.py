"""Words that come from a fixed list."""

from __future__ import annotations

import difflib
from collections.abc import Iterable
from enum import Enum

from hangproof.model.errors import UsageError


class Slug(str, Enum):
    """An enum whose members compare, print and serialise as their text."""

    def __str__(self) -> str:
        return str(self.value)

    def __repr__(self) -> str:
        return repr(self.value)


def check_choice(name: str, value: object, choices: Iterable[str], listed: bool = True) -> None:
    """Refuse a value that is not among the choices, and suggest the nearest one that is."""
    options = {str(choice).lower(): str(choice) for choice in choices}
    if value not in list(options.values()):
        nearest = difflib.get_close_matches(str(value).lower(), options, n=1)
        parts = [f"did you mean {options[nearest[0]]!r}?"] if nearest else []
        if listed:
            parts.append(f"{'Choose' if nearest else 'choose'} from {', '.join(options.values())}")
        advice = f": {' '.join(parts)}" if parts else ""
        raise UsageError(f"unknown {name} {value!r}{advice}")
