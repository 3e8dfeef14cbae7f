"""What a framework's folder has to supply."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

RUN_THE_MODULE = (
    "run that module on every rank. A rank with no data for it can pass a dummy input, "
    "and add the output times 0."
)


class Hidden(NamedTuple):
    """A framework call that makes a collective without looking like one."""

    pattern: str
    name: str
    explanation: str
    fix: str
    fix_if_skipped: str = ""
    fix_if_unexplained: str = ""  # more advice, for a skip that no condition of the user's explains
    innermost: bool = False  # it counts only as the last frame


class Check(NamedTuple):
    """A function in which a framework raises to keep the ranks from parting, or because they have."""

    pattern: str
    fix: str


class Patterns(NamedTuple):
    """What the judge looks for in stacks. Each pattern is searched for in a frame's `file:function`."""

    hidden: tuple[Hidden, ...] = ()  # the first that matches names the call
    entry_points: tuple[Hidden, ...] = ()  # calls that run a whole loop, with the user's hooks in it
    one_rank_only: tuple[str, ...] = ()  # decorators that call their function on one rank
    step_loops: tuple[str, ...] = ()  # frames whose loops are over batches or epochs
    same_labels: tuple[str, ...] = ()  # frames below which paired calls must carry the same label
    module_gathers: tuple[str, ...] = ()  # frames below which a call's label is a module that is about to run
    stop_flags: tuple[str, ...] = ()  # the labels of the flags that end a training loop
    stand_ins: tuple[str, ...] = ()  # frames that only shadow the calls of ranks that still have work
    reductions: tuple[str, ...] = ()  # frames below which a call may reduce gradients
    collective_methods: tuple[str, ...] = ()  # the names of calls that make one, for code that has not run
    checks: tuple[Check, ...] = ()  # searched for in the last frame of a traceback


class Framework(NamedTuple):
    """The functions run in the rank. Each imports its module only then, as the judge has no torch."""

    patterns: Patterns
    install_recording: Callable[[], None]  # once torch is imported
    install_fault_points: Callable[[], None]  # when the first group forms, if the job has faults
    install_comparing: Callable[[], None] = lambda: None  # after `install_recording`, under --compare-ranks
