"""What the stacks of a job without a ledger show, and what the judge finds in them."""

from __future__ import annotations

from typing import NamedTuple


class Working(NamedTuple):
    ranks: tuple[int, ...]


class NotInjected(NamedTuple):
    ranks: tuple[int, ...]


Found = Working
Note = NotInjected
