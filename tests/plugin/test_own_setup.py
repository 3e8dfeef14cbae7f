"""A test, or a function, that sets its process group up in its own way."""

import os
import time
from datetime import timedelta

import pytest

import hangproof
from support import free_port


def form_groups(way, port, folder, times):
    import torch
    import torch.distributed as dist

    rank, given = int(os.environ["RANK"]), int(os.environ["MASTER_PORT"])
    for turn in range(times):
        if way == "own variables":
            os.environ.update(MASTER_ADDR="localhost", MASTER_PORT=str(port))
        if way == "own address, given port":
            os.environ.update(MASTER_ADDR="127.0.0.2")
        how = {
            "own tcp://": lambda: {"init_method": f"tcp://127.0.0.1:{port}"},
            "given tcp://": lambda: {"init_method": f"tcp://localhost:{given}"},
            "file://": lambda turn=turn: {"init_method": f"file://{folder}/store-{turn}"},
            "own store": lambda: {"store": dist.TCPStore("127.0.0.1", port, 2, rank == 0)},
            "given store": lambda: {
                "store": dist.TCPStore("127.0.0.1", given, 2, rank == 0, timedelta(seconds=9))
            },
            "given store, by name": lambda: {
                "store": dist.TCPStore("localhost", port=given, is_master=rank == 0)
            },
        }.get(way, dict)()
        time.sleep(0.05 * (rank == turn % 2))  # so that the other finds any address that was left behind
        dist.init_process_group("gloo", rank=rank, world_size=2, **how)
        total = torch.ones(1)
        dist.all_reduce(total, group=dist.new_group())
        assert total == 2
        dist.barrier()
        dist.destroy_process_group()


@pytest.mark.parametrize("way", ["own variables", "own tcp://", "file://", "own store"])
def test_a_function_meets_at_its_own_address(way, tmp_path):
    hangproof.run(form_groups, args=[way, free_port(), tmp_path, 1], out=tmp_path, stall=20)


@pytest.mark.parametrize(
    "way",
    ["given variables", "own address, given port", "given tcp://", "given store", "given store, by name"],
)
def test_a_function_meets_again_and_again_on_the_port_that_it_was_given(way, tmp_path):
    hangproof.run(form_groups, args=[way, 0, tmp_path, 4], out=tmp_path, stall=20)


def build_groups():
    import torch.distributed as dist

    rank = int(os.environ["RANK"])
    for turn in range(4):
        store = dist.TCPStore("localhost", int(os.environ["MASTER_PORT"]), 2, rank == 0)
        time.sleep(0.05 * (rank == turn % 2))  # so that the other finds any address that was left behind
        dist.ProcessGroupGloo(store, rank, 2).barrier().wait()


def test_a_function_builds_groups_in_turn_on_the_port_that_it_was_given(tmp_path):
    hangproof.run(build_groups, out=tmp_path, stall=20)


def test_a_script_still_has_an_agent_to_host_every_store(run_job):
    verdict = run_job('assert sys.modules["torch.distributed.rendezvous"]._torchelastic_use_agent_store()\n')
    assert verdict.outcome == "pass", verdict.report


def test_marked_tests_set_themselves_up(warm_pytester):
    warm_pytester.makepyfile(f"""
        import os, pytest, torch.distributed as dist

        @pytest.mark.ranks(2, init=False, stall=20)
        def test_own_port(dist_env):
            os.environ["MASTER_PORT"] = "{free_port()}"
            dist.init_process_group("gloo", rank=dist_env.rank, world_size=2)
            dist.barrier()

        @pytest.mark.ranks(2, init=False)
        def test_by_hand(dist_env, tmp_path):
            dist.ProcessGroupGloo(dist.FileStore(str(tmp_path / "store"), 2), dist_env.rank, 2).barrier().wait()
    """)
    warm_pytester.runpytest().assert_outcomes(passed=2)
