"""The catalogue's expectations follow the release that is installed."""

from types import SimpleNamespace

import pytest

from hangproof_repros import catalogue, test_without_hangproof
from hangproof_repros.test_catalogue import assert_as_expected
from support import ONE_NODE, by_torchrun

(SAVE,) = catalogue.select("checkpoint_save_rank_zero")
PASSED = SimpleNamespace(outcome="pass", cause=None, world_size=2, culprit_ranks=[], sites=[], report="")


@pytest.fixture
def on_release(monkeypatch):
    def pretend(release):
        versions = {"torch": "2.13.0", "pytorch-lightning": release}
        monkeypatch.setattr(catalogue, "installed_versions", lambda: versions)

    return pretend


@pytest.mark.parametrize(
    ("release", "harmless", "change", "unmet"),
    [
        ("2.0.9", True, None, None),
        ("2.1.0", False, None, "expected hang (extra-collective)"),
        ("2.1.3", False, None, "expected hang (extra-collective)"),  # between two releases that hang
        ("2.6.6", False, None, "expected hang (extra-collective)"),
        ("9.0", False, "it passes on pytorch-lightning 9.0; on 2.6.6 it gave hang (extra-collective)", None),
    ],
)
def test_a_bug_that_passes_is_fixed_upstream_only_on_a_newer_release(
    on_release, release, harmless, change, unmet
):
    on_release(release)
    assert (
        SAVE.is_harmless_here(),
        SAVE.fixed_upstream("pass", False),
        SAVE.unmet_expectation(PASSED, False),
    ) == (
        harmless,
        change,
        unmet,
    )


def test_a_fix_that_hangs_is_never_expected(on_release):
    on_release("9.0")
    assert (
        SAVE.unmet_expectation(SimpleNamespace(**{**vars(PASSED), "outcome": "hang"}), True)
        == "expected a pass"
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "script", "result"),
    [
        ("send_before_recv", "print('the bug has gone')", pytest.xfail.Exception),
        ("send_before_recv", "import threading; threading.Event().wait()", AssertionError),
        ("swapped_reductions", None, AssertionError),
    ],
    ids=["ends", "still blocks", "still has wrong numbers"],
)
def test_a_bug_that_passes_is_an_xfail_only_if_torchrun_agrees(
    warm_python, monkeypatch, tmp_path, name, script, result
):
    monkeypatch.setattr(catalogue, "installed_versions", lambda: {"torch": "9.0"})
    monkeypatch.setattr(test_without_hangproof, "TORCHRUN", by_torchrun(warm_python, *ONE_NODE))
    if script:
        monkeypatch.setattr(catalogue, "SCRIPTS", tmp_path)
        (tmp_path / f"{name}.py").write_text(script)
    with pytest.raises(BaseException, match=r"it passes on torch 9\.0") as raised:
        assert_as_expected(*catalogue.select(name), PASSED, False, tmp_path)
    assert raised.type is result


def test_every_scenario_has_been_run_on_some_release():
    versions = {"torch": "2.13.0", "pytorch-lightning": "2.6.6"}
    in_the_matrix = [scenario for scenario in catalogue.ALL if not scenario.needs_package]
    assert [scenario.name for scenario in in_the_matrix if scenario.known(False, versions) is None] == []
