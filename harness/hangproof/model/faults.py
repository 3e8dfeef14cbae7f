"""Parse a fault's spec, `KIND:key=value,...`. The kinds themselves are in `faults/kinds.py`."""

from __future__ import annotations

import builtins
import re
from collections.abc import Iterable
from typing import NamedTuple

from hangproof.faults import VARIABLE as VARIABLE
from hangproof.faults.kinds import KINDS as KINDS
from hangproof.faults.parts import FOR_GOOD, Options, ShiftsClock
from hangproof.model.choices import check_choice
from hangproof.model.errors import UsageError
from hangproof.model.wording import count_of, name_ranks

OPS = tuple(
    "all_reduce all_gather reduce_scatter all_to_all barrier monitored_barrier broadcast gather scatter "
    "reduce send recv".split()
)
_STAGES = ("fit", "train", "validation", "test", "predict")
HOOKS = (
    *(f"on_{stage}_{edge}" for stage in (*_STAGES, "sanity_check") for edge in ("start", "end")),
    *(
        f"on_{s}_{part}_{edge}"
        for s in _STAGES[1:]
        for part in ("epoch", "batch")
        for edge in ("start", "end")
    ),
    *"setup teardown configure_optimizers training_step validation_step test_step predict_step "
    "on_before_backward on_after_backward on_before_optimizer_step on_before_zero_grad "
    "on_save_checkpoint on_load_checkpoint".split(),
)
_COUNTED = ("step", "forward", "backward", "batch", "checkpoint", "read", "lookup")  # `step=5` is the fifth
_NAMED = ("op", "hook", "metric")  # `op=barrier,nth=5` is the fifth


class Fault(NamedTuple):
    spec: str
    kind: str
    ranks: tuple[int, ...]  # empty for all
    point: str  # "collective", one of the counted points, or a named one such as "op=barrier"
    nth: int
    attempt: int
    options: Options

    @property
    def acts_on(self) -> tuple[str, ...]:
        """The points whose data it needs, if any."""
        return KINDS[self.kind].acts_on

    @property
    def breaks_any_job(self) -> bool:
        return KINDS[self.kind].judged.breaks_any_job(self.options)

    @property
    def leaves_no_stack(self) -> bool:
        return KINDS[self.kind].judged.leaves_no_stack

    @property
    def cause(self) -> str | None:
        """The `Cause` that the verdict names, where the failure is this fault itself."""
        return KINDS[self.kind].judged.cause


def base_of(point: str) -> str:
    """The point without its name: "collective" for "op=barrier", and "metric" for "metric=loss"."""
    key = point.partition("=")[0]
    return "collective" if key == "op" else key


def aim(point: str, nth: int) -> str:
    """The keys of a spec for this point."""
    if point in _COUNTED:
        return f"{point}={nth}"
    return f"nth={nth}" if point == "collective" else f"{point},nth={nth}"


def parse_all(specs: object, nproc: int | None = None) -> tuple[Fault, ...]:
    """Parse a list of specs. `nproc` is given where hangproof launches the ranks, and so will not restart them."""
    if isinstance(specs, (str, bytes)) or not isinstance(specs, Iterable):
        raise UsageError(f"faults= takes a list, as in faults=['kill:rank=1,step=3'], not {specs!r}")
    faults = tuple(map(parse, specs))
    if not nproc:
        return faults
    for fault in faults:
        if beyond := [rank for rank in fault.ranks if rank >= nproc]:
            there = name_ranks(range(nproc)).partition(" ")[2]
            raise UsageError(
                f"--fault {fault.spec} names {name_ranks(beyond)}, but the job has {count_of(nproc, 'rank')} ({there})"
            )
        if fault.attempt > 1:
            raise UsageError(f"--fault {fault.spec} needs a launcher that restarts: use `hangproof watch`")
    return faults


def parse(spec: object) -> Fault:
    if not isinstance(spec, str):
        raise UsageError(f"a fault is a string such as 'kill:rank=1,step=3', not {spec!r}")
    try:
        return _parse(spec)
    except UsageError as error:
        raise UsageError(f"--fault {spec}: {error}") from None


def _parse(spec: str) -> Fault:
    kind, _, rest = (part.strip() for part in spec.partition(":"))
    check_choice("kind", kind, KINDS)
    given: dict[str, str] = {}
    for pair in filter(str.strip, rest.split(",")):
        key, _, value = (part.strip() for part in pair.partition("="))
        check_choice("key", key, ("rank", "nth", *_NAMED, *_COUNTED, "attempt", *KINDS[kind].keys))
        if not value or key in given:
            raise UsageError(f"{key} needs one value, as in {key}=...")
        given[key] = value
    defaults = KINDS[kind].defaults
    seconds = _number(given, "seconds", defaults.seconds)
    if seconds <= 0 and not isinstance(KINDS[kind].effect, ShiftsClock):
        raise UsageError("seconds must be more than 0")
    ranks = _ranks(given.get("rank", "0"))
    point, nth = _point(kind, given)
    attempt = _whole(given, "attempt")
    options = Options(
        seconds=seconds,
        times=_times(given) if "times" in given else defaults.times,
        by=_number(given, "by", defaults.by),
        code=_whole(given, "code", 0, 255) if "code" in given else defaults.code,
        error=_error(given.get("error", defaults.error)),
        sample=_whole(given, "sample"),
    )
    return Fault(spec, kind, ranks, point, nth, attempt, options)


def _times(given: dict[str, str]) -> float:
    return FOR_GOOD if given["times"] == "all" else _whole(given, "times")


def _point(kind: str, given: dict[str, str]) -> tuple[str, int]:
    keys = [key for key in given if key in (*_NAMED, *_COUNTED)]
    if "nth" in given and set(keys) & set(_COUNTED):
        keys.append("nth")
    if len(keys) > 1:
        raise UsageError(f"a fault has one point, but this has {' and '.join(keys)}")
    if keys and keys[0] in _COUNTED:
        return keys[0], _whole(given, keys[0])
    for key, choices in (("op", OPS), ("hook", HOOKS)):
        if key in given:
            check_choice(key, given[key], choices)
    usual = (*KINDS[kind].acts_on, "collective")[0]
    return f"{keys[0]}={given[keys[0]]}" if keys else usual, _whole(given, "nth")


def _ranks(text: str) -> tuple[int, ...]:
    if text != "all" and not re.fullmatch(r"[0-9]{1,6}(\+[0-9]{1,6})*", text):
        raise UsageError(f"rank must be a number, several as in 0+2, or all; not {text!r}")
    return () if text == "all" else tuple(map(int, text.split("+")))


def _whole(given: dict[str, str], key: str, lowest: int = 1, highest: int = 10**15) -> int:
    text = given.get(key, "1")
    if not re.fullmatch(r"[0-9]{1,16}", text) or not lowest <= int(text) <= highest:
        limit = f"from {lowest} to {highest}" if key == "code" else "that counts from 1"
        raise UsageError(f"{key} must be a whole number {limit}, not {text!r}")
    return int(text)


def _number(given: dict[str, str], key: str, default: float) -> float:
    try:
        if key not in given or abs(float(given[key])) <= 1e9:
            return float(given.get(key, default))
    except ValueError:
        pass
    raise UsageError(f"{key} must be a number of at most a billion, not {given[key]!r}")


def _error(name: str) -> str:
    """Check a built-in exception's name. Other modules' classes are looked up in the rank."""
    if name and "." not in name:
        known = [n for n, v in vars(builtins).items() if isinstance(v, type) and issubclass(v, BaseException)]
        check_choice("error", name, ["OutOfMemoryError", *known], listed=False)
    return "" if name == "OutOfMemoryError" else name
