"""Taking stacks disturbs no rank, and works for one that cannot run Python."""

import pytest

from support import assert_names_the_marked_line, by_shell, write_job


@pytest.mark.parametrize(
    ("wait", "seconds"),
    [("signal.pause()", 3), pytest.param("ctypes.PyDLL(None).sleep(99)", 6, marks=pytest.mark.slow)],
    ids=["pause", "sleep in C with the GIL"],
)
def test_a_report_wakes_no_call(warm_command, warm_python, tmp_path, wait, seconds):
    body = f"""
        import ctypes, signal
        if rank == 1:
            alarms = []
            signal.signal(signal.SIGALRM, lambda *_: alarms.append(1))
            signal.alarm({seconds})
            {wait}
            assert alarms, "woken early"
        dist.barrier()
    """
    job = by_shell(write_job(tmp_path, body), python=warm_python)
    said = warm_command("watch", "--report-only", "--stall", "1", "--", *job).stderr
    assert "rank 1 made no progress" in said and "\nPASS" in said, said


def test_threads_that_run_deep_python_are_sampled_unharmed(run_job):
    body = """
        import copy, threading
        sample = {}
        for _ in range(30):
            sample = {"children": [sample]}
        def prefetch():
            while True:
                copy.deepcopy(sample)
        if rank == 0:
            time.sleep(999)  # here
        for _ in range(2):
            threading.Thread(target=prefetch).start()
        dist.barrier()
    """
    verdict = run_job(body, stall=1)
    assert (verdict.cause, verdict.exit_codes) == ("stalled-rank", [-9, -9]), verdict.report
    assert sum(stack["rank"] == 1 for stack in verdict.stacks) == 3
    assert_names_the_marked_line(verdict)


@pytest.mark.parametrize("py_spy", [True, False], ids=["by py-spy", "by a signal"])
def test_a_rank_that_keeps_the_gil_shows_its_line(run_job, monkeypatch, py_spy):
    from hangproof.supervise import stacks

    monkeypatch.setattr(stacks, *(("_by_signal", lambda _: {}) if py_spy else ("find_py_spy", lambda: None)))
    body = """
        import ctypes
        mutex, libc = ctypes.create_string_buffer(64), ctypes.PyDLL(None)
        for _ in range(2 * rank):
            libc.pthread_mutex_lock(mutex)  # here
        dist.barrier()
    """
    verdict = run_job(body, stall=1)
    assert (verdict.cause, verdict.culprit_ranks) == ("stalled-rank", [1]), verdict.report
    assert_names_the_marked_line(verdict)
