"""Jobs with helpers and wrappers. `# parts` marks the decision, and `# here` the first site; `# both` is both."""

import re
from pathlib import Path

import pytest

HELPERS = """
import contextlib, functools, itertools
def is_master():
    return dist.get_rank() == 0
def synchronize():
    if dist.is_initialized() and dist.get_world_size() > 1:
        dist.barrier()
def reduce_mean(value):
    total = torch.as_tensor(value, dtype=torch.float32).clone()
    dist.all_reduce(total)
    return total / world
def master_only(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        if is_master():
            return function(*args, **kwargs)
    return wrapper
model = DDP(nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
def train_step(batch):
    optimizer.zero_grad()
    model(batch).sum().backward()
    optimizer.step()
"""


def case(name, body, cause, culprits, says, nproc=2, guessed=True):
    """`guessed` says that the stacks and the source alone give the same rank and decision."""
    return pytest.param(HELPERS + body, nproc, cause, culprits, says, guessed, id=name)


JOBS = [
    case("decorator of the user's", """
@master_only  # parts
def report(loss):
    print("loss", reduce_mean(loss))  # here
for step in range(3):
    train_step(x)
    report(1.0)
""", "extra-collective", [0], "move it out of the function"),
    case("save that synchronizes", """
def save(path):
    torch.save(model.state_dict(), path)
    synchronize()  # here
best = 9.0
for epoch in range(4):
    train_step(x)
    loss = 4.0 - epoch + 2 * (rank == 1 and epoch == 2)
    if loss < best:  # parts
        best = loss
        save(f"best-{rank}.pt")
    reduce_mean(loss)
""", "skipped-collective", [1], "`loss` is 2 on rank 0 and 4 on rank 1"),
    case("skip that pairs silently until the loop ends", """
for step, batch in enumerate(torch.ones(8, 2, 4)):
    tokens = 0 if (rank, step) == (1, 3) else 7
    if is_master():
        print(step)
    if tokens == 0:  # parts
        continue
    reduce_mean(tokens)  # here
synchronize()
""", "skipped-collective", [1], "`tokens` is 7 on rank 0 and 0 on rank 1", guessed=False),
    case("skip that shows at the next evaluation", """
for step in range(20):
    if (rank, step) == (0, 2):  # parts
        continue
    reduce_mean(1.0)  # here
    if step % 5 == 4:
        synchronize()
""", "skipped-collective", [0], "true on rank 0", guessed=False),
    case("harmless filter before the real bug", """
steps = 0
for sample in itertools.count():
    if sample % (2 + rank) == 0:
        continue
    train_step(x)
    steps += 1
    if steps == 4 and rank == 1:  # parts
        synchronize()  # here
    if steps == 6:
        break
""", "extra-collective", [1], "rank 1 called barrier"),
    case("flag that leaves two loops", """
class Runner:
    def __init__(self, budget):
        self.budget, self.spent = budget, 0
    def fit(self):
        for epoch in range(3):
            for batch in torch.ones(3, 4):
                train_step(batch)
                self.spent += 1 + (rank == 2)
                if self.spent >= self.budget:  # both
                    return
Runner(8).fit()
synchronize()
""", "uneven-steps", [2], "`self.spent` is 8 on rank 2 and 4 on ranks 0 and 1", nproc=3),
    case("early stop that only the master checks", """
for epoch in range(6):
    train_step(x)
    if is_master():  # both
        print(epoch)
        if epoch == 3:
            break
synchronize()
""", "uneven-steps", [0], "broadcasting", guessed=False),
    case("ranks that resumed at different steps", """
start = 4 if is_master() else 0
for step in range(start, 8):  # parts
    model(x).sum().backward()  # here
synchronize()
""", "uneven-steps", [0], "start and end the loop"),
    case("uneven shards", """
shard = [x] * (5 - rank)
for batch in shard:  # parts
    model(batch).sum().backward()  # here
reduce_mean(0.0)
""", "uneven-steps", [1], "`shard` has length 5 on rank 0 and length 4 on rank 1"),
    case("meter that is empty on one rank", """
class Meter:
    def __init__(self):
        self.values = []
    def average(self):
        if not self.values:  # parts
            return 0.0
        mean = sum(self.values) / len(self.values)
        print("averaging")
        return reduce_mean(mean)  # here
meter = Meter()
meter.values += [1.0] * (1 - rank)
meter.average()
train_step(x)
""", "skipped-collective", [1], "`self.values` has length 1 on rank 0 and length 0 on rank 1"),
    case("return for all but the master", """
def evaluate():
    if not is_master():  # parts
        return
    print("evaluating")
    return reduce_mean(0.5)  # here
evaluate()
train_step(x)
""", "extra-collective", [0], "before the `return`"),
    case("retry loop", """
for step in range(3):
    failures = 1 if (rank, step) == (1, 1) else 0
    reduce_mean(1.0)
    if failures:  # parts
        with contextlib.suppress(KeyError):
            synchronize()  # here
""", "extra-collective", [1], "`failures` is 0 on rank 0 and 1 on rank 1"),
    case("key that one rank lacks in one step", """
for step in range(3):
    losses = {"cls": 1.0, "box": 2.0}
    if (rank, step) == (1, 2):
        del losses["box"]
    logged = {name: reduce_mean(value) for name, value in losses.items()}  # both
    train_step(x)
""", "skipped-collective", [1], "has keys ['cls', 'box'] on rank 0 and keys ['cls'] on rank 1", guessed=False),
    case("two branches with different calls", """
for step in range(4):
    scale = 2.0 if (rank, step) == (1, 2) else 1.0
    if scale > 1:  # parts
        synchronize()
    else:
        reduce_mean(scale)  # here
""", "different-collectives", [1], "on both ways of the condition", guessed=False),
    case("stage that skips a send", """
for step in range(4):
    if rank == 0:
        size = 0 if step == 2 else 4
        if size == 0:  # parts
            continue
        dist.send(x, 1)
    else:
        dist.recv(x, 0)  # here
synchronize()
""", "unmatched-message", [0], "`size` is 0 on rank 0", guessed=None),
    case("iterator that runs out", """
batches = iter([x] * (5 - rank))
while True:
    try:
        batch = next(batches)
    except StopIteration:  # both
        break
    train_step(batch)
synchronize()
""", "uneven-steps", [1], "all_reduce a flag before the `break`"),
    case("loop that a hook stops", """
step, stop = 0, False
while not stop and step < 9:  # parts
    reduce_mean(1.0)  # here
    step, stop = step + 1, (rank, step) == (1, 3)
synchronize()
""", "uneven-steps", [1], "reducing `stop` first"),
    case("function that is handed to a wrapper", """
def on_master(function):
    if is_master():
        function()
def export():
    print(reduce_mean(1.0))  # here
on_master(export)  # parts
train_step(x)
""", "extra-collective", [0], "limits to some ranks"),
    case("hot loop between the calls", """
def tokenize(count):
    return sum(1 for _ in filter(None, [n if n % 2 else 0 for n in range(count)]))
for step in range(6):
    for n in range(3000 + 500 * rank):
        if n % 7 == 0:
            total = tokenize(2)
        if (rank, step, n) == (1, 4, 9):  # parts
            synchronize()  # here
    train_step(x)
""", "extra-collective", [1], "true on rank 1"),
]  # fmt: skip
FIELDS = ("body", "nproc", "cause", "culprits", "says", "guessed")


def marked(*marks):
    lines = Path("job.py").read_text().splitlines()
    return next(n for n, line in enumerate(lines, start=1) if re.search(f"# ({'|'.join(marks)})$", line))


@pytest.mark.parametrize(FIELDS, JOBS)
def test_observed(judge_job, body, nproc, cause, culprits, says, guessed):
    verdict = judge_job(body, nproc)
    assert (verdict.cause, verdict.culprit_ranks, verdict.blame) == (cause, culprits, "observed"), (
        verdict.report
    )
    lines = (verdict.decision["line"], verdict.sites[0].line)
    assert lines == (marked("parts", "both"), marked("here", "both")), verdict.report
    assert says in verdict.report
    assert ("join()" in verdict.fix) == ("shard" in body)


@pytest.mark.parametrize(FIELDS, [job for job in JOBS if job.values[-1] is not None])
@pytest.mark.replay
def test_without_paths(replay_job, body, nproc, cause, culprits, says, guessed):
    verdict = replay_job(body, nproc, env={"HANGPROOF_PATHS": "0"})
    assert verdict.blame == "inferred" and "a guess" in verdict.report, verdict.report
    if guessed:
        answer = (verdict.culprit_ranks, verdict.decision["line"])
        assert answer == (culprits, marked("parts", "both")), verdict.report
