"""A script that replaces itself, as some do to set variables that only count at startup."""

import pytest

from support import PRELUDE, assert_names_the_marked_line, by_shell, write_job

AGAIN = """\
import os, sys
def again():
    os.execve(sys.executable, [sys.executable, *sys.argv, "again"], {**os.environ, "MALLOC_ARENA_MAX": "2"})
is_first = "again" not in sys.argv
"""
ONE_RANK_BEFORE_INIT = f"{AGAIN}if is_first and os.environ['RANK'] == '1':\n    again()\n{PRELUDE}"
EXTRA_CALL = "dist.barrier()\nif rank == 1:\n    dist.all_reduce(x)  # here\ndist.barrier()\n"


def test_a_rank_is_recorded_in_its_new_program(run_job):
    verdict = run_job(EXTRA_CALL, prelude=ONE_RANK_BEFORE_INIT)
    assert (verdict.cause, verdict.certain, verdict.culprit_ranks) == ("extra-collective", True, [1])
    assert_names_the_marked_line(verdict)


@pytest.mark.exhaustive
def test_a_watched_job_that_starts_its_second_phase_by_exec_passes(watch, tmp_path):
    body = """
        import torch.distributed as dist
        rank = int(os.environ["RANK"])
        dist.init_process_group("gloo", init_method=f"file://{os.getcwd()}/{is_first}", rank=rank, world_size=2)
        dist.barrier()
        dist.destroy_process_group()
        if is_first:
            again()
    """
    verdict = watch(by_shell(write_job(tmp_path, body, AGAIN)))
    assert verdict.outcome == "pass", verdict.report


def test_an_exec_that_fails_loses_nothing(run_job):
    body = "try:\n    os.execvp('no-such-program', ['it'])\nexcept OSError:\n    pass\n"
    assert run_job(body + EXTRA_CALL).certain


def test_nothing_is_concluded_from_a_rank_that_became_another_program(run_job):
    verdict = run_job("dist.barrier()\nif rank == 1:\n    os.execvp('true', ['true'])\n")
    assert verdict.outcome == "inconclusive", verdict.report
    assert "it replaced itself" in verdict.notes[0]
