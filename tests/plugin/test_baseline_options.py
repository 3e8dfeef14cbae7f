"""`--hangproof-baseline` and `--hangproof-save-baseline`."""

import json

import pytest


def test_only_a_regression_fails_the_session(warm_pytester, monkeypatch):
    pytester = warm_pytester
    source = """
        import os, pytest, torch, torch.distributed as dist

        def broken(name):
            return name in os.environ["BROKEN"]

        @pytest.mark.ranks(2)
        def test_hangs(dist_env):
            if broken("hangs") and dist_env.rank == 0:
                dist.barrier()
            dist.all_reduce(torch.ones(1))

        def test_plain():
            assert not broken("plain")

        def test_other():
            assert not broken("other")
    """
    pytester.makepyfile(test_it=source)

    def run(broken, *args):
        monkeypatch.setenv("BROKEN", broken)
        return pytester.runpytest(*args)

    run("hangs plain", "--hangproof-save-baseline=b.json").assert_outcomes(failed=2, passed=1)
    (saved,) = json.loads((pytester.path / "b.json").read_text())["environments"]
    assert saved["results"] == {
        "test_it.py::test_hangs": "hang (extra-collective)",
        "test_it.py::test_other": "pass",
        "test_it.py::test_plain": "fail",
    }

    known = run("hangs", "--hangproof-baseline=b.json")
    known.assert_outcomes(passed=2, xfailed=1)
    known.stdout.fnmatch_lines(["NEWS *test_plain: fail, now pass", "0 regressions in 3 tests"])
    assert known.ret == 0

    worse = run("plain other", "--hangproof-baseline=b.json", "-k", "not hangs")
    worse.assert_outcomes(failed=1, xfailed=1)
    worse.stdout.fnmatch_lines(["REGRESSION *test_other: pass, now fail"])
    assert worse.ret == 1

    (pytester.path / "b.json").write_text("{")
    damaged = run("", "--hangproof-save-baseline=b.json")
    assert damaged.ret == pytest.ExitCode.USAGE_ERROR and "damaged at line 1" in damaged.stderr.str()
    assert (pytester.path / "b.json").read_text() == "{"
