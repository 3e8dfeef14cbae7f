"""The catalogue's scenarios, on the test backend."""

import os
from typing import NamedTuple

import hangproof
from hangproof_repros.catalogue import SCENARIOS, Scenario
from hangproof_repros.test_catalogue import assert_as_expected

# The catalogue's NCCL cases give a `device_id`. These take another path where a group connects in its first call.
ALSO_LAZY = ("log_dir_rank_zero", "groups_in_opposite_order", "new_group_members_only")
# Only their order is wrong, which proves nothing where calls are queued.
UNPROVABLE_HERE = ("groups_in_opposite_order", "send_before_recv")
RUNNER = "import sys\nfrom hangproof.rank import queued\nqueued.run_script(*sys.argv[1:])\n"


class Case(NamedTuple):
    scenario: Scenario
    eager: bool
    fixed: bool

    def __str__(self):
        return f"{self.scenario.name}-{'eager' if self.eager else 'lazy'}-{'fix' if self.fixed else 'bug'}"

    @property
    def uses_lightning(self):
        return "pytorch_lightning" in self.scenario.script.read_text()

    @property
    def ends_at_the_stall_limit(self):
        provable = self.scenario.provable and not (self.eager and self.scenario.name in UNPROVABLE_HERE)
        return not self.fixed and not provable


CASES = [
    Case(scenario, eager, fixed)
    for scenario in SCENARIOS
    for eager in (True, False)
    for fixed in (False, True)
    if (eager or scenario.name in ALSO_LAZY) and not scenario.needs_package  # those pick their own backend
]


def run_and_check(case, folder):
    # A script that starts with its framework's import gets the fork servers that other tests have warmed.
    runner = folder / "runner.py"
    runner.write_text(f"import {'pytorch_lightning' if case.uses_lightning else 'torch'}\n{RUNNER}")
    args = ["--eager"] if case.eager else []
    args.append(str(case.scenario.script))
    if case.fixed:
        args.append("--fixed")
    verdict = hangproof.run(
        runner,
        args=args,
        start="fork",
        cwd=folder,
        out=folder / "run",
        stall=2 if case.ends_at_the_stall_limit else 3600,
        timeout=120,
        env={"PYTHONHASHSEED": "random"} if "PYTHONHASHSEED" in os.environ else {},
        check=False,
        compare_ranks=case.scenario.needs_comparing,
    )
    assert_as_expected(case.scenario, verdict, case.fixed, folder)
    assert "nccl" not in (verdict.backend or "")
    assert not case.fixed or "queued" in verdict.backend
    return verdict
