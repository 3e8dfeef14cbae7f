"""Count what else in a rank might make a call while one thread waits. A look at the live rank tells more."""

from __future__ import annotations

import _thread
import sys

from hangproof.rank.state import state


def count() -> int:
    return max(_thread._count() - bool(state.responder_fds), 0) + native_callers()


def native_callers() -> int:
    """Callbacks on futures, and the RPC agent. Their threads have no Python frame until they run one."""
    rpc = sys.modules.get("torch._C._distributed_rpc")
    return len(state.callbacks) + (rpc is not None and rpc._is_current_rpc_agent_set())
