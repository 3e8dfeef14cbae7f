"""Give every rank the same parameters, although each imports the test's module for itself.

The ranks import it with the same seeds (seeds.py), which keeps a parameter consistent with the module's other
data. One that differs all the same is replaced by the value that pytest's own process has.
"""

from __future__ import annotations

import contextlib
import ctypes
import hashlib
import io
import pickle
import sys
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import pytest

from hangproof.plugin.peers import Peers

Position = tuple[str, tuple[tuple[str, int], ...]]


def position_of(item: pytest.Item) -> Position:
    """What tells a test from its neighbours, where its id has a random part: its class, and each parameter's index."""
    indices = item.callspec.indices if hasattr(item, "callspec") else {}
    return item.parent.nodeid.partition("::")[2] if item.parent else "", tuple(sorted(indices.items()))


def pickled(item: pytest.Item) -> dict[str, bytes]:
    """The parameters that can be sent to the ranks."""
    found = {}
    for name, value in _parameters(item).items():
        with _if_possible():
            found[name] = pickle.dumps(value)
    return found


def agree(item: pytest.Item, sent: Mapping[str, bytes], is_named_alike: bool, peers: Peers) -> None:
    """Replace the parameters on which the ranks differ. If a rank has another id for the test, replace them all."""
    if not sent:
        return
    own = _parameters(item)
    words = [str(is_named_alike), *(_fingerprint(own.get(name)) for name in sent)]
    by_rank = [text.split() for text in peers.gather("parameters", " ".join(words)) or ()]
    named_alike, *by_name = map(set, zip(*by_rank, strict=True))
    for name, fingerprints in zip(sent, by_name, strict=True):
        if len(fingerprints) > 1 or named_alike != {"True"}:
            with _if_possible():
                if name in own and _fingerprint(value := pickle.loads(sent[name])) != _fingerprint(own[name]):
                    own[name] = value


def _parameters(item: pytest.Item) -> dict[str, object]:
    parameters: dict[str, object] = item.callspec.params if hasattr(item, "callspec") else {}
    return parameters


@contextlib.contextmanager
def _if_possible() -> Iterator[None]:
    """A lambda, for one, cannot be pickled. Each rank then keeps its own."""
    with contextlib.suppress(Exception), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def _fingerprint(value: object) -> str:
    with _if_possible():
        _Fingerprinter(data := io.BytesIO()).dump(value)
        return hashlib.blake2b(data.getbuffer(), digest_size=8).hexdigest()
    return "unknown"


class _Fingerprinter(pickle.Pickler):
    """torch pickles a storage with its address, which differs between equal tensors."""

    def persistent_id(self, value: Any) -> object:
        torch = sys.modules["torch"]
        if not isinstance(value, torch.TypedStorage | torch.UntypedStorage):
            return None
        storage = value.untyped().cpu()
        contents = (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())
        return str(getattr(value, "dtype", "")), hashlib.blake2b(contents).digest()
