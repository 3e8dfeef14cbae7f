import os
import signal

import pytest
from hypothesis import settings

pytest_plugins = ["pytester"]

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=200)
settings.load_profile("seeded")

# The tests hang jobs on purpose. On GitHub, each would be annotated as a failure.
for name in ("GITHUB_ACTIONS", "GITHUB_STEP_SUMMARY"):
    os.environ.pop(name, None)

# No test finds a compiled recorder in the developer's cache, or starts to build one, unless it asks to.
os.environ.setdefault("HANGPROOF_CACHE", os.path.join(os.path.dirname(__file__), ".hangproof", "cache"))
os.environ.setdefault("HANGPROOF_BUILD_AFTER", "inf")

# A shell's `&` makes a command ignore SIGINT, and the processes that the tests interrupt would inherit that.
if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption(
        "--record",
        choices=["runs", "reports"],
        help="store the replay tests' runs and reports again, or only their reports",
    )


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """The catalogue's tests and the examples also run where these markers are unknown. So they get them here."""
    for item in items:
        if tier := tier_of(item):
            item.add_marker(tier)


def tier_of(item):
    if item.path.parent.name == "examples":  # tests/faults has the kills and torn writes that they use
        return "exhaustive"
    if item.path.parent.name != "hangproof_repros":
        return None
    scenario = item.callspec.params["scenario"]
    if scenario.needs_package:  # their imports are slow, and tests/judge replays them
        return "exhaustive"
    if item.path.name == "test_without_hangproof.py":  # tests/test_catalogue_alone.py runs the others warm
        # Dying of a signal, or having other hash seeds, takes a new Python.
        needs_a_new_python = scenario.alone == "aborts" or scenario.culprits is None
        is_the_demo = (item.originalname, scenario.name) == ("test_the_bug_blocks", "log_dir_rank_zero")
        return "slow" if needs_a_new_python or is_the_demo else "exhaustive"
    if "gloo-4ranks" in item.name:  # tests/judge replays all of these
        return "exhaustive"
    return None
