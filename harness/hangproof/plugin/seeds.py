"""Seed the global generators alike in every rank while a test's module is imported, and not during the test.

A generator that somebody else has seeded meanwhile is left as it is. That is read from its state: `seed` cannot be
wrapped, as numba and Dynamo know it by its identity.
"""

from __future__ import annotations

import contextlib
import importlib
import random
import sys
from collections.abc import Iterator
from typing import Any

_WORDS = 624  # in the state of a Mersenne Twister, which is renewed when they have been drawn
_MOST_RENEWALS = 300


@contextlib.contextmanager
def shared(seed: int) -> Iterator[None]:
    with _of_python(seed), _of_torch(seed), _of_numpy(seed):
        yield


@contextlib.contextmanager
def _of_python(seed: int) -> Iterator[None]:
    random.seed(ours := f"hangproof {seed}")
    yield
    words, replica = random.getstate()[1][:_WORDS], random.Random(ours)
    for _ in range(_MOST_RENEWALS):
        if replica.getstate()[1][:_WORDS] == words:
            random.seed()
            break
        replica.getrandbits(32 * _WORDS)


@contextlib.contextmanager
def _of_torch(seed: int) -> Iterator[None]:
    generator = sys.modules["torch"].default_generator
    generator.manual_seed(ours := seed + (1 << 40))  # one that no test would choose
    yield
    if generator.initial_seed() == ours:
        generator.seed()


@contextlib.contextmanager
def _of_numpy(seed: int) -> Iterator[None]:
    module: Any = importlib.import_module("numpy.random") if "numpy" in sys.modules else None
    if not hasattr(module, "set_bit_generator"):  # before NumPy 1.24
        yield
        return
    module.set_bit_generator(generator := module.MT19937(seed))
    yield
    if generator._seed_seq is not None:  # `seed` clears it
        module.seed()
