"""Cleaning up kills only what the job started."""

import signal
import subprocess
import sys

import pytest

IN_OWN_PIDS = ["unshare", "--map-root-user", "--pid", "--fork", "--kill-child", "--mount-proc"]
LAST_PID = "/proc/sys/kernel/ns_last_pid"

REUSED_PID = f"""
import os, pathlib, subprocess, sys
from hangproof.launch import pool
from hangproof.rank.forkserver import protocol

server = pool.acquire(sys.executable, (), os.environ, ".")
pool.wait_until_ready([server], [])
server.ask(protocol.StartCommand(("true",), dict(os.environ), "."), [0, 1, 2])
ended = server.wait_for_start()
while ended not in server.exits:
    server.receive()
pathlib.Path({LAST_PID!r}).write_text(str(ended - 1))
bystander = subprocess.Popen(["sleep", "999"], start_new_session=True)
assert bystander.pid == ended
server.process.kill()
server.close()
bystander.terminate()
print(-bystander.wait())
"""


def test_a_process_that_got_an_ended_ranks_pid_outlives_a_killed_server(tmp_path):
    if subprocess.run([*IN_OWN_PIDS, "sh", "-c", f"echo 9 > {LAST_PID}"], capture_output=True).returncode:
        pytest.skip("needs a pid namespace in which the next pid can be chosen")
    argv = [*IN_OWN_PIDS, sys.executable, "-c", REUSED_PID]
    ended_by = subprocess.check_output(argv, cwd=tmp_path, stdin=subprocess.DEVNULL)
    assert signal.Signals(int(ended_by)) == signal.SIGTERM
