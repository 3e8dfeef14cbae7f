"""The waits on a host that have advice of their own."""

from enum import Enum, auto


class Blocker(Enum):
    """What a stalled line waits for."""

    EMPTY_QUEUE = auto()
    FULL_QUEUE = auto()
    LOCK_IN_FORKED_CHILD = auto()
