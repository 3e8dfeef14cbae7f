"""Tracebacks and exits: the rank that failed first, and those that only followed it."""

import itertools

import pytest

from logs.messages import (
    CLOSED,
    STEPS,
    TORCH,
    answer,
    explain,
    prefixed,
    timeouts,
    torchrun,
    traceback,
    waited,
)

KEY = "KeyError: 'bird'"
OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB. GPU 1 has a total capacity of 79 GiB"
DURING = ["", "During handling of the above exception, another exception occurred:", ""]
FOLLOWING = [
    CLOSED,
    "torch.distributed.DistBackendError: NCCL error: remote process exited or there was a network error",
    "torch.distributed.DistBackendError: NCCL error in: ProcessGroupNCCL.cpp:1970, unhandled system error",
    "RuntimeError: NCCL communicator was aborted on rank 0.",
    "torch.distributed.DistNetworkError: Failed to recv, got 0 bytes. Connection was likely closed.",
    "RuntimeError: Connection reset by peer",
    "RuntimeError: Application timeout caused pair closure",
    "RuntimeError: Operation timed out!",
    "RuntimeError: ProcessGroupWrapper: Monitored Barrier encountered error running collective",
    "RuntimeError: DDP expects same model across all ranks, but Rank 0 has 10 params, while rank 1 has 0",
]


@pytest.mark.parametrize("error", FOLLOWING)
def test_an_error_about_a_peer_is_known_on_a_line_of_the_user_s_too(tmp_path, error):
    assert explain(tmp_path, ["world_size=4", *traceback(error, 1)]).culprit_ranks == []


OWN = [
    KEY,
    OOM,
    "AssertionError",
    "job.BadShard: 7",
    "TimeoutError: timed out",
    "RuntimeError: the store timed out",
]


@pytest.mark.parametrize(("error", "following"), list(zip(itertools.cycle(OWN), FOLLOWING)))
def test_the_rank_with_an_error_of_its_own_failed_first(tmp_path, error, following):
    lines = [*waited(0, following), *traceback(error, 1), *waited(2, following), *torchrun([1, 1, 1])]
    verdict = explain(tmp_path, lines)
    assert answer(verdict) == ("crash", "exception", [1], 20)
    assert (verdict.blame, verdict.world_size) == ("observed", 3)
    assert "x = load(step)" in verdict.report
    assert '"Root Cause" names rank 0 only because' in verdict.report


def mixed(*tracebacks):
    return [line for lines in itertools.zip_longest(*tracebacks) for line in lines if line]


def spawned(lines):
    parent = traceback("torch.multiprocessing.spawn.ProcessRaisedException: ", line=80)
    return [*parent, "", "-- Process 1 terminated with the following error:", *lines]


IN_WORKER = [
    *traceback("KeyError: Caught KeyError in DataLoader worker process 0.", line=50),
    "Original Traceback (most recent call last):",
    f'  File "{TORCH}/utils/data/_utils/worker.py", line 308, in _worker_loop',
    '  File "/job/data.py", line 20, in __getitem__',
    KEY,
]
RECORDED = ["  traceback : Traceback (most recent call last):", *prefixed("  ", traceback(KEY)[1:])]
RANK_ONE = {
    "interleaved": mixed(waited(0, CLOSED), traceback(KEY, 1), waited(2, CLOSED)),
    "spliced": [f"{a}{b}" for a, b in zip(waited(0, CLOSED), traceback(KEY, 1), strict=False)],
    "among other output": mixed(traceback(KEY, 1), ["Epoch: 3", "Loss: 0.2"] * 3),
    "torchrun's only failure": [*traceback(KEY), *torchrun([-15, 1, -15])],
    "tee": mixed(prefixed("[default0]:", waited(error=CLOSED)), prefixed("[default1]:", traceback(KEY))),
    "srun": mixed(prefixed(" 0: ", waited(error=CLOSED)), prefixed(" 1: ", traceback(KEY))),
    "mpirun": mixed(
        prefixed("[1,0]<stderr>:", waited(error=CLOSED)), prefixed("[1,1]<stderr>:", traceback(KEY))
    ),
    "spawn": spawned(traceback(KEY)),
    "recorded by torchrun": [*torchrun([-15, 1]), *RECORDED],
    "quoted by every rank's checkpoint": [
        f"[rank{rank}]: {line}"
        for rank in range(3)
        for line in (
            *traceback("torch.distributed.checkpoint.api.CheckpointException: ranks:dict_keys([1])", line=7),
            "Traceback (most recent call last): (RANK 1)",
            *traceback("OSError: [Errno 28] No space left on device")[1:],
        )
    ],
    "a worker of a DataLoader": prefixed("[rank1]: ", IN_WORKER),
    "raised in a handler": prefixed(
        "[rank1]: ", [*traceback("StopIteration", line=5), *DURING, *traceback(KEY)]
    ),
    "a logger's margin": [*prefixed("ERROR 01-14 17:26 [core.py:12] ", traceback(KEY)), *torchrun([-15, 1])],
    "before the others' timeouts": [*traceback(OOM, 1), *timeouts(range(3)), *torchrun([-6, -15, -15])],
    "after a caught one": [
        *traceback("OSError: retry", line=5),
        *STEPS * 20,
        *traceback(KEY),
        *torchrun([-15, 1]),
    ],
    "a victim wraps its error": [
        *prefixed("[rank0]: ", [*waited(error=CLOSED), *DURING, *traceback("job.StepFailed: 3", line=7)]),
        *traceback(KEY, 1),
    ],
    "another rank raises as it is stopped": [
        *traceback(KEY, 1),
        *torchrun([-15, 1], summary=False),
        *traceback("RuntimeError: DataLoader worker (pid 9) is killed by signal: Terminated.", 0, line=7),
    ],
}


@pytest.mark.parametrize("lines", RANK_ONE.values(), ids=RANK_ONE)
def test_a_traceback_finds_its_rank_and_line(tmp_path, lines):
    assert answer(explain(tmp_path, [*STEPS, *lines])) == ("crash", "exception", [1], 20)


def test_tracebacks_without_ranks_give_the_line_and_no_rank(tmp_path):
    lines = [*mixed(waited(error=CLOSED), traceback(KEY), waited(error=CLOSED)), *torchrun([1, 1, 1])]
    assert answer(explain(tmp_path, lines)) == ("crash", "exception", [], 20)


@pytest.mark.parametrize(
    ("message", "culprits"), [("Tensors must be contiguous", [1]), ("words of a later release", [])]
)
def test_a_collective_s_error_is_the_rank_s_own_only_if_it_is_about_the_arguments(
    tmp_path, message, culprits
):
    assert explain(tmp_path, waited(1, f"RuntimeError: {message}")).culprit_ranks == culprits


def test_ranks_that_fail_alike_are_all_named(tmp_path):
    lines = [*traceback(OOM, 2), *traceback(OOM, 0), *traceback("OSError: no such file", 1, line=7)]
    assert explain(tmp_path, lines).culprit_ranks == [0, 2]


def test_a_local_rank_is_not_taken_for_a_rank(tmp_path):
    lines = ["world_size=8", *prefixed("[default1]:", traceback(KEY))]
    assert explain(tmp_path, [*lines, *torchrun([-15, 1, -15, -15], first=4)]).culprit_ranks == [5]
    assert explain(tmp_path, [*lines, *torchrun([-15, 1, -15, -15], summary=False)]).culprit_ranks == []


def test_an_exception_behind_a_barrier_in_finally(tmp_path):
    hidden = prefixed("[rank1]: ", [*traceback(KEY), *DURING, *waited(op="barrier", line=40)])
    assert answer(explain(tmp_path, [*waited(0), *hidden])) == ("hang", "hidden-exception", [1], 20)


def test_a_caught_exception_is_tied_only_to_the_hang_right_after_it(tmp_path):
    caught = ["[rank 1] failed to load a batch", *traceback(KEY)]
    hang = [*timeouts([0, 2]), *torchrun([-6, -15, -15])]
    assert answer(explain(tmp_path, [*caught, *hang])) == ("hang", "hidden-exception", [1], 20)
    assert answer(explain(tmp_path, [*caught, *STEPS * 20, *hang])) == ("hang", "stalled-rank", [1], None)
    other = [*timeouts([0, 1]), *torchrun([-6, -15, -15])]
    assert answer(explain(tmp_path, [*caught, *other])) == ("hang", "stalled-rank", [2], None)


@pytest.mark.parametrize(
    "lines",
    [
        [
            "timeout=600 watchdog=on",
            "[Rank 0] gloo timeout is 30 s; NCCL retries on Connection reset",
            *STEPS,
        ],
        [*traceback("OSError: retrying"), *STEPS, "done"],
        [
            "Traceback (most recent call last):",
            '  File "/lib/python3.11/threading.py", line 9, in _bootstrap',
            KEY,
        ],
        [*STEPS, "Exception ignored in: <function _MultiProcessingDataLoaderIter.__del__>", *traceback(KEY)],
        [
            *STEPS,
            "[rank0]:[W114 17:26:48.3 ProcessGroupNCCL.cpp:1496] Warning: destroy_process_group() was not called",
        ],
    ],
)
def test_a_job_that_went_on_is_not_called_broken(tmp_path, lines):
    assert answer(explain(tmp_path, lines)) == ("inconclusive", "missing-record", [], None)


def test_a_tagged_traceback_that_the_job_outlived_is_no_cause(tmp_path):
    hang = [*timeouts([0, 1]), *torchrun([-6, -15, -15])]
    assert explain(tmp_path, [*traceback(OOM, 1), *STEPS * 3]).outcome == "inconclusive"
    assert explain(tmp_path, [*STEPS, *traceback(OOM, 1), *STEPS * 3, *hang]).culprit_ranks == [2]
    dying = ["[rank1]: Try a smaller batch.", "n0:7:9 [1] NCCL INFO Abort START", "wandb: Synced 5 files"] * 5
    assert answer(explain(tmp_path, [*traceback(OOM, 1), *sorted(dying), *hang]))[:3] == (
        "crash",
        "exception",
        [1],
    )


def test_an_error_after_a_rank_s_own_timeout_is_no_cause(tmp_path):
    lines = [*STEPS, *timeouts([0, 1]), *traceback("ValueError: nan", 0), *torchrun([-6, -15, -15])]
    assert answer(explain(tmp_path, lines)) == ("hang", "stalled-rank", [2], None)


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        (torchrun([1, -9, 1]), "killed"),
        (torchrun([-15, -11], summary=False), "killed"),
        (torchrun([-15, 3, -15]), "exit-status"),
        (["srun: error: node0: task 1: Out Of Memory"], "killed"),
        (["mpirun noticed that process rank 1 with PID 0 on node n0 exited on signal 9 (Killed)."], "killed"),
        (
            ["[rank: 1] Child process with PID 77 terminated with code -9. Forcefully terminating all"],
            "killed",
        ),
        (
            traceback(
                "torch.multiprocessing.spawn.ProcessExitedException: process 1 terminated with signal SIGKILL"
            ),
            "killed",
        ),
        (torchrun([1, 1]), "exit-status"),
    ],
)
def test_a_rank_that_died_without_a_word(tmp_path, lines, cause):
    assert answer(explain(tmp_path, [*STEPS, *waited(0, CLOSED), *lines])) == ("crash", cause, [1], None)


def test_a_silent_rank_is_not_blamed_beside_ranks_in_different_calls(tmp_path):
    lines = [*STEPS, *waited(0), *waited(1, op="new_group"), *torchrun([1, 1, -15])]
    assert answer(explain(tmp_path, lines))[::2] == ("hang", [])


def test_a_rank_that_finished_early_left_the_others_waiting(tmp_path):
    lines = [*STEPS, *waited(0, CLOSED), *waited(2, CLOSED), *torchrun([1, 0, 1])]
    assert answer(explain(tmp_path, lines)) == ("hang", "skipped-collective", [1], 30)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (
            "slurmstepd: error: *** JOB 7 ON node0 CANCELLED AT 2025-01-14T17:26:48 DUE TO TIME LIMIT ***",
            "time-limit",
        ),
        (
            "W0114 17:26:50.4 700 torch/distributed/elastic/agent/server/api.py:704] Received 15 death signal",
            "signal",
        ),
    ],
)
def test_a_job_that_was_stopped_from_outside_has_no_culprit(tmp_path, line, cause):
    lines = [*STEPS, line, "srun: error: node0: task 1: Killed"]
    assert answer(explain(tmp_path, lines)) == ("inconclusive", cause, [], None)


def test_an_error_of_the_gpu_that_the_watchdog_reports(tmp_path):
    line = (
        "[rank2]:[E114 17:26:48.3 ProcessGroupNCCL.cpp:1595] [PG ID 0 PG GUID 0(default_pg) Rank 2] Process group "
        "watchdog thread terminated with exception: CUDA error: an illegal memory access was encountered"
    )
    assert answer(explain(tmp_path, [line, *torchrun([-15, -15, -6])])) == ("crash", "exception", [2], None)


@pytest.mark.parametrize(
    ("error", "op", "culprits"),
    [
        ("RuntimeError: [Rank 0]: Ranks 1, 3 failed to pass monitoredBarrier in 6000 ms", "monitored_barrier", [1, 3]),
        ("torch.distributed.DistStoreError: Timed out after 901 seconds waiting for clients. 3/4 clients joined.",
         "init_process_group", []),
        ("RuntimeError: Timed out initializing process group in store based barrier on rank: 0, for key: "
         "store_based_barrier_key:1 (world_size=4, worker_count=3, timeout=0:30:00)", "init_process_group", []),
    ],
)  # fmt: skip
def test_only_some_timeouts_name_the_rank(tmp_path, error, op, culprits):
    verdict = explain(tmp_path, waited(0, error, op))
    assert (verdict.outcome, verdict.culprit_ranks, verdict.world_size) == ("hang", culprits, 4)


def test_ranks_that_wait_for_the_id_of_a_communicator_wait_for_rank_0(tmp_path):
    error = (
        "torch.distributed.DistBackendError: [{}] is setting up NCCL communicator and retrieving ncclUniqueId "
        "from [0] via c10d key-value store by key '0', but store->get('0') got error: wait timeout after 600000ms"
    )
    assert explain(tmp_path, waited(3, error.format(3), "barrier")).culprit_ranks == [0]
    assert explain(tmp_path, waited(3, error.format(1), "barrier")).culprit_ranks == []


def test_fingerprints_of_an_old_release(tmp_path):
    error = (
        "RuntimeError: Detected mismatch between collectives on ranks. Rank {} is running inconsistent collective: "
        "CollectiveFingerPrint(OpType=ALLREDUCE, TensorShape=[{}], TensorDtypes=Float, TensorDeviceTypes=cpu)"
    )
    lines = [x for rank, n in enumerate([8, 6, 8]) for x in waited(error=error.format(rank, n), line=30 + n)]
    assert answer(explain(tmp_path, lines)) == ("desync", "argument-mismatch", [1], 36)


def test_a_launcher_that_does_not_say_which_rank_died(tmp_path):
    ended = ["[launch.py:325:sigkill_handler] ['python', 'train.py'] exits with return code = -9"]
    assert answer(explain(tmp_path, [*STEPS, *ended])) == ("crash", "killed", [], None)
    assert explain(tmp_path, [*STEPS, *waited(0, CLOSED), *waited(2, CLOSED), *ended]).culprit_ranks == [1]


def test_what_slurm_kills_after_a_failure_did_not_fail_first(tmp_path):
    ended = ["srun: error: node0: task 0: Aborted", "srun: error: node0: task 1: Killed"]
    assert explain(tmp_path, [*STEPS, *ended]).culprit_ranks == []


def test_agents_that_never_met(tmp_path):
    frame = f'  File "{TORCH}/distributed/launcher/api.py", line 9, in launch_agent'
    agent = ["Traceback (most recent call last):", frame, "rendezvous.api.RendezvousTimeoutError"]
    assert answer(explain(tmp_path, agent)) == ("hang", "rendezvous", [], None)


@pytest.mark.parametrize(
    ("lines", "culprits"),
    [
        ([f"[rank0]: {CLOSED}", f"[rank1]: {KEY}"], [1]),
        (["[rank1]: Traceback (most recent call last):", "[rank1]:   ...", f"[rank1]: {OOM}"], [1]),
        (["    work.wait()", CLOSED], []),
        (
            ["what(): NCCL error: remote process exited"],
            [],
        ),
    ],
)
def test_an_error_whose_traceback_was_cut_away_is_still_read(tmp_path, lines, culprits):
    verdict = explain(tmp_path, lines)
    assert (verdict.culprit_ranks, "In the log:" in verdict.report) == (culprits, True)
