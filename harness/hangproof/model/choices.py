"""Refuse a word that is not on a list, with the nearest one that is."""

from __future__ import annotations

import difflib
from collections.abc import Iterable

from hangproof.model.errors import UsageError


def check_choice(name: str, value: object, choices: Iterable[str], listed: bool = True) -> None:
    options = {str(choice).lower(): str(choice) for choice in choices}
    if value not in list(options.values()):
        nearest = difflib.get_close_matches(str(value).lower(), options, n=1)
        parts = [f"did you mean {options[nearest[0]]!r}?"] if nearest else []
        if listed:
            parts.append(f"{'Choose' if nearest else 'choose'} from {', '.join(options.values())}")
        raise UsageError(f"unknown {name} {value!r}{': ' * bool(parts)}{' '.join(parts)}")
