"""The compiled recorder takes NCCL's calls too, and those of autograd's device thread, and writes the same ledger."""

import pytest

import hangproof
from hangproof.plugin import gpus
from hangproof.rank.record import native
from rank.test_compiled import cache, ledger_of  # noqa: F401
from support import write_job

pytestmark = [pytest.mark.multigpu, pytest.mark.slow]

JOB = """
import os, queue, sys, threading, time
import torch, torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from hangproof.rank.record import recorder
rank = int(os.environ["RANK"])
torch.cuda.set_device(device := torch.device("cuda", rank))
dist.init_process_group("nccl", device_id=device)
in_python, called = [], recorder.Recorder.called
recorder.Recorder.called = lambda *args, **kwargs: in_python.append(1) or called(*args, **kwargs)
x = torch.ones(4, device=device)
replicated = nn.parallel.DistributedDataParallel(nn.Linear(4, 4).to(device))
on_gloo = nn.parallel.DistributedDataParallel(nn.Linear(4, 4).to(device), process_group=dist.new_group(backend="gloo"))
sharded = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)).to(device)
for module in (*sharded, sharded):
    fully_shard(module)
on_cpu, on_gpu = torch.ones(4, requires_grad=True), torch.ones(4, device=device, requires_grad=True)
reduced = queue.SimpleQueue()
def wait_on_two_lines(gradient):  # the main thread runs it, while autograd's runs the next
    reduced.get()
    reduced.get()
def reduce_beside_each(gradient):
    main, start = threading.main_thread().ident, wait_on_two_lines.__code__.co_firstlineno
    for line in (start + 1, start + 2):
        while sys._current_frames()[main].f_lineno != line:
            time.sleep(0.001)
        reduced.put(dist.all_reduce(x))
on_cpu.register_hook(wait_on_two_lines)
on_gpu.register_hook(reduce_beside_each)
for step in range(8):
    before = len(in_python)
    for model in (replicated, on_gloo, sharded):
        model(x).sum().backward()
        model(x).mean().backward()  # the same hooks, for another line
    (on_cpu.sum() + on_gpu.sum().cpu()).backward()
    dist.all_reduce(x.clone(), async_op=True).wait()
    (dist.recv if rank else dist.send)(x, 1 - rank)
    messages = [dist.P2POp(op, x.clone(), 1 - rank) for op in (dist.isend, dist.irecv)]
    for work in dist.batch_isend_irecv(messages):
        work.wait()
    if rank == 0:
        with dist._time_estimator(group=dist.group.WORLD, device=device):
            dist.all_reduce(x)
open(f"in-python-{rank}", "w").write(str(len(in_python) - before))
dist.barrier()
dist.destroy_process_group()
"""


def test_both_recorders_agree(request, tmp_path, pytestconfig):
    gpus.require(pytestconfig, 2)
    script, ledgers, in_python = write_job(tmp_path, JOB, prelude=""), [], []
    for env in ({native.SWITCH: "0"}, {"HANGPROOF_CACHE": str(request.getfixturevalue("cache"))}):
        verdict = hangproof.run(script, cwd=tmp_path, out=tmp_path, env=env)
        ledgers.append(ledger_of(verdict, 0) + ledger_of(verdict, 1))
        in_python.append(int((tmp_path / "in-python-0").read_text()))
    for in_one, in_the_other in zip(*ledgers, strict=True):
        assert in_one == in_the_other
    assert in_python[0] >= 10 and in_python[1] == 0, "in the last step"
