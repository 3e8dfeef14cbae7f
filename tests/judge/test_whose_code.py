"""Whose code a file is, and which version of it is shown."""

import json
from pathlib import Path

import pytest

from hangproof.model import ownership
from support import write_job

SAVES = "import torch.distributed as dist\ndef save():\n    print('saving')\n    dist.barrier()\n"
CALLS_IT = "import toolkit\nif rank == 0:\n    toolkit.save()\ndist.all_reduce(x)\n"


def install(folder, origin=None):
    (folder / "toolkit").mkdir(parents=True)
    (folder / "toolkit/__init__.py").write_text(SAVES)
    (folder / "toolkit-1.dist-info").mkdir()
    (folder / "toolkit-1.dist-info/RECORD").write_text("toolkit/__init__.py,,\n")
    if origin:
        (folder / "toolkit-1.dist-info/direct_url.json").write_text(json.dumps(origin))
    return str(folder / "toolkit/__init__.py")


@pytest.mark.parametrize(
    ("folder", "origin", "library"),
    [
        ("site-packages", None, "toolkit"),
        ("target", None, "toolkit"),
        ("site-packages", {"url": "file:///", "dir_info": {}}, ""),
        ("site-packages", {"url": "file:///where/conda/built/it", "dir_info": {}}, "toolkit"),
        ("site-packages", {"url": "https://example.org/toolkit.git", "vcs_info": {}}, "toolkit"),
    ],
)
def test_it_follows_from_where_a_package_is_installed(tmp_path, folder, origin, library):
    assert ownership.library_of(install(tmp_path / folder, origin)) == library


@pytest.mark.parametrize(
    ("env", "file"), [({}, "job.py"), ({ownership.OWN_CODE: "other, toolkit"}, "__init__.py")]
)
def test_the_user_can_claim_an_installed_package(run_job, tmp_path, env, file):
    install(tmp_path / "site-packages")
    verdict = run_job(f"sys.path.append(os.path.abspath('site-packages'))\n{CALLS_IT}", env=env)
    assert Path(verdict.sites[0].file).name == file, verdict.report


def test_a_note_names_the_installed_package_in_which_the_ranks_parted(run_job, tmp_path):
    train = "def train():\n    if dist.get_rank():\n        save()\n    dist.all_gather_object([0, 0], 1)\n"
    Path(install(tmp_path / "site-packages")).write_text(SAVES + train)
    verdict = run_job("sys.path.append(os.path.abspath('site-packages'))\nimport toolkit\ntoolkit.train()\n")
    assert verdict.notes[0].endswith("set HANGPROOF_OWN_CODE=toolkit"), verdict.report


def test_the_user_can_disown_a_folder(tmp_path, monkeypatch):
    monkeypatch.setenv(ownership.LIBRARY_CODE, str(tmp_path / "vendor"))
    files = [str(tmp_path / name) for name in ("vendor/comm.py", "vendored_by_me/comm.py")]
    assert list(map(ownership.library_of, files)) == ["vendor", ""]


def test_a_file_that_is_edited_while_the_job_runs_is_said_to_be(run_job):
    verdict = run_job("""
        dist.barrier()
        if rank == 0:
            open(__file__, "a").write("# a new line")
            dist.barrier()
        dist.all_reduce(x)
    """)
    assert verdict.notes[0].startswith("job.py was edited after the job started"), verdict.report


CELL = """\
token = "hunter-two"
import os, torch, torch.distributed as dist
def connect(rank):
    dist.init_process_group("gloo", init_method="file://" + os.path.abspath("store"), rank=rank, world_size=2)
def train(rank):
    connect(rank)
    print("connected")
    print("training")
    if rank == 0:
        dist.barrier()
    dist.all_reduce(torch.ones(1))
"""
SESSION = """
import linecache, multiprocessing, sys, types
sys.modules["IPython"] = types.ModuleType("IPython")
name, cell = "<ipython-input-2-1a2b>", open("cell").read()
linecache.cache[name] = (len(cell), None, cell.splitlines(True), name)  # as IPython keeps a cell
exec(compile(cell, name, "exec"))
ranks = [multiprocessing.get_context("fork").Process(target=train, args=(rank,)) for rank in range(2)]
[rank.start() for rank in ranks], [rank.join() for rank in ranks]
open("survived", "w")
"""


def test_a_notebooks_cell_is_shown_and_its_session_lives(watch, warm_python, tmp_path):
    (tmp_path / "cell").write_text(CELL)
    verdict = watch([*warm_python, write_job(tmp_path, SESSION, prelude="")])
    assert (verdict.culprit_ranks, verdict.sites[0].file) == ([0], "<ipython-input-2-1a2b>"), verdict.report
    assert "| if rank == 0:" in verdict.report and (tmp_path / "survived").exists()
    assert not [file for file in Path(verdict.run_dir).rglob("*.*") if b"hunter-two" in file.read_bytes()]
