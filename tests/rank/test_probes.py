"""Probes change nothing that a job, or a tool that runs with it, can notice."""

import ast
import pickle
import sys
from pathlib import Path

from hangproof.ledger import paths
from hangproof.rank.paths.probes import with_probes
from hangproof.source.probes import Way, add_probes

PROGRAM = """\
def walk(items, limit):
    "A docstring."
    found = []
    for item in items:
        if item is None:
            continue
        elif (item > limit and
              limit):
            break
        try:
            found += [abs(n) for n in range(item)] if item else sorted(found)
            1 / item
        except ZeroDivisionError:
            found.append("zero")
    else:
        found.append("all")
    while limit:
        limit -= 1
        if limit == 1:
            pass
    return found
results = [walk([2, None, 0, 9, 1], 3), walk([], 0), walk.__doc__, sorted(walk.__code__.co_varnames)]
"""


def probed(source):
    tree = ast.parse(source)
    ways = add_probes(tree)
    return with_probes(compile(tree, "job.py", "exec"), [Way(*way) for way in ways])


def traced(code):
    """Its results, its names, and each line that a debugger or coverage would see."""
    lines, namespace, before = [], {}, sys.gettrace()

    def trace(frame, event, _):
        if frame.f_code.co_filename == "job.py":
            lines.extend({frame.f_lineno} - set(lines[-1:]))  # a line may be reported twice in a row
            return trace
        return None

    sys.settrace(trace)
    try:
        exec(code, namespace)
    finally:
        sys.settrace(before)
    return namespace["results"], sorted(namespace), lines


def test_a_tracer_sees_the_same_lines_names_and_results():
    assert traced(probed(PROGRAM)) == traced(compile(PROGRAM, "job.py", "exec"))


def test_a_function_that_is_pickled_by_value_needs_no_hangproof():
    constants = probed(PROGRAM).co_consts[0].co_consts
    assert any(type(constant).__name__ == "Probe" for constant in constants)
    assert b"hangproof" not in pickle.dumps([c for c in constants if isinstance(c, int)])


def test_the_ring_keeps_the_latest_turns_in_order(tmp_path):
    writer = paths.PathWriter(str(tmp_path / "rank"))
    for n in range(60_000):
        writer.write(n, 7, '{"n":%d}' % n if n % 3 else "")  # noqa: UP031
    turns, are_all = paths.decode((tmp_path / "rank.paths").read_bytes(), {7: "way"})
    assert not are_all and len(turns) > 20_000
    assert [turn.position for turn in turns] == list(range(60_000 - len(turns), 60_000))
    assert turns[-1].values == {"n": 59_999}


TRAINS = """
from torch._dynamo.testing import CompileCounter
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.scale = nn.ModuleList(nn.Linear(4, 4) for _ in range(3)), 2
    def forward(self, batch):
        for at, layer in enumerate(self.layers):
            batch = layer(batch).relu() if at else layer(batch)
            if self.training and self.scale > 1:
                batch = batch * self.scale
        return torch.stack([row.sum() for row in batch]).sum()
def with_a_break(batch):
    if batch.sum() > 0:
        return batch + 1
    return batch - 1
def scripted(n: int):
    if n > 0:
        n += 1
    return n
torch.manual_seed(0)
net, counter = Net(), CompileCounter()
whole, broken = torch.compile(net, fullgraph=True, backend=counter), torch.compile(with_a_break, backend=counter)
optimizer, losses = torch.optim.SGD(net.parameters(), 0.1), []
for step in range(4):
    for _ in range(400):  # enough to switch its probes off, which must not make it compile again
        net(torch.ones(1, 4)) if step == 1 else None
    loss = whole(broken(torch.randn(2, 4)))
    loss.backward()
    optimizer.step()
    losses.append(loss.item().hex())
print(losses, counter.frame_count, counter.op_count, torch.jit.script(scripted)(1))
"""


def output_of(verdict):
    assert verdict.outcome == "pass", verdict.report
    return (Path(verdict.run_dir) / "rank-0.stdout.log").read_text()


def test_losses_and_compiled_graphs_are_the_same_with_and_without(run_job):
    with_them, without = (run_job(TRAINS, 1, env={"HANGPROOF_PATHS": on}) for on in "10")
    assert output_of(with_them) == output_of(without)
    assert [len(list(Path(run.run_dir).glob("ledgers/*.paths"))) for run in (with_them, without)] == [1, 0]


def test_probes_can_be_taken_out_of_running_code_for_a_dynamo_that_rejects_them(run_job):
    body = """
        from hangproof.rank.paths import probes
        def step(batch):
            if len(batch):
                return batch + 1
        probes.remove_all()
        torch._dynamo.utils.common_constant_types.difference_update((probes.Probe, probes.QuietProbe))
        print(torch.compile(step, fullgraph=True, backend="eager")(x).sum().item())
    """
    assert output_of(run_job(body, 1)) == "8.0\n"


def test_values_are_read_without_running_or_storing_anything_of_the_jobs(run_job):
    body = """
        import weakref
        class Trap(dict):
            def __getattr__(self, name=None):
                os._exit(9)
            __len__ = __iter__ = __repr__ = __getitem__ = keys = __getattr__
            size = property(__getattr__)
        def decide(trap, token, secret, count):
            kept = weakref.ref(local := torch.ones(1))
            if local is None:
                pass
            del local
            assert kept() is None
            if count or (count and (trap.size, trap["a"], token, secret, never_defined)):
                dist.barrier()
        decide(Trap(a=rank), "hunter" + "-two" * rank, torch.full((1 + rank,), 271828.0), rank)
        dist.all_reduce(x)
    """
    verdict = run_job(body)
    assert {
        name: [each["value"] for each in found] for name, found in verdict.decision["values"].items()
    } == {
        "count": [0, 1],
        "trap['a']": [0, 1],
        "token": [{"length": 6}, {"length": 10}],
        "secret": [{"shape": [1]}, {"shape": [2]}],
    }, verdict.report
    ledgers = b"".join(file.read_bytes() for file in Path(verdict.run_dir, "ledgers").iterdir())
    assert b"hunter" not in ledgers and b"271828" not in ledgers


def test_an_imported_module_is_probed_from_its_cache_until_it_changes(run_job, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    module = "import torch.distributed as dist\ndef save(rank):\n    if rank == 1:\n        dist.barrier()\n"
    for blank_lines in (0, 0, 2):
        (tmp_path / "datasets.py").write_text("\n" * blank_lines + module)
        found = run_job("import datasets\ndatasets.save(rank)\ndist.all_reduce(x)\n", start="fork").decision
        assert (Path(found["file"]).name, found["line"], list(found["values"])) == (
            "datasets.py", 3 + blank_lines, ["rank"],
        )  # fmt: skip
    assert list(tmp_path.glob("__pycache__/datasets.*.opt-hangproof.pyc"))


def test_marshal_takes_a_probed_function(run_job):
    body = """
        import marshal, types
        def sign(n):
            if n < 0:
                return -1
            return 1
        print(types.FunctionType(marshal.loads(marshal.dumps(sign.__code__)), {})(-3))
    """
    assert output_of(run_job(body, 1)) == "-1\n"
