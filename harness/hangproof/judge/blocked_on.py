"""What a stalled rank's blamed line waits for, where its stack shows that."""

from __future__ import annotations

import re

from hangproof.model.causes import Blocker
from hangproof.model.findings import Place
from hangproof.model.frames import Frame, innermost_user_frame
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
            called = entry.stack[-entry.stack[::-1].index(place.frame)]  # the frame just below it
            if _is_in(called, _QUEUE_FILES):
                return {"get": Blocker.EMPTY_QUEUE, "put": Blocker.FULL_QUEUE}.get(called.function)
    return None


def _is_forked(entry: ThreadStack) -> bool:
    return entry.kind == "child" and any(
        _is_in(frame, ("/multiprocessing/popen_fork.py",)) for frame in entry.stack
    )


def _is_in(frame: Frame, standard_files: tuple[str, ...]) -> bool:
    return frame.library == "python" and frame.file.endswith(standard_files)
