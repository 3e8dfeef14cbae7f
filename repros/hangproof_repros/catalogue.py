"""What to expect of each script."""

from __future__ import annotations

import fnmatch
import importlib.util
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from hangproof import Verdict

SCRIPTS = Path(__file__).parent / "scripts"
_MARK = "# the bug"


def _rank_zero(nproc: int) -> Iterable[int]:
    return [0]


def _all_but_rank_zero(nproc: int) -> Iterable[int]:
    return range(1, nproc)


@dataclass(frozen=True)
class Scenario:
    name: str
    cause: str | None  # None for a bug that a verdict cannot see
    culprits: Callable[[int], Iterable[int]] = _rank_zero  # given the number of ranks
    needs_lightning: bool = True
    # A pair of calls with different sizes may abort the job before it can hang.
    outcomes: tuple[str, ...] = ("hang",)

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
        culprits = list(self.culprits(verdict.world_size))
        if verdict.outcome not in self.outcomes or verdict.cause != self.cause:
            return f"expected {self.outcomes[0]} ({self.cause})"
        if verdict.culprit_ranks != culprits:
            return f"expected the culprits {culprits}"
        if [(Path(site.file), site.line) for site in verdict.sites[:1]] != [(self.script, self.line)]:
            return f"expected line {self.line}"
        return None


SCENARIOS = (
    Scenario("log_dir_rank_zero", "extra-collective"),
    Scenario("first_batch_buffers", "extra-collective", outcomes=("hang", "desync")),
    Scenario("first_batch_all_gather", "extra-collective"),
    Scenario("monitor_stock_checkpoint", "extra-collective", _all_but_rank_zero),
    Scenario("monitor_hand_written", "skipped-collective"),
    Scenario("monitor_wrong_best", None),
    Scenario("fit_then_test", "extra-collective"),
    Scenario("checkpoint_save_rank_zero", "extra-collective"),
    Scenario("uneven_sampler", "uneven-steps", lambda nproc: [1], needs_lightning=False),
)


def select(pattern: str) -> list[Scenario]:
    pattern = pattern.replace("-", "_").removesuffix(".py")
    return [scenario for scenario in SCENARIOS if fnmatch.fnmatch(scenario.name, f"*{pattern}*")]
