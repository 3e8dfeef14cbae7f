import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hangproof.model.frames import frame_at
from hangproof.model.verdict import Cause
from hangproof.model.wording import name_ranks
from hangproof.report.escaping import printable
from hangproof.source.blocks import blocks_around

SOURCE = """\
if outer:
    def train():
        first()
        for batch in data:
            if bad == 1:
                continue
            try:
                step()
            except OSError:
                recover()
        if rank != 0:
            return
        save()
"""


@pytest.mark.parametrize(
    ("line", "blocks"),
    [
        (3, []),
        (4, [("loop", 4)]),
        (6, [("loop", 4), ("branch", 5)]),
        (8, [("loop", 4), ("jump", 5), ("jump", 7)]),
        (10, [("loop", 4), ("jump", 5), ("branch", 7)]),
        (13, [("jump", 11)]),
        (99, []),
    ],
)
def test_blocks_around_a_line(line, blocks):
    assert [(block.kind, block.header) for block in blocks_around(SOURCE, line)] == blocks


@pytest.mark.parametrize(
    ("file", "library"),
    [
        ("/env/lib/python3.11/site-packages/torch/nn/module.py", "torch"),
        ("/usr/lib/python3/dist-packages/lightning/pytorch/trainer.py", "lightning"),
        ("/env/lib/python3.11/site-packages/anything/train.py", "anything"),
        ("<ipython-input-3-1a2b>", ""),
        ("/home/me/torch/train.py", ""),
        ("<frozen runpy>", "python"),
        (re.__file__, "python"),
    ],
)
def test_whose_code_a_file_is(file, library):
    assert frame_at(file, 1, "f").library == library


@given(st.sets(st.integers(0, 40), min_size=1))
def test_naming_ranks_loses_none(ranks):
    spans = re.findall(r"(\d+)(?:-(\d+))?", name_ranks(ranks))
    assert [rank for low, high in spans for rank in range(int(low), int(high or low) + 1)] == sorted(ranks)


@given(st.text(st.characters(exclude_categories=())))
def test_no_text_reaches_the_terminal_as_a_control_sequence(text):
    assert not re.search(rb"[\x1b\r\x07\x08]|\xc2\x9b", printable(text).encode())


def test_every_cause_has_a_section_in_the_docs():
    page = (Path(__file__).parents[2] / "docs/causes.md").read_text()
    assert re.findall(r"^### `(.*)`$", page, re.MULTILINE) == list(Cause)
