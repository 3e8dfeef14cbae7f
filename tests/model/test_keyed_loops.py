"""Which loops name what a collective carries, and which variable a line hands to it."""

import pytest

from hangproof.source.keyed_loops import Key, key_of_loop
from hangproof.source.operands import operand_at


def line_of(source):
    return next(n for n, line in enumerate(source.split("\n"), start=1) if "reduce(" in line)


@pytest.mark.parametrize(
    ("source", "key"),
    [
        ("for k in m:\n reduce(m[k])", Key("k")),
        ("for k, v in m.items():\n reduce(v)", Key("k")),
        ("for v in self.m.values():\n reduce(v)", Key("v", ("self", "m"))),
        ("for k in m:\n reduce(getattr(self, k))", Key("k")),
        ("for k in m:\n t = m[k]\n reduce(t)", Key("k")),
        ("for k in m:\n t = tensor(m[k])\n reduce(t)\n out[k] = t / n", Key("k")),
        ("for k in m:\n t = tensor(m[k])\n reduce(t)\n log({k: t})", Key("k")),
        ("out = {k: reduce(v) for k, v in m.items()}", Key("k")),
        ("works = [reduce(m[k]) for k in m]", Key("k")),
        ("for i in range(4):\n reduce(m[i])", None),
        ("for f in files:\n g = grad(data[f])\n reduce(g)\n w -= g", None),
        ("for f in files:\n loss = step(f)\n reduce(loss)\n print(f, loss)", None),
        ("for k in m:\n def later():\n  reduce(m[k])", None),
        ("for k in m\n reduce(m[k])", None),
    ],
)
def test_key_of_loop(source, key):
    assert key_of_loop(source, line_of(source)) == key


@pytest.mark.parametrize(
    ("source", "operand"),
    [
        ("dist.reduce(loss)", "loss"),
        ("total = reduce(stats['n'], op=SUM)", "stats['n']"),
        ("reduce(torch.ones(1))", ""),
        ("a, b = torch.ones(1), torch.zeros(1)\nreduce(b)", ""),
        ("b = torch.zeros(1)\nb += 1\nreduce(b)", "b"),
        ("b = torch.zeros(1)\nb.add_(1)\nreduce(b)", "b"),
    ],
)
def test_operand(source, operand):
    assert operand_at(source, line_of(source)) == operand
