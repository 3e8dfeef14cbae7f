"""What to expect of each script."""

from __future__ import annotations

import fnmatch
import functools
import importlib.util
import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from packaging.specifiers import SpecifierSet

from hangproof import Verdict
from hangproof.model.errors import UsageError
from hangproof.model.job import DEFAULT_STALL
from hangproof.model.upgrades import Result, Versions
from hangproof.upgrades import baseline
from hangproof.upgrades.versions import installed_versions, release

SCRIPTS = Path(__file__).parent / "scripts"
RELEASES = Path(__file__).parent / "releases.json"  # what each script did on each release that was tried
_MARK = "# the bug"
SHORT_STALL = 3.0  # for a bug that cannot be proven. These jobs have no slow part
# Starting CUDA and connecting take seconds. And where only the order of queued calls is wrong, there is no proof.
_NCCL_STALL = 30.0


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
    cause: str | None  # None where only `releases.json` says what to expect
    # Given the number of ranks. None where they are left to chance.
    culprits: Callable[[int], Iterable[int]] | None = _rank_zero
    needs_lightning: bool = False
    # A pair of calls with different sizes may abort the job before it can hang.
    outcomes: tuple[str, ...] = ("hang",)
    provable: bool = True  # if not, the bug is reported at the stall limit
    alone: Literal["blocks", "aborts", "ends"] = "blocks"  # what it does without hangproof
    written_for: str = ">=1.9"  # the releases of Lightning whose API it uses
    needs_torch: str = ""
    needs_package: str = ""  # another framework
    launches_itself: bool = False
    # Only --compare-ranks shows the bug. A matrix runs without that, so `releases.json` has it as a pass.
    needs_comparing: bool = False

    @property
    def script(self) -> Path:
        return SCRIPTS / f"{self.name}.py"

    @property
    def line(self) -> int:
        """The line that the verdict should name. Only these expectations read the mark, never the judge."""
        lines = self.script.read_text(encoding="utf-8").splitlines()
        return next(number for number, text in enumerate(lines, start=1) if text.endswith(_MARK))

    def row(self, fixed: bool) -> str:
        return f"{self.name} --fixed" if fixed else self.name

    def stall(self, fixed: bool, backend: str | None) -> float:
        if backend == "nccl" and not fixed:
            return _NCCL_STALL
        return DEFAULT_STALL if fixed or self.provable else SHORT_STALL

    def unavailable(self) -> str | None:
        is_there = self.needs_package and importlib.util.find_spec(self.needs_package)
        return self.unfit_for({**installed_versions(), **({self.needs_package: ""} if is_there else {})})

    def unfit_for(self, versions: Versions) -> str | None:
        lightning = versions.get("pytorch-lightning") or versions.get("lightning")
        if "torch" in versions and not SpecifierSet(self.needs_torch).contains(versions["torch"], True):
            return f"needs torch{self.needs_torch}"
        if self.needs_package and self.needs_package not in versions:
            return f"needs {self.needs_package}: pip install {self.needs_package}"
        if not self.needs_lightning:
            return None
        if lightning is None:
            return "needs Lightning: pip install pytorch-lightning"
        return (
            None
            if SpecifierSet(self.written_for).contains(lightning, True)
            else f"needs Lightning{self.written_for}"
        )

    def known(self, fixed: bool, versions: Versions) -> Result | None:
        """What it did on this release, or else on the nearest one that was tried."""
        return _measured().result(self.row(fixed), {self._package: self._version_in(versions)})

    def is_harmless_here(self) -> bool:
        """Whether the bug is known to pass on the installed release."""
        known = self.known(False, installed_versions())
        return bool(self.cause and known and known.outcome == "pass" and not self.needs_comparing)

    def fixed_upstream(self, outcome: str, fixed: bool) -> str | None:
        """Say so if the bug was fixed upstream: it passes, on a release that is newer than any that was tried."""
        versions = installed_versions()
        known = self.known(fixed, versions)
        if fixed or outcome != "pass" or not (known and known.failed):
            return None
        tried = [entry.versions[self._package] for entry in _measured().entries if self.name in entry.results]
        installed, newest = self._version_in(versions), max(tried, key=release)
        if release(installed) <= release(newest):
            return None
        return f"it passes on {self._package} {installed}; on {newest} it gave {known}"

    def unmet_expectation(self, verdict: Verdict, fixed: bool) -> str | None:
        """What was expected, if the verdict differs from that."""
        known = None if self.needs_comparing else self.known(fixed, installed_versions())
        if self.fixed_upstream(verdict.outcome, fixed):
            return None
        if fixed or self.cause is None or (known and known.outcome == "pass"):
            return None if verdict.outcome == "pass" else "expected a pass"
        if known and not (known.outcome in self.outcomes and known.cause == self.cause):  # an older release
            return None if Result(verdict.outcome).kind == known.kind else f"expected {known}"
        culprits = list(self.culprits(verdict.world_size)) if self.culprits else verdict.culprit_ranks
        if verdict.outcome not in self.outcomes or verdict.cause != self.cause:
            return f"expected {self.outcomes[0]} ({self.cause})"
        if verdict.culprit_ranks != culprits:
            return f"expected the culprits {culprits}"
        if [(Path(site.file), site.line) for site in verdict.sites[:1]] != [(self.script, self.line)]:
            return f"expected line {self.line}"
        return None

    @property
    def _package(self) -> str:
        """The package whose release decides what the script does."""
        return "pytorch-lightning" if self.needs_lightning else "torch"

    def _version_in(self, versions: Versions) -> str:
        return versions.get(self._package) or versions.get("lightning", "0")


_with_lightning = functools.partial(Scenario, needs_lightning=True)
_silent = functools.partial(Scenario, cause="reordered-collectives", outcomes=("desync",), alone="ends")
_compared = functools.partial(
    Scenario, culprits=range, outcomes=("desync",), alone="ends", needs_comparing=True
)
_unprovable = functools.partial(Scenario, provable=False)

REPORTS = (
    _with_lightning("log_dir_rank_zero", "extra-collective"),
    _with_lightning("first_batch_buffers", "extra-collective", outcomes=("hang", "desync")),
    _with_lightning("first_batch_all_gather", "extra-collective"),
    _with_lightning("monitor_stock_checkpoint", "extra-collective", _all_but_rank_zero),
    _with_lightning("monitor_hand_written", "skipped-collective"),
    _compared("monitor_wrong_best", "unsynced-metric", culprits=_rank_zero_or_both, needs_lightning=True),
    _with_lightning("fit_then_test", "extra-collective"),
    _with_lightning("checkpoint_save_rank_zero", "extra-collective"),
    Scenario("uneven_sampler", "uneven-steps", _rank_one),
    _compared("unsharded_sampler", "repeated-data"),
)
SCENARIOS = (
    *REPORTS,
    # Order
    _silent("swapped_reductions", culprits=_rank_zero_or_both),
    _silent("metrics_in_set_order", culprits=None),
    _silent("logged_in_another_order", culprits=_rank_zero_or_both, needs_lightning=True),
    # Arguments and parameters
    Scenario(
        "gather_uneven_shapes", "argument-mismatch", _rank_zero_or_both, outcomes=("desync",), alone="aborts"
    ),
    Scenario("unused_parameters", "skipped-collective", _rank_one),
    _compared("drift_past_ddp", "parameter-drift"),
    # Data
    Scenario("class_missing_from_shard", "skipped-collective", _rank_one),
    # Groups, messages, sharding and threads
    Scenario("groups_in_opposite_order", "different-collectives", _rank_zero_or_both),
    Scenario("send_before_recv", "unmatched-message", range),
    Scenario("fsdp_rank_zero_eval", "extra-collective", needs_torch=">=2.7"),
    Scenario("dtensor_rank_zero_print", "extra-collective", needs_torch=">=2.5"),
    Scenario("dcp_save_rank_zero", "extra-collective"),
    Scenario("threads_share_group", "shared-group", range),
    # Frameworks
    Scenario("trainer_callback_stops_one_rank", "uneven-steps", _rank_one, needs_package="transformers"),
    Scenario("accelerate_gather_on_main", "extra-collective", needs_package="accelerate"),
    Scenario("fsdp_skipped_module", "skipped-collective", _rank_one, needs_torch=">=2.7"),
    Scenario("zero3_skipped_module", "skipped-collective", _rank_one, needs_package="deepspeed"),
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


# The reports' own code, for the releases that they were filed against. Only `hangproof matrix` runs it,
# and only `releases.json` says what to expect.
HISTORICAL = (
    _with_lightning("monitor_as_reported", None, written_for=">=1.1,<1.3"),
    _with_lightning("log_dir_as_reported", None, written_for=">=1.3,<1.4", provable=False),
    _with_lightning("fit_then_test_as_reported", None, written_for=">=0.9,<1", launches_itself=True),
)
ALL = (*SCENARIOS, *HISTORICAL)


def select(pattern: str, among: Sequence[Scenario] = SCENARIOS) -> list[Scenario]:
    """The scenarios with this text or glob in their names. There must be one."""
    glob = f"*{pattern.replace('-', '_').removesuffix('.py')}*"
    if scenarios := [scenario for scenario in among if fnmatch.fnmatch(scenario.name, glob)]:
        return scenarios
    names = ", ".join(scenario.name for scenario in among)
    raise UsageError(f"no scenario matches {pattern!r}; the catalogue has {names}")


@functools.cache
def _measured() -> baseline.Baseline:
    return baseline.from_json(json.loads(RELEASES.read_bytes()))
