"""Stacks that were pasted from py-spy, faulthandler or Ctrl-C."""

import json

import pytest

from logs.messages import (
    STEPS,
    TORCH,
    answer,
    explain,
    prefixed,
    py_spy,
    timeouts,
    torchrun,
    traceback,
    waited,
)

WAITING = [("all_reduce", "torch/distributed/distributed_c10d.py", 2050), ("main", "train.py", 30)]
STUCK = [
    ("wait", "threading.py", 327),
    ("get", "queue.py", 171),
    ("load", "train.py", 12),
    ("main", "train.py", 28),
]
FOLDERS = {"torch": TORCH[:-5], "threading.py": "/usr/lib/python3.11/", "queue.py": "/usr/lib/python3.11/"}


def whole(file):
    return FOLDERS.get(file.partition("/")[0], "/job/") + file


def as_text(rank, frames):
    return py_spy(100 + rank, *(f"{function} ({file}:{line})" for function, file, line in frames))


def as_json(rank, frames, indent=2):
    listed = [{"name": function, "filename": whole(file), "line": line} for function, file, line in frames]
    return json.dumps(
        [{"pid": 100 + rank, "thread_name": "MainThread", "frames": listed}], indent=indent
    ).split("\n")


def as_one_line(rank, frames):
    return as_json(rank, frames, indent=None)


def by_faulthandler(rank, frames):
    return [
        "Timeout (0:05:00)!",
        "Thread 0x00007f00000000aa (most recent call first):",
        '  File "/usr/lib/python3.11/threading.py", line 995 in _bootstrap',
        "",
        f"Thread 0x00007f000000000{rank} (most recent call first):",
        *(f'  File "{whole(file)}", line {line} in {function}' for function, file, line in frames),
        '  File "/job/train.py", line 90 in <module>',
    ]


FORMS = [as_text, as_json, as_one_line, by_faulthandler]
PLACES = {
    "a heading": lambda rank, lines: [f"=== rank {rank} ===", *lines],
    "a prompt": lambda rank, lines: [f"$ py-spy dump --pid {100 + rank}  # RANK={rank}", *lines],
    "srun": lambda rank, lines: prefixed(f"{rank}: ", lines),
}


def dumps(form):
    return {rank: form(rank, STUCK if rank == 2 else WAITING) for rank in (3, 0, 2, 1)}


@pytest.mark.parametrize("form", FORMS)
def test_a_file_for_each_rank(tmp_path, form):
    verdict = explain(tmp_path, **{f"rank{rank}": lines for rank, lines in dumps(form).items()})
    assert answer(verdict) == ("hang", "stalled-rank", [2], 12)
    assert "rank2.log:" in verdict.report


@pytest.mark.parametrize("form", [as_text, as_json, by_faulthandler])
@pytest.mark.parametrize("place", ["a heading", "a prompt", "srun"])
def test_one_file_that_says_whose_each_stack_is(tmp_path, form, place):
    lines = [line for rank, dump in dumps(form).items() for line in PLACES[place](rank, dump)]
    assert answer(explain(tmp_path, lines)) == ("hang", "stalled-rank", [2], 12)


def test_ranks_by_their_process_ids(tmp_path):
    lines = [f"started rank {rank} with pid {100 + rank}" for rank in range(4)]
    lines += [line for dump in dumps(as_text).values() for line in dump]
    assert answer(explain(tmp_path, lines)) == ("hang", "stalled-rank", [2], 12)


@pytest.mark.parametrize("form", FORMS)
def test_stacks_without_ranks_give_the_line_and_no_rank(tmp_path, form):
    lines = ["rank 0 is ready", *STEPS, *(line for dump in dumps(form).values() for line in dump)]
    assert answer(explain(tmp_path, lines)) == ("hang", "stalled-rank", [], 12)


def test_the_launcher_s_stack_is_no_rank_s(tmp_path):
    agent = py_spy(
        99, "_invoke_run (torch/distributed/elastic/agent/server/api.py:8)", "launch_agent (torch/api.py:2)"
    )
    lines = [*agent, *(line for rank in range(3) for line in as_text(rank, WAITING))]
    assert explain(tmp_path, lines).outcome == "inconclusive"


def test_the_stack_of_a_late_rank_gives_its_line(tmp_path):
    log = [*STEPS, *timeouts([0, 1, 3]), *torchrun([-6, -15, -15, -15])]
    assert answer(explain(tmp_path, job=log, spy=["rank 2:", *as_text(2, STUCK)])) == (
        "hang",
        "stalled-rank",
        [2],
        12,
    )


def test_ctrl_c_leaves_every_rank_s_stack(tmp_path):
    lines = [
        *waited(0, "KeyboardInterrupt"),
        *traceback("KeyboardInterrupt", 1),
        *waited(2, "KeyboardInterrupt"),
    ]
    assert answer(explain(tmp_path, lines)) == ("hang", "stalled-rank", [1], 20)


def test_a_stack_that_is_shown_once_for_several_ranks(tmp_path):
    lines = [
        "ranks 0-1 and 3:",
        "$ py-spy dump -p 100",
        *as_text(0, WAITING),
        "LOCAL_RANK=2",
        *as_text(2, STUCK),
    ]
    verdict = explain(tmp_path, lines)
    assert (answer(verdict), verdict.world_size) == (("hang", "stalled-rank", [2], 12), 4)


def test_a_rank_s_last_output_is_no_heading(tmp_path):
    lines = ["[rank 1] loading shard 7", *by_faulthandler(2, STUCK), *by_faulthandler(0, WAITING) * 3]
    assert answer(explain(tmp_path, lines)) == ("hang", "stalled-rank", [], 12)
