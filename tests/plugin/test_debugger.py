"""`breakpoint()` in a rank."""

import os
import pty
import subprocess
import sys
import termios
import time

import pytest

from support import processes_in

TESTS = """
import pytest

@pytest.mark.ranks(2, timeout=6, stall=1)
def test_one(dist_env):
    import torch.distributed as dist
    secret = 100 + dist_env.rank
    if dist_env.rank == 1:
        breakpoint()
    dist.barrier()

@pytest.mark.ranks(2)
def test_both(dist_env):
    import torch.distributed as dist
    secret = 200 + dist_env.rank
    breakpoint()
    dist.barrier()
    secret += 10

def test_later():
    pass
"""
PYTEST = [sys.executable, "-m", "pytest", "--color=no"]


def test_ranks_take_turns_at_commands_from_a_pipe(project):
    pytester = project(TESTS)
    reader, writer = os.pipe()
    os.write(writer, b"p secret\nc\n" * 2)
    os.close(writer)
    saved = [os.dup(0), os.dup(1)]
    try:
        with open("shown", "w") as shown:
            os.dup2(reader, 0), os.dup2(shown.fileno(), 1)
            pytester.runpytest("-k", "both").assert_outcomes(passed=1)
    finally:
        for number, fd in enumerate(saved):
            os.dup2(fd, number), os.close(fd)
        os.close(reader)
    text = (pytester.path / "shown").read_text()
    assert "[rank 0] (Pdb) 200\n" in text and "[rank 1] (Pdb) 201\n" in text


@pytest.mark.exhaustive
def test_at_a_terminal(pytester):
    pytester.makepyfile(test_job=TESTS)
    ours, theirs = pty.openpty()

    def until(text):
        seen = ""
        while text not in seen:
            seen += os.read(ours, 1).decode(errors="replace")
        return seen

    def answer(line):
        os.write(ours, f"{line}\n".encode())
        return until("(Pdb) ")

    with subprocess.Popen(PYTEST, stdin=theirs, stdout=theirs, stderr=theirs, start_new_session=True) as run:
        try:
            assert "dist.barrier()" in until("[rank 1] (Pdb) ")
            time.sleep(6.5)  # past both limits
            assert "101" in answer("p secret")
            first = answer("c")[-14:]
            # This step waits for the other rank, which therefore gets its turn.
            assert answer("n")[-14:] not in (first, "")
            assert answer("c").endswith(first)
            os.write(ours, b"q\n")
            assert "1 passed" in until("Quitting debugger") + until(" in ")
            assert run.wait() == pytest.ExitCode.INTERRUPTED
        finally:
            run.kill()
    assert termios.tcgetattr(theirs)[3] & termios.ECHO
    os.close(ours), os.close(theirs)
    assert processes_in(pytester.path) == []
