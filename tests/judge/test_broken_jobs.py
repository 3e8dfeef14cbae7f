"""Real gloo jobs with a bug. The line that ends in `# here` must come first in `sites`."""

from pathlib import Path

import pytest

from recordings import first_proof
from support import assert_names_the_marked_line

TRAINING = """
model = DDP(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
"""


def case(name, body, cause, culprits, nproc=2, outcome="hang"):
    return pytest.param(body, nproc, outcome, cause, culprits, id=name)


PROVABLE = [
    case("extra before a barrier", """
if rank == 1:
    dist.all_reduce(x)  # here
dist.barrier()
""", "extra-collective", [1]),
    case("extra before exit", """
dist.all_reduce(x)
if rank == 0:
    dist.broadcast(x, src=0)  # here
""", "extra-collective", [0]),
    case("extra that pairs silently, long before the hang", """
for step in range(200):
    if rank == 0 and step == 3:
        dist.all_reduce(x)  # here
    dist.all_reduce(x)
dist.barrier()
""", "extra-collective", [0]),
    case("extra on every step", """
def log(value):
    dist.all_reduce(value)
for step in range(6):
    dist.all_reduce(x)
    if rank == 0:
        log(x)  # here
dist.barrier()
""", "extra-collective", [0], nproc=4),
    case("extra behind an early return", """
def save():
    if rank != 0:
        return
    dist.barrier()  # here
save()
dist.all_reduce(x)
""", "extra-collective", [0]),
    case("extra at the end of the first epoch", TRAINING + """
def train():
    for batch in torch.randn(3, 2, 4):
        model(batch).sum().backward()
for epoch in range(3):
    train()
    if rank == 0:
        dist.barrier()  # here
""", "extra-collective", [0]),
    case("extra at the end of an epoch over a DataLoader", TRAINING + """
for epoch in range(3):
    for batch in torch.utils.data.DataLoader(torch.randn(6, 4), batch_size=2):
        model(batch).sum().backward()
    if not rank:
        dist.all_gather_object([None] * world, epoch)  # here
""", "extra-collective", [0]),
    case("extra after role-specific lines", """
for _ in range(3):
    if rank == 0:
        dist.broadcast(x, src=0)
    else:
        dist.broadcast(torch.empty(4), src=0)
if rank == 1:
    dist.all_reduce(x)  # here
dist.barrier()
""", "extra-collective", [1]),
    case("skipped by one of four", """
if rank != 2:
    dist.all_reduce(x)  # here
dist.barrier()
""", "skipped-collective", [2], nproc=4),
    case("skipped by an early return", """
def main():
    if rank == 1:
        return
    dist.all_reduce(x)  # here
main()
""", "skipped-collective", [1]),
    case("skipped by exit", """
dist.barrier()
if rank == 1:
    sys.exit(0)
dist.all_reduce(x)  # here
""", "skipped-collective", [1]),
    case("skipped by continue", """
for step in range(5):
    dist.all_reduce(x)
    if rank == 1 and step == 2:
        continue
    dist.broadcast(x, src=0)  # here
""", "skipped-collective", [1]),
    case("skipped at the end of a later epoch", """
for epoch in range(4):
    for step in range(3):
        dist.all_reduce(x)
    if epoch < 2 or rank == 0:
        dist.barrier()  # here
""", "skipped-collective", [1]),
    case("skipped backward", TRAINING + """
for step in range(6):
    loss = model(torch.randn(2, 4)).sum()
    if rank == 1 and step == 2:
        continue
    loss.backward()  # here
    optimizer.step()
dist.barrier()
""", "skipped-collective", [1]),
    case("skipped after a swallowed exception", """
for step in range(4):
    try:
        ratio = 1 / (step - 2 if rank else 1)  # here
        dist.all_reduce(x)
    except ZeroDivisionError:
        pass
    dist.barrier()
""", "hidden-exception", [1]),
    case("skipped in a sub-group", """
pair = dist.new_group([0, 1])
for step in range(3):
    if rank < 2 and (rank, step) != (1, 2):
        dist.all_reduce(x, group=pair)  # here
    dist.barrier()
""", "skipped-collective", [1], nproc=3),
    case("backward waits while the peer is in another group", TRAINING + """
other = dist.new_group()
for step in range(3):
    loss = model(torch.randn(2, 4)).sum()
    if rank == 0 or step < 2:
        loss.backward()  # here
    dist.barrier(group=other)
""", "skipped-collective", [1]),
    case("uneven loop, then exit", TRAINING + """
for batch in torch.randn(5 - rank, 2, 4):
    model(batch).sum().backward()  # here
""", "uneven-steps", [1]),
    case("uneven loop before a guarded reduction", TRAINING + """
for epoch in range(2):
    for batch in torch.utils.data.DataLoader(torch.randn(8 - 2 * rank, 4), batch_size=2):
        model(batch).sum().backward()  # here
    if world > 1:
        dist.barrier()
""", "uneven-steps", [1]),
    case("early stop on one rank", """
for step in range(5):
    dist.all_reduce(x)  # here
    if rank == 0 and step == 2:
        break
dist.barrier()
""", "uneven-steps", [0]),
    case("uneven loop, then destroy", """
for step in range(3 + rank):
    dist.all_reduce(x)  # here
dist.destroy_process_group()
""", "uneven-steps", [0]),
    case("different branches", """
if rank == 0:
    dist.all_reduce(x)  # here
else:
    dist.barrier()
""", "different-collectives", [0, 1]),
    case("two groups in opposite orders", """
a, b = dist.new_group(), dist.new_group()
for group in (a, b) if rank == 0 else (b, a):
    dist.all_reduce(x, group=group)  # here
""", "different-collectives", [0, 1]),
    case("roots", "dist.broadcast(x, src=rank)  # here\n", "argument-mismatch", [0, 1]),
    case("sizes", "dist.all_reduce(torch.ones(4 + rank // 3))  # here\n", "argument-mismatch", [3], 4, "desync"),
    case("dtypes", "dist.all_reduce(x.int() if rank else x)  # here\n", "argument-mismatch", [0, 1], 2, "desync"),
    case("reduce ops", """
dist.all_reduce(x, op=dist.ReduceOp.MAX if rank else dist.ReduceOp.SUM)  # here
""", "argument-mismatch", [0, 1], outcome="desync"),
    case("message too large", """
if rank == 0:
    dist.send(torch.ones(64), 1)  # here
else:
    dist.recv(x, 0)
dist.barrier()
""", "argument-mismatch", [0, 1], outcome="desync"),
    case("exception held by finally", """
try:
    for step in range(3):
        value = [1, 2, 3][step + rank]  # here
        dist.all_reduce(x)
finally:
    dist.barrier()
""", "hidden-exception", [1]),
    case("ring of sends", """
dist.send(x, (rank + 1) % world)  # here
dist.recv(x, (rank - 1) % world)
""", "unmatched-message", [0, 1, 2], nproc=3),
    case("tags", """
if rank == 0:
    dist.send(x, 1, tag=1)  # here
else:
    dist.recv(x, 0, tag=2)
""", "unmatched-message", [0, 1]),
    case("group made by one rank", """
if rank == 0:
    group = dist.new_group([0, 1])  # here
dist.barrier()
""", "group-mismatch", [0]),
    case("group numbering shifted by a group of one", """
if rank == 0:
    alone = dist.new_group([0])  # here
both = dist.new_group([0, 1])
""", "group-mismatch", [0]),
    case("functional collective", """
from torch.distributed._functional_collectives import all_reduce
if rank == 0:
    print(all_reduce(x, "sum", dist.group.WORLD) + 1)  # here
dist.barrier()
""", "extra-collective", [0]),
    case("last arm of a 400-way elif", "if rank == 999:\n    pass\n" + "".join(
        f"elif rank == {n}:\n    pass\n" for n in range(400, 1, -1)
    ) + "elif rank == 1:\n    dist.all_reduce(x)  # here\ndist.barrier()\n", "extra-collective", [1]),
    case("monitored barrier", """
if rank == 0:
    dist.monitored_barrier()  # here
dist.all_reduce(x)
""", "extra-collective", [0]),
]  # fmt: skip

UNPROVABLE = [
    case("lock", """
import threading
lock = threading.Lock()
if rank == 1:
    lock.acquire()
    lock.acquire()  # here
dist.barrier()
""", "stalled-rank", [1]),
    case("DataLoader worker", """
import threading
class Data(torch.utils.data.Dataset):
    def __len__(self):
        return 4
    def __getitem__(self, index):
        if rank == 0:
            threading.Event().wait()  # here
        return x
for batch in torch.utils.data.DataLoader(Data(), num_workers=1, multiprocessing_context="fork"):
    dist.all_reduce(batch)
""", "stalled-rank", [0]),
    case("store", """
store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
if rank == 1:
    store.wait(["never set"])  # here
dist.barrier()
""", "store-wait", [1]),
    case("thread that blocks exit", """
import threading
def serve():
    threading.Event().wait()  # here
if rank == 1:
    threading.Thread(target=serve).start()
dist.barrier()
""", "blocked-exit", [1]),
    case("dropped isend", """
if rank == 0:
    dist.isend(torch.ones(1 << 16), 1)  # here
dist.barrier()
if rank == 1:
    dist.recv(torch.ones(1 << 16), 0)
dist.barrier()
""", "unmatched-message", [0]),
    case("cycle that a thread might still end", """
import threading
def listen():
    time.sleep(999)
    dist.recv(x, 1 - rank)
threading.Thread(target=listen, daemon=True).start()
dist.send(x, 1 - rank)  # here
""", "unmatched-message", [0, 1]),
    case("swapped reductions", """
def loss():
    dist.all_reduce(x)  # here
def samples():
    dist.all_reduce(x)
for reduce in (loss, samples) if rank == 0 else (samples, loss):
    reduce()
""", "reordered-collectives", [0, 1], outcome="desync"),
]  # fmt: skip


def assert_diagnosed(verdict, outcome, cause, culprits):
    assert (verdict.outcome, verdict.cause, verdict.culprit_ranks) == (outcome, cause, culprits), (
        verdict.report
    )
    assert_names_the_marked_line(verdict)


@pytest.mark.parametrize(("body", "nproc", "outcome", "cause", "culprits"), PROVABLE)
def test_proven(judge_job, body, nproc, outcome, cause, culprits):
    verdict = judge_job(body, nproc, stall=3600)  # so only a proof ends it
    assert_diagnosed(verdict, outcome, cause, culprits)
    assert verdict.certain


@pytest.mark.parametrize(("body", "nproc", "outcome", "cause", "culprits"), UNPROVABLE)
def test_inferred(judge_job, body, nproc, outcome, cause, culprits):
    verdict = judge_job(body, nproc, stall=2)
    assert_diagnosed(verdict, outcome, cause, culprits)
    assert not verdict.certain
    assert "(not certain)" in verdict.report


UNANSWERED = [
    case("its errors are caught", """
import contextlib
for _ in range(2 + 2 * rank):
    with contextlib.suppress(RuntimeError):
        dist.barrier()  # here
""", "uneven-steps", [0], outcome="desync"),
    case("nobody waits for it", """
dist.barrier()
if rank == 1:
    work = dist.all_reduce(x, async_op=True)  # here
""", "extra-collective", [1], outcome="desync"),
]  # fmt: skip


@pytest.mark.parametrize(("body", "nproc", "outcome", "cause", "culprits"), UNANSWERED)
def test_a_call_that_no_peer_made_counts_although(judge_job, body, nproc, outcome, cause, culprits):
    assert_diagnosed(judge_job(body, nproc), outcome, cause, culprits)


@pytest.mark.parametrize("op", ["dist.barrier()", "dist.recv(x, 1)"], ids=["mismatch", "endless wait"])
@pytest.mark.replay
def test_a_prefix_of_a_broken_job_is_a_proof(replay_job, op):
    """The check that every correct job passes can fail."""
    verdict = replay_job(f"if rank == 0:\n    {op}\ndist.all_reduce(x)\n")
    assert first_proof(Path(verdict.run_dir), may_exit=False)


def test_a_stall_shows_every_ranks_stack(judge_job):
    verdict = judge_job("if rank == 2:\n    time.sleep(999)\ndist.barrier()\n", 3, stall=2)
    innermost = {
        stack["rank"]: [frame["line"] for frame in stack["frames"] if not frame["library"]][-1]
        for stack in verdict.stacks
    }
    assert innermost == {0: 11, 1: 11, 2: 10}
    assert "ranks 0 and 1:" in verdict.report
    assert "rank 2:" in verdict.report


def test_a_working_job_ends_at_the_timeout_not_at_the_stall_limit(judge_job):
    verdict = judge_job("while rank:\n    sum(range(10_000))  # here\ndist.barrier()\n", stall=2, timeout=4)
    assert (verdict.outcome, verdict.cause, verdict.certain) == ("timeout", "time-limit", False)
    assert verdict.culprit_ranks == [1]
    assert {stack["rank"] for stack in verdict.stacks} == {0, 1}


@pytest.mark.slow
def test_a_hang_is_traced_after_the_ring_has_wrapped(run_job):
    verdict = run_job("""
        for step in range(34_000):
            dist.all_reduce(x, group=alone) if step else (alone := [dist.new_group([r]) for r in range(2)][rank])
        if rank == 0:
            dist.all_reduce(x)  # here
        dist.barrier()
    """)
    assert_diagnosed(verdict, "hang", "extra-collective", [0])
    assert verdict.collectives == 34_000
