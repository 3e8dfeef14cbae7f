"""Annotations, job summaries and JUnit XML. What GitHub does with them is taken from its runner's source."""

import re
import xml.etree.ElementTree as ET
from urllib.parse import unquote

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from hangproof.report import github
from hangproof.report.escaping import without_controls
from stored_runs import STORED
from support import PRELUDE, command

HOSTILE = st.lists(st.sampled_from([*"\n\r%,:`<>#[]@*\x1b a", "```", "%0A", "::error::", "<img>"])).map(
    "".join
)
TESTS = """
import pytest, torch, torch.distributed as dist, hangproof

@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", ["<a>,%0A`"])
def test_hang(dist_env, name):
    print("\\x1b[2J\\n::error::from the output")
    if dist_env.rank == 0:
        dist.barrier()

@pytest.mark.ranks(2, expect="hang")
def test_expected(dist_env):
    dist.broadcast(torch.ones(1), dist_env.rank)

@pytest.mark.xfail
def test_known():
    hangproof.run("job.py")

def test_through_the_api():
    hangproof.run("job.py")

def test_unrelated():
    assert False
"""


def commands_in(log):
    """As the runner parses them."""
    found = (re.fullmatch(r"\s*::(\w+) ?(.*?)::(.*)", line) for line in re.split("[\r\n]", log))
    return [
        (
            match[1],
            dict(map(unquote, pair.split("=", 1)) for pair in match[2].split(",") if pair),
            unquote(match[3]),
        )
        for match in found
        if match
    ]


@pytest.fixture
def summary(tmp_path, monkeypatch):
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(tmp_path / "summary.md"))
    (tmp_path / "summary.md").write_text("Another tool's line")
    return tmp_path / "summary.md"


def test_a_command_annotates_the_line_and_adds_to_the_summary(summary, tmp_path, monkeypatch):
    monkeypatch.setenv("GITHUB_WORKSPACE", "/project")
    done = command("explain", STORED / "format-1", cwd=tmp_path)
    [(level, properties, message)] = commands_in(done.stdout + done.stderr)
    assert (level, properties) == (
        "error",
        {"file": "train.py", "line": "14", "title": "hangproof: HANG (certain)"},
    )
    assert re.fullmatch("rank 1 skipped .*\nFix: decide together .*", message)
    assert summary.read_text().startswith(
        "Another tool's line\n### hangproof: HANG (certain)\n\nAt ` train.py:14 `"
    )


def test_elsewhere_there_is_neither(summary, tmp_path, monkeypatch):
    monkeypatch.delenv("GITHUB_ACTIONS")
    assert command("explain", STORED / "format-1", cwd=tmp_path).stderr == ""
    assert summary.read_text() == "Another tool's line"


def test_a_failure_that_another_was_raised_from(summary, pytester):
    pytester.makepyfile(f"""
        import pathlib, hangproof.session.stored

        def test_it():
            verdict = hangproof.session.stored.explain([pathlib.Path({str(STORED / "format-1")!r})]).verdict
            raise RuntimeError("the sweep failed") from hangproof.JobFailed(verdict.report, verdict)
    """)
    [(_, properties, message)] = commands_in(pytester.runpytest_subprocess().stdout.str())
    assert "file" not in properties  # it is outside the repository
    assert message.startswith("rank 1 skipped")
    assert "/project/train.py:14" in summary.read_text()


@pytest.mark.slow
def test_only_tests_that_failed_with_a_diagnosis_are_reported(summary, pytester, monkeypatch):
    monkeypatch.setenv("GITHUB_WORKSPACE", str(pytester.path.parent))
    pytester.makepyfile(test_job=TESTS, job=f"{PRELUDE}assert rank == 0, '<\\x07>'\ndist.barrier()")
    result = pytester.runpytest_subprocess("--junitxml=out.xml", "-n", "1")
    result.assert_outcomes(failed=3, passed=1, xfailed=1)
    assert "\x1b" not in result.stdout.str()
    name = "test_job.py::test_hang[<a>,%0A`]"
    assert [properties for _, properties, _ in commands_in(result.stdout.str())] == [
        {"file": f"{pytester.path.name}/{file}", "line": line, "title": f"hangproof: {title}"}
        for file, line, title in [
            ("test_job.py", "7", f"HANG (certain) in {name}"),
            ("job.py", "9", "CRASH in test_job.py::test_through_the_api"),
        ]
    ]
    assert summary.read_text().count("### hangproof") == 2
    cases = ET.parse(pytester.path / "out.xml").iter("testcase")
    hang, expected, known, api, unrelated = (
        {p.get("name"): p.get("value") for p in c.iter("property")} for c in cases
    )
    assert (hang["hangproof.cause"], hang["hangproof.culprit_ranks"]) == ("extra-collective", "0")
    assert hang["hangproof.site"].endswith("test_job.py:8")
    assert api["hangproof.summary"] == r"rank 1 raised AssertionError: <\x07>"
    assert expected == known == unrelated == {}
    page = (pytester.path / hang["hangproof.page"]).read_text()
    assert "pytest 'test_job.py::test_hang[&lt;a&gt;,%0A`]'" in page


def brief(text):
    return github.Brief("hang", True, "cause", text, [0], [(f"/work/f{text}f", 3)], text, "", f"t{text}")


@given(HOSTILE)
@settings(max_examples=100)
def test_any_text_stays_inside_one_annotation(text):
    line = github.annotation(brief(text), "/work")
    [(_, properties, message)] = commands_in(line)
    assert list(properties) == ["file", "line", "title"]
    assert "##[" not in line
    assert message == without_controls(text) or "##[" in text


@given(HOSTILE, st.booleans())
@settings(max_examples=100)
def test_any_text_stays_inside_code_in_the_summary(text, whole):
    blocks = MarkdownIt().parse(github.summary(brief(text), "/work", whole) + "\nthe next")
    inline = [token for block in blocks for token in block.children or ()]
    assert {token.type for token in inline} == {"text", "code_inline"}
    outside = [token.content for token in inline if token.type == "text"]
    assert outside == ["hangproof: HANG (certain) in ", "At ", "the next"]


def test_the_summary_stays_within_githubs_limit(summary):
    actions = github.Actions({"GITHUB_ACTIONS": "true", "GITHUB_STEP_SUMMARY": str(summary)})
    for _ in range(100):
        actions.summarise(brief("é" * 30_000))
    assert 1_000_000 < summary.stat().st_size <= 1 << 20
