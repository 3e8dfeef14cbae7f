import signal
from pathlib import Path

import pytest

import hangproof
from support import assert_names_the_marked_line


@pytest.mark.parametrize(
    ("judge_job", "nproc"),
    [("live", 2), *(pytest.param("replayed", nproc, marks=pytest.mark.replay) for nproc in (2, 4))],
    indirect=["judge_job"],
)
@pytest.mark.parametrize(
    ("failure", "cause", "code"),
    [
        ("raise ValueError('bad record')", "exception", 1),
        ("sys.exit(3)", "exit-status", 3),
        ("__import__('ctypes').string_at(0)", "killed", -signal.SIGSEGV),
    ],
    ids=["exception", "exit", "signal"],
)
def test_the_first_failure_is_shown_not_its_peers_lost_connections(judge_job, nproc, failure, cause, code):
    verdict = judge_job(f"dist.barrier()\nif rank == 1:\n    {failure}  # here\ndist.all_reduce(x)\n", nproc)
    assert (verdict.outcome, verdict.cause, verdict.culprit_ranks) == ("crash", cause, [1])
    assert_names_the_marked_line(verdict)
    assert verdict.exit_codes[1] == code
    assert "Connection" not in verdict.report


def test_a_rank_that_is_slow_to_exit_is_still_the_first_failure(judge_job):
    verdict = judge_job("""
        import atexit
        atexit.register(time.sleep, rank * 1.5)
        try:
            1 / (1 - rank)
            dist.barrier()
        finally:
            dist.destroy_process_group()
    """)
    assert verdict.summary == "rank 1 raised ZeroDivisionError: division by zero"


def test_ranks_that_exit_from_one_line_with_different_statuses_are_told_apart(judge_job):
    verdict = judge_job("dist.barrier()\nsys.exit(3 + rank)\n")
    assert verdict.summary in ("rank 0 exited with status 3", "rank 1 exited with status 4")


def test_a_killed_rank_is_named_while_its_peer_is_in_backward(judge_job):
    verdict = judge_job("""
        model = DDP(nn.Linear(4, 1))
        for step in range(3):
            if (rank, step) == (0, 2):
                os.kill(os.getpid(), 9)
            model(x).sum().backward()
    """)
    assert (verdict.summary, verdict.culprit_ranks) == ("rank 0 died of SIGKILL", [0])


def test_a_ranks_traceback_has_no_frame_of_ours(run_job):
    verdict = run_job("dist.all_reduce(x, op=dist.ReduceOp.BAND)\n")
    printed = (Path(verdict.run_dir) / "rank-0.stderr.log").read_text()
    assert "job.py" in printed
    assert str(Path(hangproof.__file__).parent) not in printed


def test_a_late_rank_is_blamed_for_its_peers_timeout(judge_job):
    verdict = judge_job("""
        from datetime import timedelta
        dist.barrier()
        dist.group.WORLD.set_timeout(timedelta(seconds=0.5))
        if rank == 1:
            time.sleep(999)  # here
        dist.all_reduce(x)
    """)
    assert (verdict.outcome, verdict.culprit_ranks, verdict.certain) == ("hang", [1], False)
    assert_names_the_marked_line(verdict)


def test_ranks_that_form_no_group_do_not_pass(judge_job):
    verdict = judge_job("print(torch.ones(1))\n", prelude="import torch\n")
    assert (verdict.outcome, verdict.cause, verdict.exit_codes) == (
        "inconclusive",
        "no-process-group",
        [0, 0],
    )


def test_ranks_that_each_form_their_own_group_do_not_pass(judge_job):
    body = "dist.init_process_group('gloo', store=dist.HashStore(), rank=0, world_size=1)\ndist.barrier()\n"
    assert judge_job(body, prelude="import torch.distributed as dist\n").cause == "no-process-group"


def test_a_rank_that_never_joins_is_named(judge_job):
    body = "if os.environ['RANK'] == '0':\n    dist.init_process_group('gloo')\n"
    verdict = judge_job(body, prelude="import os, torch.distributed as dist\n")
    assert (verdict.outcome, verdict.certain, verdict.sites[0].line) == ("hang", True, 3)


def test_one_rank_passes(judge_job):
    verdict = judge_job("dist.all_reduce(x)\n", 1, backend="gloo")
    assert (verdict.outcome, verdict.world_size, verdict.backend, verdict.collectives) == (
        "pass",
        1,
        "gloo",
        1,
    )


def test_ranks_that_renumber_themselves_are_not_judged(judge_job):
    body = """
        dist.init_process_group("gloo", rank=1 - int(os.environ["RANK"]), world_size=2)
        dist.send(torch.ones(1), 1) if dist.get_rank() == 0 else dist.recv(torch.ones(1), 0)
        dist.barrier()
    """
    verdict = judge_job(body, prelude="import os, torch, torch.distributed as dist\n")
    assert (verdict.outcome, verdict.cause) == ("inconclusive", "missing-record")
    assert "a group was joined as rank 1 of 2" in verdict.report
