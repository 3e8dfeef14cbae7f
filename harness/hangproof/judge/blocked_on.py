"""What a stalled rank's blamed line waits for, where its stack shows that."""

from __future__ import annotations

import re

from hangproof.model.blockers import Blocker
from hangproof.model.findings import Place
from hangproof.model.frames import innermost_user_frame, last_user_index
from hangproof.model.history import History, ThreadStack

_QUEUE_FILES = ("/queue.py", "/multiprocessing/queues.py")
# threading's locks are written in C and leave no frame, so only the line itself shows one being taken.
_TAKES_A_LOCK = re.compile(r"^\s*with\s[^(#]+:|^[^#]*\.acquire\(")


def blocker_at(history: History, place: Place) -> Blocker | None:
    for entry in history.ranks[place.rank].stacks:
        if innermost_user_frame(entry.stack) != place.frame:
            continue
        if entry.stack[-1] == place.frame:
            text = history.sources.text(place.frame.file, place.frame.line) or ""
            if _is_forked(entry) and _TAKES_A_LOCK.search(text):
                return Blocker.LOCK_IN_FORKED_CHILD
        else:
            called = entry.stack[last_user_index(entry.stack) + 1]
            if called.is_in_standard_library(*_QUEUE_FILES):
                return {"get": Blocker.EMPTY_QUEUE, "put": Blocker.FULL_QUEUE}.get(called.function)
    return None


def _is_forked(entry: ThreadStack) -> bool:
    return entry.kind == "child" and any(
        frame.is_in_standard_library("/multiprocessing/popen_fork.py") for frame in entry.stack
    )
