"""The models that a rank shares with others, and the optimizers that train them.

No parameter is held here, not even weakly: that would keep its memory, or make `torch.utils.swap_tensors` refuse it.
"""

from __future__ import annotations

import functools
import operator
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from hangproof.rank.patching import hide_from_dynamo
from hangproof.rank.state import state

if TYPE_CHECKING:
    from hangproof.ledger.writer import Writer
    from hangproof.rank.record.sites import Sites

_PARAMETERS = operator.itemgetter("params")
_MOST_CHECKSUM_LINES = 36_000  # of up to 650 bytes, so that call sites still fit among the definitions


class Model:
    """A module that DDP or FSDP has wrapped."""

    def __init__(
        self, number: int, owner: Any, wrapper: str, names: dict[int, str], has_replicas: bool
    ) -> None:
        self.id = number  # of its definition
        self.owner = weakref.ref(owner)
        self.wrapper = wrapper
        self.names = names  # of the parameters that should be equal on its replicas, by id
        self.others: set[int] = set()  # the ids of further parameters that have been looked at
        self.steps = 0  # of all the optimizers that train it
        self.forwards = 0
        self.readings = 0  # of its learning rates
        self.has_replicas = has_replicas
        self.is_uneven = False  # it has been trained under `join()`, so the ranks' counts differ
        self.has_unreduced_step = False
        self.is_bypassed = False  # its gradients come from a call past the wrapper, which is yet to be seen

    @property
    def module(self) -> Any:
        """The one that has the parameters, and whose mode counts: Lightning leaves DDP's own in eval mode."""
        owner = self.owner()
        return owner.module if owner is not None and self.wrapper == "DDP" else owner


class Trainee:
    """What one optimizer trains."""

    def __init__(self) -> None:
        self.models: list[Model] = []
        self.steps = 0
        self.reductions: dict[int, int] = {}  # of each model, at the optimizer's last step
        self.sizes = (0, 0)  # the numbers of models and of parameters when `models` was worked out


class Models:
    def __init__(self, writer: Writer, sites: Sites) -> None:
        self.by_owner: weakref.WeakKeyDictionary[Any, Model] = weakref.WeakKeyDictionary()
        self.reductions: Counter[int] = Counter()  # the backward passes prepared, by the id of DDP's reducer
        self.is_compared = False  # by --compare-ranks
        self.has_stopped = False
        self._writer, self._sites = writer, sites
        self._trainees: weakref.WeakKeyDictionary[Any, Trainee] = weakref.WeakKeyDictionary()
        self._added = 0
        self._has_other_optimizer = False
        self._name_ids: dict[str, int] = {}
        self._checksum_lines = 0

    def add(
        self,
        owner: Any,
        wrapper: str,
        parameters: Mapping[str, Any],
        replicas: Sequence[int],
        data_ranks: Sequence[int],
    ) -> None:
        """`replicas` hold the same values as this rank, and `data_ranks` should each get other data."""
        number = self._writer.define(
            "model",
            wrapper=wrapper,
            replicas=sorted(replicas),
            data_ranks=sorted(data_ranks),
            elements=sum(each.numel() for each in parameters.values()),
            site=self._sites.at(sys._getframe()),
        )
        names = {id(each): name for name, each in parameters.items()}
        self.by_owner[owner] = Model(number, owner, wrapper, names, len(replicas) > 1)
        self._added += 1

    def living(self) -> Iterator[tuple[Model, Any]]:
        """Each with its wrapper."""
        return ((model, owner) for owner, model in list(self.by_owner.items()))

    def trained_by(self, optimizer: Any, afresh: bool = False) -> Trainee:
        trainee = self._trainees.get(optimizer) or self._trainees.setdefault(optimizer, Trainee())
        sizes = (self._added, sum(map(len, map(_PARAMETERS, optimizer.param_groups))))
        if afresh or sizes != trainee.sizes:
            own = {id(each) for group in optimizer.param_groups for each in group["params"]}
            # A module that was wrapped again belongs to its latest wrapper.
            trainee.models, trainee.sizes = [], sizes
            for model, _ in reversed(list(self.living())):
                if not own.isdisjoint(model.names):
                    trainee.models.append(model)
                    own.difference_update(model.names)
        return trainee

    def number_of(self, name: str) -> int:
        """The id by which checksums name a parameter."""
        if name not in self._name_ids:
            self._name_ids[name] = self._writer.define("parameter name", name=name)
        return self._name_ids[name]

    def define_checksums(self, kind: str, **fields: object) -> None:
        self._checksum_lines += 1
        if self._checksum_lines > _MOST_CHECKSUM_LINES:
            raise OSError("the record has no room for more checksums")
        self._writer.define(kind, **fields)

    def note_other_optimizer(self) -> None:
        """Its steps count among the rank's, and its peers may not make them."""
        if not self._has_other_optimizer:
            self._has_other_optimizer = True
            self._writer.define("other optimizer")


def guarded(function: Callable[..., None]) -> Callable[..., None]:
    """Call it with the recorder first, if there is one. An error ends the looking at models, and nothing else."""

    @functools.wraps(function)
    def wrapper(*args: Any) -> None:
        recorder = state.recorder
        if recorder is None or recorder.models.has_stopped:
            return
        try:
            function(recorder, *args)
        except Exception as error:
            recorder.models.has_stopped = True
            recorder.define("comparison stopped", reason=str(error)[:200], step=recorder.steps)

    hide_from_dynamo(wrapper, callees=True)
    return wrapper


def is_sampled(count: int, per_doubling: int) -> bool:
    """True of every count below twice `per_doubling`, then of every second, every fourth, and so on.

    It depends on the count alone, so that all ranks choose the same steps without a word between them.
    """
    return count % spacing(count, per_doubling) == 0


def spacing(count: int, per_doubling: int) -> int:
    return 1 << max((count // per_doubling).bit_length() - 1, 0)
