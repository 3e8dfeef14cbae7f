"""Each kind of fault has its real effect, at its point, and the verdict tells it from a bug."""

import json
import math
import signal
import zipfile
from pathlib import Path

import pytest

import hangproof
from support import by_shell, command, marked_lines, write_job

LOOP = """
for step in range(4):
    open(f"reached-{rank}", "w").write(str(step))
    dist.all_reduce(x)  # here
dist.barrier()
"""
TRAINING = """
import json
torch.manual_seed(0)
model = DDP(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1)))
optimizer, seen = torch.optim.SGD(model.parameters(), lr=0.0), []
for batch in torch.utils.data.DataLoader(torch.ones(4, 4)):
    output = model(batch)
    loss = nn.MSELoss()(output, torch.zeros(1, 1))
    seen.append([output.item(), loss.item()])
    json.dump(seen, open(f"seen-{rank}", "w"))
    loss.backward()  # here
    optimizer.step()
dist.barrier()
"""


def printed(verdict, rank):
    return (Path(verdict.run_dir) / f"rank-{rank}.stdout.log").read_text().strip()


def seen(rank):
    return json.loads(Path(f"seen-{rank}").read_text())


@pytest.mark.parametrize(
    ("kind", "outcome", "cause", "status"),
    [
        ("kill", "crash", "killed", -signal.SIGKILL),
        ("terminate", "crash", "killed", -signal.SIGTERM),
        ("interrupt", "interrupted", "signal", -signal.SIGINT),
        ("segfault", "crash", "killed", -signal.SIGSEGV),
        ("exit:code=7", "crash", "exit-status", 7),
        ("exit:code=0", "hang", "uneven-steps", 0),
        ("freeze", "hang", "stalled-rank", -signal.SIGKILL),
        ("hold-gil", "hang", "stalled-rank", -signal.SIGKILL),
        ("raise", "crash", "exception", 1),
        ("disconnect", "crash", "disconnected", 1),
    ],
)
def test_a_fault_that_stops_a_rank_is_blamed_on_it(run_job, kind, outcome, cause, status):
    spec = f"{kind}{',' if ':' in kind else ':'}rank=1,op=all_reduce,nth=3"
    verdict = run_job(LOOP, faults=[spec], stall=2 if cause == "stalled-rank" else 60)
    assert (verdict.outcome, verdict.cause, verdict.culprit_ranks) == (outcome, cause, [1]), verdict.report
    assert (verdict.exit_codes[1], Path("reached-1").read_text()) == (status, "2")
    assert [verdict.sites[0].line] == [verdict.faults[0]["at"][0]["line"]] == marked_lines("job.py")
    assert f"Injected {spec}: fired on rank 1 at job.py:12" in verdict.report
    assert "injected fault" in verdict.notes[0]


PAUSED = """
import threading
ticks, done = [], threading.Event()
def tick():
    while not done.wait(0.02):
        ticks.append(time.monotonic())
threading.Thread(target=tick).start()
time.sleep(0.1)
start = time.monotonic()
dist.barrier()
waited = time.monotonic() - start
time.sleep(0.1)
done.set()
print(waited >= 1.7, max(b - a for a, b in zip(ticks, ticks[1:])) >= 1.7)
dist.barrier()
"""


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "stops_threads"), [("delay", False), ("freeze", True), ("hold-gil", True)])
def test_a_pause_is_real_and_is_no_stall(run_job, kind, stops_threads):
    verdict = run_job(PAUSED, faults=[f"{kind}:rank=1,seconds=2"], stall=1)
    assert verdict.outcome == "pass", verdict.report
    assert printed(verdict, 1) == f"True {stops_threads}"


@pytest.mark.parametrize(
    ("error", "name"),
    [("", "OutOfMemoryError"), (",error=KeyError", "KeyError"), (",error=queue.Empty", "Empty")],
)
def test_a_chosen_exception(run_job, error, name):
    verdict = run_job(TRAINING, faults=[f"raise:rank=1,backward=2{error}"])
    assert verdict.summary.startswith(f"rank 1 raised {name}")
    assert len(seen(1)) == 2


@pytest.mark.parametrize(
    ("kind", "cause"), [("skip", "skipped-collective"), ("duplicate", "extra-collective")]
)
@pytest.mark.parametrize("body", [LOOP, TRAINING], ids=["the user's", "DDP's"])
def test_one_collective_fewer_or_more(run_job, kind, cause, body):
    verdict = run_job(body, faults=[f"{kind}:rank=1,op=all_reduce,nth=3"])
    assert (verdict.outcome, verdict.cause, verdict.culprit_ranks) == ("hang", cause, [1]), verdict.report
    assert [verdict.sites[0].line] == marked_lines("job.py")
    assert verdict.notes[-1] == "this is the injected fault itself, and shows no bug in the job"


def test_skipped_everywhere_the_data_stays_as_it_was(run_job):
    verdict = run_job("dist.all_reduce(x)\ndist.barrier()\nprint(x[0].item())\n", faults=["skip:rank=all"])
    assert (verdict.outcome, printed(verdict, 0)) == ("pass", "1.0")


@pytest.mark.parametrize(
    ("call", "wrong"),
    [
        ("dist.all_reduce(x); x /= 2", [True, True]),
        ("dist.broadcast(x, src=0)", [False, True]),
        ("dist.all_gather(parts := [x.clone(), x.clone()], x); x = parts[1]", [True, True]),
    ],
)
def test_corrupt(run_job, call, wrong):
    verdict = run_job(f"dist.barrier()\n{call}\nprint((x != 1).sum().item())\n", faults=["corrupt:rank=1"])
    assert [printed(verdict, rank) for rank in range(2)] == [str(int(is_wrong)) for is_wrong in wrong]


SAVING = """
for epoch in range(2):
    if rank == 0:
        {save}
    dist.barrier()
"""
SAVES = {
    "a path": "torch.save(torch.ones(999), f'{epoch}.pt')",
    "an open file": "torch.save(torch.ones(999), open(f'{epoch}.pt', 'wb'))",
    "safetensors": "__import__('safetensors.torch').torch.save_file({'a': torch.ones(999)}, f'{epoch}.pt')",
}


@pytest.mark.parametrize("save", SAVES.values(), ids=SAVES)
@pytest.mark.parametrize(
    ("kind", "how"), [("disk-full", "No space left on device"), ("torn-write", "SIGKILL")]
)
def test_a_checkpoint_is_cut_short(run_job, kind, how, save):
    verdict = run_job(SAVING.format(save=save), faults=[f"{kind}:checkpoint=2"])
    assert (verdict.outcome, verdict.culprit_ranks, how in verdict.summary) == ("crash", [0], True)
    assert Path("1.pt").stat().st_size == Path("0.pt").stat().st_size // 2
    assert not zipfile.is_zipfile("1.pt")
    assert "The file was 1.pt." in verdict.report
    assert verdict.faults[0]["at"][0]["path"] == str(Path("1.pt").resolve())


def test_a_distributed_checkpoint_is_one_point(run_job):
    body = """
    import torch.distributed.checkpoint as dcp
    for epoch in range(2):
        dcp.save({f"{rank}{name}": x for name in "abc"}, checkpoint_id=str(epoch))
    """
    verdict = run_job(body, faults=["disk-full:rank=1,checkpoint=2"])
    assert verdict.outcome == "crash", verdict.report
    assert (Path("0/.metadata").exists(), Path("1/.metadata").exists()) == (True, False)


@pytest.mark.parametrize("point", ["forward=3", "step=3"])
def test_nan_in_one_forward_pass(run_job, point):
    run_job(TRAINING, faults=[f"nan:rank=1,{point}"])
    assert [math.isnan(output) for output, _ in seen(1)[:3]] == [False, False, True]
    assert not math.isnan(seen(0)[2][0])


def test_skew_of_outputs_and_of_a_loss(run_job):
    verdict = run_job(
        TRAINING, faults=["skew:rank=1,forward=2,by=-5,times=2", "skew:metric=mse_loss,nth=4,by=9"]
    )
    assert verdict.outcome == "pass", verdict.report
    output, loss = seen(0)[0]
    assert [step[0] for step in seen(1)] == pytest.approx([output, output - 5, output - 5, output])
    assert [step[1] for step in seen(0)] == pytest.approx([loss, loss, loss, loss + 9])


def test_short_data_uncovers_uneven_steps(run_job):
    verdict = run_job(TRAINING, faults=["short-data:rank=1,batch=4"])
    assert (verdict.cause, verdict.culprit_ranks, len(seen(1))) == ("uneven-steps", [1], 3)
    assert "The bug is in the job" in verdict.notes[-1]


def test_the_clock_jumps_however_it_is_read(run_job):
    body = """
    import threading
    from datetime import datetime
    from time import perf_counter
    read = lambda: [time.time(), time.monotonic_ns() / 1e9, perf_counter(), datetime.now().timestamp()]
    before = read()
    dist.barrier()
    assert isinstance(datetime.now(), datetime) and not threading.Event().wait(0.01)
    print([round((now - then) / 3600) for now, then in zip(read(), before)])
    """
    verdict = run_job(body, faults=["clock:rank=1,seconds=7200"])
    assert [printed(verdict, rank) for rank in range(2)] == ["[0, 0, 0, 0]", "[2, 2, 2, 2]"]


@pytest.mark.parametrize(
    ("spec", "why"),
    [
        ("kill:step=5", "rank 0 had 4 optimizer steps"),
        (
            "kill:rank=1,op=send",
            "rank 1 had 0 send calls (it had all_gather, all_reduce, barrier, broadcast)",
        ),
        ("disk-full:step=1", "no checkpoint that it could act on came after its point"),
        ("raise:error=no.Such", "see the rank's warning"),
    ],
)
def test_a_fault_that_never_fires_is_no_pass(run_job, spec, why):
    verdict = run_job(TRAINING, faults=[spec])
    assert (verdict.outcome, verdict.cause) == ("inconclusive", "fault-not-fired")
    assert verdict.summary.endswith(f"{spec} never fired: {why}")
    assert verdict.faults == [{"spec": spec, "fired": False, "at": []}]


def test_an_expected_failure_does_not_count_if_its_fault_never_fired(tmp_path):
    with pytest.raises(hangproof.JobFailed, match="a fault never fired"):
        hangproof.run(
            write_job(tmp_path, "assert rank\n"), expect="crash", faults=["kill:step=1"], out=tmp_path
        )


LIGHTNING = """
import torch, pytorch_lightning as pl
class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(4, 1)
    def training_step(self, batch):
        self.log("size", 4)
        return self.net(batch).sum()
    def on_train_epoch_end(self):
        print(self.trainer.callback_metrics["size"].item())
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)
saver = pl.callbacks.ModelCheckpoint(".", "{epoch}", save_top_k=-1)
trainer = pl.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=4, callbacks=[saver], enable_progress_bar=False, enable_model_summary=False)
trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(2, 4)))
"""  # noqa: E501


@pytest.mark.slow
def test_lightnings_hooks_metrics_and_checkpoints(run_job):
    faults = ["skew:rank=1,metric=size,nth=2", "raise:rank=1,hook=on_train_epoch_start,nth=3"]
    verdict = run_job(LIGHTNING, prelude="", faults=faults)
    assert (verdict.outcome, verdict.culprit_ranks) == ("crash", [1]), verdict.report
    assert printed(verdict, 1).split() == ["4.0", "8.0"]

    for path in Path().glob("*.ckpt"):
        path.unlink()
    verdict = run_job(LIGHTNING, prelude="", faults=["disk-full:checkpoint=2"])
    assert "No space left on device" in verdict.summary
    assert [path.name for path in Path().glob("*.ckpt")] == ["epoch=0.ckpt"]


@pytest.mark.exhaustive
def test_the_same_through_watch_and_explain(tmp_path):
    launch = by_shell(write_job(tmp_path, LOOP))
    done = command("watch", "--fault", "kill:rank=1,nth=3", "--out", "out", "--", *launch, cwd=tmp_path)
    assert (done.returncode, (tmp_path / "reached-1").read_text()) == (1, "2")
    assert "Injected kill:rank=1,nth=3: fired on rank 1" in command("explain", "out", cwd=tmp_path).stdout
    done = command("watch", "--fault", "kill:rank=5", "--", *launch, cwd=tmp_path)
    assert (done.returncode, "never fired: the job had 2 ranks" in done.stderr) == (2, True)
