"""Each row of docs/migrating.md is run by a test. test_watch_flag.py runs those on the flag."""

import re
from pathlib import Path

import pytest

from support import free_port
from watched_suites import EXPECTED, run_suite

PAGE = (Path(__file__).parents[2] / "docs" / "migrating.md").read_text(encoding="utf-8")
# The first cell of each row, and a test in plugin/suites or in the page's examples that does what the row says.
ROWS = {
    "torch's `MultiProcessTestCase`": "torch_harnesses TestMultiProcess.test_1_hangs",
    "`mp.spawn`, or `multiprocessing.Process`": "hanging test_spawn",
    "torchrun, in a subprocess": "torch_harnesses test_torchrun_hangs",
    "A pool for each test, as DeepSpeed's `DistributedTest`": "hanging test_a_pool_of_its_own",
    "A class, module or session fixture": "lasting test_fixture_after",
    "A pool from `pytest_sessionstart`, as in torchmetrics": "lasting test_hook_after",
    "Ranks that a class keeps, as `MultiProcContinuousTest` or DeepSpeed's `reuse_dist_env`": (
        "lasting TestCached.test_after"
    ),
    "Are in a proven deadlock": "hanging test_swallowed_and_stuck_again",
    "Wait for a pool's worker whose task has returned or raised": "lasting test_fixture_hangs",
    "Make no [progress](running.md#what-counts-as-progress), with no proof": "hanging test_unproven",
    "Are stuck when pytest-timeout is about to fire": "timed test_timeout",
    "Have died, while it waits on a queue for their results": "hanging test_results_never_come",
    "Wait with a timeout under 60 s, or under `hangproof_stall`": "correct test_an_expected_timeout",
    "Crash, or are killed by the test": "correct test_crash",
    "Pair calls that differ, but finish": "correct test_desync",
    "Are idle in a pool": "correct test_an_idle_pool",
    "Hang on purpose, and the test has `@pytest.mark.unwatched`": "correct test_meant_to_hang",
    "Do not exist, or are a group of one in pytest's own process": "correct test_without_ranks",
    "The `world_size` property": "ported TestSum.test_sum",
    "`self._spawn_processes()` in `setUp`": "ported TestPhases.test_tensors",
    "`init_process_group` with a `FileStore`, and `destroy_process_group`": "ported test_own_file_store",
    "A group built by hand, as `ProcessGroupGloo(store, rank, size)`": "ported TestOwnGroup.test_barrier",
    "`self.rank`": "ported TestPhases.test_tensors",
    "`self.file_name`": "ported TestOwnGroup.test_barrier",
    "`@requires_nccl()`, `@skip_if_lt_x_gpu(2)`": "ported test_needs_gpus",
    "`TIMEOUT_OVERRIDE`": "ported test_too_slow",
    "`self.assertEqual` on tensors": "ported TestPhases.test_tensors",
    "`world_size = [1, 2]`": "ported TestSum.test_sum[gloo-1ranks-1]",
    "`@pytest.mark.world_size(3)`": "ported TestSum.test_three_ranks",
    '`backend = "nccl"`': "ported TestSum.test_sum[nccl-2ranks-1]",
    "`init_distributed = False`": "ported test_own_file_store",
    "`exec_timeout`": "ported test_too_slow",
    "`DistributedFixture`, `class_tmpdir`": "ported test_stages",
    "The hooks in `conftest.py` that launch `DistributedTest`": "ported TestSum.test_sum[gloo-2ranks-1]",
    "A helper that sets `MASTER_PORT` and forms the group": "ported test_own_port",
    "`pool.map(function, ranks)`, and a comparison of what it returns": "ported test_stages",
    "Set-up in `conftest.py` that must run once": "ported test_in_rank",
}


def test_each_row_has_a_test():
    assert re.findall(r"^\| (.*?) \|.*\n(?!\|-)", PAGE, re.M) == list(ROWS)
    for suite, test in map(str.split, ROWS.values()):
        assert test in EXPECTED[suite]


@pytest.mark.exhaustive
def test_ported_tests_run_beside_watched_ones(tmp_path, warm_python):
    for number, example in enumerate(re.findall(r"^```python\n(.*?)^```", PAGE, re.M | re.S)):
        (tmp_path / f"test_example_{number}.py").write_text(example)
    env = {"FREE_PORT": str(free_port()), "CUDA_VISIBLE_DEVICES": ""}
    run_suite(tmp_path, "ported", "-k", "not -4]", python=warm_python, env=env).check(EXPECTED["ported"])
