"""Ranks that outlive a test. Those named `hangs` hang, and the others need the ranks again."""

import warnings

import jobs
import pytest


def raise_in_all(_):
    raise ValueError(jobs.total(_))


@pytest.fixture(scope="session")
def pool():
    pool = jobs.new_pool()
    yield pool
    pool.map(jobs.total, range(2), 1)
    pool.close()
    pool.join()


def test_hangs_beside_the_pools(pool):
    pytest.workers = pool._pool.copy()
    jobs.run(jobs.deadlock)


def test_the_pool_is_spared(pool):
    assert pool._pool == pytest.workers
    assert pool.map(jobs.total, range(2), 1) == [2, 2]


def test_fixture_hangs(pool):
    with pytest.raises(ValueError):  # which must not be blamed
        pool.map(raise_in_all, range(2), 1)
    pool.map(jobs.leave_one_out, range(2), 1)


def test_fixture_after(pool, pytestconfig):
    assert pool.map(jobs.total, range(2), 1) == [2, 2]
    assert not hasattr(pytestconfig, "hangproof_relayed")


def test_hook_hangs():
    pytest.pool.map(jobs.raise_in_rank_one, range(2), 1)


def test_hook_after(record_property):
    record_property("seen", 1)
    warnings.warn("from the new pytest", stacklevel=1)
    assert pytest.pool.map(jobs.total, range(2), 1) == [2, 2]


class TestCached:
    pool = None

    def run(self, function):
        TestCached.pool = TestCached.pool or jobs.new_pool()
        return self.pool.map(function, range(2), 1)

    def test_hangs(self):
        self.run(jobs.deadlock)

    def test_after(self):
        assert self.run(jobs.total) == [2, 2]


def test_an_ordinary_failure():
    assert 1 + 1 == 3
