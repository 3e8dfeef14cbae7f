"""Every rank of a test gets the same parameters, examples and seeds."""

import re

GATHER = """
import random, uuid, numpy as np

def kinds(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, repr(value))
    return len(set(values))
"""
PARAMETERS = """
pytestmark = pytest.mark.ranks(2)
DATA, MISSING = torch.randn(8), object()
TOTAL, DRAWN = DATA.sum(), (random.gauss(0, 1), np.random.randn())

@pytest.fixture(params=[np.random.default_rng().random(3)])
def unseeded(request):
    return request.param

@pytest.mark.parametrize("cannot_pickle", [(lambda: None, torch.rand(2))])
@pytest.mark.parametrize(("data", "marker", "name"), [(DATA, MISSING, uuid.uuid4())])
def test_values(data, marker, name, cannot_pickle, unseeded):
    assert kinds((data, name, cannot_pickle[1], unseeded, DRAWN)) == 1
    assert data.sum() == TOTAL and marker is MISSING

class TestIds:
    @pytest.mark.parametrize("fixed", ["a", "b"])
    @pytest.mark.parametrize("number", [random.random()])
    def test_random_id(self, number, fixed):
        open(f"{number}-{fixed}", "a").write("x")

def test_the_rest_is_each_ranks_own():
    assert [kinds(value) for value in (random.random(), np.random.rand(), torch.rand(1), hash("a"))] == [2] * 4
"""
SEEDS_ITSELF = """
import random, numpy as np, pytest, torch
from random import seed

seed(1), np.random.seed(2), torch.manual_seed(3)

@pytest.mark.ranks(2)
def test_seeded():
    assert random.random() == random.Random(1).random() and torch.initial_seed() == 3
    assert np.random.rand() == np.random.RandomState(2).rand()
"""


def test_parameters(project):
    pytester = project(GATHER + PARAMETERS)
    pytester.makepyfile(test_seeds_itself=SEEDS_ITSELF)
    result = pytester.runpytest("-v")
    result.assert_outcomes(passed=5)
    ids = re.findall(r"test_random_id\[(.*?)\] PASSED", result.stdout.str())
    assert [(pytester.path / name).read_text() for name in ids] == ["xx", "xx"]


def test_the_seed_of_pytest_randomly_reaches_the_ranks_and_replays_their_data(project):
    pytester = project("""
DATA = torch.rand(1).item()

@pytest.mark.ranks(2)
def test_seed(pytestconfig):
    print(pytestconfig.option.randomly_seed, DATA, file=open("seen", "a"))
""")
    pytester.makeconftest("""
        import random

        def pytest_addoption(parser):
            parser.addoption("--randomly-seed", type=int)

        def pytest_configure(config):  # as pytest-randomly does
            config.option.randomly_seed = config.option.randomly_seed or random.SystemRandom().getrandbits(32)

        def pytest_report_header(config):
            return f"Using --randomly-seed={config.option.randomly_seed}"
    """)
    option, seed = re.search(r"--randomly-seed=(\d+)", pytester.runpytest().stdout.str()).group(0, 1)
    pytester.runpytest(option).assert_outcomes(passed=1)
    first, *others = (pytester.path / "seen").read_text().splitlines()
    assert first.startswith(f"{seed} ") and others == [first] * 3


EXAMPLES = """
import unittest
from hypothesis import assume, given, settings, strategies as st

pytestmark = pytest.mark.ranks(2)
few = settings(max_examples=15, derandomize=False)

@few
@given(st.sets(st.text()).map(sorted), st.data())
def test_passes(words, data):
    number = data.draw(st.integers(0, 99))
    assert kinds((words, number)) == 1
    assume(dist.get_rank() == 0 or number % 3)

def test_inside():
    few(given(st.integers())(lambda n: None if kinds(n) == 1 else pytest.fail("differ")))()

class Classic(unittest.TestCase):
    @given(n=st.integers(0, 1000))
    def test_shrinks(self, n):
        assert kinds(n) == 1
        assert dist.get_rank() == 0 or n < 17

@given(n=st.integers(0, 1000))
def test_fails_before_a_collective(n):
    assert dist.get_rank() == 0 or n == 0, "too early"
    dist.barrier()
"""


def test_hypothesis_examples(project):
    result = project(GATHER + EXAMPLES).runpytest("-vv")
    result.assert_outcomes(passed=2, failed=2)
    result.stdout.fnmatch_lines(
        [
            "*_ Classic.test_shrinks _*",
            "Failed on rank 1 of 2.",
            "The last example was (n=17).",
            "*_ test_fails_before_a_collective _*",
            "Failed on rank 1 of 2.",
            "The last example was (n=*).",
            "FAILED *test_fails_before_a_collective - [[]rank 1] AssertionError: too early",
        ]
    )


def test_the_printed_seed_replays_a_hang(project, monkeypatch):
    monkeypatch.setattr("hypothesis.core.global_force_seed", None)  # or the option would outlast this test
    pytester = project("""
from hypothesis import given, settings, strategies as st

@pytest.mark.ranks(2)
@settings(derandomize=False)  # where CI is set, Hypothesis would use no seed
@given(n=st.integers(0, 2**60))
def test_hangs(n):
    dist.broadcast(torch.ones(1), src=dist.get_rank() if n > 2**20 and n % 2 else 0)
""")
    said = r"The last example was \(n=\d+\).\nTo replay it, add (--hypothesis-seed=\d+)"
    first = re.search(said, pytester.runpytest().stdout.str())
    pytester.runpytest(first[1]).stdout.fnmatch_lines(["HANG (certain)*", *first[0].splitlines()])
