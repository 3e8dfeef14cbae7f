"""A divergence is still the one that is blamed when many more calls have paired since."""

import pytest

from hangproof.runs import trimming
from support import assert_names_the_marked_line

JOBS = {
    "extra call": ("extra-collective", """
    if rank == 1 and step == 50:
        dist.all_reduce(x)  # here
    dist.all_reduce(x)
"""),
    "skipped step": ("skipped-collective", """
    if (rank, step) == (1, 50):
        continue
    dist.all_reduce(x)  # here
"""),
    "one of two calls skipped": ("skipped-collective", """
    if (rank, step) != (1, 50):
        dist.all_reduce(x)  # here
    dist.all_reduce(x)
"""),
}  # fmt: skip


@pytest.mark.parametrize(("cause", "step"), JOBS.values(), ids=JOBS)
@pytest.mark.parametrize("calls", [500, pytest.param(100_000, marks=pytest.mark.exhaustive)])
@pytest.mark.timeout(900)
def test_an_early_divergence(run_job, monkeypatch, cause, step, calls):
    steps = calls // 2 if "!=" in step else calls
    if calls < trimming.KEPT_CALLS:
        monkeypatch.setattr(trimming, "KEPT_CALLS", 50)
    verdict = run_job(f"x *= 0\nfor step in range({steps}):{step}dist.barrier()\n", timeout=600)
    assert (verdict.cause, verdict.culprit_ranks, verdict.blame) == (cause, [1], "observed"), verdict.report
    assert verdict.first_divergence["collective"] in (51, 101)
    assert_names_the_marked_line(verdict)
