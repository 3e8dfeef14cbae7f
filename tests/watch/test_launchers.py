"""The same answer under every launcher, with nothing changed in the job."""

import sys

import pytest

from support import PRELUDE, TORCHRUN, TWO_RANKS, by_shell, free_port, marked_lines, write_job

BUG = """
dist.all_reduce(x)
if rank == 1 and "--fixed" not in sys.argv:
    dist.all_reduce(x)  # here
dist.barrier()
dist.destroy_process_group()
"""
SPAWNED = """
import os, sys, time, torch, torch.distributed as dist
def main(rank, url):
    x = torch.ones(4)
    {before}
    dist.init_process_group("gloo", url, rank=rank, world_size=2)
{body}
if __name__ == "__main__":
    url = "tcp://127.0.0.1:{port}"
    {launch}
"""
MP_SPAWN = "torch.multiprocessing.spawn(main, [url], 2)"
PROCESSES = (
    "ranks = [torch.multiprocessing.Process(target=main, args=(r, url)) for r in range(2)]\n"
    "    [process.start() for process in ranks], [process.join() for process in ranks]"
)
LIGHTNING = """
import sys, torch, pytorch_lightning as pl
class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(4, 1)
    def training_step(self, batch):
        if self.global_rank == 1 and self.global_step == 2 and "--fixed" not in sys.argv:
            self.all_gather(batch)  # here
        return self.net(batch).sum()
    def test_step(self, batch):
        self.log("size", len(batch), sync_dist=True)
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)
if __name__ == "__main__":
    trainer = pl.Trainer(accelerator="cpu", devices=2, strategy="{strategy}", max_epochs=1, logger=False)
    model, data = Model(), torch.utils.data.DataLoader(torch.ones(8, 4))
    trainer.fit(model, data)
    trainer.test(model, data)
"""
ACCELERATE = """
import sys, torch, accelerate
accelerator = accelerate.Accelerator(cpu=True)
if not accelerator.is_main_process and "--fixed" not in sys.argv:
    accelerator.gather(torch.ones(1))  # here
accelerator.wait_for_everyone()
accelerator.end_training()
"""
UNDER_SRUN = PRELUDE.replace('"gloo"', '"gloo", rank=int(os.environ["SLURM_PROCID"]), world_size=2')


def spawned(folder, body, launch=MP_SPAWN, before=""):
    indented = "".join(f"    {line}\n" for line in body.strip().splitlines())
    return write_job(
        folder, SPAWNED.format(body=indented, launch=launch, port=free_port(), before=before), ""
    )


def accelerate_launch(script):
    # On CPU alone it starts one process. Its multi-GPU path is torchrun's, and works without a GPU.
    launch = [sys.executable, "-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes=2"]
    return [*launch, f"--main_process_port={free_port()}", script]


LAUNCHERS = {
    "torchrun": lambda at, *args: [*TWO_RANKS, write_job(at, BUG), *args],
    "a shell script": lambda at, *args: by_shell(write_job(at, BUG), *args),
    "srun's variables, and PYTHONPATH overwritten": lambda at, *args: by_shell(
        write_job(at, BUG, UNDER_SRUN), *args, variables="SLURM_PROCID=$r SLURM_NTASKS=2 PYTHONPATH=."
    ),
    "mp.spawn": lambda at, *args: [sys.executable, spawned(at, BUG), *args],
    "forked processes": lambda at, *args: [sys.executable, spawned(at, BUG, PROCESSES), *args],
    "ddp": lambda at, *args: [sys.executable, write_job(at, LIGHTNING.format(strategy="ddp"), ""), *args],
    "ddp_spawn": lambda at, *args: [
        sys.executable,
        write_job(at, LIGHTNING.format(strategy="ddp_spawn"), ""),
        *args,
    ],
    "accelerate": lambda at, *args: [*accelerate_launch(write_job(at, ACCELERATE, "")), *args],
}


@pytest.mark.parametrize("launcher", LAUNCHERS.values(), ids=LAUNCHERS)
def test_a_hang_is_named(watch, tmp_path, launcher):
    verdict = watch(launcher(tmp_path))
    assert (verdict.outcome, verdict.certain, verdict.culprit_ranks) == ("hang", True, [1]), verdict.report
    assert [verdict.sites[0].line] == marked_lines(tmp_path / "job.py")


@pytest.mark.parametrize("launcher", LAUNCHERS.values(), ids=LAUNCHERS)
def test_its_fix_passes(watch, tmp_path, launcher):
    verdict = watch(launcher(tmp_path, "--fixed"))
    assert (verdict.outcome, verdict.exit_codes, verdict.notes) == ("pass", [0, 0], []), verdict.report


RESTARTED = """
attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
store = dist.PrefixStore(str(attempt), next(dist.rendezvous("env://"))[0])  # gloo would find stale addresses
rank = int(os.environ["RANK"])
if (attempt, rank) == (0, 1):
    sys.exit(3)
dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
x = torch.ones(4)
try:
    dist.all_reduce(x)
    if (attempt, rank) == (1, 0):
        os.kill(os.getpid(), 9)
    dist.all_reduce(x)
finally:
    dist.barrier()
"""


@pytest.mark.parametrize("args", [[], ["--fixed"]], ids=["then hangs", "then passes"])
def test_a_job_that_is_restarted_twice(watch, tmp_path, args):
    script = write_job(tmp_path, RESTARTED + BUG, "import os, sys, torch, torch.distributed as dist\n")
    verdict = watch([*TORCHRUN, "--standalone", "--nproc-per-node=2", "--max-restarts=2", script, *args])
    assert verdict.outcome == ("pass" if args else "hang"), verdict.report
    assert [site.line for site in verdict.sites[:1]] == ([] if args else marked_lines(script))
    assert verdict.notes == [
        "attempt 1 of 3 ended as crash: rank 1 exited with status 3",
        "attempt 2 of 3 ended as crash: rank 0 died of SIGKILL",
    ]


RAISES = "if rank == 1:\n    raise ValueError('bad batch')  # here\ntime.sleep(999)\n"
KILLED = "if rank == 1:\n    os.kill(os.getpid(), 9)\ndist.all_reduce(x)\n"
LEAVES = "if rank == 1:\n    sys.exit(0)\ndist.all_reduce(x)  # here\n"


@pytest.mark.parametrize(
    ("launcher", "cause"),
    [
        (lambda at: [*TWO_RANKS, write_job(at, RAISES)], "exception"),
        (lambda at: [sys.executable, spawned(at, RAISES)], "exception"),
        (lambda at: [sys.executable, spawned(at, "pass", before="assert rank == 0  # here")], "exception"),
        (lambda at: [sys.executable, spawned(at, KILLED)], "killed"),
        (lambda at: by_shell(write_job(at, "dist.barrier()\n" + KILLED)), "killed"),
        (lambda at: [*TWO_RANKS, write_job(at, "dist.barrier()\n" + LEAVES)], "skipped-collective"),
    ],
    ids=["torchrun", "mp.spawn", "before joining", "killed", "killed under a shell", "leaves early"],
)
def test_the_first_failure_is_blamed_and_not_the_ranks_that_it_took_down(watch, tmp_path, launcher, cause):
    verdict = watch(launcher(tmp_path))
    assert (verdict.cause, verdict.culprit_ranks) == (cause, [1]), verdict.report
    assert [site.line for site in verdict.sites[:1]] == marked_lines(tmp_path / "job.py")


LINGERS = """
import atexit
def linger():
    open("ended", "w").close()
    time.sleep(999)
dist.barrier()
if rank == 0:
    atexit.register(linger)
    sys.exit({status})
while not os.path.exists("ended"):
    time.sleep(0.01)
{failure}
"""


@pytest.mark.parametrize(
    ("status", "failure", "summary"),
    [
        (0, "__import__('atexit').register(os.abort)", "rank 1 died of SIGABRT"),
        (3, "sys.exit(4)", "rank 0 exited with status 3"),
    ],
)
def test_a_rank_that_is_stopped_as_it_exits_keeps_its_own_status(watch, tmp_path, status, failure, summary):
    verdict = watch([sys.executable, spawned(tmp_path, LINGERS.format(status=status, failure=failure))])
    assert verdict.summary == summary, verdict.report


def test_a_correct_job_does_not_lose_the_race_between_gloo_and_pythons_exit(watch, tmp_path):
    body = """
    def last_call():
        dist.all_reduce(torch.ones(4), async_op=True)
        end = time.monotonic() + 0.5
        while time.monotonic() < end:  # gloo's thread now waits for the GIL, to free the tensor
            pass
    sys.setswitchinterval(1000)
    dist.barrier()
    __import__("atexit").register(last_call)
    """
    verdict = watch([*TWO_RANKS, write_job(tmp_path, body)])
    assert (verdict.outcome, verdict.exit_codes) == ("pass", [0, 0]), verdict.report


def test_a_rank_whose_ledger_filled_the_disk_is_not_taken_for_dead(watch, tmp_path):
    body = """
    import resource
    dist.barrier()
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
    dist.all_reduce(x)
    """
    verdict = watch(by_shell(write_job(tmp_path, body)))
    assert (verdict.outcome, verdict.cause) == ("inconclusive", "missing-record"), verdict.report


def test_a_rank_that_never_reaches_the_rendezvous(watch, tmp_path):
    stuck = "rank and __import__('threading').Event().wait()  # here"
    verdict = watch([sys.executable, spawned(tmp_path, "pass", before=stuck)], stall=3)
    assert (verdict.cause, verdict.certain, verdict.culprit_ranks) == ("stalled-rank", False, [1])
    assert "rank 0 waited in init_process_group" in verdict.summary
    assert [verdict.sites[0].line] == marked_lines(tmp_path / "job.py")


def test_a_rank_that_was_never_started(watch, tmp_path):
    verdict = watch(by_shell(write_job(tmp_path, ""), variables="RANK=$r WORLD_SIZE=3"), stall=3)
    assert (verdict.cause, verdict.certain, verdict.culprit_ranks) == ("rendezvous", False, [2]), (
        verdict.report
    )


def test_another_program_with_a_ranks_variables_is_not_taken_for_it(watch, tmp_path):
    script = write_job(tmp_path, "dist.barrier()\n")
    late = f"sh -c '{sys.executable} -c pass; sleep $(($RANK * 5)); {sys.executable} \"$1\"'"
    command = by_shell(script)
    command[2] = command[2].replace(f"{sys.executable} {script}", f"{late} - {script}")
    verdict = watch(command)
    assert verdict.outcome == "pass", verdict.report


def test_a_silent_desync_is_kept_through_many_later_groups(watch, tmp_path):
    body = """
    def first():
        dist.all_reduce(x)  # here
    def second():
        dist.all_reduce(x)
    for reduce in (second, first) if rank else (first, second):
        reduce()
    for turn in range(12):
        dist.destroy_process_group()
        dist.init_process_group("gloo", f"file://{os.getcwd()}/store-{turn}", rank=rank, world_size=2)
        dist.barrier()
        time.sleep(0.1)
    """
    verdict = watch(by_shell(write_job(tmp_path, body)))
    assert (verdict.outcome, verdict.cause) == ("desync", "reordered-collectives"), verdict.report
