"""Run the suites in plugin/suites under --hangproof-watch, as a user would. The tables say what each test must give."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from support import processes_in, wait_until

SUITES = Path(__file__).parent / "plugin" / "suites"
CONFTEST = "import pytest, jobs\n"
POOL_HOOKS = """
def pytest_sessionstart():
    pytest.pool = jobs.new_pool()

def pytest_sessionfinish():
    pytest.pool.close()
    pytest.pool.join()
"""
PASSED = ("passed", "")
DEADLOCK = "HANG (certain): rank 0 called all_reduce, which rank 1 never called"
LEFT_OUT = "HANG (certain): rank 0 called barrier, which rank 1 never called"
RAISED = "CRASH: rank 1 raised ValueError: no such layer"
ASLEEP = "time.sleep(1000)  # the sleep"

# By suite and test: JUnit's word for the outcome, and a part of the text.
EXPECTED = {
    "correct": {
        "test_without_ranks": PASSED,
        "test_a_world_of_one": PASSED,
        "test_an_expected_timeout": PASSED,
        "test_killed_on_purpose": PASSED,
        "test_several_jobs": PASSED,
        "test_an_idle_pool": PASSED,
        "test_desync": PASSED,
        "test_desync_in_a_pool": PASSED,
        "test_the_pool_goes_on": PASSED,
        "test_crash": ("failure", RAISED),
        "test_expected_crash": PASSED,
        "test_meant_to_hang": PASSED,
    },
    "hanging": {
        "test_spawn": ("failure", DEADLOCK),
        "test_swallowed_and_stuck_again": ("failure", DEADLOCK),
        "test_unproven": ("failure", ASLEEP),
        "test_results_never_come": ("failure", RAISED),
        "test_pytest_is_a_rank": ("failure", DEADLOCK),
        "test_setup": ("error", DEADLOCK),
        "test_teardown": ("error", DEADLOCK),
        "test_xfail": ("skipped", ""),
        "test_a_pool_of_its_own": ("failure", DEADLOCK),
        "test_after": PASSED,
    },
    "own_rank": {
        "test_default_group": ("failure", DEADLOCK),
        "test_subgroup": ("failure", DEADLOCK),
        "test_ddp": ("failure", "rank 0 called all_reduce (in DDP's backward), which rank 1 never called"),
        "test_setup": ("error", DEADLOCK),
        **{f"test_after_{name}": PASSED for name in ("default_group", "subgroup", "ddp", "setup")},
    },
    "lasting": {
        "test_hangs_beside_the_pools": ("failure", DEADLOCK),
        "test_the_pool_is_spared": PASSED,
        "test_fixture_hangs": ("failure", LEFT_OUT),
        "test_fixture_after": PASSED,
        "test_hook_hangs": ("failure", RAISED),
        "test_hook_after": PASSED,
        "TestCached.test_hangs": ("failure", DEADLOCK),
        "TestCached.test_after": PASSED,
        "test_an_ordinary_failure": ("failure", "assert (1 + 1) == 3"),
    },
    "timed": {
        "test_timeout": ("failure", ASLEEP),
        "test_own_limit": ("failure", ASLEEP),
        "test_after": PASSED,
    },
    "torch_harnesses": {
        "TestMultiProcess.test_1_hangs": ("failure", DEADLOCK),
        "TestMultiProcess.test_2_after": PASSED,
        "TestContinuous.test_1_hangs": ("failure", LEFT_OUT),
        "TestContinuous.test_2_after": PASSED,
        "test_spawn_hangs": ("failure", DEADLOCK),
        "test_torchrun_hangs": ("failure", DEADLOCK),
        "test_torchrun_after": PASSED,
    },
    "ported": {  # with the examples in docs/migrating.md
        "TestSum.test_sum": PASSED,
        "TestOwnGroup.test_barrier": PASSED,
        **{f"TestSum.test_sum[{n}-1]": PASSED for n in ("gloo-1ranks", "gloo-2ranks")},
        **{f"TestSum.test_sum[{n}-1]": ("skipped", "GPU") for n in ("nccl-1ranks", "nccl-2ranks")},
        "TestSum.test_three_ranks": PASSED,
        "TestPhases.test_tensors": PASSED,
        "test_own_file_store": PASSED,
        "test_own_port": PASSED,
        "test_needs_gpus": ("skipped", "GPU"),
        "test_too_slow": ("failure", "TIMEOUT"),
        "test_stages": PASSED,
        "test_in_rank": PASSED,
        "test_marked_watched": PASSED,
        "test_unmarked": PASSED,
    },
}


class Run(NamedTuple):
    status: int
    output: str
    cases: dict[str, ElementTree.Element]
    kept: list[str]  # run folders

    def check(self, expected):
        found = {}
        for name, case in self.cases.items():
            (result, *more) = [each for each in case if each.tag != "properties"] or [
                ElementTree.Element("passed")
            ]
            part, text = expected.get(name, PASSED)[1], result.text or ""
            found[name] = (result.tag, part if part in text else text, *more)
        assert found == expected, self.output


def write_suite(folder, name, conftest=""):
    shutil.copy(SUITES / "jobs.py", folder)
    if name:
        shutil.copy(SUITES / f"{name}.py", folder / f"test_{name}.py")
    (folder / "conftest.py").write_text(CONFTEST + conftest)
    (folder / "pytest.ini").write_text("[pytest]\n")


def start_pytest(folder, *args, python=(sys.executable,), stall=1000, env=(), **options):
    """The default stall limit is so long that only a proof can end a test."""
    temporary = folder / "tmp"
    temporary.mkdir(exist_ok=True)
    own = {name: value for name, value in os.environ.items() if not name.startswith(("PYTEST_", "GITHUB_"))}
    return subprocess.Popen(
        [
            *python,
            "-m",
            "pytest",
            "--hangproof-watch",
            f"-ohangproof_stall={stall}",
            "--junitxml=junit.xml",
            *args,
        ],
        cwd=folder,
        env={**own, "TMPDIR": str(temporary), **dict(env)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        **options,
    )


def finish(folder, process):
    """Also check that it has left no process, and no folder of the supervisor's."""
    try:
        output = process.communicate(timeout=280)[0]
    finally:
        process.kill()
    cases = (
        ElementTree.parse(folder / "junit.xml").iter("testcase") if (folder / "junit.xml").exists() else ()
    )
    named = {".".join([*c.get("classname").split(".")[1:], c.get("name")]): c for c in cases if c.get("name")}
    assert not list(folder.glob("tmp/*hangproof-pytest*"))
    wait_until(lambda: not processes_in(folder))
    return Run(
        process.returncode, output, named, sorted(p.name for p in folder.glob(".hangproof/runs/*[0-9]"))
    )


def run_suite(folder, name, *args, conftest="", **options):
    write_suite(folder, name, conftest)
    return finish(folder, start_pytest(folder, *args, **options))
