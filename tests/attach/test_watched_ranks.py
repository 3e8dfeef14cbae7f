"""The rules that tell a job that works from one that hangs, on samples built by hand."""

import pytest

from hangproof.judge import stack_samples
from hangproof.model.attached import Local, RankSample, Snapshot, ThreadSample
from hangproof.report import text
from hangproof.report.document import as_text
from hangproof.session import attached
from sampled_jobs import BACKWARD, LOADER, call, library, line, sources_of

SOURCE = """\
for batch in loader:
    loss.backward()
    dist.all_reduce(loss)
    total += loss.item()
save(model)
time.sleep(delay)
while not os.path.exists(path):
    time.sleep(1)
while time.monotonic() < deadline:
    time.sleep(1)
while step < steps:
    time.sleep(1)
    dist.all_reduce(loss)
dist.barrier()
def heartbeat():
    while True:
        time.sleep(1)
def produce():
    while True:
        time.sleep(5)
        batches.put(read())
try:
    dist.all_reduce(probe)
except RuntimeError:
    pass
while tries < 600:
    time.sleep(1)
    tries += 1
"""
SPINS = {"cpu": 1.0, "wakeups": 100}
THREAD = library("threading.py:_bootstrap", "threading.py:run")


def rank(stack, *helpers, has_gpu=False, native_cpu=0.0, is_stopped=False, values=(), **main):
    threads = (ThreadSample(stack, **{"blocked_in": "lock", **main}), *helpers)
    return RankSample(0, threads, native_cpu, has_gpu, is_stopped, values)


def asleep(number, seconds):
    return rank(line(number), blocked_in="sleep", wakes_in=seconds)


def on_a_gpu(stack, **main):
    return rank(stack, has_gpu=True, **{"blocked_in": "other", **SPINS, **main})


def snapshot_of(*samples, **fields):
    ranks = {number: sample._replace(rank=number) for number, sample in enumerate(samples) if sample}
    return Snapshot(ranks, len(samples), {}, **fields)


def report_of(*samples, **fields):
    history, finding = attached.judge(snapshot_of(*samples, **fields), [], sources_of(SOURCE))
    assert not finding.certain
    return finding, as_text(text.render(history, finding, "/job", None))


WAITS = rank(call("barrier", 14))
HEARTBEAT = ThreadSample(
    THREAD + line(17, "heartbeat"), "thread", wakeups=1, blocked_in="sleep", wakes_in=0.5
)
PRODUCER = ThreadSample(THREAD + line(20, "produce"), "thread", blocked_in="sleep", wakes_in=3.0)
WORKING = {
    "it moves": rank(line(5), has_moved=True),
    "it computes on one line": rank(line(5), cpu=1.0),
    "it writes a checkpoint": rank(line(5), moves_data=True),
    "it downloads": rank(line(5), wakeups=20, blocked_in="other"),
    "OpenMP computes for it": rank(line(5), native_cpu=2.0),
    "it comes back to the same call": rank(call("all_reduce", 3), wakeups=3),
    "gloo moves its tensor": rank(call("all_reduce", 3), native_cpu=0.5),
    "its backward computes": rank(line(2) + BACKWARD, cpu=1.0),
    "its worker computes": rank(line(1) + LOADER, ThreadSample((), "child", cpu=0.9)),
    "its child sleeps": rank(line(5), ThreadSample((), "child", blocked_in="sleep", wakes_in=9.0)),
    "its producer is slow": rank(line(1) + library("queue.py:get", "threading.py:wait"), PRODUCER),
    "it uploads as it exits": rank(
        library("threading.py:_shutdown"), ThreadSample(THREAD + line(5), "thread", moves_data=True)
    ),
    "it probes its peers": rank(call("all_reduce", 23))._replace(times_out_in=2.0),
    "it counts its sleeps": asleep(27, 0.5),
    "its event loop has a timer": rank(
        line(5) + library("asyncio/runners.py:run", "selectors.py:select"), blocked_in="other", wakes_in=9.0
    ),
    "a timer will wake it": rank(
        line(5), ThreadSample(THREAD, "thread", blocked_in="timed lock", wakes_in=9.0)
    ),
    "it sleeps": asleep(6, 20.0),
    "it sleeps until a deadline": asleep(10, 0.5),
}


@pytest.mark.parametrize("sample", WORKING.values(), ids=WORKING)
def test_a_rank_that_works_is_not_blamed(sample):
    finding, report = report_of(WAITS, sample)
    assert (finding.outcome, finding.culprits) == ("inconclusive", ())
    assert "the job is working: rank 1" in report
    assert set(stack_samples.unsafe_to_inject(snapshot_of(WAITS, sample), sources_of(SOURCE))) == {0, 1}


@pytest.mark.parametrize(("number", "seconds"), [(23, 1700.0), (3, 2.0)], ids=["far off", "not caught"])
def test_another_timeout_is_no_way_out(number, seconds):
    assert (
        report_of(WAITS, rank(call("all_reduce", number))._replace(times_out_in=seconds))[0].outcome == "hang"
    )


def test_a_sleep_in_the_training_loop_is_no_poll():
    assert "is working" in report_of(rank(call("all_reduce", 13)), asleep(12, 0.5))[1]


STALLED = {
    "on a lock": (rank(line(5)), 5),
    "beside a heartbeat": (rank(line(5), HEARTBEAT), 5),
    "in a wait that wakes now and then": (rank(line(1) + LOADER, wakeups=1, blocked_in="other"), 1),
    "in a sleep with no end in sight": (asleep(6, 86400.0), 6),
    "in a poll": (asleep(8, 0.5), 8),
    "stopped": (rank(line(2) + BACKWARD, is_stopped=True), 2),
}


@pytest.mark.parametrize(("sample", "number"), STALLED.values(), ids=STALLED)
def test_a_rank_that_stands_still_is_named_at_its_line(sample, number):
    finding, _ = report_of(WAITS, sample)
    assert (finding.outcome, finding.cause, finding.culprits) == ("hang", "stalled-rank", (1,))
    assert finding.places[0].frame.line == number


MAY_BE_SLOW = {
    "all wait for their GPUs": [on_a_gpu(line(4))] * 2,
    "all spin in a barrier": [on_a_gpu(call("barrier", 14))] * 2,
    "all spin in backward": [on_a_gpu(line(2) + BACKWARD)] * 2,
    "one synchronizes": [
        on_a_gpu(call("barrier", 14)),
        on_a_gpu(line(5) + library("torch/cuda/__init__.py:synchronize")),
    ],
    "all poll": [asleep(8, 0.5)] * 2,
    "all are suspended": [rank(line(2), is_stopped=True)] * 2,
    "another node may work": [WAITS, WAITS, None],
    "another node may hold up two calls": [WAITS, rank(call("all_reduce", 3)), None],
}


@pytest.mark.parametrize("samples", MAY_BE_SLOW.values(), ids=MAY_BE_SLOW)
def test_what_a_slow_job_shows_too_is_inconclusive(samples):
    finding, _ = report_of(*samples)
    assert (finding.outcome, finding.culprits) == ("inconclusive", ())


def test_hosts_that_spin_in_different_collectives_hang():
    assert report_of(on_a_gpu(call("barrier", 14)), on_a_gpu(line(2) + BACKWARD))[0].outcome == "hang"


@pytest.mark.parametrize("blocked_in", ["sleep", "other"])
def test_hooks_that_spin_in_different_places_of_one_backward_hang(blocked_in):
    stacks = [
        library(f"torch/distributed/fsdp/_fsdp_collectives.py:{name}") for name in ("unshard", "reduce")
    ]
    hooks = [ThreadSample(stack, "thread", blocked_in=blocked_in, **SPINS) for stack in stacks]
    assert report_of(*(rank(line(2) + BACKWARD, hook, has_gpu=True) for hook in hooks))[0].outcome == "hang"


def test_hosts_that_ran_past_a_collective_for_one_rank_hang():
    source = "if rank == 0:\n    dist.all_reduce(best)\nprint(loss.item())"
    finding = attached.judge(snapshot_of(*[on_a_gpu(line(3))] * 2), [], sources_of(source)).finding
    assert (finding.outcome, finding.culprits, finding.places[0].frame.line) == ("hang", (), 2)


def test_gloo_ranks_that_sleep_in_one_call_hang():
    finding, _ = report_of(*[rank(line(2) + BACKWARD)] * 2)
    assert (finding.outcome, finding.cause, finding.culprits) == ("hang", "stalled-collective", ())


def test_a_wait_for_a_rank_that_has_exited():
    finding, report = report_of(*[on_a_gpu(call("all_reduce", 3))] * 2, None, exited=(2,))
    assert (finding.outcome, finding.culprits, finding.places[0].frame.line) == ("hang", (2,), 3)
    assert "rank 2 has exited" in report


def test_values_that_differ_are_shown_but_not_the_rank():
    samples = [
        rank(
            call("barrier", 14, "main"),
            values=(Local(0, "step", 3 + (n == 2)), Local(0, "me", n), Local(0, "lr", 0.1)),
        )
        for n in range(3)
    ]
    report = report_of(*samples)[1]
    assert "in main, `step` is 4 on rank 2 and 3 on ranks 0 and 1" in report
    assert "`me`" not in report and "`lr`" not in report


def test_only_ranks_that_are_safely_blocked_are_injected():
    snapshot = snapshot_of(WAITS, rank(line(5), holds_gil=True), rank(line(5), is_stopped=True))
    assert stack_samples.unsafe_to_inject(snapshot, sources_of(SOURCE)) == {
        1: "GIL is held",
        2: "not blocked",
    }
