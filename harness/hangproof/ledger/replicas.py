"""Read the definitions that are about replicated models and monitored metrics. docs/reference.md lists them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from hangproof.model.history import CallSite
from hangproof.model.replicas import (
    Batch,
    MetricSum,
    ParameterSums,
    Rate,
    Replica,
    Training,
    UnknownParameter,
    Unreduced,
)


class TrainingReader:
    def __init__(self, sites: Mapping[int, CallSite]) -> None:
        self.training = Training()
        self._sites = sites
        self._names: dict[int, str] = {}

    def add(self, number: int, kind: str, value: Any) -> None:
        """Any other kind is passed over. A damaged definition raises as `definitions.decode` does."""
        training = self.training
        if kind == "comparing":
            training.is_compared = True
        elif kind == "comparison stopped":
            training.stopped = int(value["step"]), str(value["reason"])
        elif kind == "other optimizer":
            training.has_other_optimizer = True
        elif kind == "parameter name":
            self._names[number] = str(value["name"])
        elif kind == "metric":
            stack = self._sites[value["site"]].stack
            found = MetricSum(int(value["step"]), str(value["sum"]), stack, str(value["callback"]))
            training.metrics[str(value["name"]), int(value["nth"])] = found
        elif kind == "model":
            replicas, data_ranks = (tuple(map(int, value[key])) for key in ("replicas", "data_ranks"))
            stack = self._sites[value["site"]].stack
            training.models[number] = Replica(
                str(value["wrapper"]), replicas, data_ranks, int(value["elements"]), stack
            )
        elif "model" in value:
            self._add_to(training.models[value["model"]], kind, value)

    def _add_to(self, model: Replica, kind: str, value: Any) -> None:
        stack = self._sites[value["site"]].stack if "site" in value else ()
        step, nth = int(value.get("step", 0)), int(value.get("nth", 0))
        if kind == "model trained":
            model.stepped_at = stack
        elif kind == "model style":
            model.styles.add(str(value["style"]))
        elif kind == "bypass":
            model.bypassed_at = stack
        elif kind == "unreduced":
            model.unreduced = Unreduced(step, bool(value["under_no_sync"]), stack)
        elif kind == "unknown parameter":
            model.unknown.append(UnknownParameter(str(value["name"]), tuple(map(int, value["shape"])), step))
        elif kind == "rates":
            model.rates |= {
                (nth, name): Rate(step, float(rate)) for name, rate in dict(value["rates"]).items()
            }
        elif kind == "parameters":
            names = tuple(self._names[number] for number in value["names"])
            model.parameters[nth] = ParameterSums(step, names, str(value["sums"]))
            (model.right_after.add if value["right_after"] else model.right_after.discard)(nth)
        elif kind == "batch":
            model.batches[nth] = Batch(step, str(value["sums"]), stack, int(value["epoch"]))
