import importlib.util
import json
import os
import signal
import sys

import pytest
from packaging.version import Version

from hangproof.cli import main
from hangproof.upgrades import running
from support import command, processes_in, started, wait_until, write_job


def cells_in(folder):
    return {
        (c["scenario"], c["environment"]): c
        for c in json.loads((folder / "matrix.json").read_text())["cells"]
    }


@pytest.mark.slow
def test_a_matrix_shows_what_each_release_does(project):
    asked = ["--with", "toyloop==1.0,1.1,1.2,1.3,2.0,7", "--out", "out", "--save-baseline", "known.json"]
    done = command("matrix", *asked, "train.py", cwd=project)
    assert done.returncode == 1, done.stderr
    cells = list(cells_in(project / "out").values())
    assert [(cell["outcome"], cell["cause"], cell["changed"]) for cell in cells] == [
        ("pass", None, False),
        ("pass", None, False),
        ("unavailable", "cannot-install", False),
        ("unavailable", "cannot-import", False),
        ("hang", "extra-collective", True),
        ("unavailable", "cannot-install", False),
    ]
    assert "no_such_backend" in cells[2]["summary"] and "no module named ancient" in cells[3]["summary"]
    (change,) = cells[1]["collective_changes"]
    assert change["summary"] == "adds a broadcast 4 times, from toyloop/loop.py:8 in fit"
    markdown = (project / "out/matrix.md").read_text()
    assert (
        r"| train.py | pass | pass | cannot install | cannot import | hang (extra-collective) \* |"
        in markdown
    )
    for text in (done.stdout, markdown):
        assert change["summary"] in text and "dist.broadcast(torch.zeros(1), src=0)" in text
        assert "HANG (certain)" in text
    saved = json.loads((project / "known.json").read_text())["environments"]
    assert [(entry["versions"]["toyloop"], entry["results"]) for entry in saved] == [
        ("1.0", {"train.py": "pass"}),
        ("1.1", {"train.py": "pass"}),
        ("2.0", {"train.py": "hang (extra-collective)"}),
    ]
    assert importlib.util.find_spec("toyloop") is None
    assert processes_in(project) == []


def test_each_test_of_a_suite_has_a_row_and_only_a_regression_fails(project, capsys):
    (project / "test_it.py").write_text(
        "import pytest, toyloop\n"
        "def test_old(): assert toyloop.__version__ == '1.0'\n"
        "def test_known(): assert False\n"
        "def test_skipped(): pytest.skip('no GPU')\n"
    )
    # The environment may have none of hangproof's dependencies.
    (project / "lacking.py").write_text(
        "import sys\nsys.modules.update(dict.fromkeys(['torch', 'psutil', 'msgspec', 'jsonyx', 'hypothesis']))"
    )
    own_pytest = os.path.join(os.path.dirname(sys.executable), "pytest")  # must not bypass the environment
    assert main(["matrix", "--with=toyloop==1.0", "--save-baseline=b.json", "--", own_pytest]) == 1
    against = ["matrix", "--baseline=b.json"]
    assert main([*against, "--with=toyloop==1.0", "--", "python", "-m", "pytest", "-p", "lacking"]) == 0
    assert len(cells_in(project / ".hangproof")) == 3
    assert main([*against, "--with=toyloop==2.0", "--", "pytest", "-p", "xdist", "-n1"]) == 1
    assert "1 regression against the baseline" in capsys.readouterr().out
    assert {
        row: (c["outcome"], c["regression"]) for (row, _), c in cells_in(project / ".hangproof").items()
    } == {
        "test_it.py::test_old": ("fail", True),
        "test_it.py::test_known": ("fail", False),
        "test_it.py::test_skipped": ("skipped", False),
    }


def test_selecting_no_test_is_no_answer(project, capsys):
    assert main(["matrix", "--with=toyloop==1.0", "--", "pytest", "-m", "multigpu"]) == 2
    assert "pytest selected no test" in capsys.readouterr().out


def test_a_command_that_leaves_the_environment_is_no_pass(project, capsys):
    (project / "test_it.py").write_text("def test_nothing(): assert True\n")
    assert main(["matrix", "--with=toyloop==1.0", "--", "sh", "-c", f"{sys.executable} -m pytest"]) == 2
    printed = capsys.readouterr().out
    assert "other environment" in printed and sys.prefix in printed


@pytest.mark.parametrize(
    ("target", "cause", "reason"),
    [
        ("job.py", "cannot-import", "libtorch is missing"),
        ("-m absent", "cannot-run", "no such module: absent"),
    ],
)
def test_a_job_that_cannot_start_is_no_answer(project, monkeypatch, target, cause, reason):
    write_job(project, "")
    (project / "broken").mkdir()
    (project / "broken/torch.py").write_text("raise ImportError('libtorch is missing')")
    monkeypatch.setenv("PYTHONPATH", "broken")
    assert main(["matrix", "--start=fork", *target.split()]) == 2
    (cell,) = cells_in(project / ".hangproof").values()
    assert (cell["outcome"], cell["cause"]) == ("unavailable", cause) and reason in cell["summary"]


@pytest.mark.slow
def test_a_python_that_is_too_old_to_fork_from_is_watched(project, monkeypatch, capsys):
    monkeypatch.setattr(running, "_OLDEST_FORK_SERVER", Version("4"))
    write_job(project, "if rank == 0:\n    dist.barrier()\ndist.all_reduce(x)\n")
    (project / "broken").write_text("#!/bin/sh\necho 'libpython is missing' >&2; exit 127\n")
    (project / "broken").chmod(0o755)
    assert main(["matrix", "--python", "broken", "job.py"]) == 1
    own, other = cells_in(project / ".hangproof").values()
    assert (own["outcome"], own["culprit_ranks"]) == ("hang", [0])
    assert other["outcome"] == "unavailable" and "libpython is missing" in capsys.readouterr().out


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_nothing_outlives_a_matrix(project, number):
    write_job(
        project, "open(f'up-{os.environ[\"RANK\"]}', 'w')\ntime.sleep(600)\n", prelude="import os, time\n"
    )
    with started("matrix", "job.py", cwd=project) as matrix:
        wait_until(lambda: len(list(project.glob("up-*"))) == 2)
        matrix.send_signal(number)
        assert matrix.wait() == (-number if number == signal.SIGKILL else 128 + number)
    wait_until(lambda: not processes_in(project))


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("--with toyloop train.py", "name a package and its releases"),
        ("--with toyloop>=1 train.py", "name a package and its releases"),
        ("--with toyloop==1.0,two train.py", "'two' is not a release"),
        ("--with ../x==1 train.py", "is not a package's name"),
        ("--with toyloop==1.0 absent.py", "no such script: absent.py"),
        ("--python absent train.py", "no Python at absent"),
        ("--baseline absent.json train.py", "cannot read the baseline absent.json: no such file"),
        ("--save-baseline train.py train.py", "the baseline train.py is damaged at line 1"),
        ("--out train.py train.py", "is not a writable folder"),
        ("--out . train.py", "matrix.md is not hangproof's"),
        ("--with toyloop==1.0 --pins train.py train.py", "cannot use the pins file train.py"),
        ("-n 0 -- true", "the number of ranks"),
        ("-k nonsense", "no scenario matches"),
        ("-k log_dir train.py", "-k selects from the catalogue"),
        ("--", "name a command"),
    ],
)
def test_bad_input_is_refused_before_anything_is_built(project, empty_cache, capsys, args, message):
    (project / "matrix.md").write_text("my notes")
    before = {path: path.read_bytes() for path in project.iterdir()}
    assert main(["matrix", *args.split()]) == 2
    assert message in capsys.readouterr().err
    assert {path: path.read_bytes() for path in project.iterdir()} == before
    assert not os.listdir(empty_cache)
