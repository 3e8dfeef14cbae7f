"""Of a library's file only one definition is parsed, which must change no answer."""

from hangproof.model.frames import Frame
from hangproof.runs.sources import SourceStore
from hangproof.source.blocks import blocks_around

SOURCE = '''\
import os
def first(x):
    if x:
        return
    text = """
def inside_a_string():
@so_is_this
"""
    for _ in text:
        call()
if os.name:
    call()
@decorated
class Second:
    def method(self, x):
        while x:
            call()
try:
    call()
except OSError:
    call()
'''


def test_the_blocks_are_those_of_the_whole_file():
    sources = SourceStore()
    sources.add_files({"library.py": SOURCE})
    for line in range(SOURCE.count("\n") + 3):
        assert sources.blocks(Frame("library.py", line, "", "torch")) == blocks_around(SOURCE, line), line
