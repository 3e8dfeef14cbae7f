import os
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hangproof.importers.faulthandler_dump import parse_dump
from hangproof.ledger import records
from hangproof.ledger.reader import Reader
from hangproof.ledger.writer import Writer
from hangproof.model.frames import Frame
from hangproof.model.source import Block
from hangproof.rank.record.recorder import Recorder
from hangproof.runs.sources import SourceStore
from histories import group_of, new_history

PAIR = group_of(0, 1)


class Ledger:
    def __init__(self, folder):
        self.recorder = Recorder(Writer(str(folder / "rank-0"), {"rank": 0}))
        self.group_state = self.recorder.add_group(PAIR, 1000)
        self.group_state.operations[()] = self.recorder.operation(self.group_state, "barrier")
        self.reader, self.history = Reader(str(folder / "rank-0")), new_history(2)

    def write(self, counts):
        for count in counts:
            self.recorder.called(self.group_state, self.group_state.operations[()], count, None)

    def read(self):
        self.reader.read_into(self.history, self.history.ranks[0])
        return [call.count for call in self.history.ranks[0].calls]


@given(st.lists(st.lists(st.integers(0, 2**62), max_size=300), max_size=4))
def test_what_is_written_is_read_once_and_in_order(tmp_path_factory, batches):
    ledger, written = Ledger(tmp_path_factory.mktemp("ledger")), []
    for batch in batches:
        ledger.write(batch)
        written += batch
        assert ledger.read() == written
    ledger.recorder.writer.close()


def test_a_half_written_record_is_left_for_later(tmp_path):
    ledger = Ledger(tmp_path)
    ledger.write([7, 8])
    with open(ledger.reader.stem + records.RECORDS, "r+b", buffering=0) as ring:
        end = 2 * records.RECORD.size - 4
        tail = os.pread(ring.fileno(), 4, end)
        os.pwrite(ring.fileno(), bytes(4), end)
        assert ledger.read() == [7]
        os.pwrite(ring.fileno(), tail, end)
        assert ledger.read() == [7, 8]


def test_a_reader_that_was_lapped_keeps_the_count_of_a_quiet_group(tmp_path):
    ledger = Ledger(tmp_path)
    quiet = ledger.recorder.add_group(group_of(0, 1, name="quiet"), 1000)
    quiet.operations[()] = ledger.recorder.operation(quiet, "barrier")
    ledger.recorder.called(quiet, quiet.operations[()], 0, None)
    ledger.recorder.sites.at = lambda *_: 4  # the site just defined; walking pytest's stack is slow
    ledger.write(range(records.CAPACITY + 500))
    assert ledger.read()[-1] == records.CAPACITY + 499
    assert ledger.history.ranks[0].wrapped
    assert ledger.history.next_seq == {PAIR: {0: records.CAPACITY + 500}, quiet.group: {0: 1}}
    assert os.path.getsize(ledger.reader.stem + records.RECORDS) == records.CAPACITY * records.RECORD.size


@pytest.mark.parametrize("damage", [b"{not json\n", b'{"id": 9, "kind": "site"}\n', b"[]\n"])
def test_damaged_definitions_are_a_gap_not_a_crash(tmp_path, damage):
    ledger = Ledger(tmp_path)
    ledger.write([1])
    with open(ledger.reader.stem + records.DEFINITIONS, "ab") as file:
        file.write(damage)
    assert ledger.read() == [1]
    assert ledger.history.ranks[0].gap == "the ledger is damaged"


def test_a_dump_lists_the_main_thread_first_with_paths_unescaped():
    dump = (
        "Thread 0x02 (most recent call first):\n"
        '  File "/a/caf\\xe9 \\u4e2d/job.py", line 5 in serve\n'
        "\n"
        "Current thread 0x01 (most recent call first):\n"
        '  File "/a/site-packages/torch/x.py", line 9 in barrier\n'
        '  File "/a/job.py", line 2 in <module>\n'
        '  File "<string>", line 1 in <module>\n'
    )
    assert parse_dump(dump) == [
        (Frame("/a/job.py", 2, "<module>"), Frame("/a/site-packages/torch/x.py", 9, "barrier", "torch")),
        (Frame("/a/café 中/job.py", 5, "serve"),),
    ]


def test_source_is_remembered_after_the_file_changes(tmp_path):
    file = tmp_path / "job.py"
    file.write_bytes(b"\xef\xbb\xbfif a:\r\n    b()\r\n")
    store = SourceStore()
    store.read_files([str(file)])
    Path(file).write_text("edited\n")
    answers = (store.text(str(file), 2), store.blocks(Frame(str(file), 2, "f")))
    assert answers == ("    b()", (Block("branch", 1, 2, 2),))
    stored = SourceStore()
    stored.add(store.as_json())
    assert (stored.text(str(file), 2), stored.blocks(Frame(str(file), 2, "f"))) == answers


def test_a_record_that_arrives_before_its_definition_is_left_for_later(tmp_path):
    ledger = Ledger(tmp_path)
    definitions, log = Path(ledger.reader.stem + records.DEFINITIONS), ledger.history.ranks[0]
    before = definitions.read_bytes()
    ledger.write([7])
    whole = definitions.read_bytes()
    for visible, counts in ((before, []), (whole, [7])):
        definitions.write_bytes(visible)
        ledger.reader.read_into(ledger.history, log, limit=1)
        assert ([call.count for call in log.calls], log.gap) == (counts, "")
