"""Count what else in a rank might make a call while one thread waits. A look at the live rank tells more."""

from __future__ import annotations

import _thread
import sys
from collections.abc import Callable

from hangproof.rank.state import state

_RPC = "torch._C._distributed_rpc"


def count() -> int:
    return max(_thread._count() - bool(state.responder_fds), 0) + native_callers()


def native_callers() -> int:
    """Callbacks on futures, and the RPC agent. Their threads have no Python frame until they run one."""
    return len(state.callbacks) + _has_rpc_agent()


def rpc_check() -> Callable[[], bool]:
    """For the compiled recorder: the quickest way to ask whether there is an RPC agent."""
    return getattr(sys.modules.get(_RPC), "_is_current_rpc_agent_set", _has_rpc_agent)


def _has_rpc_agent() -> bool:
    rpc = sys.modules.get(_RPC)
    return rpc is not None and rpc._is_current_rpc_agent_set()
