"""Hunts on real jobs that pass as written."""

import shlex
from pathlib import Path

import pytest
from hypothesis import Phase, find, settings

import hangproof
from hangproof import strategies
from support import by_shell, command, marked_lines, report_in, write_job

SKIPS_NAN = """
model = DDP(nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step, batch in enumerate(torch.utils.data.DataLoader(torch.ones(12, 4))):
    loss = model(batch).sum()
    if step >= 2 and "--fixed" not in sys.argv and loss.isnan():
        continue
    loss.backward()  # here
    optimizer.step()
dist.barrier()
"""
SAVES_IF_BEST = """
model, best = nn.Linear(4, 1), float("inf")
for epoch in range(4):
    loss = nn.functional.mse_loss(0 * model(x), torch.tensor([4.0 - epoch]))
    dist.all_reduce(x.clone())
    if not loss >= best:
        best = loss
        dist.barrier()  # here
"""


@pytest.fixture(autouse=True)
def working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def trials_in(output):
    return [line.split(None, 3)[3] for line in output.splitlines() if line.split()[1:2] == ["s"]]


def test_a_finding_is_shrunk_replayed_tested_and_remembered(tmp_path):
    write_job(tmp_path, SKIPS_NAN)
    first = command("hunt", "--seed", "1", "--out", "out", "job.py", cwd=tmp_path)
    assert first.returncode == 1, first.stderr
    report = report_in("out")
    assert [(fault["spec"], fault["fired"]) for fault in report["faults"]] == [("nan:rank=1,forward=3", True)]
    assert (report["outcome"], [report["sites"][0]["line"]]) == ("hang", marked_lines("job.py"))

    assert report["hunt"]["replay"] in first.stderr
    replayed = command(*shlex.split(report["hunt"]["replay"])[1:], cwd=tmp_path)
    assert (replayed.returncode, report["summary"] in replayed.stderr) == (1, True)

    pasted = first.stderr.partition("Keep it as a test:\n")[2].partition("\n\nApart")[0]
    exec(compile("if True:\n" + pasted, "pasted", "exec"), namespace := {})
    with pytest.raises(AssertionError, match="HANG"):
        namespace["test_survives_nan"]()

    again = command("hunt", "job.py", cwd=tmp_path)
    assert trials_in(again.stderr) == [report["faults"][0]["spec"]]

    for known in Path(".hangproof/hunts").iterdir():
        known.write_text("{")
    assert trials_in(command("hunt", "--seed", "1", "job.py", cwd=tmp_path).stderr) == trials_in(first.stderr)


def test_with_no_finding_it_says_what_was_covered_and_sets_stock_failures_apart(tmp_path):
    script = write_job(tmp_path, SKIPS_NAN)
    verdict = hangproof.hunt(script, args=["--fixed"], budget=35, out="out")
    hunt = report_in("out")["hunt"]
    assert (verdict.outcome, verdict.faults, hunt["not_covered"]) == ("pass", [], [])
    assert "nan at forward (job.py:13)" in hunt["covered"]
    assert [finding["cause"] for finding in hunt["apart"]] == ["uneven-steps"]
    assert "Not covered: disk-full, as the job has no checkpoint write." in verdict.report
    asked = hangproof.hunt(script, args=["--fixed"], kinds=["short-data"], check=False)
    assert [fault["spec"] for fault in asked.faults] == ["short-data:rank=1,batch=1"]


def test_a_loss_that_is_compared_on_each_rank(tmp_path):
    verdict = hangproof.hunt(write_job(tmp_path, SAVES_IF_BEST), kinds=["skew"], expect="hang")
    assert verdict.faults[0]["spec"] == "skew:rank=1,metric=mse_loss,nth=2,by=1000"
    assert [verdict.sites[0].line] == marked_lines("job.py")


def test_a_job_that_fails_by_itself_is_reported_as_that(tmp_path):
    with pytest.raises(hangproof.JobFailed, match="That is with no fault") as raised:
        hangproof.hunt(write_job(tmp_path, "dist.broadcast(x, src=rank)\n"))
    assert raised.value.verdict.faults == []


KEEPS_FILES = """
import pathlib, shutil
elsewhere = pathlib.Path(sys.argv[1])
assert torch.load("best.pt") == torch.load(elsewhere / "best.pt") == "the user's"
assert not os.path.exists("logs") and os.listdir("old") == ["epoch"]
dist.barrier()
if rank == 0:
    os.makedirs("logs/run")
    shutil.rmtree("old")
    torch.save("a trial's", "best.pt")
    torch.save("a trial's", elsewhere / "partial.pt")
    (elsewhere / "partial.pt").replace(elsewhere / "best.pt")
dist.barrier()
assert torch.load("best.pt", mmap=True) == torch.load(elsewhere / "best.pt") == "a trial's"
assert os.path.isdir("logs/run") and not os.path.exists("old")
"""


@pytest.mark.parametrize("launcher", ["script", "command"])
def test_no_trial_sees_anothers_files_or_touches_the_users(tmp_path, tmp_path_factory, launcher):
    import torch

    elsewhere = tmp_path_factory.mktemp("checkpoints")
    (tmp_path / "old").mkdir()
    (tmp_path / "old/epoch").touch()
    for folder in (tmp_path, elsewhere):
        torch.save("the user's", folder / "best.pt")
    script = write_job(tmp_path, KEEPS_FILES)
    target = [script, elsewhere] if launcher == "script" else ["--", *by_shell(script, str(elsewhere))]
    done = command(
        "hunt",
        "--kind",
        "short-data" if launcher == "command" else "disk-full",
        "--out",
        "out",
        *target,
        cwd=tmp_path,
    )
    assert done.returncode == 0, done.stderr
    assert len(trials_in(done.stderr)) >= 2 * (launcher == "script")
    assert torch.load("best.pt") == torch.load(elsewhere / "best.pt") == "the user's"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["best.pt", "job.py", "old", "out"]
    assert [path.name for path in (*elsewhere.iterdir(), *Path("old").iterdir())] == ["best.pt", "epoch"]


def test_the_strategy_finds_the_same_with_hypothesis_itself(tmp_path):
    script = write_job(tmp_path, SAVES_IF_BEST)

    def hangs(faults):
        return hangproof.run(script, faults=faults, check=False).outcome == "hang"

    quick = settings(max_examples=40, phases=[Phase.generate])
    (spec,) = find(strategies.faults(script, kinds=["skew"]), hangs, settings=quick)
    assert spec.startswith("skew:")
