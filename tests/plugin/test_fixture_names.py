"""The shortened search for fixtures finds those that pytest's own would."""

import pytest

CONFTEST = """
import pytest

order = []

class Base:
    @pytest.fixture
    def inherited(self):
        return "inherited"

class Plugin(Base):
    @pytest.fixture(name="renamed")
    def under_another_name(self):
        return "renamed"

    @staticmethod
    @pytest.fixture
    def static():
        return "static"

@pytest.fixture(autouse=True)
def second_by_name():
    order.append(2)

@pytest.fixture(autouse=True)
def first_by_name():
    order.append(1)

@pytest.fixture
def seen():
    return order

@pytest.fixture
def _made_on_request():
    return "lazy"

hidden = {"lazy": globals().pop("_made_on_request")}

class Lazy(type(pytest)):
    def __dir__(self):
        return list(hidden)

    def __getattr__(self, name):
        return hidden[name] if name in hidden else super().__getattribute__(name)

def pytest_configure(config):
    config.pluginmanager.register(Plugin())
    config.pluginmanager.register(Lazy("lazy"))
"""


@pytest.mark.filterwarnings("ignore:fixture .static. is wrapped")
def test_a_rank_has_the_fixtures_of_every_kind_of_plugin(project):
    pytester = project("""
@pytest.mark.parametrize("where", ["pytest", pytest.param("rank", marks=pytest.mark.ranks(1))])
def test_it(where, inherited, renamed, static, lazy, seen):
    assert [inherited, renamed, static, lazy, seen] == ["inherited", "renamed", "static", "lazy", [1, 2]]
""")
    pytester.makeconftest(CONFTEST)
    pytester.runpytest().assert_outcomes(passed=2)
