import contextlib
import fcntl
import os
import pty
import re
import struct
import subprocess
import termios

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hangproof.report.escaping import printable
from stored_runs import STORED, copy_of
from support import HANGPROOF

PLAIN = {"PATH": os.environ["PATH"], "TERM": "xterm"}
EXPLAIN = [*HANGPROOF, "explain", STORED / "format-1"]


def in_terminal(columns, **env):
    terminal, device = pty.openpty()
    fcntl.ioctl(device, termios.TIOCSWINSZ, struct.pack("4H", 24, columns, 0, 0))
    shown = b""
    with subprocess.Popen(EXPLAIN, stdout=device, env=PLAIN | env), contextlib.suppress(OSError):
        os.close(device)
        while data := os.read(terminal, 4096):
            shown += data
    os.close(terminal)
    return shown.decode().replace("\r\n", "\n")


def test_only_a_terminal_that_wants_it_gets_colour():
    piped = subprocess.run(EXPLAIN, env=PLAIN | {"COLUMNS": "40"}, capture_output=True, text=True).stdout
    coloured = in_terminal(300)
    assert "\x1b[1;31mHANG (certain):\x1b[0m" in coloured
    assert re.sub(r"\x1b\[[\d;]*m", "", coloured) == piped
    assert in_terminal(300, NO_COLOR="1") == in_terminal(300, TERM="dumb") == piped


def test_a_narrow_window_gets_all_of_the_report():
    lines = in_terminal(44, NO_COLOR="1").splitlines()
    assert max(map(len, lines)) <= 44
    at = lines.index("  collective 64")
    assert lines[at + 1 : at + 4] == [
        "    ranks 0 and 2: all_reduce train.py:14",
        "      (waiting)",
        "    rank 1: barrier train.py:18 (waiting)",
    ]
    assert "  collective 46 <- first difference" in lines


@pytest.mark.parametrize(
    ("env", "shown"),
    [
        ({"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}, rb"# \xe9 \u4e2d"),
        ({"PYTHONIOENCODING": "latin-1"}, b"# \xe9 \\u4e2d"),
    ],
)
def test_a_locale_that_is_not_utf_8(tmp_path, env, shown):
    node = copy_of("format-1", tmp_path) / "node.json"
    node.write_text(node.read_text().replace("loss.backward()", r"loss.backward()  # \u00e9 \u4e2d"))
    done = subprocess.run(
        [*HANGPROOF, "explain", "--out", tmp_path, node.parent], env=env, capture_output=True
    )
    assert (done.returncode, done.stderr) == (1, b"")
    assert shown in done.stdout
    assert "# é 中" in (tmp_path / "report.html").read_text("utf-8")


@given(st.text(st.sampled_from(" \t\n\r\xa0\u2028:#[a")))
def test_no_text_becomes_a_workflow_command(text):
    lines = printable(text).splitlines()
    assert not any(line.lstrip().startswith("::") or "##[" in line for line in lines)
