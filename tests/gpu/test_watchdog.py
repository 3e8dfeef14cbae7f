"""Under torchrun the watchdog's abort takes the whole job down, long after a stall was first reported."""

import pytest

from support import TWO_RANKS, command, marked_lines, report_in, write_job

JOB = """
import datetime, resource, threading, torch, torch.distributed as dist
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
dist.init_process_group("queued", timeout=datetime.timedelta(seconds=5))
x = torch.ones(1)
dist.barrier()
if dist.get_rank() == 1:
    threading.Event().wait()  # here
dist.all_reduce(x)
x.item()
"""


@pytest.mark.slow
def test_the_abort_is_a_symptom_of_the_rank_that_never_came(tmp_path):
    script = write_job(tmp_path, JOB, prelude="")
    watch = ["watch", "--report-only", "--stall", "1", "--out", "out", "--"]
    ended = command(*watch, *TWO_RANKS, "-m", "hangproof.rank.queued", script, cwd=tmp_path)
    report = report_in(tmp_path / "out")
    assert (report["cause"], report["culprit_ranks"]) == ("stalled-rank", [1]), ended.stderr
    assert report["sites"][0]["line"] in marked_lines(script)
    assert "torch's watchdog aborted rank 0" in report["notes"][0]
