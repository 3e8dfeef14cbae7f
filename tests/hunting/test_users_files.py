"""No trial changes the user's files or sees another trial's, whatever writes them."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from hangproof.hunting import scratch_copy
from hangproof.hunting.trials import trials_of
from hangproof.model.job import Command, Job, Limits, Script
from hangproof.rank.sandbox import mounts
from support import HANGPROOF, ONE_NODE, assert_names_the_marked_line, by_torchrun, write_job

needs_namespaces = pytest.mark.skipif(
    not shutil.which("unshare")
    or subprocess.run(["unshare", "-Urm", "true"], capture_output=True).returncode != 0,
    reason="this machine allows no mount namespace",
)
ORDINARY_USER = "setpriv --bounding-set -sys_admin --inh-caps -sys_admin"
both_ways = pytest.mark.parametrize("way", [pytest.param("namespace", marks=needs_namespaces), "copy"])

# Each writer first finds the user's file, and then its own.
WRITERS = """
import pathlib, shutil, sqlite3, subprocess, tarfile, tempfile
import safetensors, safetensors.torch

def by_python(folder):
    assert not (folder / "logs").exists() and os.listdir(folder / "old") == ["epoch"]
    assert {(folder / name).read_text() for name in ("notes", "best.pt", "model.ts", "w.st", "a.tar")} == {"precious"}
    (folder / "logs/run").mkdir(parents=True)
    (folder / "old").rename(folder / "older")
    shutil.rmtree(folder / "older")
    with tempfile.NamedTemporaryFile("w", delete=False) as partial:
        partial.write("new")
    os.replace(partial.name, folder / "notes")
    tarfile.open(folder / "a.tar", "w").close()
    torch.save(x, folder / "best.pt")
    torch.jit.save(torch.jit.script(nn.Linear(1, 1)), str(folder / "model.ts"))
    safetensors.torch.save_file({"x": x}, str(folder / "w.st"))
    assert (folder / "notes").read_text() == "new" and not (folder / "old").exists()
    assert torch.load(folder / "best.pt", mmap=True).sum() == 4
    assert torch.jit.load(str(folder / "model.ts")).weight.shape == (1, 1)
    assert safetensors.safe_open(str(folder / "w.st"), "pt").keys() == ["x"]

def natively(folder):
    sqlite3.connect(folder / "runs.db").execute("create table runs (loss)")
    subprocess.run("grep -q precious shell && echo new > shell && rm gone", shell=True, cwd=folder, check=True)
    assert (folder / "shell").read_text() == "new\\n"
"""


def users_folder(folder):
    (folder / "old").mkdir(parents=True)
    for name in ("notes", "best.pt", "model.ts", "w.st", "a.tar", "shell", "gone", "old/epoch"):
        (folder / name).write_text("precious")
    return folder


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture
def two_trials(tmp_path, monkeypatch):
    """Run a job in `tmp_path/work` twice, and return the warnings."""

    def run(target, way, nproc=2):
        monkeypatch.setenv("HANGPROOF_NAMESPACE", "1" if way == "namespace" else "0")
        before = contents(tmp_path)
        with trials_of(Job(target, nproc, cwd=tmp_path / "work"), seed=1) as trials:
            for _ in range(2):
                verdict = trials.run([], Limits(120)).verdict
                assert verdict.outcome == "pass", verdict.report
        assert contents(tmp_path) == before
        return trials.warnings

    return run


@pytest.mark.slow
@both_ways
def test_every_writer(tmp_path, two_trials, way):
    work, beside = users_folder(tmp_path / "work"), users_folder(tmp_path / "beside")
    users_folder(work / "given"), users_folder(work / "next_to_script")
    body = """
if rank == 0:
    folders = [pathlib.Path(), pathlib.Path(sys.argv[1]), pathlib.Path(__file__).parent / "next_to_script"]
    for folder in [*folders, pathlib.Path("../beside")]:
        by_python(folder)
    for folder in folders + list(map(pathlib.Path, sys.argv[2:])):
        natively(folder)
dist.barrier()
"""
    args = (work / "given", beside) if way == "namespace" else (work / "given",)
    warnings = two_trials(Script(str(write_job(work, WRITERS + body)), tuple(map(str, args))), way)
    assert ["outside that copy" in warning for warning in warnings] == [True] * (way == "copy")


@pytest.mark.slow
@needs_namespaces
def test_a_process_that_a_daemon_starts_is_outside_the_namespace_and_is_warned_of(
    tmp_path, two_trials, warm_python
):
    work = users_folder(tmp_path / "work")
    write_job(work, WRITERS + "if rank == 0:\n    by_python(pathlib.Path())\ndist.barrier()\n")
    (warning,) = two_trials(Command((*by_torchrun(warm_python, *ONE_NODE), "job.py")), "namespace", None)
    assert "through a daemon" in warning


@pytest.mark.slow
def test_a_report_from_a_copy_names_the_users_own_file(tmp_path, monkeypatch):
    monkeypatch.setenv("HANGPROOF_NAMESPACE", "0")
    script = write_job(tmp_path, "if rank == 0:\n    dist.barrier()  # here\ndist.all_reduce(x)\n")
    with trials_of(Job(Script(str(script)), cwd=tmp_path), seed=1) as trials:
        verdict = trials.run([], Limits(120), home=tmp_path).verdict
    assert_names_the_marked_line(verdict, script)
    assert verdict.sites[0].file == str(script)
    assert "hangproof-copy" not in Path(verdict.run_dir, "run.json").read_text()


@pytest.mark.slow
@needs_namespaces
@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to give a folder away")
def test_a_folder_of_a_shared_group_moves_an_ordinary_users_hunt_to_a_copy(tmp_path):
    shared = users_folder(tmp_path / "shared")
    os.chown(shared, -1, 12345)
    write_job(tmp_path, "torch.save(x, f'shared/{rank}.pt')\ndist.barrier()\n")
    before, argv = contents(shared), [*ORDINARY_USER.split(), *HANGPROOF, "hunt", "--budget", "1", "job.py"]
    done = subprocess.run(argv, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, contents(shared)) == (0, before), done.stderr
    assert "other users or groups" in done.stderr


def test_what_is_too_large_to_copy_is_named_and_a_trial_is_undone(tmp_path, monkeypatch):
    monkeypatch.setattr(scratch_copy, "_MOST_BYTES", 100)
    work = users_folder(tmp_path / "work")
    (work / "data").write_text("x" * 200)
    (work / "latest").symlink_to(work / "best.pt")
    (tmp_path / "scratch").mkdir()
    copy = scratch_copy.ScratchCopy(work, tmp_path / "scratch")
    folder = copy.moved(Job(Script("job.py"), cwd=work)).cwd
    copy.restore()
    theirs, ours = contents(work), contents(folder)
    subprocess.run(
        "echo PRECIOU > latest; rm -r old; touch old new; chmod 0 notes", shell=True, cwd=folder, check=True
    )
    copy.restore()
    assert (contents(work), contents(folder), copy.too_large) == (theirs, ours, [work / "data"])


@needs_namespaces
@pytest.mark.parametrize("user", ["root", "anyone"])
def test_a_folder_with_a_mount_in_it_is_covered(user):
    """Only root may put an overlay on it, so for anyone else it is rebuilt."""
    enter = "from mounts import join; import os, sys; join($!); os.chdir(sys.argv[1]); sys.exit(os.system(sys.argv[2]))"
    write = "for f in small sub/file data/file; do echo new > $f && grep -q new $f || exit 1; done; "
    write += "! echo 1 > large" if user == "anyone" else "echo 1 > large"
    script = f"""
        set -e; cd work; mount -t tmpfs none data; echo old | tee small sub/file data/file; truncate -s 20M large
        mkfifo ../in ../out
        $DROP {sys.executable} -I -S {mounts.__file__} $1/layers $1/work $1/mark /dev /proc /sys <../in >../out &
        exec 3>../in; read -r uncovered <../out; echo "$uncovered"
        {sys.executable} -S -c "{enter}" $1/work '{write}' || echo failed
        cat small sub/file data/file; wc -c <large
    """
    drop = ORDINARY_USER if user == "anyone" else ""
    if user == "root" and os.geteuid():
        pytest.skip("needs root")
    with tempfile.TemporaryDirectory() as folder:
        for name in ("work/data", "work/sub", "layers"):
            Path(folder, name).mkdir(parents=True)
        ran = subprocess.run(
            ["unshare", "-m" if os.geteuid() == 0 else "-Urm", "sh", "-c", script, "sh", folder],
            cwd=folder,
            env={**os.environ, "DROP": drop, "PYTHONPATH": os.path.dirname(mounts.__file__)},
            capture_output=True,
            text=True,
        )
    assert ran.stdout.split() == ["old", "[]", "old", "old", "old", str(20 << 20)], ran.stderr
