"""A shortened stack walk names the same stack as a whole one."""

import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hangproof.rank.record.sites import Sites


class Definitions(list):
    def define(self, kind, **fields):
        self.append(fields)
        return len(self)


def whole_stack():
    frame, lines = sys._getframe(1), []
    while frame.f_code.co_filename == __file__:
        lines.insert(0, frame.f_lineno)
        frame = frame.f_back
    return lines


def explore(tree, look, depth):
    """Visit a tree, by one line or another, with long-lived frames between its levels."""
    if depth:
        return explore(tree, look, depth - 1)
    for turn, branch in enumerate(tree):
        look()
        if turn % 2:
            explore(branch, look, 5)
        else:
            explore(branch, look, 5)  # the same call from another line


def looker():
    stored = Definitions()
    sites = Sites(stored)

    def look():
        site, expected = sites.at(sys._getframe()), whole_stack()
        assert [frame.line for frame in stored[site - 1]["stack"]][-len(expected) :] == expected

    return look, stored


@given(st.recursive(st.just([]), lambda trees: st.lists(trees, max_size=4), max_leaves=12))
def test_any_pattern_of_calls(tree):
    look, stored = looker()
    explore(tree, look, 20)
    assert len({fields["stack"] for fields in stored}) == len(stored)


@pytest.mark.parametrize("depth", range(12))
def test_a_generator_that_is_resumed_from_two_lines(depth):
    look, _ = looker()

    def looking():
        while True:
            yield explore([[]] * 8, look, depth)

    generator = looking()
    next(generator)
    next(generator)


def test_a_tracer_that_starts_later_is_not_disturbed():
    look, _ = looker()
    events, before = [], sys.gettrace()

    def start_tracing():
        look()
        sys.settrace(lambda frame, event, arg: events.append(frame.f_code.co_name))

    try:
        explore([[]] * 8, look, 20)
        explore([[]] * 8, start_tracing, 20)
    finally:
        sys.settrace(before)
    assert "explore" in events
