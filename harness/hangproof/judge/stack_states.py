"""What a rank is doing, as far as one look at its stacks shows."""

from __future__ import annotations

import re
from collections.abc import Mapping

from hangproof import frameworks
from hangproof.model.attached import Alike, Doing, State
from hangproof.model.frames import Frame, Stack, last_user_index
from hangproof.model.history import RankLog
from hangproof.model.operations import FORMING_OPS, is_named_like_a_collective
from hangproof.model.source import Sources

BACKWARD, WAIT, DESTROY = "backward", "wait", "destroy_process_group"
# Each pattern is searched for in a frame's `file:function`.
_BACKWARD = re.compile(r"autograd/(graph\.py:_engine_run_backward|__init__\.py:backward)$")
_COMMUNICATES = re.compile(r"torch/(distributed/(?!elastic/)|nn/parallel/distributed\.py|futures/)")
_SYNCHRONIZES = re.compile(r"torch/(cuda|xpu|accelerator)/.*:synchronize$")
_EXITS = re.compile(r"threading\.py:_shutdown$|multiprocessing/util\.py:_exit_function$")
# The standard library's files in which a thread waits for its own host, and torch's.
_WAITS_ON_THE_HOST = re.compile(
    r"(^|/)(threading|queue|selectors|subprocess|socket|ssl|pdb|cmd)\.py:|multiprocessing/(?!spawn|process)"
    r"|torch/utils/data/|torch/serialization\.py|checkpoint/filesystem\.py"
)
# Methods that are written in C leave no frame, so only the line itself shows a call to one.
_WAITS_FOR_WORK = re.compile(r"^[^#]*\.wait\(\s*(\)|timeout|[\w.]*timedelta)")
_WAITS_FOR_A_KEY = re.compile(r"""^[^#]*\.(wait\(|get\(\s*f?["'])""")
_READS_A_TENSOR = re.compile(r"^[^#]*\.(item|cpu|tolist|numpy|synchronize|to|cuda)\(")


def state_of(log: RankLog, sources: Sources) -> State:
    if log.gone:
        return State(Doing.EXITED)
    main = state_at(log.main_stack, sources)
    if main.doing in (Doing.BLOCKED, Doing.EXITING) and _waits_for_a_thread(main.stack):
        others = (state_at(entry.stack, sources) for entry in log.stacks if entry.kind == "thread")
        return next((other for other in others if other.doing == Doing.COLLECTIVE), main)
    if main.op == BACKWARD:  # on a GPU, its hooks run on a thread of autograd's
        hooks = (entry.stack for entry in log.stacks if entry.kind == "thread" and is_native(entry.stack))
        if hook := next(filter(_communicating_frame, hooks), None):
            return state_at(main.stack + hook, sources)
    return main


def is_native(stack: Stack) -> bool:
    """Whether C++ has started the thread, and not `threading`."""
    return not any(frame.file.endswith("threading.py") for frame in stack[:1])


def state_at(stack: Stack, sources: Sources) -> State:
    """For one thread."""
    below = [f"{frame.file}:{frame.function}" for frame in stack[last_user_index(stack) + 1 :]]
    if op := _distributed_function(stack):
        return State(Doing.COLLECTIVE, stack, op)
    if not below:
        return _state_on_a_line(stack, sources)
    if _BACKWARD.search(below[-1]):
        return State(Doing.COLLECTIVE, stack, BACKWARD)
    if any(map(_EXITS.search, below)):
        return State(Doing.EXITING, stack)
    if _SYNCHRONIZES.search(below[-1]):
        return State(Doing.DEVICE, stack)
    if _WAITS_ON_THE_HOST.search(below[-1]):
        return State(Doing.BLOCKED, stack)
    return State(Doing.COLLECTIVE if _communicating_frame(stack) else Doing.UNKNOWN, stack)


def in_sets(states: Mapping[int, State]) -> list[Alike]:
    """The ranks that are in the same state and place, the fewest first."""
    ranks: dict[object, list[int]] = {}
    for rank, state in sorted(states.items()):
        ranks.setdefault((state.doing, state.op, _place(state)), []).append(rank)
    return [Alike(tuple(alike), states[alike[0]]) for alike in sorted(ranks.values(), key=len)]


def _place(state: State) -> object:
    """The user's lines, and the framework's call below them. One rank may have been started by another."""
    lines = tuple(frame.identity for frame in state.stack if not frame.library)
    inside = None if state.op else _communicating_frame(state.stack)
    return lines, frameworks.hidden_call(state.stack), inside and inside.identity


def _communicating_frame(stack: Stack) -> Frame | None:
    """The innermost that is there to communicate. A module that such a frame calls, as DDP does, only computes."""
    for frame in reversed(stack[last_user_index(stack) + 1 :]):
        if frame.file.endswith("torch/nn/modules/module.py"):
            break
        is_named_so = frame.library not in ("torch", "python") and is_named_like_a_collective(frame.function)
        if is_named_so or _COMMUNICATES.search(frame.file) or frameworks.hidden_call((frame,)):
            return frame
    return None


def _distributed_function(stack: Stack) -> str:
    """The outermost one, as `all_gather_object` makes other calls."""
    below = stack[last_user_index(stack) + 1 :]
    for name in (frame.function for frame in below if frame.file.endswith("distributed_c10d.py")):
        if name in FORMING_OPS or name == DESTROY or (is_named_like_a_collective(name) and name[0] != "_"):
            return name
    return ""


def _state_on_a_line(stack: Stack, sources: Sources) -> State:
    text = (sources.text(stack[-1].file, stack[-1].line) or "") if stack else ""
    if _WAITS_FOR_WORK.search(text):
        return State(Doing.COLLECTIVE, stack, WAIT)
    if _WAITS_FOR_A_KEY.search(text):
        return State(Doing.STORE, stack)
    return State(Doing.DEVICE if _READS_A_TENSOR.search(text) else Doing.UNKNOWN, stack)


def _waits_for_a_thread(stack: Stack) -> bool:
    """In a join, a future, an event or a queue, but not for a DataLoader's next batch."""
    return stack[-1].file.endswith("threading.py") and not any("utils/data/" in f.file for f in stack)
