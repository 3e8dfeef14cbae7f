"""`--hangproof-watch` on whole suites, through real pytest runs."""

import json
import os
import signal

import pytest

from support import wait_until
from watched_suites import (
    DEADLOCK,
    EXPECTED,
    PASSED,
    POOL_HOOKS,
    finish,
    run_suite,
    start_pytest,
    write_suite,
)


def properties(case):
    return {each.get("name"): each.get("value") for each in case.iter("property")}


def only(suite, *names):
    """pytest's arguments for some of a suite's tests, and what those must give."""
    ids = [f"test_{suite}.py::{name.replace('.', '::')}" for name in names]
    return ids, {name: EXPECTED[suite][name] for name in names}


def test_correct_tests_keep_their_outcomes(tmp_path, warm_python):
    run = run_suite(tmp_path, "correct", "-Werror::UserWarning", python=warm_python, stall=1)
    run.check(EXPECTED["correct"])
    assert "its own message" in run.cases["test_crash"].find("failure").get("message")
    warned = run.output.partition("warnings summary")[2]
    assert (
        warned.count("DesyncWarning: DESYNC (certain): all_reduce got SUM on rank 0 but MAX on rank 1") == 2
    )
    assert "::test_desync\n" in warned and "::test_desync_in_a_pool\n" in warned
    assert "HANG" not in warned and "Full report" not in warned
    assert len(run.kept) == 1


@pytest.mark.slow
def test_a_hung_test_fails_alone(tmp_path, warm_python):
    env = {"GITHUB_ACTIONS": "true"}
    run = run_suite(
        tmp_path, "hanging", "--hangproof-save-baseline=known.json", python=warm_python, stall=1, env=env
    )
    run.check(EXPECTED["hanging"])
    assert properties(run.cases["test_spawn"])["hangproof.cause"] == "extra-collective"
    assert "::error file=jobs.py," in run.output and "raise hangproof_stall" in run.output
    assert "extra-collective" in (tmp_path / "known.json").read_text()
    assert len(run.kept) == 8
    described = json.loads((tmp_path / ".hangproof/runs" / run.kept[0] / "run.json").read_text())
    assert described["replay"] == "pytest test_hanging.py::test_spawn"


@pytest.mark.slow
def test_a_hung_pytest_lets_go_of_its_groups_and_its_port(tmp_path, warm_python):
    run_suite(tmp_path, "own_rank", python=warm_python, stall=10).check(EXPECTED["own_rank"])


@pytest.mark.parametrize(
    "args",
    [pytest.param([], marks=pytest.mark.slow), pytest.param(["-n1"], marks=pytest.mark.exhaustive)],
    ids=["alone", "xdist"],
)
def test_later_tests_get_their_ranks_again(tmp_path, args):
    run = run_suite(tmp_path, "lasting", *args, conftest=POOL_HOOKS)
    run.check(EXPECTED["lasting"])
    assert run.status == 1 and "UserWarning: from the new pytest" in run.output
    assert properties(run.cases["test_hook_after"]) == {"seen": "1"}
    assert properties(run.cases["TestCached.test_hangs"])["hangproof.outcome"] == "hang"
    assert run.output.count("test session starts") == 1


@pytest.mark.exhaustive
def test_torchs_own_harnesses(tmp_path):
    # MultiProcContinuousTest's group times out after 120 s, and a wait that does so within the limit is left alone.
    run_suite(tmp_path, "torch_harnesses", stall=100).check(EXPECTED["torch_harnesses"])


@pytest.mark.exhaustive
def test_other_time_limits(tmp_path):
    run = run_suite(tmp_path, "timed")
    run.check(EXPECTED["timed"])
    assert "its own message" in run.cases["test_own_limit"].find("failure").get("message")


@pytest.mark.exhaustive
def test_two_xdist_workers(tmp_path):
    ids, expected = only(
        "hanging", "test_spawn", "test_setup", "test_pytest_is_a_rank", "test_a_pool_of_its_own"
    )
    run_suite(tmp_path, "hanging", "-n2", *ids).check(expected)


@pytest.mark.exhaustive
@pytest.mark.parametrize("hook", ["pytest_sessionstart", "pytest_sessionfinish"])
def test_a_hang_in_a_hook(tmp_path, hook):
    (tmp_path / "test_it.py").write_text("def test_it(): pass")
    run = run_suite(tmp_path, None, conftest=f"def {hook}(): jobs.run(jobs.deadlock)")
    assert run.status == 1 and DEADLOCK in run.output
    run.check({"test_it": PASSED} if hook == "pytest_sessionfinish" else {})


@pytest.mark.exhaustive
def test_waiting_for_dead_ranks_at_the_end(tmp_path):
    waits = """
import atexit
atexit.register(jobs.FORK.Queue().get)
def pytest_sessionfinish(): jobs.FORK.Queue().get()
"""
    ids, expected = only("hanging", "test_spawn")
    run = run_suite(tmp_path, "hanging", *ids, conftest=waits)
    run.check(expected)
    assert run.status == 1 and "1 failed" in run.output


@pytest.mark.exhaustive
def test_ctrl_c(tmp_path):
    (tmp_path / "test_it.py").write_text("""
import signal, time, jobs
def stuck(rank):
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    jobs.dist.barrier()
    open(f"ready-{rank}", "w").close()
    time.sleep(1000)
def test_it(): jobs.run(stuck)
""")
    write_suite(tmp_path, None)
    process = start_pytest(tmp_path, start_new_session=True)
    wait_until(lambda: len(list(tmp_path.glob("ready-*"))) == 2)
    os.killpg(process.pid, signal.SIGINT)
    run = finish(tmp_path, process)
    assert run.status == pytest.ExitCode.INTERRUPTED
    assert "INTERRUPTED" in run.output and "test_it.py:7 in stuck" in run.output


@pytest.mark.slow
def test_the_ranks_do_not_outlive_a_killed_pytest(tmp_path):
    (tmp_path / "test_it.py").write_text("""
import os, signal, time, jobs
def stuck(rank):
    jobs.dist.barrier()
    if rank == 0:
        os.kill(os.getppid(), signal.SIGKILL)
    time.sleep(1000)
def test_it(): jobs.run(stuck)
""")
    write_suite(tmp_path, None)
    # The ranks hold pytest's output open, so this returns only once they are gone.
    assert finish(tmp_path, start_pytest(tmp_path)).status == -signal.SIGKILL


def test_refusals(pytester, monkeypatch):
    for stall in ("soon", "0"):
        result = pytester.runpytest("--hangproof-watch", f"-ohangproof_stall={stall}")
        assert f"hangproof_stall must be a positive number of seconds, not '{stall}'" in result.stderr.str()
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    result = pytester.runpytest("--hangproof-watch")
    assert result.ret == pytest.ExitCode.USAGE_ERROR and "`hangproof watch -- torchrun" in result.stderr.str()
