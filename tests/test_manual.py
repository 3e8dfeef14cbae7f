"""The manual's examples run, and its links lead somewhere."""

import re
import shlex
from pathlib import Path

import pytest

from hangproof.cli import parser

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    found = re.findall(r"^```(\w*)\n(.*?)^```", (ROOT / page).read_text(encoding="utf-8"), re.M | re.S)
    return [text for kind, text in found if kind == language]


def test_getting_started_shows_the_real_report(warm_command, tmp_path):
    (tmp_path / "train.py").write_text(blocks("docs/getting-started.md", "python")[0])
    done = warm_command("run", "-n", "2", "train.py")
    (shown,) = blocks("docs/getting-started.md", "")
    assert done.returncode == 1
    assert shown.partition("  collective")[0] in done.stderr  # the table depends on who was waiting first


@pytest.mark.slow
def test_the_manuals_tests_pass(pytester):
    script, first_tests = blocks("docs/getting-started.md", "python")
    branch, call = "    if dist.get_rank() == 0:\n", "    dist.all_reduce(loss)\n"
    pytester.makepyfile(train=script.replace(f"{branch}    {call}", call + branch), test_train=first_tests)
    pytester.runpytest_subprocess("-k", "not nccl and not 4ranks").assert_outcomes(passed=2)


def test_each_command_has_options_that_exist():
    lines = [
        line
        for page in PAGES
        for kind in ("sh", "bash")
        for block in blocks(page, kind)
        for line in block.splitlines()
    ]
    commands = [shlex.split(line, comments=True) for line in lines]
    given = [words[words.index("hangproof") + 1 :] for words in commands if "hangproof" in words]
    assert len(given) > 20
    for arguments in given:
        assert parser.parse(arguments).command


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings], (
                path
            )
