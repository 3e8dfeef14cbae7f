"""`hangproof watch --on-hang` runs the user's command once for each hang."""

import json
from types import SimpleNamespace

import pytest

from hangproof.session import on_hang
from histories import new_history
from support import by_shell, is_alive, write_job

KEEP = 'cat >> told; cp "$HANGPROOF_REPORT" report; echo said'


def result(outcome="hang", advances=1, status=None):
    history = new_history(2)
    history.ranks[0].advances = advances
    verdict = SimpleNamespace(outcome=outcome, report=f"{outcome} {advances}", run_dir=".")
    return SimpleNamespace(verdict=verdict, attempts=[history], status=status)


def told(tmp_path, *results):
    path = tmp_path / "told"
    path.touch()
    command = on_hang.HangCommand(f"cat >> {path}")
    for each in results:
        command.tell(each)
    command.close()
    return sorted(path.read_text().splitlines())


def test_one_hang_is_told_once_however_often_it_is_reported(tmp_path):
    assert told(tmp_path, result(), result(), result(advances=2), result(advances=2)) == ["hang 1", "hang 2"]


def test_a_desync_is_told_unless_the_job_has_ended_by_itself(tmp_path):
    assert told(tmp_path, result("desync"), result("desync", advances=2, status=1)) == ["desync 1"]


@pytest.mark.parametrize("outcome", ["pass", "crash", "timeout", "interrupted", "inconclusive"])
def test_nothing_else_is_told(tmp_path, outcome):
    assert told(tmp_path, result(outcome)) == []


def test_a_command_that_fails_is_a_warning(capfd):
    command = on_hang.HangCommand("exit 3")
    command.tell(result())
    command.close()
    assert "the --on-hang command exited with status 3" in capfd.readouterr().err


def test_a_command_that_hangs_is_killed(monkeypatch, capfd):
    monkeypatch.setattr(on_hang, "LONGEST_WAIT", 0.05)
    command = on_hang.HangCommand("sleep 999")
    command.tell(result())
    command.close()
    assert "was killed" in capfd.readouterr().err
    assert not is_alive(command._started[0].pid)


def test_an_empty_command_is_refused(warm_command):
    done = warm_command("watch", "--on-hang", " ", "--", "true")
    assert (done.returncode, "--on-hang needs a shell command" in done.stderr) == (2, True)


def test_the_report_reaches_the_command_and_never_the_shell(warm_command, warm_python, tmp_path):
    script = write_job(tmp_path, "dist.broadcast(x, src=rank)  # $(touch run) `touch run` '; touch run\n")
    launch = by_shell(script, python=warm_python)
    done = warm_command("watch", "--stall", 2, "--on-hang", KEEP, "--", *launch)
    assert (done.returncode, done.stdout) == (1, ""), done.stderr
    text = (tmp_path / "told").read_text()
    assert (text.count("HANG (certain)"), "$(touch run)" in text) == (1, True), text
    assert json.loads((tmp_path / "report").read_text())["cause"] == "argument-mismatch"
    assert not (tmp_path / "run").exists()
