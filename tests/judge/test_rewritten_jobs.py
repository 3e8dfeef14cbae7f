"""However a bug is written down, the same rank and the same condition get the blame."""

import textwrap
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

# Each is true on the odd rank alone, in the step of the bug.
SPELLINGS = [
    "(rank, step) == (ODD, WHEN)",
    "rank == ODD and step == WHEN",
    "not (rank != ODD or step != WHEN)",
    "ODD - 1 < dist.get_rank() < ODD + 1 and step in [WHEN]",
    "is_odd() and step == WHEN",
]
# What the odd rank does about it. The others make the call in the last two, and not in the first three.
SHAPES = {
    "makes a call": "if {}:  # parts\n    CALL  # here",
    "makes a call in an else": "if not ({}):  # parts\n    print(step)\nelse:\n    CALL  # here",
    "does not return": "if not ({}):  # parts\n    return\nprint(step)\nCALL  # here",
    "skips a call": "if not ({}):  # parts\n    CALL  # here",
    "returns": "if {}:  # parts\n    return\nprint(step)\nCALL  # here",
}
HELPERS = """
import contextlib, torch, torch.distributed as dist
def is_odd():
    return dist.get_rank() == ODD
def gather(value):
    parts = [torch.empty_like(value) for _ in range(dist.get_world_size())]
    if dist.is_initialized():
        dist.all_gather(parts, value)
    return torch.cat(parts)
def mean(value):
    return gather(value).mean()
class Comm:
    def mean(self, value):
        return mean(value)
@contextlib.contextmanager
def together():
    dist.barrier()
    yield
"""
CALLS = ["dist.broadcast(x, 0)", "gather(x)", "mean(x)", "Comm().mean(x)", "together().__enter__()"]


@st.composite
def jobs(draw):
    nproc, shape = draw(st.integers(2, 3)), draw(st.sampled_from(list(SHAPES)))
    odd = draw(st.integers(0, nproc - 1))
    # With two ranks and no earlier step, a call that one skips is the same run as one that the other adds.
    when = draw(st.integers(0 if nproc > 2 or shape in list(SHAPES)[:3] else 1, 2))
    body = (
        SHAPES[shape].format(draw(st.sampled_from(SPELLINGS))).replace("CALL", draw(st.sampled_from(CALLS)))
    )
    files = {"helpers.py": HELPERS, "hooks.py": "", "job.py": "from helpers import *\nfrom hooks import *\n"}
    home = draw(st.sampled_from(["job.py", "hooks.py"]))
    files[home] += f"from helpers import *\ndef hook(rank, step, x):\n{textwrap.indent(body, '    ')}\n"
    files["job.py"] += """
dist.init_process_group("gloo")
for step in range(4):
    hook(dist.get_rank(), step, torch.ones(2))
    dist.all_reduce(torch.ones(3))
"""
    texts = {name: text.replace("ODD", str(odd)).replace("WHEN", str(when)) for name, text in files.items()}
    return texts, nproc, odd, home


def line_of(text, mark):
    return next(n for n, line in enumerate(text.splitlines(), start=1) if line.endswith(mark))


@pytest.mark.parametrize("examples", [15, pytest.param(600, marks=pytest.mark.exhaustive)])
def test_the_answer_stays_the_same(run_job, examples):
    @seed(15)
    @settings(max_examples=examples, deadline=None, database=None, phases=[Phase.generate],
              suppress_health_check=list(HealthCheck))  # fmt: skip
    @given(jobs())
    def check(job):
        texts, nproc, odd, home = job
        for name, text in texts.items():
            Path(name).write_text(text)
        verdict = run_job(texts["job.py"], nproc, prelude="", start="fork")
        site, decision = verdict.sites[0], verdict.decision
        assert (verdict.culprit_ranks, verdict.blame) == ([odd], "observed"), verdict.report
        assert (Path(site.file).name, site.line) == (home, line_of(texts[home], "# here")), verdict.report
        assert (Path(decision["file"]).name, decision["line"]) == (home, line_of(texts[home], "# parts"))

    check()
