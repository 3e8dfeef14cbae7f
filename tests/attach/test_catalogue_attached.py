"""Each bug of the catalogue that blocks under bare torchrun, as `attach` sees it."""

import pytest

from hangproof_repros.catalogue import SCENARIOS
from live_jobs import attach, needs_ptrace, running, wait_until_blocked
from support import TWO_RANKS

pytestmark = [pytest.mark.exhaustive, needs_ptrace]

# Flight Recorder holds collectives. These lines make none, and are on no stack by the time that the job hangs.
LINE_IS_NOT_HELD = {
    "monitor_stock_checkpoint",
    "new_group_members_only",
    "swallowed_exception",
    "trainer_callback_stops_one_rank",
    "zero3_skipped_module",  # its parameters were gathered ahead
}
# It does not hold the forming of a group, and under NCCL the second one's culprit has exited.
RANK_IS_NOT_HELD = {
    ("new_group_members_only", "gloo"),
    ("new_group_members_only", "nccl"),
    ("swallowed_exception", "nccl"),
}
# A host that waits for its GPU on a line with no collective before it, or in the same barrier as its peer,
# may be waiting for a long kernel.
NEEDS_THE_RECORDER = {("threads_share_group", "nccl"), ("class_missing_from_shard", "nccl")}


@pytest.mark.parametrize("backend", ["gloo", pytest.param("nccl", marks=pytest.mark.multigpu)])
@pytest.mark.parametrize(
    "scenario", [each for each in SCENARIOS if each.alone == "blocks"], ids=lambda scenario: scenario.name
)
def test_a_bug_that_blocks(scenario, backend, tmp_path):
    if reason := scenario.unavailable() or (scenario.is_harmless_here() and "this release lacks the bug"):
        pytest.skip(reason)
    with running([*TWO_RANKS, scenario.script], tmp_path, HANGPROOF_BACKEND=backend) as launcher:
        if not wait_until_blocked(launcher):
            assert backend == "nccl", (tmp_path / "job.log").read_text()
            pytest.skip("under NCCL this one ends by itself")
        read = attach(launcher.pid, cwd=tmp_path, out="read")
        injected = attach("--inject", launcher.pid, cwd=tmp_path)
        assert launcher.poll() is None

    culprits, case = list(scenario.culprits(2)), (scenario.name, backend)
    assert read["outcome"] == "hang" or case in NEEDS_THE_RECORDER, read["report"]
    assert read["culprit_ranks"] in ([], culprits), read["report"]
    assert injected["outcome"] == "hang", injected["report"]
    if scenario.name == "zero3_skipped_module":  # the two calls show no odd side, so both ranks are named
        culprits = [0, 1]
    assert injected["culprit_ranks"] == culprits or (
        case in RANK_IS_NOT_HELD and not injected["culprit_ranks"]
    )
    first = injected["sites"][0]
    assert first["file"] == str(scenario.script)
    assert first["line"] == scenario.line or scenario.name in LINE_IS_NOT_HELD, injected["report"]
