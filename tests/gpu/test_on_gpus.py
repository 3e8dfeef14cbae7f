"""The recorder and the plugin on CUDA tensors. These need GPUs, or tests/cuda_stand_in, and skip without."""

import os
import time
import weakref
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import hangproof
from hangproof.plugin import gpus
from hangproof.rank.record import accelerators
from hangproof.rank.state import state

SECONDS_OF_KERNEL = 40
LONG_KERNEL = 4 * 10**9  # cycles: about 2 s


def train(device, steps):
    model = DistributedDataParallel(torch.nn.Linear(8, 1).to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.randn(4, 8, device=device)).sum().backward()
        optimizer.step()
    return model.module.weight.detach()


@pytest.mark.ranks([1, 2], backend=["gloo", "nccl"], device="cuda")
def test_training_keeps_the_ranks_weights_equal(dist_env):
    assert torch.cuda.current_device() == dist_env.device.index
    weights = train(dist_env.device, 20)
    first = weights.clone()
    dist.broadcast(first, src=0)
    assert torch.equal(first, weights)


@pytest.mark.ranks(2, backend=["gloo", "nccl"], device="cuda", expect="uneven-steps")
def test_a_backward_on_autograds_thread_is_not_taken_for_a_second_thread(dist_env):
    train(dist_env.device, 4 + dist_env.rank)
    dist.barrier()


@pytest.mark.ranks(2, backend="nccl")
def test_recording_neither_synchronises_nor_keeps_a_tensor(dist_env):
    tensor = torch.ones(4, device=dist_env.device)
    dist.all_reduce(tensor)
    torch.cuda.synchronize()
    torch.cuda._sleep(LONG_KERNEL)
    dist.all_reduce(tensor)
    assert not torch.cuda.current_stream().query()
    dist.barrier()
    assert state.recorder
    tensor = weakref.ref(tensor)
    while tensor() is not None:  # the watchdog lets go of a finished call a moment later
        time.sleep(0.1)


@pytest.mark.slow
@pytest.mark.ranks([1, 2], backend="nccl")
def test_the_device_answers_the_recorders_questions(dist_env):
    cuda, names = accelerators.behind("nccl", "cuda"), [None] * dist_env.world_size
    dist.all_gather_object(names, cuda.identify(dist_env.device))
    assert len(set(names)) == dist_env.world_size and all(names)
    torch.cuda._sleep(LONG_KERNEL)
    is_reached = cuda.mark(dist_env.device)
    assert not is_reached()
    torch.cuda.synchronize()
    assert is_reached()
    tensor = torch.ones(1, device=dist_env.device)
    torch.cuda._sleep(LONG_KERNEL)
    has_ended = cuda.follow(dist.all_reduce(tensor, async_op=True))
    assert not has_ended()
    while not has_ended():  # the watchdog sees it a moment after the device
        time.sleep(0.1)
    assert tensor.item() == dist_env.world_size


@pytest.mark.ranks([1, 2], backend="nccl")
def test_a_graph_is_recorded_at_each_replay(dist_env):
    tensor, graph = torch.ones(1, device=dist_env.device), torch.cuda.CUDAGraph()
    dist.all_reduce(tensor)
    (group,) = (group for group in state.recorder.groups.states if group.queues)
    with torch.cuda.graph(graph):
        dist.all_reduce(tensor)
    assert group.next_sequence == 1
    graph.replay(), graph.replay()
    assert (group.next_sequence, tensor.item()) == (3, dist_env.world_size**3)


@pytest.mark.ranks(2, backend="nccl")
def test_a_batched_ring(dist_env):
    own, theirs = (torch.full((1 << 20,), float(dist_env.rank), device=dist_env.device) for _ in range(2))
    peer = 1 - dist_env.rank
    for work in dist.batch_isend_irecv(
        [dist.P2POp(dist.isend, own, peer), dist.P2POp(dist.irecv, theirs, peer)]
    ):
        work.wait()
    assert theirs[0].item() == peer


@pytest.mark.slow
@pytest.mark.ranks([1, 2], backend="nccl", stall=SECONDS_OF_KERNEL / 2)
def test_a_long_kernel_is_no_stall(dist_env):
    tensor = torch.ones(1, device=dist_env.device)
    torch.cuda._sleep(SECONDS_OF_KERNEL * 2 * 10**9)  # cycles, at 2 GHz or less
    dist.all_reduce(tensor)
    assert tensor.item() == dist_env.world_size


@pytest.mark.ranks(2, backend="nccl", init=False, expect="shared-device")
def test_two_ranks_on_one_gpu_are_named():
    torch.cuda.set_device(0)
    dist.init_process_group("nccl")
    dist.all_reduce(torch.ones(1, device="cuda"))


@pytest.mark.slow
@pytest.mark.ranks(2, backend="nccl", init=False, stall=600, expect="stalled-rank")
def test_the_watchdog_is_a_symptom(dist_env):
    dist.init_process_group("nccl", timeout=timedelta(seconds=20), device_id=dist_env.device)
    dist.barrier()
    if dist_env.rank == 1:
        os.read(os.pipe()[0], 1)
    dist.barrier()


def model_on_a_gpu():
    dist.init_process_group("gloo")
    model = torch.nn.Linear(2, 1).cuda()
    return model, model(torch.ones(2, device="cuda"))


@pytest.mark.multigpu
def test_returned_tensors_arrive_on_the_cpu(pytestconfig, tmp_path):
    gpus.require(pytestconfig, 1)
    ((model, output),) = hangproof.run(model_on_a_gpu, 1, out=tmp_path).results
    assert output.requires_grad
    torch.testing.assert_close(model(torch.ones(2)), output)  # which compares the devices too
