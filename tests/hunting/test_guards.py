"""Which conditions guard a collective, and what they are computed from."""

import textwrap

import pytest

from hangproof.source.guards import guards_in
from hangproof.source.inputs import Definitions


def marked(sources, mark):
    lines = ((file, enumerate(source.splitlines(), 1)) for file, source in sources.items())
    return {
        (file, number)
        for file, own in lines
        for number, line in own
        if mark in line.partition("#")[2].split()
    }


def analyse(main, **others):
    sources = {name: textwrap.dedent(source) for name, source in {"main": main, **others}.items()}
    return sources, guards_in(sources, marked(sources, "ran"), ["save_checkpoint"])


GUARDS = {
    "around a call that never ran": """
        if due:  # guard
            dist.gather(x)
        if verbose:
            x.gather(0, index)
        if best:  # guard
            trainer.save_checkpoint(path)
    """,
    "a jump past a call that ran": """
        if __name__ == "__main__":
            if not ok:
                raise ValueError
            for batch in loader:  # guard
                if batch is None:  # guard
                    continue
                loss.backward()  # ran
                if loud:
                    print(loss)
    """,
    "handlers that skip, repeat or make one": """
        while True:  # guard
            try:
                dist.barrier()
                read()
            except KeyError:
                raise
            except OSError:  # guard
                pass
            try:
                forward()
            except RuntimeError as error:  # guard
                if "memory" in str(error):  # guard
                    continue
                raise
            try:
                plot()
            except ImportError:
                pass
            loss.backward()  # ran
    """,
}


@pytest.mark.parametrize("source", GUARDS.values(), ids=GUARDS)
def test_guards(source):
    sources, guards = analyse(source)
    assert {(guard.file, guard.line) for guard in guards} == marked(sources, "guard")


def test_a_collective_is_followed_out_of_helpers_in_other_files():
    main = """
        def end_of_epoch():
            if improved:  # guard
                utils.evaluate()
    """
    utils = """
        def evaluate():
            return mean(score)
        def mean(value):
            dist.all_reduce(value)
    """
    _, guards = analyse(main, utils=utils)
    assert [(guard.line, guard.function) for guard in guards] == [(3, "end_of_epoch")]


def inputs_of(source):
    sources, guards = analyse(source)
    (guard,) = (guard for guard in guards if (guard.file, guard.line) in marked(sources, "guard"))
    return sources, Definitions(sources).inputs_of(guard)


def test_a_condition_is_followed_through_variables_attributes_calls_and_flags():
    sources, inputs = inputs_of("""
        def check(self, value):
            if value.isnan():  # feeds
                self.bad = True  # feeds
        for rows, labels in loader:  # feeds
            unrelated = time.time()
            loss = model(rows)  # feeds
            monitor.check(loss)  # feeds
            if monitor.bad:  # guard feeds
                dist.barrier()
    """)
    assert inputs.values.keys() == marked(sources, "feeds")
    assert inputs.values["main", 7] < inputs.values["main", 5]
    assert (inputs.clock, inputs.errors) == (None, {})


def test_clocks_metrics_exceptions_and_a_frameworks_arguments():
    sources, inputs = inputs_of("""
        def load():
            try:  # raises
                return read()  # raises
            except OSError:
                return None
        def validation_step(self, batch):
            due = time.monotonic() > self.deadline
            if due or load() is None or metrics["error"] < len(batch):  # guard
                dist.barrier()
    """)
    assert inputs.errors.keys() == marked(sources, "raises")
    assert (inputs.clock, inputs.strings, inputs.arguments) == (1, {"error": 0}, 1)
