"""Two torchrun agents on torchrun's own rendezvous, each under a `watch` of its own."""

import contextlib
import os
import shutil
import signal
import threading

import psutil
import pytest

from support import (
    TORCHRUN,
    by_torchrun,
    command,
    free_port,
    marked_lines,
    report_in,
    started,
    wait_until,
    write_job,
)

# A warm job can hang before its supervisors have found each other in their shared folder.
ONCE_THEY_HAVE_MET = """
import json, pathlib
def has_met(node):
    return node.exists() and json.loads(node.read_text())["peers"]
while not all(has_met(pathlib.Path("shared", run, "node.json")) for run in ("run-0001", "run-0002")):
    time.sleep(0.02)
"""
HANG = f"""{ONCE_THEY_HAVE_MET}
for step in range(3):
    dist.all_reduce(x)
    if rank == 3 and step == 1:
        dist.all_gather([x.clone() for _ in range(world)], x)  # here
dist.barrier()
"""
# Node 1 believes that it is yesterday.
WRONG_CLOCK = """
import time
now, now_ns = time.time, time.time_ns
time.time, time.time_ns = lambda: now() - 86400, lambda: now_ns() - 86400 * 10**9
"""
QUICK = ("--stall", "4")  # which also shortens the wait between a proof and the job's end
COLD = None  # in place of the warm Python
SAME = ("outcome", "cause", "certain", "culprit_ranks", "sites", "summary", "world_size", "first_divergence")


@contextlib.contextmanager
def two_nodes(python, folder, body, outs, *options, per_node=1):
    script, port = write_job(folder, body), free_port()
    (folder / "clock").mkdir(exist_ok=True)
    (folder / "clock/sitecustomize.py").write_text(WRONG_CLOCK)
    with contextlib.ExitStack() as stack:
        nodes = []
        for node, out in enumerate(outs):
            layout = ["--nnodes=2", f"--node-rank={node}", f"--nproc-per-node={per_node}"]
            layout += ["--master-addr=127.0.0.1", f"--master-port={port}"]
            agent = [*TORCHRUN, *layout] if python is COLD else by_torchrun(python, *layout)
            argv = ["watch", "--out", out, *options, "--", *agent]
            env = {**os.environ, **({"PYTHONPATH": str(folder / "clock")} if node else {})}
            nodes.append(stack.enter_context(started(*argv, script, cwd=folder, log=f"log-{node}", env=env)))
        yield nodes


def answer(folder):
    return {name: report_in(folder)[name] for name in SAME}


def explained(folder, *paths):
    done = command("explain", "--out", "explained", *paths, cwd=folder)
    assert done.stderr == ""
    return done.returncode, answer(folder / "explained")


@pytest.mark.slow
def test_shared_or_merged_later_the_verdict_is_the_same_and_a_missing_node_is_named(warm_python, tmp_path):
    with two_nodes(warm_python, tmp_path, HANG, ["shared", "shared"], *QUICK, per_node=2) as nodes:
        assert [node.wait() for node in nodes] == [1, 1]
    whole = answer(tmp_path / "shared")
    assert [whole[name] for name in SAME[:4]] == ["hang", "extra-collective", True, [3]]
    assert [whole["sites"][0]["line"]] == marked_lines(tmp_path / "job.py")
    assert answer(tmp_path / "shared/run-0001") == answer(tmp_path / "shared/run-0002") == whole
    assert explained(tmp_path, "shared") == (1, whole)

    # Node 1 proves it alone. Ending its ranks brings down those of node 0, which saw nothing.
    with two_nodes(warm_python, tmp_path, HANG, ["a", "b"], *QUICK, per_node=2) as nodes:
        assert [node.wait() for node in nodes] == [1, 1]
    (tmp_path / "job.py").unlink()
    assert explained(tmp_path, "a", "b") == explained(tmp_path, "b", "a") == (1, whole)
    assert not explained(tmp_path, "a")[1]["certain"]
    assert "there is no record of node 1 (ranks 2 and 3)" in report_in(tmp_path / "explained")["report"]

    refused = command("explain", "a", "shared", cwd=tmp_path)
    assert (refused.returncode, "are not nodes of one job" in refused.stderr) == (2, True)


CYCLE = "dist.barrier()\nopen(f'ready-{rank}', 'w')\ndist.send(x, 1 - rank)  # here\n"


@pytest.mark.exhaustive
def test_a_node_alone_is_not_certain_of_what_the_merged_folders_prove(tmp_path):
    with two_nodes(COLD, tmp_path, CYCLE, ["a", "b"], "--stall", "3") as nodes:
        assert [node.wait() for node in nodes] == [1, 1]
    alone = [answer(tmp_path / out) for out in "ab"]
    assert [entry["certain"] for entry in alone] == [False, False]
    assert any("no record of node" in entry["summary"] for entry in alone)
    _, merged = explained(tmp_path, "a", "b")
    assert [merged[name] for name in SAME[:4]] == ["hang", "unmatched-message", True, [0, 1]]


STALL = """
import threading
dist.barrier()
deadline = time.monotonic() + 4
while rank == 1 and time.monotonic() < deadline:
    pass  # work on one node is progress on the other
open(f"worked-{rank}", "w")
if rank == 1:
    threading.Event().wait()  # here
dist.barrier()
"""


@pytest.mark.slow
def test_a_stall_waits_for_work_on_the_other_node_and_shows_its_stack(warm_python, tmp_path):
    with two_nodes(warm_python, tmp_path, STALL, ["shared", "shared"], "--stall", "2") as nodes:
        assert [node.wait() for node in nodes] == [1, 1]
    assert (tmp_path / "worked-1").exists()
    for run in ("run-0001", "run-0002"):
        report = report_in(tmp_path / "shared" / run)
        assert (report["cause"], report["culprit_ranks"]) == ("stalled-rank", [1])
        assert [report["sites"][0]["line"]] == marked_lines(tmp_path / "job.py")
        assert {stack["rank"] for stack in report["stacks"]} == {0, 1}


def test_ctrl_c_on_one_node_shows_the_ranks_of_both(warm_python, tmp_path):
    body = ONCE_THEY_HAVE_MET + "dist.barrier()\nopen(f'ready-{rank}', 'w')\ntime.sleep(999)\n"
    with two_nodes(warm_python, tmp_path, body, ["shared", "shared"]) as nodes:
        wait_until(lambda: len(list(tmp_path.glob("ready-*"))) == 2)
        nodes[0].send_signal(signal.SIGINT)
        assert nodes[0].wait() == 128 + signal.SIGINT
        assert nodes[1].poll() is None  # an elastic job may go on without a node
    assert "ranks 0 and 1:" in (tmp_path / "log-0").read_text()


@pytest.mark.slow
def test_a_node_that_dies_is_named_and_the_loop_is_not_blamed(warm_python, tmp_path):
    body = (
        ONCE_THEY_HAVE_MET
        + "while True:\n    dist.all_reduce(x)\n    open(f'pid-{rank}-{os.getpid()}', 'w')\n"
    )
    with two_nodes(warm_python, tmp_path, body + "    time.sleep(0.05)\n", ["shared", "shared"]) as nodes:
        (file,) = wait_until(lambda: list(tmp_path.glob("pid-1-*")))
        supervisor = psutil.Process(nodes[1].pid)
        node = [supervisor, *supervisor.children(recursive=True), psutil.Process(int(file.name[6:]))]
        for end in (psutil.Process.suspend, psutil.Process.kill):  # so that none sees another go
            for process in set(node):
                end(process)
        assert nodes[0].wait() == 1
    report = report_in(tmp_path / "shared")
    assert (report["summary"][:23], report["sites"]) == ("node 1 (rank 1) is dead", []), report["report"]


@contextlib.contextmanager
def slow_share(folder):
    """Each node sees the other's folder only as late copies, with the ledgers later than what tells of them."""
    done = threading.Event()

    def mirror():
        while not done.is_set():
            for pattern in ("*.json", "ledgers/*"):
                for own, other in ("ab", "ba"):
                    for file in (folder / own / "run-0001").glob(pattern):
                        copy = folder / other / "run-0009" / file.relative_to(folder / own / "run-0001")
                        if (folder / other / "run-0001").exists() and not file.name.startswith("."):
                            copy.parent.mkdir(parents=True, exist_ok=True)
                            shutil.copy(file, folder / "partial")
                            os.utime(folder / "partial", (0, 0))
                            (folder / "partial").replace(copy)
                done.wait(0.2)

    thread = threading.Thread(target=mirror)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


@pytest.mark.parametrize(
    ("ending", "outcome"), [("", "pass"), ("dist.send(x, 1 - rank)\n", "hang")], ids=["correct", "broken"]
)
@pytest.mark.exhaustive
def test_over_a_share_that_lags(warm_python, tmp_path, ending, outcome):
    body = "for step in range(100):\n    dist.all_reduce(x)\n    time.sleep(0.02 * (step % 2 == rank))\n"
    with slow_share(tmp_path), two_nodes(warm_python, tmp_path, body + ending, ["a", "b"]) as nodes:
        assert [node.wait() for node in nodes] == [int(outcome != "pass")] * 2
    for out in "ab":
        report = report_in(tmp_path / out)
        assert (report["outcome"], report["certain"], report["world_size"]) == (outcome, True, 2), report[
            "report"
        ]
