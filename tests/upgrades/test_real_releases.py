"""The commands of docs/upgrades.md, on published releases."""

import json
import shutil
from pathlib import Path

import pytest

from hangproof_repros.catalogue import SCRIPTS
from support import command, report_in

pytestmark = [pytest.mark.releases, pytest.mark.timeout(1800)]


@pytest.fixture
def project(tmp_path):
    shutil.copy(SCRIPTS / "checkpoint_save_rank_zero.py", tmp_path / "train.py")
    return tmp_path


def matrix(folder, releases, *target, status):
    done = command("matrix", "--with", f"pytorch-lightning=={releases}", "--out=out", *target, cwd=folder)
    assert done.returncode == status, done.stdout + done.stderr
    return json.loads((folder / "out/matrix.json").read_text())


def test_two_releases_differ_in_saving_on_rank_zero(project):
    found = matrix(project, "2.0.9,2.1.0", "train.py", status=1)
    assert [(cell["outcome"], cell["changed"]) for cell in found["cells"]] == [
        ("pass", False),
        ("hang", True),
    ]
    for environment in found["environments"]:
        files = Path(environment["python"]).parents[1].rglob("*")
        assert sum(file.lstat().st_size for file in files) < 200e6


def test_bisecting_names_the_release_that_added_the_barrier(project):
    done = command("bisect", "pytorch-lightning", "1.9.5", "2.6.6", "--out=out", "train.py", cwd=project)
    assert done.returncode == 0, done.stdout + done.stderr
    assert report_in(project / "out")["first_changed"] == "2.1.0"


def test_bisecting_names_the_release_that_fixed_the_monitor(project):
    script = SCRIPTS / "monitor_as_reported.py"
    done = command("bisect", "pytorch-lightning", "1.2.1", "1.2.10", "--out=out", script, cwd=project)
    assert done.returncode == 0, done.stdout + done.stderr
    report = report_in(project / "out")
    assert (report["last_unchanged"], report["first_changed"], report["outcome"]) == (
        "1.2.3",
        "1.2.4",
        "pass",
    )


def test_the_sigterm_broadcast_is_seen_to_come_in(project):
    (change,) = matrix(project, "2.5.1,2.5.2", "train.py", "--fixed", status=0)["cells"][1][
        "collective_changes"
    ]
    assert (change["kind"], change["op"], change["often"]) == ("added", "broadcast", "on every batch")
    assert change["function"] == "_broadcast_sigterm_tensor"


def test_the_catalogue_expects_what_an_old_release_does(project):
    cells = matrix(project, "2.0.9", "-k", "checkpoint_save", "-k", "log_dir_rank", status=0)["cells"]
    assert [cell["outcome"] for cell in cells] == ["hang", "pass", "pass", "pass"]


@pytest.mark.parametrize(
    ("release", "name"), [("2.0.9", "monitor_stock_checkpoint"), ("1.2.3", "monitor_as_reported")]
)
def test_an_old_model_checkpoint_is_blamed_and_not_the_training_loop(project, release, name):
    (cell,) = matrix(project, release, SCRIPTS / f"{name}.py", status=1)["cells"]
    assert cell["cause"] == "extra-collective"
    assert cell["summary"].startswith("rank 1 called broadcast") and "in ModelCheckpoint" in cell["summary"]
