"""`Verdict.results`: what a function returned in each rank."""

import dataclasses
import json
import pickle
import subprocess
import sys
import tempfile
import threading

import pytest

import hangproof
from support import write_job

MARK = "only in memory"


@dataclasses.dataclass
class Scores:
    rank: int
    values: dict


class Unloadable:
    def __reduce__(self):
        return int, ("no number",)


@pytest.fixture(autouse=True)
def working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def join():
    import torch.distributed as dist

    dist.init_process_group("gloo")
    dist.barrier()
    return dist.get_rank()


def tensors():
    import torch
    import torch.distributed as dist
    from torch.distributed._functional_collectives import all_reduce

    rank, weight = join(), torch.nn.Parameter(torch.ones(2))
    values = {"weight": weight, "loss": (weight * rank).sum(), "large": torch.full([1 << 20], rank)}
    return Scores(rank, {**values, "pending": all_reduce(torch.ones(2), "sum", dist.group.WORLD)})


def on_rank_1(what):
    if join() == 0:
        return MARK.upper()
    if what == "fail":
        sys.modules["torch.distributed"].barrier()  # it raises once rank 0 has left
    return {"lock": threading.Lock(), "unloadable": Unloadable(), "nothing": None}[what]


def test_each_rank_s_value_comes_back_in_order():
    import torch

    results = hangproof.run(tensors).results
    assert [(type(each), each.rank) for each in results] == [(Scores, 0), (Scores, 1)]
    for rank, values in enumerate(each.values for each in results):
        assert isinstance(values["weight"], torch.nn.Parameter)
        assert (values["loss"].item(), values["loss"].requires_grad) == (2 * rank, True)
        assert torch.equal(values["large"], torch.full([1 << 20], rank))
        assert (type(values["pending"]), values["pending"].tolist()) == (torch.Tensor, [2, 2])


def test_values_are_in_the_verdict_and_nowhere_else(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    verdict = hangproof.run(on_rank_1, args=["nothing"], out="kept")
    assert verdict.results == [MARK.upper(), None]
    assert verdict.results is verdict.results
    assert (
        pickle.loads(pickle.dumps(verdict)).results == dataclasses.replace(verdict).results == verdict.results
    )
    assert MARK.upper() not in json.dumps(dataclasses.asdict(verdict)) + repr(verdict)
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert files
    assert not [path for path in files if MARK.upper().encode() in path.read_bytes()]


@pytest.mark.parametrize(
    ("what", "message"),
    [("lock", "rank 1 .* sent back .*_thread.lock"), ("unloadable", "rank 1 .* loaded here .*no number")],
)
def test_a_value_that_cannot_travel_fails_only_its_reader(what, message):
    verdict = pickle.loads(pickle.dumps(hangproof.run(on_rank_1, args=[what])))
    with pytest.raises(hangproof.HangproofError, match=message):
        verdict.results  # noqa: B018


def test_a_rank_that_failed_has_no_value():
    with pytest.raises(hangproof.JobFailed) as raised:
        hangproof.run(on_rank_1, args=["fail"])
    assert raised.value.verdict.results == [MARK.upper(), None]


def test_a_script_has_no_values(run_job):
    assert run_job("dist.barrier()\n").results == [None, None]


@pytest.mark.slow
def test_a_class_of_the_caller_s_main_comes_back_from_a_spawned_rank(tmp_path):
    body = """
        import dataclasses, hangproof

        @dataclasses.dataclass
        class Point:
            rank: int

        def main():
            import torch.distributed as dist
            dist.init_process_group("gloo")
            return Point(dist.get_rank())

        if __name__ == "__main__":
            assert hangproof.run(main, 1, start="spawn").results == [Point(0)]
    """
    subprocess.run([sys.executable, write_job(tmp_path, body, prelude="")], check=True)
