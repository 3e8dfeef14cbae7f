import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from hangproof.model.errors import UsageError
from hangproof.upgrades import choices, pins
from hangproof.upgrades.building import Builder
from hangproof.upgrades.environments import Unavailable
from support import processes_in, started, wait_until


def build(package, version, *pin_files, said=None):
    return Builder(sys.executable, pin_files, [].append if said is None else said.append).build(
        {package: version}
    )


def test_an_environment_holds_only_what_differs_and_is_built_once(project, empty_cache):
    said = []
    built = build("toyloop", "1.0", said=said)
    assert [name for name, folder in built.locations.items() if folder.startswith(built.prefix)] == [
        "toyloop"
    ]
    assert build("toyloop", "1.0", said=said) == built and len(said) == 1
    (project / "test_it.py").write_text("import toyloop\ndef test_it(): assert toyloop.__version__ == '1.0'")
    subprocess.run(["pytest", "-q"], env=os.environ | built.variables(), check=True)

    shutil.rmtree(next(Path(built.locations["toyloop"]).glob("toyloop-*")))  # as a cleaner of old files would
    assert build("toyloop", "1.0", said=said) == built and len(said) == 2


def test_users_add_pins_of_their_own(project):
    with pytest.raises(Unavailable) as raised:
        build("needy", "1.0")
    assert "No module named 'forgotten'" in raised.value.result.summary
    text = '[[pin]]\r\npackage = "Needy"\r\nversions = "<2"\r\ninstall = ["forgotten<{version}"]\r\n'
    (project / "pins.toml").write_text(text, encoding="utf-16")
    assert build("needy", "1.0", project / "pins.toml").installed["forgotten"] == "0.5"


def test_a_release_that_rules_out_this_torch_is_not_run_on_it(project):
    with pytest.raises(Unavailable) as raised:
        build("needy", "2.0")
    assert raised.value.result.cause == "cannot-install" and "needs torch<1" in raised.value.result.summary


@pytest.mark.slow
def test_a_killed_build_is_redone_by_a_matrix_that_waited_for_it(project, empty_cache, monkeypatch):
    gate, entered = project / "gate", project / "entered"
    monkeypatch.setenv("GATE", str(gate))
    monkeypatch.setenv("ENTERED", str(entered))
    gate.touch()
    (project / "test_it.py").write_text("def test_it():\n    import gated")
    args = ("matrix", "--with", "gated==1.0", "--", "pytest")
    with started(*args, cwd=project, log="first") as first:
        wait_until(entered.exists)
        with started(*args, cwd=project, log="second") as second:
            wait_until(lambda: "waiting for another" in (project / "second").read_text())
            assert entered.read_text() == "x"
            first.send_signal(signal.SIGKILL)
            first.wait()
            gate.unlink()
            assert second.wait() == 0
    assert "building gated 1.0" in (project / "second").read_text()
    assert processes_in(project) == []


def test_pins_follow_the_release_the_python_and_what_was_asked_for():
    def plan(python="3.11.7", installed=(), **wanted):
        return pins.plan({k.replace("_", "-"): v for k, v in wanted.items()}, pins.load(), python, installed)

    assert plan(pytorch_lightning="2.5.2") == (["pytorch-lightning==2.5.2"], [])
    assert "lightning==2.5.2" in plan(installed=["lightning"], pytorch_lightning="2.5.2").requirements
    assert plan(pytorch_lightning="2.0.9", setuptools="70").requirements == [
        "pytorch-lightning==2.0.9",
        "setuptools==70",
    ]
    assert plan(pytorch_lightning="1.2.3").bare == ["pytorch-lightning==1.2.3"]
    old = plan("3.8.18", pytorch_lightning="1.3.8").requirements
    assert {"numpy==1.19.5", "tqdm==4.64.1", "torchmetrics==0.3.2"} <= set(old) and "tqdm" not in old


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[[pin]]\npackage = "a"\nverions = "<2"', "pin 1: unknown key 'verions': did you mean 'versions'"),
        ('[[pin]]\npackage = "a"\n[[pin]]\npackage = "b"\nversions = "2"', "pin 2: Invalid specifier"),
        ('[[pin]]\npackage = "a"\ninstall = "b"', "pin 1: Expected `array`, got `str` .*install"),
        ('[[pin]]\npackage = "a"\ninstall = ["--index-url x"]', "pin 1"),
        ("[[pin]]\ninstall = []", "names no package"),
        ("[pin]", r"only \[\[pin\]\] tables"),
        ("\n[[pin]", "line 2|end of document"),
    ],
)
def test_a_wrong_pin_is_named(tmp_path, text, message):
    (tmp_path / "pins.toml").write_text(text)
    with pytest.raises(UsageError, match=message):
        pins.load([tmp_path / "pins.toml"])


def test_packages_multiply_and_releases_add_up():
    assert choices.combinations(["A_b==1, 2,", "c == v3.0", "a-b==2,4"]) == [
        {"a-b": v, "c": "3.0"} for v in "124"
    ]
    with pytest.raises(UsageError, match="multiply to 125"):
        choices.combinations([f"{name}==1,2,3,4,5" for name in "abc"])
