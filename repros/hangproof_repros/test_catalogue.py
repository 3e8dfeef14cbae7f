"""Each bug gets its cause, rank and line; each fix passes and shows its work."""

import zipfile

import pytest
import torch

import hangproof
from hangproof.plugin import gpus
from hangproof_repros.catalogue import SCENARIOS
from hangproof_repros.test_without_hangproof import RIGHT_NUMBERS, ends_well_alone, load


def launches():
    for nproc in (2, 4):
        yield pytest.param("gloo", nproc, id=f"gloo-{nproc}ranks")
        yield pytest.param("nccl", nproc, id=f"nccl-{nproc}ranks", marks=pytest.mark.multigpu)


def saved_epochs(folder):
    return {path.name: load(path)["epoch"] for path in (folder / "checkpoints").iterdir()}


def last_epoch_saved(folder):
    return zipfile.is_zipfile(folder / "epoch-2.pt")  # a host that runs ahead has opened it already


def scores_agree(folder):
    scores = [load(path) for path in folder.glob("scores-*.pt")]
    return len(scores) == len(list(folder.glob("weights-*.pt"))) and all(s == scores[0] for s in scores)


# What is on disk afterwards, by scenario and whether it was fixed.
WORK = {
    ("monitor_stock_checkpoint", True): lambda folder: list(saved_epochs(folder).values()) == [1],
    ("monitor_hand_written", True): lambda folder: saved_epochs(folder) == {"best.ckpt": 1},
    ("monitor_wrong_best", True): lambda folder: saved_epochs(folder) == {"best.ckpt": 1},
    ("monitor_wrong_best", False): lambda folder: saved_epochs(folder) == {"best.ckpt": 0},
    ("checkpoint_save_rank_zero", True): lambda folder: saved_epochs(folder) == {"last.ckpt": 2},
    ("fit_then_test", True): scores_agree,
    ("uneven_sampler", True): last_epoch_saved,
    ("uneven_sampler", False): lambda folder: (
        (folder / "epoch-1.pt").exists() and not last_epoch_saved(folder)
    ),
}


@pytest.mark.parametrize("fixed", [False, True], ids=["bug", "fix"])
@pytest.mark.parametrize(("backend", "nproc"), list(launches()))
@pytest.mark.parametrize("scenario", SCENARIOS, ids=lambda scenario: scenario.name)
def test_scenario(scenario, backend, nproc, fixed, tmp_path, pytestconfig):
    gpus.require(pytestconfig, nproc if backend == "nccl" else 0)
    if reason := scenario.unavailable():
        pytest.skip(reason)
    verdict = run_scenario(scenario, backend, nproc, fixed, tmp_path)
    assert verdict.world_size == nproc
    assert_as_expected(scenario, verdict, fixed, tmp_path)
    assert not fixed or backend in verdict.backend.split(",")


def run_scenario(scenario, backend, nproc, fixed, folder):
    return hangproof.run(
        scenario.script,
        nproc,
        args=["--fixed"] if fixed else [],
        backend=backend,
        cwd=folder,
        out=folder / "run",
        stall=scenario.stall(fixed, backend),
        env={"PYTHONHASHSEED": "random"},
        check=False,
        compare_ranks=scenario.needs_comparing,
    )


def assert_as_expected(scenario, verdict, fixed, tmp_path):
    nproc = verdict.world_size
    assert scenario.unmet_expectation(verdict, fixed) is None, verdict.report
    if change := scenario.fixed_upstream(verdict.outcome, fixed):
        assert ends_well_alone(scenario, tmp_path / "alone"), (
            f"{change}, but it still has its bug under torchrun"
        )
        pytest.xfail(f"fixed upstream: {change}")
    if not fixed and scenario.is_harmless_here():
        return
    if (scenario.name, fixed) in WORK:
        assert WORK[scenario.name, fixed](tmp_path)
    if scenario.name in RIGHT_NUMBERS:
        assert (load(tmp_path / "result-0.pt") == RIGHT_NUMBERS[scenario.name](nproc)) == fixed
    if fixed:
        first, *others = map(load, [*tmp_path.glob("weights-*.pt"), *tmp_path.glob("result-*.pt")])
        assert len(others) == nproc - 1
        for weights in others:
            torch.testing.assert_close(weights, first, rtol=0, atol=0)
