"""What the fork servers import for a test, and what they leave to its ranks."""

import pytest

# Each module notes the process that imported it, without `os.getpid`, which would keep it out of the servers.
NOTE = "import os\nIMPORTED_BY = int(os.readlink('/proc/self'))\n"
THREAD = (
    "import threading\nWORKER = threading.Thread(target=threading.Event().wait, daemon=True)\nWORKER.start()"
)
PRELOADED = {
    "plain": "import torch.distributed as dist\ndef sync(rank):\n    if rank == 0:\n        dist.barrier()",
    "reads_rank": "RANK = os.environ.get('RANK')",
    "sets_variable": "os.environ['SET_AT_IMPORT'] = os.environ.get('RANK', '')",
    "asks": "import hangproof\nIN_RANK = hangproof.in_rank()",
    "tries": "try:\n    import not_installed\nexcept ImportError:\n    pass",
    "joins_its_thread": "import threading\n(t := threading.Thread(target=int)).start()\nt.join()",
    "logs": "import logging, tempfile\nlogging.getLogger('own').error(tempfile.gettempdir())",
    "below_a_thread": "",
    "package/__init__": "",
    "package/quiet": "",
}
LEFT_TO_RANKS = {
    "starts_thread": f"import below_a_thread\n{THREAD}",
    "imports_that": "import starts_thread",
    "imports_it_by_name": "import importlib\nimportlib.import_module('starts_thread')",
    "thread_on_rank_1": f"if os.environ.get('RANK') == '1':\n    exec({THREAD!r})",
    "package/loud": THREAD,
    "package/sibling": "from . import loud",
    "reads_size": "SIZE = os.environ.get('WORLD_SIZE')",
    "reads_port": "PORT = os.getenv('MASTER_PORT')",
    "copies_variables": "ENV = dict(os.environ)",
    "reads_the_tests_variable": "VALUE = os.environ['FROM_THE_TEST']",
    "keeps_pid": "PID = os.getpid()",
    "makes_folder": "import tempfile\nFOLDER = tempfile.mkdtemp(dir='.')",
    "keeps_file": "FILE = open(__file__)",
    "draws": "import torch\nDATA = torch.rand(2)",
    "seeds": "import random\nrandom.seed(3)",
    "uses_a_mock": "import mocked",
    "rewritten": "",
    "excluded": "",
    "imports_excluded": "import excluded",
}


def names(files):
    return [name.removesuffix("/__init__").replace("/", ".") for name in files]


TESTS = f"""
import importlib, os, random, sys, types, pytest, torch, torch.distributed as dist

os.environ["FROM_THE_TEST"] = os.environ.get("MASTER_PORT", "")
sys.modules["mocked"] = types.ModuleType("mocked")
pytest.register_assert_rewrite("rewritten")
m = {{name: importlib.import_module(name) for name in {names([*PRELOADED, *LEFT_TO_RANKS])}}}

def imported_here():
    return {{name for name in m if m[name].IMPORTED_BY == os.getpid()}}

@pytest.mark.ranks([2, 3])
@pytest.mark.parametrize("turn", range(2))
def test_as_in_a_fresh_process(dist_env, turn):
    assert m["reads_rank"].RANK == os.environ["SET_AT_IMPORT"] == str(dist_env.rank)
    assert m["reads_size"].SIZE == str(dist_env.world_size)
    port = os.environ["MASTER_PORT"]
    assert m["reads_port"].PORT == m["copies_variables"].ENV["MASTER_PORT"] == port
    assert m["reads_the_tests_variable"].VALUE == port
    assert m["starts_thread"].WORKER.is_alive() and m["keeps_pid"].PID == os.getpid() and m["asks"].IN_RANK
    assert random.random() == random.Random(3).random()

@pytest.mark.ranks(2)
def test_who_imported():
    assert imported_here() == set({names(LEFT_TO_RANKS)})
    assert sys.modules["added"].IMPORTED_BY == os.getppid()

@pytest.mark.ranks(2, start="spawn")
def test_spawned():
    assert imported_here() == set(m) and "added" not in sys.modules

@pytest.mark.ranks(2)
def test_hang(dist_env):
    m["plain"].sync(dist_env.rank)
    dist.all_reduce(torch.ones(1))
"""


def write(pytester, modules, tests, option):
    pytester.makepyfile(test_job=tests, **{name: NOTE + text for name, text in modules.items()})
    pytester.makeini(f"[pytest]\nhangproof_preload = {option}")


@pytest.mark.slow
def test_a_module_is_preloaded_only_if_no_rank_could_tell(pytester):
    write(pytester, {**PRELOADED, **LEFT_TO_RANKS, "added": ""}, TESTS, "added, -excluded")
    result = pytester.runpytest_subprocess("--durations=1")
    result.assert_outcomes(passed=6, failed=1)
    # The preloaded module has its probes.
    result.stdout.fnmatch_lines(["*_ test_hang _*", "  plain.py:5 in sync: true on rank 0, false on rank 1"])
    result.stdout.fnmatch_lines_random(["starts_thread: starts a thread", "reads_size: reads WORLD_SIZE"])
    result.stdout.no_fnmatch_line("imports_that: *")


AFTER_A_PATCH = """
import os, pytest, torch, settings

settings.DEBUG = True
torch.cuda.device_count = lambda: 8
import fussy

@pytest.mark.ranks(2)
@pytest.mark.parametrize("turn", range(3))
def test_it(turn):
    assert fussy.IMPORTED_BY == os.getpid()
    assert turn < 2 or settings.IMPORTED_BY == os.getppid()
"""


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        pytest.param(
            "from settings import DEBUG", "fussy.DEBUG gets another value", marks=pytest.mark.exhaustive
        ),
        pytest.param(
            "from torch.cuda import device_count", "fussy.device_count *", marks=pytest.mark.exhaustive
        ),
        pytest.param(
            "import settings\nassert settings.DEBUG", "*AssertionError*", marks=pytest.mark.exhaustive
        ),
    ],
)
def test_a_module_that_turns_out_otherwise_in_a_server_goes_back_to_the_ranks(pytester, text, reason):
    write(pytester, {"settings": "DEBUG = False", "fussy": text}, AFTER_A_PATCH, "")
    result = pytester.runpytest_subprocess("--durations=1")
    result.assert_outcomes(passed=3)
    result.stdout.fnmatch_lines([f"fussy: in a fork server, {reason}"])


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("a/b.py", "'a/b.py' is not the name of a module*"),
        ("-torch", "every fork server has torch; use start='spawn'*"),
        pytest.param("absent", "importing absent raised ModuleNotFoundError*", marks=pytest.mark.exhaustive),
        pytest.param("loud", "importing loud starts a thread*", marks=pytest.mark.slow),
    ],
)
def test_a_wrong_option_is_named(warm_pytester, option, message):
    write(warm_pytester, {"loud": THREAD}, "import pytest\n@pytest.mark.ranks(1)\ndef test_it(): ...", option)
    result = warm_pytester.runpytest()
    result.assert_outcomes(errors=1)
    result.stdout.fnmatch_lines([f"hangproof: hangproof_preload: {message}"])
