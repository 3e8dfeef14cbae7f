"""FSDP2 gathers every layer from one line of torch. Label each call with its module."""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from hangproof.rank.adapters.labels import attributed
from hangproof.rank.patching import when_imported, wrap


def install() -> None:
    for package in ("fsdp._fully_shard", "_composable.fsdp"):
        when_imported(f"torch.distributed.{package}._fsdp_param_group", _patch)


def _patch(module: ModuleType) -> None:
    for name in ("unshard", "post_backward"):
        wrap(getattr(module, "FSDPParamGroup", None), name, _named)


def _named(original: Callable[..., Any], group: Any, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    if torch.compiler.is_compiling():
        return original(group, *args, **kwargs)
    with attributed(str(getattr(group, "_module_fqn", None) or "")):
        return original(group, *args, **kwargs)
