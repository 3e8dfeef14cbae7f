"""What to expect of each script."""

from __future__ import annotations

import fnmatch
import functools
import importlib.util
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from hangproof import Verdict

SCRIPTS = Path(__file__).parent / "scripts"
_MARK = "# the bug"
SHORT_STALL = 3.0  # for a bug that cannot be proven. These jobs have no slow part


def _rank_zero(nproc: int) -> Iterable[int]:
    return [0]


def _all_but_rank_zero(nproc: int) -> Iterable[int]:
    return range(1, nproc)


def _rank_one(nproc: int) -> Iterable[int]:
    return [1]


def _rank_zero_or_both(nproc: int) -> Iterable[int]:
    """With two ranks, neither is the odd one."""
    return [0] if nproc > 2 else [0, 1]


@dataclass(frozen=True)
class Scenario:
    name: str
    cause: str | None  # None for a bug that a verdict cannot see
    # Given the number of ranks. None where they are left to chance.
    culprits: Callable[[int], Iterable[int]] | None = _rank_zero
    needs_lightning: bool = False
    # A pair of calls with different sizes may abort the job before it can hang.
    outcomes: tuple[str, ...] = ("hang",)
    provable: bool = True  # if not, the bug is reported at the stall limit
    alone: Literal["blocks", "aborts", "ends"] = "blocks"  # what it does without hangproof

    @property
    def script(self) -> Path:
        return SCRIPTS / f"{self.name}.py"

    @property
    def line(self) -> int:
        """The line that the verdict should name. Only these expectations read the mark, never the judge."""
        lines = self.script.read_text(encoding="utf-8").splitlines()
        return next(number for number, text in enumerate(lines, start=1) if text.endswith(_MARK))

    def unavailable(self) -> str | None:
        installed = any(importlib.util.find_spec(name) for name in ("pytorch_lightning", "lightning"))
        return (
            "needs Lightning: pip install pytorch-lightning"
            if self.needs_lightning and not installed
            else None
        )

    def surprise(self, verdict: Verdict, fixed: bool) -> str | None:
        """How the verdict differs from the expected one, if it does."""
        if fixed or self.cause is None:
            return None if verdict.outcome == "pass" else "expected a pass"
        culprits = list(self.culprits(verdict.world_size)) if self.culprits else verdict.culprit_ranks
        if verdict.outcome not in self.outcomes or verdict.cause != self.cause:
            return f"expected {self.outcomes[0]} ({self.cause})"
        if verdict.culprit_ranks != culprits:
            return f"expected the culprits {culprits}"
        if [(Path(site.file), site.line) for site in verdict.sites[:1]] != [(self.script, self.line)]:
            return f"expected line {self.line}"
        return None


_with_lightning = functools.partial(Scenario, needs_lightning=True)
_silent = functools.partial(Scenario, cause="reordered-collectives", outcomes=("desync",), alone="ends")
_unprovable = functools.partial(Scenario, provable=False)

REPORTS = (
    _with_lightning("log_dir_rank_zero", "extra-collective"),
    _with_lightning("first_batch_buffers", "extra-collective", outcomes=("hang", "desync")),
    _with_lightning("first_batch_all_gather", "extra-collective"),
    _with_lightning("monitor_stock_checkpoint", "extra-collective", _all_but_rank_zero),
    _with_lightning("monitor_hand_written", "skipped-collective"),
    _with_lightning("monitor_wrong_best", None, alone="ends"),
    _with_lightning("fit_then_test", "extra-collective"),
    _with_lightning("checkpoint_save_rank_zero", "extra-collective"),
    Scenario("uneven_sampler", "uneven-steps", _rank_one),
)
SCENARIOS = (
    *REPORTS,
    # Order
    _silent("swapped_reductions", culprits=_rank_zero_or_both),
    _silent("metrics_in_set_order", culprits=None),
    _silent("logged_in_another_order", culprits=_rank_zero_or_both, needs_lightning=True),
    # Arguments and parameters
    Scenario(
        "gather_uneven_shapes", "argument-mismatch", _rank_zero_or_both, False, ("desync",), alone="aborts"
    ),
    Scenario("unused_parameters", "skipped-collective", _rank_one),
    # Groups, messages, sharding and threads
    Scenario("groups_in_opposite_order", "different-collectives", _rank_zero_or_both),
    Scenario("send_before_recv", "unmatched-message", range),
    Scenario("fsdp_rank_zero_eval", "extra-collective"),
    Scenario("dtensor_rank_zero_print", "extra-collective"),
    Scenario("dcp_save_rank_zero", "extra-collective"),
    Scenario("threads_share_group", "shared-group", range),
    # Waits outside collectives
    _unprovable("rendezvous_file_per_rank", "rendezvous", range),
    Scenario("new_group_members_only", "group-mismatch"),
    _unprovable("store_key_never_set", "store-wait", _all_but_rank_zero),
    _unprovable("worker_inherits_lock", "stalled-rank", _rank_one),
    _unprovable("lock_held_over_barrier", "stalled-rank", _all_but_rank_zero),
    _unprovable("thread_blocks_exit", "blocked-exit"),
    # Exceptions
    Scenario("swallowed_exception", "hidden-exception", _rank_one),
    Scenario("exception_held_by_finally", "hidden-exception", _rank_one),
)


def select(pattern: str) -> list[Scenario]:
    pattern = pattern.replace("-", "_").removesuffix(".py")
    return [scenario for scenario in SCENARIOS if fnmatch.fnmatch(scenario.name, f"*{pattern}*")]
