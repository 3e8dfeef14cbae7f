"""Hunts on real jobs that pass as written."""

import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import Phase, find, settings

import hangproof
from hangproof import strategies
from support import command, marked_lines, report_in, write_job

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


# The command, on a clock that gains an hour with each trial that it prints. So a budget is a number of
# trials, however fast the machine is.
AN_HOUR_A_TRIAL = """
import re, runpy, time
monotonic = time.monotonic
def hours():
    with open("log") as log:
        return len(re.findall(r"^ *[0-9.]+ s  ", log.read(), re.MULTILINE))
time.monotonic = lambda: monotonic() + 3600 * hours()
runpy.run_module("hangproof", run_name="__main__")
"""


def hunt_for(trials, *args):
    """Hunt with a budget of that many trials. Return the exit status and the output."""
    argv = [sys.executable, "-c", AN_HOUR_A_TRIAL, "hunt", "--budget", str(3600 * trials - 1800), *args]
    with open("log", "w") as log:
        status = subprocess.run(argv, stderr=log).returncode
    return status, Path("log").read_text()


def trials_in(output):
    return [line.split(None, 3)[3] for line in output.splitlines() if line.split()[1:2] == ["s"]]


@pytest.mark.slow
def test_a_finding_is_shrunk_replayed_and_kept_as_a_test(tmp_path):
    write_job(tmp_path, SKIPS_NAN)
    first = command("hunt", "--seed", "1", "--budget", "3600", "--out", "out", "job.py", cwd=tmp_path)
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


@pytest.mark.exhaustive
def test_a_finding_is_remembered_and_a_seed_repeats_its_trials(tmp_path):
    write_job(tmp_path, SKIPS_NAN.replace("step >= 2", "True").replace("12, 4", "3, 4"))
    options = ["hunt", "--kind", "nan", "--budget", "3600"]
    first = trials_in(command(*options, "--seed", "1", "job.py", cwd=tmp_path).stderr)
    assert len(first) > 1
    assert trials_in(command(*options, "job.py", cwd=tmp_path).stderr) == ["nan:rank=1,forward=1"]

    (memory,) = Path(".hangproof/hunts").iterdir()
    memory.write_text("{")
    assert trials_in(command(*options, "--seed", "1", "job.py", cwd=tmp_path).stderr) == first


@pytest.mark.slow
def test_with_no_finding_it_says_what_was_covered_and_sets_common_failures_apart(tmp_path):
    write_job(tmp_path, SKIPS_NAN)
    status, said = hunt_for(17, "--seed", "1", "--out", "out", "job.py", "--fixed")
    report = report_in("out")
    hunt = report["hunt"]
    assert (status, report["outcome"], report["faults"]) == (0, "pass", []), said
    assert hunt["trials"] == 17
    assert "raise at backward (job.py:16)" in hunt["not_covered"]
    assert "nan at forward (job.py:13)" in hunt["covered"]
    assert [finding["cause"] for finding in hunt["apart"]] == ["uneven-steps"]
    assert "Not covered: disk-full, as the job has no checkpoint write." in said
    assert "uniform-batch at batch (job.py:12)" in hunt["never_fired"]  # a batch has one sample
    assert [(guard["line"], guard["always"]) for guard in hunt["never_turned"]] == [(14, False)]
    assert "job.py:14   always false   if step >= 2" in said


@pytest.mark.exhaustive
def test_a_whole_first_round_is_a_plain_pass(tmp_path):
    write_job(tmp_path, SKIPS_NAN)
    status, said = hunt_for(46, "--out", "out", "job.py", "--fixed")
    assert (status, report_in("out")["hunt"]["not_covered"]) == (0, [])
    assert "PASS: no hang was found" in said


def test_a_budget_that_ends_in_the_first_round_is_in_the_headline(tmp_path):
    verdict = hangproof.hunt(write_job(tmp_path, SKIPS_NAN), budget=0.001)
    assert verdict.report.startswith("PASS (incomplete): the budget ended before the first round did")
    assert verdict.summary.endswith("1 branch that guards a collective never went the other way")


LATENT = {
    "uniform-batch:rank=1,batch=1": """
for labels in torch.utils.data.DataLoader(torch.arange(8) % 2, batch_size=4):
    if labels.sum() > 0:
        dist.all_reduce(x)
dist.barrier()
""",
    "read-error:rank=1,read=1": """
open(f"shard-{rank}", "w").close()
for attempt in range(2):
    try:
        dist.all_reduce(x)
        open(f"shard-{rank}").close()
        break
    except OSError:
        pass
dist.barrier()
""",
    "delay:rank=1,lookup=1": """
if not os.path.exists("cache"):
    time.sleep(1)
    open("cache", "w").close()
    dist.barrier()
dist.all_reduce(x)
""",
}


@pytest.mark.parametrize("fault", [pytest.param(fault, marks=pytest.mark.slow) for fault in LATENT])
def test_a_hunt_starts_with_what_an_unturned_guard_depends_on(tmp_path, fault):
    write_job(tmp_path, LATENT[fault])
    status, said = hunt_for(3, "job.py")
    assert status == 1, said
    assert f"--fault {fault}" in said


@pytest.mark.slow
def test_a_common_failure_is_a_finding_when_its_kind_is_asked_for(tmp_path):
    write_job(tmp_path, SKIPS_NAN)
    asked = hangproof.hunt("job.py", args=["--fixed"], kinds=["short-data"], budget=3600, check=False)
    assert [fault["spec"] for fault in asked.faults] == ["short-data:rank=1,batch=1"]


@pytest.mark.slow
def test_a_loss_that_is_compared_on_each_rank(tmp_path):
    verdict = hangproof.hunt(write_job(tmp_path, SAVES_IF_BEST), kinds=["skew"], budget=3600, expect="hang")
    assert verdict.faults[0]["spec"] == "skew:rank=1,metric=mse_loss,nth=2,by=1000"
    assert [verdict.sites[0].line] == marked_lines("job.py")


def test_a_job_that_fails_by_itself_is_reported_as_that(tmp_path):
    with pytest.raises(hangproof.JobFailed, match="That is with no fault") as raised:
        hangproof.hunt(write_job(tmp_path, "1 / 0\n", prelude=""))
    assert raised.value.verdict.faults == []


@pytest.mark.slow
def test_the_replay_line_has_the_real_arguments_and_the_run_folder_has_no_secret(tmp_path):
    script, args = write_job(tmp_path, SAVES_IF_BEST), ["--login", "hunter-two"]
    verdict = hangproof.hunt(script, args=args, kinds=["skew"], budget=3600, expect="hang", out="out")
    assert "--login hunter-two" in verdict.report
    assert report_in("out")["hunt"]["replay"].endswith("job.py --login REDACTED")
    assert not [file for file in Path("out").rglob("*") if file.is_file() and b"hunter" in file.read_bytes()]


@pytest.mark.slow
def test_the_strategy_finds_the_same_with_hypothesis_itself(tmp_path):
    script = write_job(tmp_path, SAVES_IF_BEST)

    def hangs(faults):
        return hangproof.run(script, faults=faults, check=False).outcome == "hang"

    quick = settings(max_examples=40, phases=[Phase.generate])
    (spec,) = find(strategies.faults(script, kinds=["skew"]), hangs, settings=quick)
    assert spec.startswith("skew:")
