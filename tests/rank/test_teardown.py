"""torch can deadlock when a DDP model outlives its group. hangproof prevents that, and says when it did."""

import pytest

FREES_THE_MODEL_LAST = """
model = DDP(nn.Linear(4, 1))
model(x).sum().backward()
{last}
dist.destroy_process_group()
del model
"""
IN_FLIGHT = "time.sleep(0.5 * rank)\ndist.all_reduce(torch.ones(9), async_op=True)"


@pytest.mark.parametrize(
    ("last", "is_noted"), [(IN_FLIGHT, True), ("time.sleep(0.3)", False)], ids=["busy", "idle"]
)
def test_a_rescue_is_noted_only_if_gloo_was_at_work(run_job, last, is_noted):
    verdict = run_job(FREES_THE_MODEL_LAST.format(last=last))
    assert verdict.outcome == "pass", verdict.report
    assert any("would probably have hung at teardown" in note for note in verdict.notes) == is_noted
