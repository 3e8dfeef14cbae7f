"""Ranks and machines that misbehave, under the command as a user starts it."""

import os
import shlex
import signal
import subprocess
import time

import pytest

from hangproof.launch import processes
from support import (
    HANGPROOF,
    PRELUDE,
    by_shell,
    marked_lines,
    processes_in,
    report_in,
    started,
    wait_until,
    write_job,
)

HANG = "if rank == 0:\n    dist.broadcast(x, 0)  # here\ndist.barrier()\n"
ANNOUNCED = "open(f'pid-{rank}-{os.getpid()}', 'w')\n"
BEFORE_A_HANG = {
    "ignores signals": "import signal\nfor n in (1, 2, 3, 10, 12, 15): signal.signal(n, signal.SIG_IGN)\n",
    "blocks all signals": "import signal\nsignal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())\n",
    "starts daemons": "os.system('for i in 1 2 3; do (setsid env -i sleep 999 &) & done')\n",
    "prints a gigabyte": "for _ in range(512): os.write(1, b'x' * 2**20)\n",
    "prints invalid text": "os.write(1, b'\\xff\\xfe\\x1b[2J\\0'); os.write(2, b'\\xc3')\n",
    "closes its output": "os.close(0); os.close(1); os.close(2)\n",
    "changes folder": "os.chdir('/')\n",
}
# By what rank 1 does while rank 0 waits for it: the outcome and the cause.
INSTEAD_OF_A_BARRIER = {
    "import signal; os.kill(os.getpid(), signal.SIGSTOP)": ("hang", "stalled-rank"),
    # The GIL is held, asleep and then at work. Work may end, so only the timeout stops that.
    "import ctypes; m = bytes(64); [ctypes.PyDLL(None).pthread_mutex_lock(m) for _ in m]": (
        "hang",
        "stalled-rank",
    ),
    "import re; re.match('(a*)*b', 'a' * 99)": ("timeout", "time-limit"),
    "os._exit(3)": ("crash", "exit-status"),
    "os._exit(0)": ("hang", "skipped-collective"),
}


@pytest.fixture(params=["run", "watch"])
def launch(request):
    """The arguments that start two ranks of a script."""
    return lambda script, *options: [
        request.param,
        "--out=out",
        *options,
        *([script] if request.param == "run" else ["--", *by_shell(shlex.quote(str(script)))]),
    ]


def finish(folder, args):
    subprocess.run([*HANGPROOF, *map(str, args)], cwd=folder, stdout=subprocess.DEVNULL, timeout=280)
    assert processes_in(folder) == []
    return report_in(folder / "out")


def assert_named(report, script):
    assert (report["outcome"], report["culprit_ranks"]) == ("hang", [0]), report["report"]
    assert [report["sites"][0]["line"]] == marked_lines(script)


@pytest.mark.parametrize("habit", BEFORE_A_HANG)
def test_a_hang_is_named_all_the_same(folder, launch, habit):
    script = write_job(folder, BEFORE_A_HANG[habit] + HANG)
    assert_named(finish(folder, launch(script)), script)
    for log in folder.glob("out/*/*.log"):
        log.unlink()


@pytest.mark.parametrize("act", INSTEAD_OF_A_BARRIER)
def test_a_rank_that_drops_out(folder, launch, act):
    script = write_job(folder, f"dist.barrier()\nif rank == 1:\n    {act}\ndist.barrier()\n")
    report, (outcome, cause) = (
        finish(folder, launch(script, "--stall=3", "--timeout=25")),
        INSTEAD_OF_A_BARRIER[act],
    )
    assert (report["outcome"], report["cause"]) == (outcome, cause), report["report"]
    assert report["culprit_ranks"] == [1]


def test_sixteen_ranks(folder):
    script = write_job(folder, "for _ in range(20): dist.all_reduce(x)\n" + HANG)
    assert_named(finish(folder, ["run", "--out=out", "-n16", script]), script)
    assert (
        finish(folder, ["run", "--out=out", "-n16", write_job(folder, "dist.barrier()\n")])["outcome"]
        == "pass"
    )


@pytest.mark.parametrize("locale", ["C.UTF-8", "C"])
def test_paths_with_spaces_and_accents(tmp_path, launch, locale, monkeypatch):
    monkeypatch.setenv("LC_ALL", locale)
    folder = tmp_path / "mes données 'été' 日本"
    folder.mkdir()
    script = write_job(folder, HANG, name="entraîne moi.py")
    report = finish(folder, launch(script))
    assert_named(report, script)
    assert report["sites"][0]["file"] == str(script)


def in_own_mounts(folder, set_up, args):
    if subprocess.run(["unshare", "-rm", "true"], capture_output=True).returncode:
        pytest.skip("needs mount namespaces")
    line = f"{set_up} && cd {shlex.quote(str(folder))} && {shlex.join([*HANGPROOF, *map(str, args)])}"
    done = subprocess.run(["unshare", "-rm", "sh", "-c", line], cwd=folder, capture_output=True, text=True)
    assert "hangproof/" not in done.stderr.replace(".hangproof/", "") and processes_in(folder) == [], (
        done.stderr
    )
    return done


def test_a_read_only_working_folder(folder, launch, leftovers):
    args = [arg for arg in launch(write_job(folder, HANG)) if arg != "--out=out"]
    done = in_own_mounts(folder, "mount --bind -o ro . .", args)
    assert done.returncode == 1 and "HANG (certain): rank 0 called broadcast" in done.stderr


@pytest.mark.parametrize("kilobytes", [4, 16, 64, 128, 256, 512])
def test_a_full_disk_neither_breaks_nor_blames_a_correct_job(folder, launch, kilobytes):
    script = write_job(
        folder, "for _ in range(1200): dist.all_reduce(x)\nopen(f'done-{rank}', 'w')\ndist.barrier()\n"
    )
    (folder / "out").mkdir()
    done = in_own_mounts(folder, f"mount -t tmpfs -o size={kilobytes}k none out", launch(script))
    assert len(list(folder.glob("done-*"))) == 2
    assert "PASS" in done.stderr or "INCONCLUSIVE" in done.stderr, done.stderr


@pytest.mark.parametrize("stopped", ["everything", "the ranks", "the supervisor"])
def test_a_suspended_job_is_no_hang(folder, launch, stopped):
    body = ANNOUNCED + "for _ in range(40):\n    time.sleep(0.02 * rank)\n    dist.barrier()\n"
    limits = ("--stall=2", "--timeout=300" if stopped != "everything" else "--timeout=25")
    with started(*launch(write_job(folder, body), *limits), cwd=folder) as top:
        wait_until(lambda: len(list(folder.glob("pid-*"))) == 2)
        pids = {
            "everything": [top.pid, *processes.descendants(top.pid)],
            "the ranks": [int(path.name.rpartition("-")[2]) for path in folder.glob("pid-*")],
            "the supervisor": [top.pid],
        }[stopped]
        for number, seconds in ((signal.SIGSTOP, 26 if stopped == "everything" else 6), (signal.SIGCONT, 0)):
            for pid in pids:
                os.kill(pid, number)
            time.sleep(seconds)
        assert top.wait() == 0, (folder / "log").read_text()


@pytest.mark.parametrize("pause", ["rank == 0 and breakpoint()", "dist.breakpoint(0)"])
def test_a_rank_in_pdb_is_no_hang(folder, pause):
    script = write_job(folder, f"dist.barrier()\n{pause}\ndist.barrier()\n", PRELUDE)
    with started("run", "--stall=2", script, cwd=folder, stdin=subprocess.PIPE) as top:
        wait_until(lambda: "(Pdb)" in (folder / "log").read_text() or top.poll() is not None)
        time.sleep(6)
        assert top.poll() is None, (folder / "log").read_text()
        top.communicate(b"continue\n")
        assert top.returncode == 0


def test_a_rank_held_by_a_native_debugger_is_no_hang(folder, launch):
    script = write_job(
        folder,
        ANNOUNCED + "while not os.path.exists('held'): x += 1\ndist.barrier()\n",
    )
    with started(*launch(script, "--stall=2"), cwd=folder) as top:
        pid = wait_until(lambda: next(folder.glob("pid-1-*"), None)).name.rpartition("-")[2]
        try:
            subprocess.run(
                ["gdb", "-batch", "-readnever", "-p", pid, "-ex", "shell touch held; sleep 6"],
                capture_output=True,
            )
        except FileNotFoundError:
            pytest.skip("needs gdb")
        (folder / "held").touch()
        assert top.wait() == 0, (folder / "log").read_text()
