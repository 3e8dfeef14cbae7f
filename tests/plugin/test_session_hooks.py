"""The session's hooks, and plugins' services, stay in pytest's own process."""

from support import free_port

CONFTEST = """
import hangproof, pytest

pytest_plugins = ["serving", "timing", "with_fixture"]

def note(what):
    with open("calls", "a") as file:
        print(what, "in a rank" if hangproof.in_rank() else "in pytest", file=file)

def pytest_configure(config):
    config.answer = 42
    config.add_cleanup(lambda: note("cleanup"))
    note("configure")

def pytest_sessionstart(): note("start")
def pytest_collection_finish(): note("collected")
def pytest_sessionfinish(): note("finish")
def pytest_unconfigure(): note("unconfigure")
"""
SERVING = """
import socket, threading

def pytest_addoption(parser):
    parser.addoption("--serve")

def pytest_configure(config):
    config.addinivalue_line("markers", "served: ")
    config.listener, stop = socket.create_server(("127.0.0.1", int(config.option.serve))), threading.Event()
    config.add_cleanup(config.listener.close)
    config.add_cleanup(stop.set)
    threading.Thread(target=stop.wait, name="server").start()

def pytest_runtest_setup(item):
    assert item.config.listener
"""
TIMING = """
def pytest_sessionstart(session):
    session.config.reports = []

def pytest_runtest_makereport(item, call):
    item.config.reports.append(call)
"""
WITH_FIXTURE = """
import socket, pytest

def pytest_configure(config):
    with socket.create_server(("127.0.0.1", 0)) as free:
        config.port = free.getsockname()[1]

@pytest.fixture
def port(pytestconfig):
    return pytestconfig.port
"""
TESTS = """
import threading

@pytest.mark.served
@pytest.mark.ranks(2)
def test_ranks(pytestconfig, port):
    assert pytestconfig.answer == 42 and port
    assert "server" not in [thread.name for thread in threading.enumerate()]

@pytest.mark.watched(expect="inconclusive")
def test_watched(): ...
"""


def test_a_rank_only_configures(project):
    pytester = project(TESTS)
    pytester.makepyfile(conftest=CONFTEST, serving=SERVING, timing=TIMING, with_fixture=WITH_FIXTURE)
    pytester.syspathinsert()
    pytester.runpytest(f"--serve={free_port()}", "--strict-markers").assert_outcomes(passed=2)
    assert (pytester.path / "calls").read_text().splitlines() == [
        *(f"{hook} in pytest" for hook in ("configure", "start", "collected")),
        *["configure in a rank"] * 3,
        *(f"{hook} in pytest" for hook in ("finish", "unconfigure", "cleanup")),
    ]
