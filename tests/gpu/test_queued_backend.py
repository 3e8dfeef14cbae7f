"""The test backend has the timing that it claims to have, and the recorder copes with that timing."""

from pathlib import Path

import pytest

from hangproof.ledger.reader import Reader
from hangproof.model.history import State
from histories import new_history
from support import marked_lines


def assert_passes(verdict):
    assert (verdict.outcome, verdict.backend) == ("pass", "queued"), verdict.report


def assert_names(verdict, outcome, cause, culprits):
    assert (verdict.outcome, verdict.cause, verdict.culprit_ranks) == (outcome, cause, culprits), (
        verdict.report
    )
    assert verdict.sites[0].line in marked_lines(verdict.sites[0].file), verdict.report


def calls_of(verdict, rank):
    (ledger,) = Path(verdict.run_dir).glob(f"ledgers/rank-{rank}-*.records")
    history = new_history(verdict.world_size)
    Reader(str(ledger.with_suffix(""))).read_into(history, history.ranks[rank])
    return [call for call in history.ranks[rank].calls if call.group.backend]


def test_a_host_runs_a_whole_training_ahead_of_its_peer_and_spins_only_when_it_reads(run_queued):
    verdict = run_queued("""
        model = DDP(nn.Linear(4, 1, bias=False))
        optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
        def step():
            optimizer.zero_grad()
            model(x * (rank + 1)).sum().backward()
            optimizer.step()
        step(), step()  # DDP reads from the device in its second step
        before, syncs = model.module.weight.clone(), queued.DEVICE.synchronisations
        while rank == 1 and not os.path.exists("ahead"):
            time.sleep(0.01)
        for _ in range(40):
            step()
        assert dist.group.WORLD.allreduce([x.clone()]).get_future().done()
        assert queued.DEVICE.synchronisations == syncs, "the recorder must not synchronise"
        if rank == 0:
            assert queued.DEVICE.is_busy_with([model.module.weight])
            open("ahead", "w").close()
        torch.testing.assert_close((before - model.module.weight).mean().item(), 40 * 1.5)
    """)
    assert_passes(verdict)


def test_a_mismatch_never_completes_and_raises_nothing(run_queued):
    # Without a recorder nothing ends this job early. The first call shows that the two ranks can talk.
    verdict = run_queued("""
        from hangproof.rank.startup import ledger_files
        ledger_files.close_ledger()
        dist.all_reduce(x)
        assert x[0].item() == 2
        y = torch.ones(4 + rank)
        dist.all_reduce(y)
        y[0].item()  # here
    """, stall=1, timeout=2)  # fmt: skip
    assert "spun on one line" in verdict.summary, verdict.report
    assert verdict.sites[0].line in marked_lines(verdict.sites[0].file)


def test_no_tensor_or_graph_is_kept_alive(run_queued):
    verdict = run_queued("""
        import weakref
        from torch.multiprocessing.reductions import StorageWeakRef
        tensors = [torch.ones(4) for _ in range(4)]
        storages = [StorageWeakRef(tensor.untyped_storage()) for tensor in tensors]
        dist.all_reduce(tensors[0])
        dist.all_reduce(tensors[1], async_op=True).wait()
        ops = [dist.P2POp(dist.isend, tensors[2], 1 - rank), dist.P2POp(dist.irecv, tensors[3], 1 - rank)]
        dist.batch_isend_irecv(ops)[0].wait()
        graph = queued.Graph()
        graph.capture_begin()
        dist.all_reduce(tensors[0])
        graph.capture_end()
        graph.replay()
        dist.barrier()
        graph = weakref.ref(graph)
        del tensors, ops
        assert graph() is None
        while not all(storage.expired() for storage in storages):  # gloo's threads let go a moment later
            time.sleep(0.01)
    """, stall=10)  # fmt: skip
    assert_passes(verdict)


def test_batched_and_coalesced_calls_are_recorded_and_hold_the_device_together(run_queued):
    verdict = run_queued("""
        received = torch.zeros(4)
        ops = [dist.P2POp(dist.isend, x * rank, 1 - rank, tag=rank), dist.P2POp(dist.irecv, received, 1 - rank)]
        (work,) = dist.batch_isend_irecv(ops)
        work.wait()
        parts = [torch.ones(2), torch.ones(3)]
        with dist._coalescing_manager(device=torch.device("cpu")):
            for part in parts:
                dist.all_reduce(part)
        dist.isend(x, 1) if rank == 0 else dist.recv(x, 0)  # NCCL does not cancel a call whose handle is dropped
        dist.barrier()
        assert (received.sum().item(), parts[1].sum().item()) == (4 * (1 - rank), 6)
    """)
    assert_passes(verdict)
    send, recv, coalesced, dropped, barrier = calls_of(verdict, 0)
    assert (send.op, recv.op, coalesced.op, coalesced.count) == ("send", "recv", "all_reduce", 5)
    assert recv.number < send.held_at < recv.held_at < coalesced.number < coalesced.held_at
    assert (dropped.state, dropped.held_at) == (State.ACCEPTED, 0)
    assert [call.state for call in (send, coalesced, barrier)] == [State.ACCEPTED] * 2 + [State.DONE]


GRAPHS = """
dist.barrier()
y, graphs = torch.ones(2), {"x": queued.Graph(), "y": queued.Graph()}
for name in sorted(graphs, reverse=bool(rank)):
    graphs[name].capture_begin()
    dist.all_reduce(x if name == "x" else y)
    graphs[name].capture_end()
for step in range(3):
    graphs["x"].replay()
    if (rank, step) != {skip}:
        graphs["y"].replay()  # here
dist.barrier()
assert (x[0].item(), y[0].item()) == (8, 8)
"""


def test_a_captured_call_gets_a_sequence_number_at_each_replay_and_not_at_the_capture(run_queued):
    verdict = run_queued(GRAPHS.replace("{skip}", "None"))
    assert_passes(verdict)
    assert verdict.collectives == 2 + 3 * 2
    assert_names(run_queued(GRAPHS.replace("{skip}", "(1, 1)")), "hang", "skipped-collective", [1])


@pytest.mark.parametrize("eager", [False, True], ids=["lazy", "eager"])
def test_two_ranks_on_one_device_are_named(run_queued, eager):
    verdict = run_queued(
        "dist.all_reduce(x)  # here\n", 3, eager, before="queued.DEVICE.index = min(queued.DEVICE.index, 1)"
    )
    assert (verdict.outcome, verdict.cause, verdict.culprit_ranks) == ("crash", "shared-device", [1, 2])
    assert verdict.summary == "ranks 1 and 2 picked the same device"
    assert ("init_process_group" if eager else "all_reduce") in verdict.report


def test_a_rejected_first_call_gets_no_sequence_number(run_queued):
    verdict = run_queued("""
        import contextlib
        if rank == 0:
            with contextlib.suppress(RuntimeError):
                dist.group.WORLD.monitored_barrier(datetime.timedelta(seconds=600))
        dist.all_reduce(x)
        assert x[0].item() == 2
    """)
    assert_passes(verdict)


def test_an_error_of_the_device_that_every_rank_meets_in_a_barrier_is_a_crash(run_queued):
    verdict = run_queued("queued.DEVICE.compute(lambda: 1 / 0, [])\ndist.barrier()  # here\n")
    assert (verdict.outcome, verdict.cause) == ("crash", "exception"), verdict.report
    assert "ZeroDivisionError" in verdict.summary


@pytest.mark.parametrize(
    "leaving", ["sys.exit()", "dist.destroy_process_group(); time.sleep(999)"], ids=["exit", "destroy"]
)
def test_a_host_that_spins_for_a_rank_that_has_left_is_proof(run_queued, leaving):
    verdict = run_queued(f"""
        for step in range(50):
            if rank == 1 and step == 3:
                queued.synchronize()
                {leaving}
            dist.all_reduce(x)  # here
        x[0].item()
    """, stall=3600)  # fmt: skip
    assert_names(verdict, "hang", "uneven-steps", [1])
    assert verdict.certain


def test_a_call_that_nobody_answers_or_reads_is_no_pass(run_queued):
    verdict = run_queued("dist.barrier()\nif rank == 0:\n    dist.all_reduce(x)  # here\nos._exit(0)\n")
    assert verdict.outcome in ("desync", "hang")  # the latter if rank 0 is seen before it exits
    assert_names(verdict, verdict.outcome, "extra-collective", [0])


@pytest.mark.slow
def test_long_kernels_are_no_stall(run_queued):
    verdict = run_queued("""
        queued.device._LAUNCH_QUEUE = 64
        queued.long_kernel(2.4)  # before the first collective, on every rank
        dist.all_reduce(x)
        x[0].item()
        if rank == 1:
            queued.long_kernel(2.4)  # while rank 0 is as far ahead as a host can get
            queued.synchronize()
        for _ in range(100):
            dist.broadcast(x, src=0)
        assert x[0].item() == 2
    """, stall=1.2)  # fmt: skip
    assert_passes(verdict)


def test_a_first_collective_that_never_ends_points_to_the_machine(run_queued):
    verdict = run_queued("""
        dist.all_reduce(x)  # here
        for _ in range(5 * rank):  # how far each host gets says nothing
            dist.all_reduce(x)
        x[0].item()
    """, before="queued.DEVICE.links_work = False", stall=1)  # fmt: skip
    assert_names(verdict, "hang", "stalled-collective", [])
    assert "agreed on all_reduce, the first queued collective" in verdict.summary
    assert "hangproof doctor" in verdict.report
    assert not verdict.certain


@pytest.mark.slow
def test_the_watchdog_is_a_symptom_of_a_rank_that_never_came(run_queued):
    verdict = run_queued("""
        import threading
        dist.barrier()
        if rank == 1:
            threading.Event().wait()  # here
        dist.all_reduce(x)
        x[0].item()
    """, timeout_of_group=2, before="import resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0))")  # fmt: skip
    assert_names(verdict, "hang", "stalled-rank", [1])
    assert verdict.exit_codes[0] == -6
    assert "torch's watchdog aborted rank 0" in verdict.notes[0]


def test_an_abort_before_any_timeout_is_the_ranks_own(run_queued):
    verdict = run_queued("""
        import resource
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        dist.all_reduce(x)
        if rank == 0:
            dist.all_reduce(x)
            os.abort()  # here
        time.sleep(999)
    """)
    assert_names(verdict, "crash", "killed", [0])
    assert not verdict.notes


def test_calls_on_autograds_own_thread_belong_to_the_backward_that_made_them(run_job):
    # A GPU's backward always runs on such a thread. On the CPU, one that is nested 60 deep does.
    verdict = run_job("""
        import threading
        from torch.utils.checkpoint import checkpoint
        def reduce(gradient):
            assert threading.current_thread() is not threading.main_thread()
            dist.all_reduce(gradient.clone())
        def nested(value, depth):
            if depth:
                return checkpoint(nested, value, depth - 1, use_reentrant=True)
            if (value := value * 2).requires_grad:
                value.register_hook(reduce)
            return value
        sys.setrecursionlimit(5000)
        for step in range(3):
            if rank == 0 and step == 2:
                dist.broadcast(x, src=0)  # here
            nested(torch.ones(4, requires_grad=True), 62).sum().backward()
    """)
    assert_names(verdict, "hang", "extra-collective", [0])
    (hook, *_) = (call for call in calls_of(verdict, 1) if call.op == "all_reduce")
    assert [frame.function for frame in hook.site.stack if not frame.library] == ["<module>", "reduce"]
