"""The catalogue's expectations follow the release that is installed."""

from types import SimpleNamespace

import pytest

from hangproof_repros import catalogue

(SAVE,) = catalogue.select("checkpoint_save_rank_zero")
PASSED = SimpleNamespace(outcome="pass", cause=None, world_size=2, culprit_ranks=[], sites=[])


@pytest.fixture
def on_release(monkeypatch):
    def pretend(release):
        versions = {"torch": "2.13.0", "pytorch-lightning": release}
        monkeypatch.setattr(catalogue, "installed_versions", lambda: versions)

    return pretend


@pytest.mark.parametrize(
    ("release", "harmless", "news", "surprise"),
    [
        ("2.0.9", True, None, None),
        ("2.1.0", False, None, "expected hang (extra-collective)"),
        ("2.1.3", False, None, "expected hang (extra-collective)"),  # between two releases that hang
        ("2.6.6", False, None, "expected hang (extra-collective)"),
        ("9.0", False, "it passes on pytorch-lightning 9.0; on 2.6.6 it gave hang (extra-collective)", None),
    ],
)
def test_a_bug_that_passes_is_news_only_on_a_newer_release(on_release, release, harmless, news, surprise):
    on_release(release)
    assert (SAVE.is_harmless_here(), SAVE.news("pass", False), SAVE.surprise(PASSED, False)) == (
        harmless,
        news,
        surprise,
    )


def test_a_fix_that_hangs_is_never_news(on_release):
    on_release("9.0")
    assert SAVE.surprise(SimpleNamespace(**{**vars(PASSED), "outcome": "hang"}), True) == "expected a pass"


def test_every_scenario_has_been_run_on_some_release():
    versions = {"torch": "2.13.0", "pytorch-lightning": "2.6.6"}
    assert [scenario.name for scenario in catalogue.ALL if scenario.known(False, versions) is None] == []
