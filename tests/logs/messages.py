"""What torch and its launchers print, for logs that tests put together. The formats follow torch's source."""

from pathlib import Path

from hangproof.session import stored

RELEASES = ["1.13", "2.1", "2.2", "2.3", "2.4", "2.5", "2.7", "2.14", "2.16"]
TORCH = "/opt/venv/lib/python3.11/site-packages/torch"
CLOSED = "RuntimeError: [../third_party/gloo/gloo/transport/tcp/pair.cc:534] Connection closed by peer [10.0.0.2]:9442"
TIMED_OUT = (
    "RuntimeError: [../third_party/gloo/gloo/transport/tcp/unbound_buffer.cc:81] "
    "Timed out waiting 1800000ms for recv operation to complete"
)
STEPS = ["step 1 loss 0.93", "step 2 loss 0.71"]


def _head(release, rank):
    tag = "" if release in ("1.13", "2.1") else f"[rank{rank}]:"
    clock = "" if release in ("1.13", "2.1", "2.2", "2.3") else "114 17:26:48.347745889"
    return f"{tag}[E{clock} ProcessGroupNCCL.cpp:616] "


def _group(release, group, group_rank):
    name = "(default_pg)" if group == 0 else ""
    forms = {"2.3": f"PG {group}", "2.4": f"PG {group} {name}".strip()}
    return f"[{forms.get(release, f'PG ID {min(group, 1)} PG GUID {group}{name}')} Rank {group_rank}] "


def timeout(rank, release="2.7", seq=41, op="ALLREDUCE", size=1024, group=0, group_rank=None, out=None):
    """The lines with which a rank's watchdog reports a timeout."""
    group_rank = rank if group_rank is None else group_rank
    head = _head(release, rank)
    if release == "2.16":
        return [f"{head}[TC][rank={group_rank}][name={group}] Operation timed out after 600012 ms"]
    sizes = "" if release == "1.13" else f"NumelIn={size}, NumelOut={out or size}, "
    who = f"[PG GUID {group} Rank {group_rank}]" if release == "2.14" else f"[Rank {group_rank}]"
    first = (
        f"{head}{who} Watchdog caught collective operation timeout: WorkNCCL(SeqNum={seq}, OpType={op}, "
        f"{sizes}Timeout(ms)=600000) ran for {600010 + rank} milliseconds before timing out."
    )
    counters = f"last enqueued NCCL work: {seq}, last completed NCCL work: {seq - 1}."
    second = {
        "2.3": f"Timeout at NCCL work: {seq}, {counters}",
        "2.4": f"Exception (either an error or timeout) detected by watchdog at work: {seq}, {counters}",
        "2.5": f"Exception (either an error or timeout) detected by watchdog at work: {seq}, {counters}",
        "2.7": f" failure detected by watchdog at work sequence id: {seq} PG status: "
        f"last enqueued work: {seq}, last completed work: {seq - 1}",
        "2.14": f" failure detected by watchdog at work sequence id: {seq} PG status: "
        f"last enqueued work: {seq}, last started work: -1 (), last completed work: {seq - 1}",
    }.get(release)
    return [first, *([head + _group(release, group, group_rank) + second] if second else [])]


def timeouts(ranks, release="2.7", **call):
    return [line for rank in ranks for line in timeout(rank, release, **call)]


def abort(rank, release="2.7"):
    return [f"{_head(release, rank)}To avoid data inconsistency, we are taking the entire process down."]


def dump_signal(rank, enqueued, completed, sender=None):
    source = "this local rank" if sender is None else f" rank {sender}"
    return [
        f"{_head('2.7', rank)}{_group('2.7', 0, rank)}Received a dump signal due to a collective timeout from "
        f"{source} and we will try our best to dump the debug info. Last enqueued NCCL work: {enqueued}, "
        f"last completed NCCL work: {completed}.This is most likely caused by incorrect usages of collectives"
    ]


def stuck_watchdog(rank):
    return [
        f"{_head('2.7', rank)}{_group('2.7', 0, rank)}ProcessGroupNCCL's watchdog got stuck for 480 seconds "
        "without making progress in monitoring enqueued collectives."
    ]


def traceback(error, rank=None, line=20, op=None):
    """With `op`, the error comes out of that function of torch.distributed."""
    lines = [
        "Traceback (most recent call last):",
        '  File "/job/train.py", line 90, in <module>',
        "    main()",
        f'  File "/job/train.py", line {line}, in main',
        f"    dist.{op}(x)" if op else "    x = load(step)",
    ]
    if op:
        lines += [f'  File "{TORCH}/distributed/distributed_c10d.py", line 2050, in {op}', "    work.wait()"]
    return prefixed("" if rank is None else f"[rank{rank}]: ", [*lines, error])


def waited(rank=None, error=TIMED_OUT, op="all_reduce", line=30):
    return traceback(error, rank, line, op)


def torchrun(statuses, first=0, agent=700, summary=True):
    """Its report, given the status of each local rank. It has stopped those with -15, and `first` is its first rank."""
    head = f"0114 17:26:50.410000 {agent} torch/distributed/elastic/multiprocessing/api.py:897] "
    failed = [(local, status, agent + 1 + local) for local, status in enumerate(statuses) if status]
    root = next(each for each in failed if each[1] != -15)
    lines = [
        f"W{head}Sending process {pid} closing signal SIGTERM" for _, status, pid in failed if status == -15
    ]
    lines.append(
        f"E{head}failed (exitcode: {root[1]}) local_rank: {root[0]} (pid: {root[2]}) of binary: python"
    )
    if not summary:
        return lines
    lines += ["torch.distributed.elastic.multiprocessing.errors.ChildFailedError: ", "Failures:"]
    for each in [*(each for each in failed if each[1] != -15 and each != root), root]:
        lines += ["Root Cause (first observed failure):"] if each == root else []
        lines += [
            "[0]:",
            f"  rank      : {first + each[0]} (local_rank: {each[0]})",
            f"  exitcode  : {each[1]} (pid: {each[2]})",
        ]
    return lines


def py_spy(pid, *frames):
    """`frames` has the innermost first."""
    lines = [f"Process {pid}: python -u train.py", "Python v3.11.7 (/usr/bin/python3.11)", ""]
    lines += [f'Thread {pid} (idle): "MainThread"', *(f"    {frame}" for frame in frames)]
    return [
        *lines,
        "    <module> (train.py:90)",
        f'Thread {pid + 50} (idle): "Thread-1"',
        "    wait (threading.py:324)",
    ]


def prefixed(prefix, lines):
    return [prefix + line for line in lines]


def explain(folder, lines=None, **files):
    """The verdict on one log, or on several, each given by its name without `.log`."""
    paths = []
    for name, content in (files or {"job": lines}).items():
        paths.append(Path(folder) / f"{name}.log")
        paths[-1].parent.mkdir(parents=True, exist_ok=True)
        paths[-1].write_text("".join(f"{line}\n" for line in content), encoding="utf-8")
    return stored.explain(paths).verdict


def answer(verdict):
    """The outcome, the cause, the culprits, and the first line."""
    return (
        verdict.outcome,
        verdict.cause,
        verdict.culprit_ranks,
        verdict.sites[0].line if verdict.sites else None,
    )
