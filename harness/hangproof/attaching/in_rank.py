"""What `--inject` runs in a rank. It is sent as text, into any Python from 3.7 on, and imports nothing new there.

The thread that was borrowed only starts another, so that it is given back at once. The new one makes no
collective, and changes nothing in the job.
"""

from __future__ import annotations

import _thread
import sys
from collections.abc import Callable
from typing import Any

# From torch 2.16 the recorder keeps a buffer for each of these.
_BACKENDS = ("nccl2", "nccl-lazy", "nccl", "xccl")
_LONGEST_MESSAGE = 500


def start(path: str) -> None:
    _thread.start_new_thread(_answer, (path,))


def _answer(path: str) -> None:
    """Write a line of JSON, and then the dumps. The file is there already, unless nobody waits for it any more."""
    try:
        with open(path, "r+b") as file:
            facts: dict[str, Any] = {}
            dumps: dict[str, bytes] = {}
            try:
                facts = _facts()
                dumps = _without_lazy_imports(_dumps)
            except Exception as error:
                facts["error"] = f"{type(error).__name__}: {error}"[:_LONGEST_MESSAGE]
            facts["sizes"] = {backend: len(dump) for backend, dump in dumps.items()}
            file.write(b"".join([sys.modules["json"].dumps(facts).encode(), b"\n", *dumps.values()]))
    except BaseException:  # Python would print it into the job's log
        pass


def _facts() -> dict[str, Any]:
    facts = {"torch": str(sys.modules["torch"].__version__), "handling": _exception_in_flight()}
    dist = sys.modules["torch.distributed"]
    if dist.is_initialized():
        facts.update(rank=dist.get_rank(), world_size=dist.get_world_size())
        # gloo's dumps do not list the members of a group.
        world = getattr(dist.distributed_c10d, "_world", None)
        names, members = (dict(getattr(world, name, {})) for name in ("pg_names", "pg_group_ranks"))
        facts["groups"] = {name: list(members[group]) for group, name in names.items() if group in members}
    return facts


def _without_lazy_imports(function: Callable[[], dict[str, bytes]]) -> dict[str, bytes]:
    """To write a dump's stacks, torch 2.13 asks for `torch._inductor`, and so imports it. That takes seconds.

    Remove this when test_injecting_imports_nothing_in_the_rank passes without it on the oldest supported torch.
    """
    names, own_thread = vars(sys.modules["torch"]), _thread.get_ident()
    original = names.get("__getattr__")
    if original is None:
        return function()

    def for_other_threads(name: str) -> Any:
        if _thread.get_ident() == own_thread:
            raise AttributeError(name)
        return original(name)

    names["__getattr__"] = for_other_threads
    try:
        return function()
    finally:
        names["__getattr__"] = original


def _dumps() -> dict[str, bytes]:
    """By backend, from each recorder that this release has."""
    native = sys.modules["torch"]._C._distributed_c10d
    dumps = {}
    if hasattr(native, "_dump_nccl_trace"):
        dumps["nccl"] = native._dump_nccl_trace()
    if hasattr(native, "_dump_fr_trace"):
        dumps["gloo"] = native._dump_fr_trace()
        if "backend" in (native._dump_fr_trace.__doc__ or "").partition("->")[0]:
            dumps.update({f"hook-{name}": native._dump_fr_trace(backend=name) for name in _BACKENDS})
    return dumps


def _exception_in_flight() -> dict[str, Any] | None:
    """On the main thread, in an `except` or a `finally`."""
    in_flight = getattr(sys, "_current_exceptions", dict)().get(sys.modules["threading"].main_thread().ident)
    error = in_flight[1] if isinstance(in_flight, tuple) else in_flight  # a tuple before Python 3.12
    if error is None:
        return None
    frames, step = [], error.__traceback__
    while step:
        frames.append((step.tb_frame.f_code.co_filename, step.tb_lineno, step.tb_frame.f_code.co_name))
        step = step.tb_next
    # `str(error)` could run the job's code.
    texts = [text for text in error.args[:1] if type(text) is str]
    return {"type": type(error).__name__, "message": "".join(texts)[:_LONGEST_MESSAGE], "frames": frames}
