"""How two releases' collectives are compared. Each job here stands for one release."""

from pathlib import Path

import pytest

from hangproof.report.collective_changes import describe
from hangproof.upgrades import collectives

JOB = """
    import library
    model = DDP(nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    sampler = torch.utils.data.DistributedSampler(range(4))
    for epoch in range(3):
        sampler.set_epoch(epoch)
        for _ in range(4):
            library.batch(x)
            model(x).sum().backward()
            optimizer.step()
        library.epoch(x)
    library.end(x)
"""


@pytest.fixture
def profile(run_job, tmp_path):
    def on_release(batch="pass", epoch="dist.all_reduce(x)", end="dist.barrier()", helper=""):
        folder = tmp_path / f"{len(list(tmp_path.iterdir()))}/site-packages"
        folder.mkdir(parents=True)
        functions = "".join(
            f"def {name}(x):\n    {body}\n"
            for name, body in (("batch", batch), ("epoch", epoch), ("end", end))
        )
        (folder / "library.py").write_text(f"import torch.distributed as dist\n{helper}\n{functions}")
        verdict = run_job(f"\n    sys.path.append({str(folder)!r}){JOB}")
        assert verdict.outcome == "pass", verdict.report
        return collectives.profile(Path(verdict.run_dir))

    return on_release


def test_a_call_that_was_only_moved_is_no_change(profile):
    assert (
        collectives.changes(
            profile(), profile(epoch="sync(x)", helper="def sync(x):\n    dist.all_reduce(x)")
        )
        == []
    )


def test_added_dropped_and_repeated_calls_are_told_apart(profile):
    after = profile(
        batch="dist.broadcast(x, 0); dist.broadcast(x, 0)", epoch="pass", end="dist.barrier(); dist.barrier()"
    )
    assert [describe(change) for change in collectives.changes(profile(), after)] == [
        "adds a broadcast twice on every step, from library.py:4 in batch",
        "drops an all_reduce that came once in every epoch, from library.py:6 in epoch",
        "makes the barrier from library.py:8 in end twice, not once",
    ]


def test_a_call_in_the_training_loop_comes_on_every_batch(profile):
    (change,) = collectives.changes(profile(), profile(batch="dist.broadcast(x, 0)"))
    assert describe(change) == "adds a broadcast on every batch, from library.py:4 in batch"
