"""What pytest and its supervisor tell each other under `--hangproof-watch`."""

from __future__ import annotations

from typing import Literal, NamedTuple

from hangproof.model.verdict import Verdict

# What pytest's main thread waits for: no process; a queue or a pipe that anybody may feed; these ranks or their
# launcher; or these ranks, with no limit, and with no other thread or process that could hand them a task.
Awaits = Literal["nothing", "something", "the job", "only the ranks"]


class Settings(NamedTuple):
    home: str  # the runs are kept in its `.hangproof`
    cwd: str  # the reports' paths start there
    stall: float


class Step(NamedTuple):
    """What pytest is doing: setting up one fixture, a phase of a test, or its work before or after the tests."""

    number: int = 0
    test: int = 0  # the same for all steps of one test
    nodeid: str = ""
    began: int = 0  # in clock ticks since boot, as a process's start is given
    deadline: float = (
        0.0  # by `time.monotonic`, shortly before pytest-timeout ends the test; 0 if it will not
    )
    may_hang: bool = False


class Processes(NamedTuple):
    """Those of one job."""

    ranks: tuple[int, ...]  # pids, also of those that have gone
    launchers: tuple[int, ...]  # between them and pytest
    began: int  # when the first was started, in clock ticks since boot; 0 if pytest is the only one


class News(NamedTuple):
    """Why the supervisor has signalled pytest."""

    doomed: list[Processes]  # have hung, and are about to be killed
    in_doubt: list[Processes]  # stand still. Is pytest waiting for them?


class Judgement(NamedTuple):
    verdict: Verdict
    test: int  # the last in which the ranks did anything, or the one that they held up
    nodeid: str
    has_ended_ranks: bool
    is_final: bool  # the run folder is no longer written to
    is_wanted: bool  # the user has asked for the page of every run
