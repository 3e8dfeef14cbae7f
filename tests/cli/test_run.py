import json
import os
import pty
import subprocess
import sys

import pytest

from support import HANGPROOF, command, processes_in, write_job

HANG = "if rank == 0:\n    dist.all_reduce(x)\ndist.barrier()\n"


def test_a_hang_in_the_terminal_and_in_report_json(warm_command, tmp_path, monkeypatch):
    monkeypatch.delenv("GITHUB_ACTIONS", raising=False)
    write_job(tmp_path, HANG)
    done = warm_command("run", "--out", "out", "job.py")
    assert done.returncode == 1
    assert done.stderr == (
        "\n"
        "HANG (certain): rank 0 called all_reduce, which rank 1 never called\n"
        "\n"
        "  job.py:9 in <module>: true on rank 0, false on rank 1\n"
        "  >    9 | if rank == 0:\n"
        "      10 |     dist.all_reduce(x)\n"
        "  `rank` is 0 on rank 0 and 1 on rank 1.\n"
        "\n"
        "  rank 0   all_reduce   job.py:10\n"
        "  rank 1   barrier      job.py:11\n"
        "\n"
        "  collective   rank 0                           rank 1\n"
        "  1            all_reduce job.py:10 (waiting)   barrier job.py:11 (waiting)   <- first difference\n"
        "\n"
        "  Fix: make the call on every rank, outside the condition on line 9, or on none.\n"
        "  Full report: out/run-0001/report.html\n"
    )
    report = json.loads((tmp_path / "out/report.json").read_text())
    assert report["sites"][0] == {
        "rank": 0,
        "file": str(tmp_path / "job.py"),
        "line": 10,
        "function": "<module>",
    }
    assert [call["op"] for call in report["first_divergence"]["calls"]] == ["all_reduce", "barrier"]
    expected = {
        "format": 1,
        "outcome": "hang",
        "cause": "extra-collective",
        "certain": True,
        "culprit_ranks": [0],
        "world_size": 2,
        "backend": "gloo",
        "collectives": 1,
        "exit_codes": [-9, -9],
        "faults": [],
    }
    assert {name: report[name] for name in expected} == expected


def test_a_second_run_keeps_apart_from_the_first_and_from_other_files(warm_command, tmp_path, monkeypatch):
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    monkeypatch.setenv("GITHUB_WORKSPACE", str(tmp_path))
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(tmp_path / "summary"))
    (tmp_path / "out").mkdir()
    (tmp_path / "out/notes.txt").write_text("mine")
    hung = warm_command("run", "--out", "out", write_job(tmp_path, HANG))
    done = warm_command("run", "--html", "--out", "out", write_job(tmp_path, "dist.barrier()\n"))
    assert done.returncode == 0
    reports = ("report.json", "run-0001/report.json", "run-0002/report.json")
    assert [json.loads((tmp_path / "out" / name).read_text())["outcome"] for name in reports] == [
        "pass",
        "hang",
        "pass",
    ]
    assert (tmp_path / "out/notes.txt").read_text() == "mine"
    assert "<title>PASS" in (tmp_path / "out/report.html").read_text()
    assert "\n::error file=job.py,line=9," in hung.stderr
    assert "\n::" not in done.stderr
    assert (tmp_path / "summary").read_text().count("### hangproof") == 2


def test_output_is_streamed_while_the_job_runs_and_kept_per_rank(tmp_path):
    body = """
        os.write(1, b"rank %d \\xff\\n" % rank)
        print("warning", rank, file=sys.stderr)
        while not os.path.exists("seen"):
            time.sleep(0.02)
        dist.barrier()
    """
    argv = [*HANGPROOF, "run", write_job(tmp_path, body)]
    with subprocess.Popen(
        argv, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as supervisor:
        assert {supervisor.stdout.readline() for _ in range(2)} == {b"rank 0 \xff\n", b"rank 1 \xff\n"}
        supervisor.stdout.close()  # as `| head` would
        (tmp_path / "seen").touch()
    assert supervisor.returncode == 0
    run = tmp_path / ".hangproof/runs/0001"
    assert (run / "rank-1.stdout.log").read_bytes() == b"rank 1 \xff\n"
    assert (run / "rank-0.stderr.log").read_text() == "warning 0\n"


def test_a_terminal_gets_each_line_labelled(tmp_path):
    terminal, device = pty.openpty()
    script = write_job(tmp_path, "print('hello')\ndist.barrier()\n")
    subprocess.run([*HANGPROOF, "run", script], cwd=tmp_path, stdout=device, check=True)
    lines = os.read(terminal, 1000).splitlines()
    os.close(terminal)
    os.close(device)
    assert sorted(lines) == [b"[0] hello", b"[1] hello"]


def test_a_job_that_tested_nothing_exits_with_two(tmp_path):
    done = command("run", write_job(tmp_path, "print('no torch here')\n", prelude=""), cwd=tmp_path)
    assert (done.returncode, done.stdout) == (2, "no torch here\n" * 2)
    assert "INCONCLUSIVE: ranks 0 and 1 never formed a process group" in done.stderr


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["run", "missing.py"], "no such script: missing.py"),
        (["run", "folder"], "folder is a folder without a __main__.py"),
        (["run", "broken.py"], "broken.py:2: SyntaxError"),
        (["run", "-m", "missing"], "no such module: missing"),
        (["run", "-m", "json.missing"], "no such module: json.missing"),
        (["run", "-m", "broken"], "broken.py:2: SyntaxError"),
        (["run"], "name a script"),
        (["run", "-n", "0", "job.py"], "from 1 to 128, not 0"),
        (["run", "-n", "two", "job.py"], "invalid int value: 'two'"),
        (["run", "--backend", "glo", "job.py"], "unknown backend 'glo': did you mean 'gloo'?"),
        (["run", "--backend", "nccl", "-n", "100", "job.py"], "NCCL needs a GPU for each rank: 100 needed"),
        (["run", "--start", "thread", "job.py"], "unknown start method 'thread'"),
        (["run", "--timeout", "-1", "job.py"], "timeout must be a positive number of seconds"),
        (["run", "--stall", "nan", "job.py"], "stall must be a positive number of seconds"),
        (["run", "--out", "job.py", "job.py"], "job.py: it is a file"),
        (["run", "--out", "/proc/nowhere", "job.py"], "cannot write to the output folder /proc/nowhere"),
        (["run", "--out", "folder", "job.py"], "is not a hangproof report"),
        (["run", "--nproc", "2", "job.py"], "unrecognized arguments: --nproc"),
        (["repros", "nonesuch"], "no scenario matches 'nonesuch'"),
        (["repros", "-n", "1"], "at least 2 ranks"),
        (["run", "--fault", "kil:rank=1", "job.py"], "did you mean 'kill'?"),
        (["run", "--fault", "kill:rank=2", "job.py"], "names rank 2, but the job has 2 ranks (0 and 1)"),
        (["watch", "--fault", "kill:stpe=1", "--", "true"], "did you mean 'step'?"),
        (["hunt", "--kind", "skip", "job.py"], "unknown kind to hunt with 'skip'"),
        (["hunt", "--budget", "0", "job.py"], "budget must be a positive number"),
        (["hunt", "nonesuch.py"], "nonesuch.py"),
        (["watch"], "name a command"),
        (["watch", "--", "nonesuch"], "no such command: nonesuch"),
        (["watch", "job.py"], "try `python job.py`"),
        (["watch", "-n", "2", "--", "true"], "the command starts the ranks"),
        (["watch", "--stall", "0", "--", "true"], "stall must be a positive number"),
        (["watch", "--out", "job.py", "--", "true"], "it is a file"),
        (["explain", "nonesuch"], "no such folder"),
        (["explain", "folder"], "not a hangproof run folder"),
        (["rnu"], "invalid choice: 'rnu'"),
        ([], "required: COMMAND"),
    ],
)
def test_bad_input_gets_one_message(warm_command, tmp_path, args, message):
    write_job(tmp_path, "")
    (tmp_path / "broken.py").write_text("x = 1\ndef f(:\n")
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder/report.json").write_text("[1, 2]")
    done = warm_command(*args)
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr.startswith("error: ")
    assert done.stderr.count("\n") == 1
    assert message in done.stderr
    assert processes_in(tmp_path) == []
    assert (tmp_path / "folder/report.json").read_text() == "[1, 2]"
    assert not (tmp_path / ".hangproof").exists()


def test_the_command_does_not_import_torch():
    code = "import sys, hangproof.cli.parser; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_repros_prints_a_bug_beside_its_fix(warm_command):
    done = warm_command("repros", "uneven")
    assert done.returncode == 0, done.stdout
    assert done.stdout.splitlines()[1].split() == [
        "uneven_sampler",
        "hang",
        "uneven-steps",
        "rank",
        "1",
        "52",
        "pass",
    ]


def test_repros_fails_on_an_unexpected_result(warm_command):
    done = warm_command("repros", "--timeout", "0.001", "uneven")
    assert done.returncode == 1
    assert "uneven_sampler --fixed: expected a pass" in done.stdout
