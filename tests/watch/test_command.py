"""`hangproof watch` stands in for its command: input, signals and status are the command's own."""

import os
import pty
import signal
import subprocess
import sys
import time

import pytest

from support import (
    HANGPROOF,
    TWO_RANKS,
    by_shell,
    command,
    processes_in,
    report_in,
    started,
    wait_until,
    write_job,
)

PYTHON = [sys.executable, "-c"]


@pytest.mark.parametrize(("script", "status"), [("true", 0), ("exit 7", 7), ("kill -SEGV $$", 139)])
def test_the_commands_status_is_passed_on(tmp_path, script, status):
    assert command("watch", "--out", "out", "--", "sh", "-c", script, cwd=tmp_path).returncode == status
    assert report_in(tmp_path / "out")["outcome"] == ("crash" if status else "inconclusive")


def test_stdin_stdout_and_arguments_are_the_commands_own(tmp_path):
    echo = "import sys; print(input(), sys.argv[1:])"
    done = command("watch", "--", *PYTHON, echo, "--out", "--", "é", cwd=tmp_path, input="typed\n")
    assert (done.returncode, done.stdout) == (0, "typed ['--out', '--', 'é']\n")


def test_a_closed_pipe_ends_the_command_as_usual(tmp_path):
    assert command("watch", "--", "sh", "-c", "yes | head -1", cwd=tmp_path).stderr.count("Broken pipe") == 0


def test_the_users_sitecustomize_runs_and_ours_is_out_of_sight(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('mine')\nVALUE = 7\n")
    probe = "import sitecustomize, sys; print(sitecustomize.VALUE, sys.path[1], 'torch' in sys.modules)"
    done = command(
        "watch", "--", *PYTHON, probe, cwd=tmp_path, env={**os.environ, "PYTHONPATH": str(tmp_path)}
    )
    assert done.stdout.endswith(f"mine\n7 {tmp_path} False\n")


def test_a_python_that_does_not_have_hangproof_installed_attaches_too(watch, tmp_path):
    asleep = write_job(tmp_path, "import time\ntime.sleep(999)\n", prelude="")
    bare = os.path.realpath(sys.executable)  # outside the virtual environment
    verdict = watch([bare, asleep], stall=2, env={"RANK": "0", "WORLD_SIZE": "1"})
    assert (verdict.cause, verdict.sites[0].line) == ("stalled-rank", 2), verdict.report


HANDLERS = """
import signal, sys, time
def save(*_):
    time.sleep(1)
    open("saved", "w")
    sys.exit(0)
signal.signal(signal.SIGUSR1, lambda *_: open("usr1", "w"))
signal.signal(signal.SIGTERM, save)
open("ready", "w")
time.sleep(999)
"""


def test_signals_reach_the_commands_handlers_and_sigterm_lets_it_save(tmp_path):
    with started("watch", "--", *PYTHON, HANDLERS, cwd=tmp_path) as watching:
        wait_until((tmp_path / "ready").exists)
        watching.send_signal(signal.SIGUSR1)
        wait_until((tmp_path / "usr1").exists)
        watching.terminate()
        assert watching.wait() == 128 + signal.SIGTERM
    assert (tmp_path / "saved").exists()


DEAF = """
import signal
signal.signal(signal.SIGINT, signal.SIG_IGN)
signal.signal(signal.SIGTERM, signal.SIG_IGN)
if rank == 0:
    print("a terminal" if sys.stdout.isatty() else "a pipe", input("? "), flush=True)
dist.barrier()
time.sleep(999) if rank else (open("ready", "w"), dist.barrier())
"""


@pytest.mark.slow
def test_ctrl_c_at_a_terminal_shows_every_rank_and_really_ends_the_job(tmp_path):
    argv = [*HANGPROOF, "watch", "--out", "out", "--", *TWO_RANKS, str(write_job(tmp_path, DEAF))]
    terminal, theirs = pty.openpty()
    take_terminal = "import os, sys; open(os.ttyname(0), 'r+b', 0); os.execv(sys.argv[1], sys.argv[1:])"
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    process = subprocess.Popen(
        [*PYTHON, take_terminal, *argv], cwd=tmp_path, start_new_session=True, **streams
    )
    os.close(theirs)
    shown = b""
    try:
        os.write(terminal, b"typed\n")
        wait_until((tmp_path / "ready").exists)
        os.write(terminal, b"\x03")
        while True:
            shown += os.read(terminal, 4096)
    except OSError:  # every process has let go of the terminal
        assert process.wait() == 128 + signal.SIGINT
    finally:
        process.kill()
        os.close(terminal)
    assert b"a terminal typed" in shown
    assert b"INTERRUPTED" in shown and b"rank 0:" in shown and b"rank 1:" in shown
    assert {stack["rank"] for stack in report_in(tmp_path / "out")["stacks"]} == {0, 1}
    assert processes_in(tmp_path) == []


@pytest.mark.slow
def test_nothing_is_left_when_watch_is_killed(tmp_path):
    script = write_job(tmp_path, "dist.barrier()\nopen(f'ready-{rank}', 'w')\ntime.sleep(999)\n")
    with started("watch", "--out", "out", "--", *TWO_RANKS, script, cwd=tmp_path) as watching:
        wait_until(lambda: len(list(tmp_path.glob("ready-*"))) == 2)
        watching.kill()
    wait_until(lambda: not processes_in(tmp_path), 20)
    done = command("explain", "out", cwd=tmp_path)
    assert (done.returncode, done.stdout.split(":")[0]) == (2, "INCONCLUSIVE")


@pytest.mark.slow
def test_report_only_names_a_proven_hang_and_leaves_the_job_running(tmp_path):
    script = write_job(tmp_path, "dist.broadcast(x, src=rank)\n")
    options = ["--report-only", "--timeout", "0.1", "--out", "out"]
    with started("watch", *options, "--", *by_shell(script), cwd=tmp_path) as watching:
        wait_until(lambda: "HANG (certain)" in (tmp_path / "log").read_text())
        running = processes_in(tmp_path)
        time.sleep(1)
        assert processes_in(tmp_path) == running
        assert len(running) == 5  # watch, its guardian, the shell and two ranks
        watching.send_signal(signal.SIGINT)
        assert watching.wait() == 128 + signal.SIGINT
    assert report_in(tmp_path / "out")["outcome"] == "hang"
    assert processes_in(tmp_path) == []


def test_an_uncertain_stall_is_reported_and_the_job_may_yet_pass(warm_python, tmp_path):
    body = """
    dist.barrier()
    if rank:
        open("go").read()
    dist.barrier()
    """
    os.mkfifo(tmp_path / "go")
    launch = by_shell(write_job(tmp_path, body), python=warm_python)
    with started(
        "watch", "--report-only", "--stall", "1", "--out", "out", "--", *launch, cwd=tmp_path
    ) as watching:
        report = "HANG (not certain): rank 1 made no progress for 1 s, while rank 0 waited in barrier"
        wait_until(lambda: report in (tmp_path / "log").read_text())
        (tmp_path / "go").write_text("")
        assert watching.wait() == 0
    said = (tmp_path / "log").read_text()
    assert (said.count(report), "left running" in said) == (1, True)
    assert report_in(tmp_path / "out")["outcome"] == "pass"


@pytest.mark.slow
def test_ranks_that_outlive_their_launch_script_are_still_judged(watch, tmp_path):
    launch = by_shell(write_job(tmp_path, "dist.broadcast(x, src=rank)\n"))
    assert watch([*launch[:2], launch[2].removesuffix("; wait")]).outcome == "hang"


# It goes on to the `sitecustomize` that it hides, which is hangproof's.
AS_TORCH_2_3 = """
import sys, torch
torch.__version__ = "2.3.1"
del sys.path[0], sys.modules["sitecustomize"]
import sitecustomize
"""


def test_where_the_recorder_cannot_attach_there_are_still_stacks(watch, warm_python, tmp_path):
    (tmp_path / "old_torch").mkdir()
    (tmp_path / "old_torch/sitecustomize.py").write_text(AS_TORCH_2_3)
    script = write_job(tmp_path, "dist.broadcast(x, src=rank)\n")
    variables = "RANK=$r WORLD_SIZE=2 PYTHONPATH=old_torch:$PYTHONPATH"
    verdict = watch(by_shell(script, variables=variables, python=warm_python), stall=2)
    assert (verdict.outcome, verdict.certain, verdict.sites[0].line) == ("hang", False, 9)
    assert "recording needs torch 2.4 or later" in verdict.report
    assert "only timeouts and stacks" in verdict.report


def test_a_ledger_that_cannot_be_opened_harms_nothing(watch, warm_python, tmp_path, capfd):
    launch = by_shell(
        write_job(tmp_path, "dist.all_reduce(x)\nprint('sum', x[0].item())\n"), python=warm_python
    )
    verdict = watch(
        [*launch[:2], launch[2].replace("RANK=$r", "RANK=$r HANGPROOF_WATCH=$HANGPROOF_WATCH/${r#0}")]
    )
    out, err = capfd.readouterr()
    assert (out.count("sum"), out.count("2.0"), err.count("hangproof: warning")) == (2, 2, 1)
    assert (verdict.cause, verdict.summary) == (
        "missing-record",
        "nothing failed, but there is no record of rank 1",
    )


def test_a_disk_that_is_full_from_the_start_is_named(watch, warm_python, tmp_path):
    launch = by_shell(write_job(tmp_path, "dist.all_reduce(x)\nassert x[0] == 2\n"), python=warm_python)
    verdict = watch([*launch[:2], f"ulimit -f 0; {launch[2]}"])
    assert (verdict.cause, verdict.summary) == (
        "missing-record",
        "nothing failed, but 2 ledgers could not be written or read",
    )


@pytest.mark.slow
def test_a_crash_that_no_launcher_acts_on_is_the_verdict(watch, tmp_path):
    body = """
    dist.barrier()
    if rank:
        os.fork() or time.sleep(999)  # the child keeps the sockets open, so gloo notices nothing
        os._exit(3)
    dist.barrier()
    """
    verdict = watch(by_shell(write_job(tmp_path, body)), stall=1)
    assert (verdict.summary, verdict.exit_codes) == ("rank 1 exited with status 3", [None, 3])


CANCELS_ITS_STEP = """
import os, time
alive, kept_open = os.pipe()
if os.fork() == 0:
    os.close(kept_open)
    os.read(alive, 1)
    time.sleep(0.2)
    open("cancelled", "w")
    os._exit(0)
time.sleep(999)
"""


def test_a_launchers_helper_gets_to_clean_up_as_sruns_does(watch, tmp_path):
    assert watch([*PYTHON, CANCELS_ITS_STEP], timeout=1.5).outcome == "timeout"
    assert (tmp_path / "cancelled").exists()
    assert not processes_in(tmp_path)


def test_under_report_only_the_job_and_its_output_outlive_a_killed_supervisor(tmp_path):
    script = "touch ready; until [ -e go ]; do sleep 0.05; done; echo still here && touch done"
    with started("watch", "--report-only", "--", "sh", "-c", script, cwd=tmp_path) as supervisor:
        wait_until((tmp_path / "ready").exists)
        supervisor.kill()
    time.sleep(0.5)  # in which a fork server would kill what its supervisor has left
    (tmp_path / "go").touch()
    wait_until((tmp_path / "done").exists, 20)
    assert "still here" in (tmp_path / "log").read_text()
