"""The `ranks` marker, through real pytest sessions. Most run in this process, whose fork servers stay warm."""

import json
import signal
import subprocess
import sys
import xml.etree.ElementTree as ET

import pytest

from support import processes_in, wait_until


def test_fixtures_parameters_skips_and_xfails(project):
    pytester = project("""
@pytest.fixture(scope="session")
def per_rank():
    assert dist.is_initialized()
    yield os.getpid()
    open(f"torn-down-{os.environ['RANK']}", "a").write("x")

@pytest.mark.ranks([2, 3])
@pytest.mark.parametrize("value", [1, 5])
def test_sum(dist_env, value, per_rank, tmp_path, capsys):
    assert (dist_env.rank, dist_env.world_size) == (dist.get_rank(), dist.get_world_size())
    assert (dist_env.backend, dist_env.device, per_rank) == ("gloo", torch.device("cpu"), os.getpid())
    (tmp_path / str(dist_env.rank)).touch()
    total = torch.tensor(value)
    dist.all_reduce(total)
    assert total == value * len(list(tmp_path.iterdir())) == value * dist_env.world_size
    print("own")
    assert capsys.readouterr().out == "own\\n"

@pytest.mark.ranks(2)
class TestMarkedClass:
    def test_without_collectives(self):
        warnings.warn("from a rank")
        assert not {"msgspec", "jsonyx"} & sys.modules.keys()
        assert any(holder is vars(dist) for holder in __import__("gc").get_referrers(dist.barrier))

@pytest.mark.ranks(2, init=False)
def test_own_init():
    dist.init_process_group("gloo")
    dist.barrier()

@pytest.mark.ranks(2, start="spawn")
def test_spawned():
    dist.barrier()

@pytest.mark.ranks(2, expect="extra-collective")
def test_expected_hang(dist_env):
    if dist_env.rank == 0:
        dist.all_reduce(torch.ones(1))
    dist.barrier()

@pytest.mark.ranks(2)
@pytest.mark.skipif(True, reason="marked")
def test_marked_skip():
    raise AssertionError

@pytest.mark.ranks(2)
def test_one_rank_skips(dist_env):
    if dist_env.rank == 1:
        pytest.skip("not here")
    dist.barrier()

@pytest.mark.ranks(2)
@pytest.mark.xfail(raises=KeyError, strict=True)
def test_one_rank_xfails(dist_env):
    {0: 0}[dist_env.rank]
    dist.barrier()

@pytest.mark.ranks(2)
@pytest.mark.xfail(strict=True)
def test_hang_xfails(dist_env):
    dist.broadcast(torch.ones(1), src=dist_env.rank)

@pytest.mark.ranks(2)
@pytest.mark.xfail
def test_xpasses():
    pass

def test_marked_by_conftest(dist_env):
    torch.multiprocessing.set_start_method("spawn")  # raises if an import has chosen one
    assert dist_env.world_size == 2
""")
    pytester.makeconftest("""
        import pytest
        def pytest_collection_modifyitems(items):
            for item in items:
                if item.name == "test_marked_by_conftest":
                    item.add_marker(pytest.mark.ranks(2))
    """)
    result = pytester.runpytest("-rs", "--strict-markers", "-W", "error::pytest.PytestWarning")
    result.assert_outcomes(passed=9, skipped=2, xfailed=2, xpassed=1, warnings=1)
    result.stdout.fnmatch_lines(["*UserWarning: from a rank", "SKIPPED*marked", "SKIPPED*not here (rank 1)"])
    assert (pytester.path / "torn-down-1").read_text() == "xxxx"


def test_a_plugin_that_a_framework_has_imported_raises_no_warning(tmp_path):
    imports = "import anyio, hangproof.plugin.preload, pytest, sys"  # in the order of a fork server
    code = f"{imports}; sys.exit(pytest.main(['-W', 'error::pytest.PytestWarning']))"
    (tmp_path / "test_it.py").write_text("def test_it(): assert True")
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)


FAILING = """
@pytest.mark.ranks(2)
def test_assert(dist_env, record_property):
    record_property("batch", 8)
    print("output of rank", dist_env.rank)
    assert [dist_env.rank, 2] == [0, 2]
    dist.barrier()

@pytest.mark.ranks(2)
def test_hang(dist_env):
    print("before the hang")
    if dist_env.rank == 0:
        dist.all_reduce(torch.ones(1))
    dist.barrier()

@pytest.mark.ranks(2)
def test_after():
    dist.barrier()
"""


def test_failures_read_as_usual_and_the_run_goes_on(project):
    pytester = project(FAILING)
    result = pytester.runpytest("--junitxml=out.xml")
    result.assert_outcomes(failed=2, passed=1)
    result.stdout.fnmatch_lines(
        [
            ">       assert [[]dist_env.rank, 2] == [[]0, 2]",
            "E       assert [[]1, 2] == [[]0, 2]",
            "E         At index 0 diff: 1 != 0",
            "Failed on rank 1 of 2.",
            "*Captured stdout rank 1*",
            "output of rank 1",
            "HANG (certain): rank 0 called all_reduce, which rank 1 never called",
            "  test_job.py:13 in test_hang: true on rank 0, false on rank 1",
            "  `dist_env.rank` is 0 on rank 0 and 1 on rank 1.",
            "before the hang",
            "FAILED test_job.py::test_assert - [[]rank 1] assert*",
        ]
    )
    assert "Connection closed" not in result.stdout.str()
    cases = {case.get("name"): case for case in ET.parse(pytester.path / "out.xml").iter("testcase")}
    assert list(cases) == ["test_assert", "test_hang", "test_after"]
    assert "HANG (certain)" in cases["test_hang"].find("failure").text
    assert [p.attrib for p in cases["test_assert"].iter("property")] == [{"name": "batch", "value": "8"}]
    kept = [
        json.loads(path.read_text()) for path in sorted(pytester.path.glob(".hangproof/runs/*/report.json"))
    ]
    assert [report["outcome"] for report in kept] == ["crash", "hang"]

    again = pytester.runpytest("--lf", "-x", "-k", "hang or after")
    again.assert_outcomes(failed=1)
    assert set(json.loads((pytester.path / ".pytest_cache/v/cache/lastfailed").read_text())) == {
        "test_job.py::test_assert",
        "test_job.py::test_hang",
    }


def test_every_way_to_go_wrong_is_reported_in_its_phase(project):
    result = project("""
import hangproof

@pytest.fixture
def breaks(dist_env):
    assert dist_env.rank == 0, "in setup"

@pytest.fixture
def breaks_later(dist_env):
    yield
    assert dist_env.rank == 1, "in teardown"

@pytest.fixture
def syncs():
    yield
    dist.barrier()

@pytest.mark.ranks(2)
def test_setup(breaks): ...

@pytest.mark.ranks(2)
def test_teardown(breaks_later): ...

@pytest.mark.ranks(2)
def test_teardown_barrier(dist_env, syncs):
    assert dist_env.rank == 0, "the real failure"
    dist.all_reduce(torch.ones(1))

@pytest.mark.ranks(2)
def test_dies(dist_env):
    dist_env.rank and os.abort()

@pytest.mark.ranks(2)
def test_vanishes():
    os._exit(0)

@pytest.mark.ranks(2, init=False)
def test_no_group(): ...

@pytest.mark.ranks(2, expect="hang")
def test_no_hang(): ...

@pytest.mark.ranks(2)
@pytest.mark.xfail(raises=KeyError)
def test_other_error():
    raise ValueError("not the expected one")

@pytest.mark.ranks(2)
@pytest.mark.xfail(strict=True)
def test_strict(): ...

@pytest.mark.ranks(2)
def test_skip_hides_no_failure(dist_env):
    pytest.skip() if dist_env.rank else time.sleep(0.2)
    assert False, "after the skip"

@pytest.mark.ranks(3)
def test_skip_hides_no_hang(dist_env):
    pair = dist.new_group([0, 1])
    dist.barrier()
    if dist_env.rank == 2:
        pytest.skip()
    dist.broadcast(torch.ones(1), src=dist_env.rank, group=pair)

@pytest.mark.ranks(2)
@pytest.mark.filterwarnings("error")
def test_warning():
    warnings.warn("made an error")

@pytest.mark.ranks(2)
def test_nested():
    hangproof.run(__file__)

@pytest.mark.ranks(2)
def test_spawns():
    torch.multiprocessing.spawn(print, nprocs=2)
""").runpytest("-vv")
    result.assert_outcomes(failed=12, errors=2, passed=1)
    result.stdout.fnmatch_lines_random(
        [
            "ERROR test_job.py::test_setup - [[]rank 1] AssertionError: in setup",
            "ERROR test_job.py::test_teardown - [[]rank 0] AssertionError: in teardown",
            "FAILED test_job.py::test_teardown_barrier - [[]rank 1] AssertionError: the real failure",
            "FAILED test_job.py::test_dies - *CRASH: rank 1 died of SIGABRT",
            "  test_job.py:* in test_dies",
            "FAILED test_job.py::test_vanishes - *ranks 0 and 1 exited before the test had finished",
            "FAILED test_job.py::test_no_group - *INCONCLUSIVE*",
            "FAILED test_job.py::test_no_hang - *expected hang, but got pass",
            "FAILED test_job.py::test_other_error - *not the expected one",
            "FAILED test_job.py::test_strict*",
            "FAILED test_job.py::test_skip_hides_no_failure - *after the skip",
            "FAILED test_job.py::test_skip_hides_no_hang - *HANG (certain)*",
            "FAILED test_job.py::test_warning - *made an error",
            "FAILED test_job.py::test_nested - *a rank cannot launch a job of its own*",
            "FAILED test_job.py::test_spawns - *cannot start ranks of its own*",
        ]
    )


@pytest.mark.parametrize("method", ["signal", "thread"])
def test_the_markers_timeout_comes_before_pytest_timeouts(project, method):
    result = project("""
@pytest.mark.ranks(2)
def test_from_option():
    time.sleep(999)

@pytest.mark.ranks(2)
@pytest.mark.timeout(0.5)
def test_from_timeout_mark():
    time.sleep(999)

@pytest.mark.ranks(2, timeout=60)
@pytest.mark.timeout(0.5)
def test_from_ranks_mark():
    time.sleep(1.5)
""").runpytest("--timeout=1", f"--timeout-method={method}")
    result.assert_outcomes(failed=2, passed=1)
    result.stdout.fnmatch_lines(
        ["TIMEOUT (not certain)*limit of 1 s", "TIMEOUT (not certain)*limit of 0.5 s"]
    )


LIBRARY = "def role(rank):\n    if rank:\n        return 1\n    return 0\ndef unused():\n    pass"
ROLES = """
import library
@pytest.mark.ranks(2)
def test_roles(dist_env):
    library.role(dist_env.rank)
"""


def lines_missed(pytester):
    return json.loads((pytester.path / "coverage.json").read_text())["files"]["library.py"]["missing_lines"]


def test_coverage_counts_the_lines_of_every_rank(project):
    pytester = project(FAILING + ROLES)
    pytester.makepyfile(library=LIBRARY)
    result = pytester.runpytest("--cov=library", "--cov-report=json")
    result.assert_outcomes(failed=2, passed=2)
    result.stdout.fnmatch_lines(["Failed on rank 1 of 2."])
    assert lines_missed(pytester) == [6]


@pytest.mark.slow
def test_failures_coverage_and_baselines_under_xdist(pytester):
    # All ranks come from one worker's fork servers, and no worker imports torch.
    body = (FAILING + ROLES).replace("):\n", "):\n    import torch, torch.distributed as dist\n")
    pytester.makepyfile(
        test_job=f"import pytest\npytestmark = pytest.mark.xdist_group('own')\n{body}",
        test_plain="def test_fixed(): pass",
        library=LIBRARY,
    )
    results = {"test_job.py::test_hang": "hang", "test_plain.py::test_fixed": "fail"}
    pytester.makefile(
        ".json", b=json.dumps({"format": 1, "environments": [{"versions": {}, "results": results}]})
    )
    options = "-n 2 --dist loadgroup --cov=library --cov-report=json --hangproof-baseline=b.json"
    result = pytester.runpytest_subprocess(*options.split())
    result.assert_outcomes(failed=1, xfailed=1, passed=3)
    result.stdout.fnmatch_lines_random(
        [
            "Failed on rank 1 of 2.",
            "REGRESSION *test_assert: not in the baseline, now crash (exception)",
            "NEWS *test_fixed: fail, now pass",
            "1 regression in 5 tests",
        ]
    )
    assert lines_missed(pytester) == [6]


def test_unittest_classes_and_jobs_driven_by_hypothesis(project):
    result = project("""
import unittest, hangproof
from hypothesis import given, settings, strategies

@pytest.mark.ranks(2)
class Classic(unittest.TestCase):
    def setUp(self):
        self.rank = dist.get_rank()
    def test_passes(self):
        dist.barrier()
    def test_fails(self):
        self.assertEqual(self.rank, 0)

def reduce(size):
    dist.init_process_group("gloo")
    dist.all_reduce(torch.ones(size))

@settings(max_examples=3, deadline=None)
@given(strategies.integers(1, 9))
def test_given(size):
    hangproof.run(reduce, args=[size])
""").runpytest()
    result.assert_outcomes(passed=2, failed=1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("0", "from 1 to 128, not 0"),
        ("'2'", "whole number"),
        ("2, 4", "write ranks([[]2, 4])"),
        ("[]", "empty list"),
        ("2, backend='mpi'", "unknown backend 'mpi'"),
        ("2, timout=5", "did you mean 'timeout'"),
        ("2, timeout='5'", "positive number of seconds"),
        ("2, init='no'", "init must be True or False"),
        ("2, expect='hung'", "did you mean 'hang'"),
    ],
)
def test_a_wrong_marker_fails_its_test_alone(warm_pytester, arguments, message):
    pytester = warm_pytester
    pytester.makepyfile(
        f"import pytest\n@pytest.mark.ranks({arguments})\ndef test_a(): ...\ndef test_b(): ..."
    )
    result = pytester.runpytest()
    result.assert_outcomes(errors=1, passed=1)
    result.stdout.fnmatch_lines([f"@pytest.mark.ranks: *{message}*"])
    result.stdout.no_fnmatch_line("*hangproof/plugin*")


def test_multigpu_selects_nccl_cases_and_leaves_other_tests_alone(warm_pytester, monkeypatch):
    pytester = warm_pytester
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    pytester.makepyfile("""
        import pytest
        @pytest.mark.ranks([1, 2], backend=["gloo", "nccl"])
        def test_ours(): ...
        @pytest.mark.multigpu
        def test_theirs(): ...
    """)
    result = pytester.runpytest("-m", "multigpu", "-rs")
    result.assert_outcomes(passed=1, skipped=1, deselected=3)
    result.stdout.fnmatch_lines(["SKIPPED*NCCL needs a GPU for each rank: 2 needed, 0 found"])


def test_a_project_that_does_not_use_it_loads_next_to_nothing(pytester):
    pytester.makepyfile("""
        import sys
        def test_modules():
            assert {m for m in sys.modules if m.startswith(("hangproof", "torch"))} == {"hangproof", "hangproof.plugin"}
        def test_fixture(dist_env): ...
    """)
    result = pytester.runpytest_subprocess()
    result.assert_outcomes(passed=1, errors=1)
    result.stdout.fnmatch_lines(["*needs @pytest.mark.ranks*"])
    assert not (pytester.path / ".hangproof").exists()


@pytest.mark.slow
def test_ctrl_c_shows_the_ranks_and_ends_the_run(pytester):
    pytester.makepyfile(
        test_job="""
import time, pytest

@pytest.mark.ranks(2)
@pytest.mark.parametrize("attempt", [1, 2])
def test_stuck(dist_env, attempt):
    open(f"ready-{attempt}-{dist_env.rank}", "w").close()
    time.sleep(999)
"""
    )
    with subprocess.Popen(
        [sys.executable, "-m", "pytest"], stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as run:
        wait_until(lambda: len(list(pytester.path.glob("ready-*"))) == 2)
        run.send_signal(signal.SIGINT)
        assert b"in test_stuck" in run.communicate()[0]
    assert run.returncode == pytest.ExitCode.INTERRUPTED
    assert processes_in(pytester.path) == []
