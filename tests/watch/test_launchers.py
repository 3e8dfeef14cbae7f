"""The same answer under every launcher, with nothing changed in the job.

Each launcher starts cold once. For the other cases it runs in the warm Python.
"""

import sys

import pytest

from support import ONE_NODE, PRELUDE, TWO_RANKS, by_shell, by_torchrun, free_port, marked_lines, write_job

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
MP_FORK = "torch.multiprocessing.start_processes(main, [url], 2, start_method='fork')"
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
if not accelerator.is_main_process:
    accelerator.gather(torch.ones(1))  # here
accelerator.wait_for_everyone()
accelerator.end_training()
"""
UNDER_SRUN = PRELUDE.replace('"gloo"', '"gloo", rank=int(os.environ["SLURM_PROCID"]), world_size=2')


def spawned(folder, body, launch=MP_FORK, before=""):
    indented = "".join(f"    {line}\n" for line in body.strip().splitlines())
    return write_job(
        folder, SPAWNED.format(body=indented, launch=launch, port=free_port(), before=before), ""
    )


def accelerate_launch(script):
    # On CPU alone it starts one process. Its multi-GPU path is torchrun's, and works without a GPU.
    launch = [sys.executable, "-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes=2"]
    return [*launch, f"--main_process_port={free_port()}", script]


def lightning(folder, strategy):
    return [sys.executable, write_job(folder, LIGHTNING.format(strategy=strategy), "")]


def assert_hangs_at_the_marked_line(verdict):
    assert (verdict.outcome, verdict.certain, verdict.culprit_ranks) == ("hang", True, [1]), verdict.report
    assert ([verdict.sites[0].line], verdict.world_size) == (marked_lines("job.py"), 2)


def assert_passes(verdict):
    assert (verdict.outcome, verdict.exit_codes, verdict.notes) == ("pass", [0, 0], []), verdict.report


COLD = {
    "torchrun": lambda at: [*TWO_RANKS, write_job(at, BUG)],
    "a shell script with srun's variables, and PYTHONPATH overwritten": lambda at: by_shell(
        write_job(at, BUG, UNDER_SRUN), variables="SLURM_PROCID=$r SLURM_NTASKS=2 PYTHONPATH=."
    ),
    "mp.spawn": lambda at: [sys.executable, spawned(at, BUG, MP_SPAWN)],
    "ddp": lambda at: lightning(at, "ddp"),
    "ddp_spawn": lambda at: lightning(at, "ddp_spawn"),
    "accelerate": lambda at: accelerate_launch(write_job(at, ACCELERATE, "")),
}
WARM = {
    "torchrun": lambda python, at, *args: [*by_torchrun(python, *ONE_NODE), write_job(at, BUG), *args],
    "a shell script": lambda python, at, *args: by_shell(write_job(at, BUG), *args, python=python),
    "srun's variables": lambda python, at, *args: by_shell(
        write_job(at, BUG, UNDER_SRUN), *args, variables="SLURM_PROCID=$r SLURM_NTASKS=2", python=python
    ),
    "start_processes": lambda python, at, *args: [*python, spawned(at, BUG), *args],
    "forked processes": lambda python, at, *args: [*python, spawned(at, BUG, PROCESSES), *args],
}


def tier_of(name):
    """These are the costliest, and "ddp" and "mp.spawn" start their ranks in the same ways."""
    return pytest.mark.exhaustive if name in ("ddp_spawn", "accelerate") else pytest.mark.slow


@pytest.mark.parametrize(
    "launcher", [pytest.param(COLD[name], id=name, marks=tier_of(name)) for name in COLD]
)
def test_a_hang_is_named_after_a_cold_start(watch, tmp_path, launcher):
    assert_hangs_at_the_marked_line(watch(launcher(tmp_path)))


@pytest.mark.parametrize("launcher", WARM.values(), ids=WARM)
def test_a_hang_is_named_and_its_fix_passes(watch, warm_python, tmp_path, launcher):
    assert_hangs_at_the_marked_line(watch(launcher(warm_python, tmp_path)))
    assert_passes(watch(launcher(warm_python, tmp_path, "--fixed")))


EXTRA_CALL = """
for step in range(4):
    dist.all_reduce(x)
    if rank == 1 and step == 2:
        dist.all_reduce(x)  # here
dist.barrier()
"""
SKIPPED_BACKWARD = """
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
for step in range(5):
    loss = model(x).sum()
    if rank == 1 and step == 3:
        continue
    loss.backward()  # here
dist.barrier()
"""
SHORT_LOOP = """
dist.broadcast(x, 0)
for _ in range(4 - rank):
    dist.all_reduce(x)  # here
dist.barrier()
"""
ROLES_THEN_A_SKIP = """
for step in range(4):
    if rank == 0:
        dist.broadcast(x * step, 0)
    else:
        dist.broadcast(x, 0)
    if rank == 0 or step < 2:
        dist.all_reduce(x)  # here
dist.barrier()
"""
THREAD = "__import__('threading').Thread(target=main, args=(1, url)).start() if os.fork() else main(0, url)"
CHILD = (
    "torch.multiprocessing.get_context({!r}).Process(target=main, args=(1, url)).start()\n    main(0, url)"
)
OS_FORK = "os.fork() or sys.exit(main(1, url))\n    main(0, url)"


@pytest.mark.parametrize(
    ("body", "launch"),
    [
        pytest.param(EXTRA_CALL, OS_FORK, id="os.fork"),
        pytest.param(SKIPPED_BACKWARD, CHILD.format("fork"), id="fork"),
        pytest.param(ROLES_THEN_A_SKIP, OS_FORK, id="roles"),
        pytest.param(EXTRA_CALL, THREAD, id="thread"),
        pytest.param(ROLES_THEN_A_SKIP, THREAD, id="thread-roles"),
        pytest.param(SHORT_LOOP, CHILD.format("spawn"), id="spawn", marks=pytest.mark.exhaustive),
    ],
)
def test_a_parent_that_is_a_rank_does_not_differ_from_its_child(watch, warm_python, tmp_path, body, launch):
    verdict = watch([*warm_python, spawned(tmp_path, body, launch)])
    assert_hangs_at_the_marked_line(verdict)
    assert {site.function for site in verdict.sites} == {"main"}, verdict.report


ROLES_IN_HELPERS = """
def hand_out():
    dist.scatter(x, [x.clone(), x.clone()], 0)
def take():
    dist.scatter(x, None, 0)
for batch in ([1, 1], [1, 1], [1, 0], [1, 1]):
    if rank == 0:
        hand_out()
    else:
        take()
    if not batch[rank]:
        continue
    dist.all_reduce(x)  # here
"""
ROLES_BY_ELIF = """
step = 0
while step < 5:
    if rank > 1:
        pass
    elif rank == 1:
        dist.gather(x, None, 0)
    else:
        dist.gather(x, [x.clone(), x.clone()], 0)
    step += 1
    if step * rank != 3:
        dist.barrier()  # here
"""
ROLES_AFTER_THE_CALL = """
for step in range(4):
    if (rank, step) != (1, 2):
        dist.all_reduce(x)  # here
    if rank == 0:
        dist.broadcast(x + 1, 0)
    else:
        dist.broadcast(x, 0)
"""


@pytest.mark.parametrize(
    "body",
    [ROLES_IN_HELPERS, ROLES_BY_ELIF, ROLES_AFTER_THE_CALL],
    ids=["in helpers", "by elif", "after the call"],
)
def test_the_two_ends_of_one_collective_are_not_blamed_for_a_skip(watch, warm_python, tmp_path, body):
    """`watch` records no paths, so this is from the stacks and the source."""
    assert_hangs_at_the_marked_line(watch([*warm_python, spawned(tmp_path, body)]))


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "ddp_fork"])  # ddp_fork has ddp_spawn's launcher
def test_lightning_fits_and_then_tests(watch, warm_python, tmp_path, strategy):
    _, script = lightning(tmp_path, strategy)
    assert_passes(watch([*warm_python, script, "--fixed"]))


RESTARTED = """
attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
rank = int(os.environ["RANK"])
if (attempt, rank) == (0, 1):
    sys.exit(3)
import torch, torch.distributed as dist
store = dist.PrefixStore(str(attempt), next(dist.rendezvous("env://"))[0])  # gloo would find stale addresses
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


RESTARTS = """
import os, runpy, torch
def main(rank):
    os.environ["RANK"] = str(rank)
    runpy.run_path("job.py")
for attempt, port in enumerate({ports}):
    os.environ.update(TORCHELASTIC_RESTART_COUNT=str(attempt), MASTER_PORT=str(port))
    try:
        torch.multiprocessing.start_processes(main, nprocs=2, start_method="fork")
    except torch.multiprocessing.ProcessExitedException:
        pass
"""
EARLIER_ATTEMPTS = [
    "attempt 1 of 3 ended as crash: rank 1 exited with status 3",
    "attempt 2 of 3 ended as crash: rank 0 died of SIGKILL",
]


@pytest.mark.slow
def test_a_job_that_torchrun_restarts_twice_and_that_then_hangs(watch, tmp_path):
    verdict = watch(
        [*TWO_RANKS, "--max-restarts=2", write_job(tmp_path, RESTARTED + BUG, "import os, sys\n")]
    )
    assert_hangs_at_the_marked_line(verdict)
    assert verdict.notes == EARLIER_ATTEMPTS


def test_a_job_that_is_restarted_twice_and_then_passes(watch, warm_python, tmp_path):
    write_job(tmp_path, RESTARTED + BUG, "import os, sys\n")
    launcher = write_job(tmp_path, RESTARTS.format(ports=[free_port() for _ in range(3)]), "", "launch.py")
    verdict = watch([*warm_python, launcher, "--fixed"], env={"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"})
    assert (verdict.outcome, verdict.notes) == ("pass", EARLIER_ATTEMPTS), verdict.report


RAISES = "if rank == 1:\n    raise ValueError('bad batch')  # here\ntime.sleep(999)\n"
KILLED = "if rank == 1:\n    os.kill(os.getpid(), 9)\ndist.all_reduce(x)\n"
LEAVES = "if rank == 1:\n    sys.exit(0)\ndist.all_reduce(x)  # here\n"


@pytest.mark.parametrize(
    ("launcher", "cause"),
    [
        pytest.param(lambda _, at: [*TWO_RANKS, write_job(at, RAISES)], "exception", marks=pytest.mark.slow),
        (lambda python, at: [*python, spawned(at, RAISES)], "exception"),
        (lambda python, at: [*python, spawned(at, "pass", before="assert rank == 0  # here")], "exception"),
        (lambda python, at: [*python, spawned(at, KILLED)], "killed"),
        (lambda python, at: by_shell(write_job(at, "dist.barrier()\n" + KILLED), python=python), "killed"),
        (
            lambda python, at: [*by_torchrun(python, *ONE_NODE), write_job(at, "dist.barrier()\n" + LEAVES)],
            "skipped-collective",
        ),
    ],
    ids=["torchrun", "start_processes", "before joining", "killed", "killed under a shell", "leaves early"],
)
def test_the_first_failure_is_blamed_and_not_the_ranks_that_it_took_down(
    watch, warm_python, tmp_path, launcher, cause
):
    verdict = watch(launcher(warm_python, tmp_path))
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
@pytest.mark.slow
def test_a_rank_that_is_stopped_as_it_exits_keeps_its_own_status(
    watch, warm_python, tmp_path, status, failure, summary
):
    # Spawned, as a fork runs no atexit.
    script = spawned(tmp_path, LINGERS.format(status=status, failure=failure), MP_SPAWN)
    verdict = watch([*warm_python, script])
    assert verdict.summary == summary, verdict.report


@pytest.mark.slow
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
    assert_passes(watch([*TWO_RANKS, write_job(tmp_path, body)]))


def test_a_rank_whose_ledger_filled_the_disk_is_not_taken_for_dead(watch, warm_python, tmp_path):
    body = """
    import resource
    dist.barrier()
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
    dist.all_reduce(x)
    """
    verdict = watch(by_shell(write_job(tmp_path, body), python=warm_python))
    assert (verdict.outcome, verdict.cause) == ("inconclusive", "missing-record"), verdict.report


def test_a_rank_that_never_reaches_the_rendezvous(watch, warm_python, tmp_path):
    stuck = "rank and __import__('threading').Event().wait()  # here"
    verdict = watch([*warm_python, spawned(tmp_path, "pass", before=stuck)], stall=2)
    assert (verdict.cause, verdict.certain, verdict.culprit_ranks) == ("stalled-rank", False, [1])
    assert "rank 0 waited in init_process_group" in verdict.summary
    assert [verdict.sites[0].line] == marked_lines(tmp_path / "job.py")


def test_a_rank_that_was_never_started(watch, warm_python, tmp_path):
    verdict = watch(
        by_shell(write_job(tmp_path, ""), variables="RANK=$r WORLD_SIZE=3", python=warm_python), stall=2
    )
    assert (verdict.cause, verdict.certain, verdict.culprit_ranks) == ("rendezvous", False, [2]), (
        verdict.report
    )


def test_another_program_with_a_ranks_variables_is_not_taken_for_it(watch, warm_python, tmp_path):
    """Rank 0 waits in the rendezvous, for longer than a proof takes, when rank 1's first program has exited."""
    script = write_job(tmp_path, "dist.barrier()\n", "open('started', 'w')\n" + PRELUDE)
    (tmp_path / "start.sh").write_text(f"""
        {sys.executable} -c pass
        if [ $RANK = 1 ]; then
            until [ -e started ]; do sleep 0.05; done
            sleep 1.5
        fi
        {" ".join(warm_python)} "$1"
    """)
    assert_passes(watch(by_shell(script, python=["sh", "start.sh"])))


def test_a_silent_desync_is_kept_through_many_later_groups(watch, warm_python, tmp_path):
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
    verdict = watch(by_shell(write_job(tmp_path, body), python=warm_python))
    assert (verdict.outcome, verdict.cause) == ("desync", "reordered-collectives"), verdict.report
