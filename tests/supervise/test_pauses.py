"""A job that is suspended, or waits at a debugger's prompt, is no hang."""

from hangproof.supervise.timers import Stopwatch


def test_time_in_suspension_is_not_counted():
    stopwatch = Stopwatch(100.0)
    assert [stopwatch.read(now) for now in (100.5, 101.0, 4000.0, 4001.0)] == [0.5, 1.0, 3.0, 4.0]


def test_a_rank_at_a_prompt_outlasts_the_stall_limit(run_job):
    verdict = run_job(
        """
        import io, pdb
        class Thoughtful(io.StringIO):
            def readline(self):
                time.sleep(3)
                return "continue\\n"
        if rank == 0:
            pdb.Pdb(stdin=Thoughtful(), stdout=io.StringIO()).set_trace()
        dist.barrier()
        """,
        stall=1,
    )
    assert verdict.outcome == "pass", verdict.report


def test_ranks_that_are_all_stopped_may_be_resumed(run_job):
    verdict = run_job(
        """
        import signal, subprocess
        subprocess.Popen(f"sleep 3; kill -CONT {os.getpid()}", shell=True)
        dist.barrier()
        os.kill(os.getpid(), signal.SIGSTOP)
        dist.barrier()
        """,
        stall=1,
    )
    assert verdict.outcome == "pass", verdict.report
