"""A long job builds the compiled recorder for later ones. The compiler is a script; test_compiled.py has a real one."""

import os
import signal
import sys
import time
from pathlib import Path

import pytest
import torch

from hangproof.launch import pool
from hangproof.model.errors import HangproofError
from hangproof.model.job import Job, Script
from hangproof.rank import variables
from hangproof.rank.record import native
from hangproof.rank.record.native import build, stored
from hangproof.rank.record.native.recipe import Recipe
from hangproof.supervise import long_job, recorder_build
from hangproof.supervise.recorder_build import RecorderBuild
from support import is_alive, started, wait_until, write_job

NEVER_ENDS = 'touch "$TMPDIR/part"; setsid sleep 600 & echo $$ $! > "$0.pids"; wait'
FAILS = "echo 'x.cpp:1: error: no luck' >&2; exit 1"
WRITES_RUBBISH = 'while [ "$1" != -o ]; do shift; done; echo rubbish > "$2"'


class Machine:
    """A cache of its own, and a compiler that counts its runs."""

    def __init__(self, folder):
        self.compiler, self.told = folder / "compiler", []
        self.recipe = Recipe.of(torch)._replace(headers=str(folder))
        (folder / "Python.h").touch()

    def install(self, script):
        self.compiler.write_text(f'#!/bin/sh\necho >> "$0.runs"\n{script}\n')
        self.compiler.chmod(0o755)

    def supervisor(self):
        recorder_build._told.clear()  # as in a new process
        return RecorderBuild(self.recipe, dict(os.environ), self.told.append)

    def run_long_job(self):
        own = self.supervisor()
        wait_until(lambda: own.advance() or own.is_over)

    def compilers(self):
        file = Path(f"{self.compiler}.pids")
        return [int(pid) for pid in wait_until(lambda: file.exists() and file.read_text().split())]

    @property
    def runs(self):
        return Path(f"{self.compiler}.runs").read_text().count("\n")

    @property
    def files(self):
        return sorted(name.partition("-")[0] for name in os.listdir(os.path.dirname(self.recipe.path)))


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.setenv("HANGPROOF_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("CXX", str(tmp_path / "compiler"))
    monkeypatch.delenv(native.SWITCH, raising=False)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr(native, "wanted", [])
    monkeypatch.setattr(recorder_build, "_DYING_SECONDS", 120)
    return Machine(tmp_path)


def put_module(path, content=b"no library"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(content)
    stored.seal(path)


@pytest.mark.slow
def test_one_of_several_supervisors_builds_and_another_takes_over(machine):
    machine.install(NEVER_ENDS)
    first, second = machine.supervisor(), machine.supervisor()
    first.advance()
    pids = machine.compilers()
    second.advance()
    assert machine.files == ["lock", "partial"]
    assert {os.sched_getscheduler(pid) for pid in pids} == {os.SCHED_IDLE}
    first.close()
    assert not any(map(is_alive, pids)) and machine.files == ["lock"]

    second.advance()
    wait_until(lambda: machine.runs == 2)
    second.close()
    assert machine.files == ["lock"] and not machine.told


@pytest.mark.slow
def test_each_problem_is_told_once_and_only_a_new_compiler_is_tried_again(machine):
    for script, runs, reason in [
        (None, 0, "there is no C++ compiler called"),
        (FAILS, 1, "compiler failed: x.cpp:1: error: no luck"),
        ("kill -SEGV $PPID", 2, "its build died of SIGSEGV"),
    ]:
        if script:
            machine.install(script)
        machine.run_long_job()
        machine.run_long_job()
        assert not script or machine.runs == runs
        assert reason in machine.told.pop() and not machine.told
        assert reason in stored.known_problem(machine.recipe, os.environ)


def test_a_compiler_that_a_scheduler_has_stopped_is_tried_again(machine):
    machine.install("kill -TERM $$")
    machine.run_long_job()
    assert machine.files == ["lock"] and not machine.told


def test_missing_headers_and_a_cache_that_cannot_be_written_are_told_once(machine, tmp_path):
    machine.install(FAILS)
    (tmp_path / "cache").touch()
    for reason in ("set HANGPROOF_CACHE", "install python3-dev"):
        machine.run_long_job()
        machine.run_long_job()
        assert reason in machine.told.pop() and not machine.told
        assert reason in stored.known_problem(machine.recipe, os.environ)
        (tmp_path / "Python.h").unlink(missing_ok=True)


def test_what_does_not_load_is_never_stored(machine):
    machine.install(WRITES_RUBBISH)
    with pytest.raises(HangproofError, match="does not load"):
        build.build(machine.recipe, str(machine.compiler.parent))
    assert not os.path.exists(machine.recipe.path)


def test_a_truncated_module_is_built_again_and_one_that_does_not_load_is_not(machine, monkeypatch):
    monkeypatch.setattr(Recipe, "offer", lambda _: None)
    put_module(machine.recipe.path)
    assert native.load(object()) is None and "it does not load" in native.wanted[0].problem

    library = Path(torch.__file__).parent / "lib/libtorch_global_deps.so"
    put_module(machine.recipe.path, library.read_bytes())
    os.truncate(machine.recipe.path, 4096)  # to load this would raise SIGBUS
    assert native.load(object()) is None and not native.wanted[0].problem


@pytest.mark.parametrize("name, value", [(native.SWITCH, "0"), (variables.OVERLAY, "sandbox")])
def test_a_rank_asks_for_no_build_if_switched_off_or_in_a_hunt(machine, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    assert native.load(object()) is None and not native.wanted


def test_builds_that_no_job_has_used_for_a_month_are_pruned(tmp_path):
    old, used, users = (
        tmp_path / name for name in ("2.4-0000000a-0000000a", "2.5-0000000a-0000000a", "notes")
    )
    for folder in (old / "module", used / "partial-1", used / "partial-2", users):
        folder.mkdir(parents=True)
    for folder in (old, used / "partial-1", used, users):
        os.utime(folder, (0, time.time() - 31 * 24 * 3600))
    stored.mark_as_used(str(used / "module"))
    stored.prune(str(used / "module"))
    assert sorted(tmp_path.rglob("*")) == [used, used / "partial-2", users]


def test_a_job_is_long_some_seconds_after_its_group_has_formed(monkeypatch):
    monkeypatch.delenv(long_job.VARIABLE)
    asked_at, now = [], 0
    monkeypatch.setattr(RecorderBuild, "for_rank", lambda *_: asked_at.append(now))
    job = long_job.LongJob(Job(Script("job.py")), print)
    for now in range(60):
        job.update(now, lambda: 100 if now >= 20 else None)  # noqa: B023
    assert asked_at == [20 + long_job.LONG_SECONDS]


def test_a_warm_server_is_replaced_once_the_recorder_is_built(tmp_path):
    def use():
        server = pool.acquire(sys.executable, (), {"TZ": "recorder"}, str(tmp_path))
        pool.wait_until_ready([server], [])
        server.ready = server.ready._replace(lacks=(str(tmp_path / "module"),))
        pool.kill_jobs_and_release([server])
        return server

    first = use()
    (tmp_path / "module").write_text("truncated")
    assert use() is first
    put_module(tmp_path / "module")
    assert use() is not first and first.process.poll() is not None


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=["Ctrl-C", "SIGKILL"])
def test_the_build_ends_with_its_supervisor(machine, tmp_path, number):
    """The launch script chooses the compiler. The rank only pretends to have torch, and so starts at once."""
    machine.install(NEVER_ENDS)
    body = f"""
        import time
        from hangproof.rank.record.native.recipe import Recipe
        from hangproof.rank.state import state
        Recipe(*{list(machine.recipe)!r}).offer()
        state.recorder.define("formed", backends=["gloo"])
        time.sleep(600)
    """
    script, env = write_job(tmp_path, body, ""), {**os.environ, long_job.VARIABLE: "0", "CXX": "none"}
    words = ["env", f"CXX={machine.compiler}", "RANK=0", "WORLD_SIZE=1", sys.executable, script]
    with started("watch", "--", *words, cwd=tmp_path, env=env) as supervisor:
        pids = machine.compilers()
        os.killpg(supervisor.pid, number)
        supervisor.wait()
        wait_until(lambda: machine.files == ["lock"])
    assert not any(map(is_alive, pids))


@pytest.mark.slow
def test_pytest_shows_the_line_although_the_test_passes(pytester, machine, monkeypatch):
    monkeypatch.setenv(long_job.VARIABLE, "0")
    pytester.makepyfile("""
        import glob, os, time, pytest

        @pytest.mark.ranks(1)
        def test_long():
            while not glob.glob(os.environ["HANGPROOF_CACHE"] + "/recorders/*/failed-*"):
                time.sleep(0.02)
    """)
    result = pytester.runpytest_subprocess()
    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines(["hangproof: each collective costs more *: there is no C++ compiler *"])
