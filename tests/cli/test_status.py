"""`hangproof status` shows a running job, and changes nothing."""

import re

import pytest

from hangproof.judge import status
from hangproof.model.history import State
from hangproof.model.status import JobStatus
from hangproof.report.document import as_text
from hangproof.report.status import render
from histories import block, call, enqueue, group_of, leave, new_history
from support import by_shell, started, wait_until, write_job


def table(history, steps, now):
    ranks = status.of_ranks(history, steps, now)
    text = as_text(render(JobStatus("/run", ("gloo",), ranks, (), False, False), "/"))
    return [re.split(r" {3,}", line.strip()) for line in text.splitlines()[2:]]


def trained(size, steps, seconds):
    """Three calls in each step, from time 100 on."""
    history, world = new_history(size), group_of(*range(size))
    for step in range(steps):
        for rank in range(size):
            for bucket in range(3):
                made = call(history, rank, "all_reduce", world, line=7, state=State.DONE)
                made.step, made.time = step, 100 + step * seconds + bucket / 1000
    return history, world


def test_each_rank_has_its_step_rate_call_and_wait():
    history, world = trained(3, steps=100, seconds=0.5)
    waiting = call(history, 0, "barrier", world, line=9)
    waiting.step, waiting.time = 100, 149.6
    block(history, waiting)
    history.ranks[0].waits[0] = history.ranks[0].waits[0]._replace(since=149.6)
    leave(history, 2)
    assert table(history, dict.fromkeys(range(3), 100), now=150) == [
        ["rank", "step", "calls", "steps/s", "waiting", "now"],
        ["0", "100", "301", "2", "400 ms", "in barrier at job.py:9, for ranks 1 and 2"],
        ["1", "100", "300", "2", "-", "last call 498 ms ago: all_reduce at job.py:7"],
        ["2", "100", "300", "-", "-", "exited"],
    ]


@pytest.mark.parametrize("seconds", [0.01, 1, 60])
def test_the_rate_is_right_for_short_steps_and_long_ones(seconds):
    history, _ = trained(1, steps=20, seconds=seconds)
    (rank,) = status.of_ranks(history, {0: 20}, now=100 + 20 * seconds)
    assert rank.rate == pytest.approx(1 / seconds, rel=0.02)


def test_the_rate_falls_while_a_rank_is_stuck():
    history, _ = trained(1, steps=20, seconds=1)
    assert status.of_ranks(history, {0: 20}, now=1000)[0].rate < 0.01


def test_under_nccl_the_call_is_the_one_that_holds_the_gpu():
    history, world = new_history(2), group_of(0, 1, backend="nccl")
    for line in (3, 4, 5):
        enqueue(history, 0, "all_reduce", world, line, time=100 + line)
    enqueue(history, 1, "all_reduce", world, 3, time=103)
    rows = table(history, {}, now=110)
    assert rows[0][3] == "calls/s"
    assert rows[1][4:] == ["6.0 s", "queued all_reduce at job.py:4, for rank 1"]


def test_a_call_that_is_paired_with_another_kind_holds_its_gpu():
    history, world = new_history(2), group_of(0, 1, backend="nccl")
    enqueue(history, 0, "all_reduce", world, 3, time=100)
    enqueue(history, 1, "broadcast", world, 4, time=100)
    assert [row[5] for row in table(history, {}, now=110)[1:3]] == [
        "queued all_reduce at job.py:3",
        "queued broadcast at job.py:4",
    ]


def test_a_large_job_has_a_row_for_the_odd_rank_first():
    history, world = trained(100, steps=3, seconds=1)
    for rank in set(range(100)) - {41}:
        call(history, rank, "barrier", world, line=9).time = 103
    assert [row[0] for row in table(history, {}, now=110)] == ["rank", "41", "0-40 and 42-99"]


def test_a_running_job_is_shown_and_an_ended_one_is_not(warm_command, warm_python, tmp_path):
    script = write_job(
        tmp_path,
        """
        optimizer = torch.optim.SGD([x], lr=0.1)
        for _ in range(5):
            dist.all_reduce(x)
            optimizer.step()
        while rank == 1 and not os.path.exists("go"):
            time.sleep(0.01)
        dist.barrier()
        """,
    )
    with started("watch", "--out", "out", "--", *by_shell(script, python=warm_python), cwd=tmp_path) as job:
        wait_until(
            lambda: re.search(
                r"0 +5 +6 .* in barrier at job.py:\d+, for rank 1\n +1 +5 +5 .* last call",
                warm_command("status", "out").stdout,
            )
        )
        (tmp_path / "go").touch()
        assert job.wait(60) == 0
    done = warm_command("status", "out")
    assert done.returncode == 2
    assert "no job is running in out. out/run-0001 ended as pass" in done.stderr


@pytest.mark.parametrize(
    ("path", "message"), [("nowhere", "is not a folder"), (".", "try `hangproof attach`")]
)
def test_a_path_without_a_job_is_an_error(warm_command, path, message):
    done = warm_command("status", path)
    assert (done.returncode, message in done.stderr) == (2, True), done.stderr
