import os
import signal

import pytest
from hypothesis import settings

from hangproof_repros.catalogue import REPORTS

pytest_plugins = ["pytester"]

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=200)
settings.load_profile("seeded")

# The tests hang jobs on purpose. On GitHub, each would be annotated as a failure.
for name in ("GITHUB_ACTIONS", "GITHUB_STEP_SUMMARY"):
    os.environ.pop(name, None)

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
    """The catalogue's tests are installed, and run where this marker is unknown. So they get it here."""
    for item in items:
        if item.path.name == "test_without_hangproof.py" and not is_a_reported_hang(item):
            item.add_marker("exhaustive")


def is_a_reported_hang(item):
    return item.originalname == "test_the_bug_blocks" and item.callspec.params["scenario"] in REPORTS
