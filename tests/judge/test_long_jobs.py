"""A divergence is still the one that is blamed when many more calls have paired since."""

import textwrap
from pathlib import Path

import pytest

import replay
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


@pytest.mark.parametrize("skipped", [0, 1, 20])
def test_a_skip_is_kept_wherever_a_read_ends(run_job, monkeypatch, skipped):
    step = JOBS["skipped step"][1].replace("50", str(skipped))
    verdict = run_job(f"for step in range(90):{step}dist.barrier()\n")
    monkeypatch.setattr(trimming, "KEPT_CALLS", 10)
    for records in range(80, 160, 2):
        run = replay.PartialRun(Path(verdict.run_dir))
        run.read({0: records, 1: records}, exited=())
        assert run.finding().cause == "skipped-collective", records


FIRST_STEPS = {
    "continue": ("skipped-collective", """
        for step in range(6):
            if (rank, step) == (1, 0):
                continue
            dist.all_reduce(x)  # here
    """),
    "a guard in a while loop": ("skipped-collective", """
        batches = [[1] * (rank != 1), [1], [1], [1]]
        while batches:
            if batches.pop(0):
                dist.all_reduce(x)  # here
    """),
    "a helper that returns": ("skipped-collective", """
        def train_on(batch):
            if batch is None:
                return
            dist.all_reduce(x)  # here
        for batch in [None if rank else 1, 2, 3]:
            train_on(batch)
    """),
    "a group's first call": ("skipped-collective", """
        dist.barrier()
        group = dist.new_group()
        for step in range(6):
            if step or not rank:
                dist.all_reduce(x, group=group)  # here
    """),
    "no skip, but a shorter loop": ("uneven-steps", """
        for step in range(6 - rank):
            if (rank, step) == (1, 0):
                print("starting")
            dist.all_reduce(x)  # here
    """),
    "an earlier use of the loop, on groups of one": ("uneven-steps", """
        def train(steps, group):
            for step in range(steps):
                if group and (rank, step) == (1, 1):
                    continue
                dist.all_reduce(x, group=group)
        train(3, [dist.new_group([r]) for r in range(2)][rank])
        train(5 - rank, None)  # here
    """),
}  # fmt: skip


@pytest.mark.parametrize(("cause", "loop"), FIRST_STEPS.values(), ids=FIRST_STEPS)
def test_a_skip_before_any_call_has_paired(run_job, cause, loop):
    verdict = run_job(textwrap.dedent(loop) + "dist.barrier()\n")
    assert (verdict.cause, verdict.culprit_ranks) == (cause, [1]), verdict.report
    assert_names_the_marked_line(verdict)
