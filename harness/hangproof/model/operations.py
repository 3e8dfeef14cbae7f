"""The values that a rank records. A watched job may run an older Python, so this needs only 3.8."""

from __future__ import annotations

from typing import NamedTuple

from hangproof.model.frames import Stack

P2P_OPS = frozenset({"send", "recv"})
SPLIT = "split_group"  # of a communicator. Every rank of the parent group takes part
FORMING_OPS = frozenset({"init_process_group", "new_group", SPLIT, "ProcessGroupGloo", "ProcessGroupNCCL"})
HAND_BUILT = "built-"  # how the name of a group begins that the job has made with one of those classes
STORE_WAIT = "store.wait"
UNKNOWN = -1
TEST_BACKEND = "queued"  # NCCL's timing on CPU
# Known to queue their calls, where a record has only the name: a dump, or a ledger of the first release.
QUEUEING_BACKENDS = frozenset({"nccl", TEST_BACKEND})
_COLLECTIVE_WORDS = "reduce gather scatter broadcast all_to_all barrier send recv wait_for_everyone".split()


class Group(NamedTuple):
    """A process group on one backend. The nth call of each member pairs with the nth call of the others."""

    name: str
    members: tuple[int, ...]  # empty where they cannot be told; such a group is not judged
    incarnation: int  # names repeat after a new init_process_group
    backend: str  # one process group can have two; empty for the call that forms the group
    is_on_device: bool = False  # torch says that its backend works only on an accelerator

    def __hash__(self) -> int:
        return hash((self[0], self[1][:2], self[2], self[3]))  # not over thousands of members

    @property
    def queues(self) -> bool:
        """Whether its calls return as soon as they are queued on a device. The host blocks later, elsewhere."""
        return self.is_on_device or self.backend in QUEUEING_BACKENDS

    def without_backend(self) -> Group:
        return Group(self.name, self.members, self.incarnation, "")


class Operation(NamedTuple):
    """The arguments of a call, but for its size."""

    op: str
    group: Group
    dtype: str = ""
    itemsize: int = 0
    reduce_op: str = ""
    peer: int = UNKNOWN  # the root, or the other end of a send or a recv
    timeout: float = 0.0  # of a queued call: seconds until torch's watchdog ends the rank
    is_batched: bool = False  # of a queued send or recv: it is part of a `batch_isend_irecv`

    @property
    def is_collective(self) -> bool:
        """Whether it is paired by sequence number, as the forming of a group is too."""
        return self.op not in P2P_OPS and self.op != STORE_WAIT and bool(self.group.members)


class Raised(NamedTuple):
    """An exception, from the outermost frame that it reached to the line that raised it."""

    type: str
    message: str
    stack: Stack
    origin: Stack = ()  # the user's code that a framework objected to, where that is not on the stack
    time: float = 0.0
    earlier: tuple[Raised, ...] = ()  # those that it was raised from or while handling, the first one first


MODULE_FORWARD = Operation("forward", Group("", (), 0, ""), "", 0, "", UNKNOWN)


def is_named_like_a_collective(function: str) -> bool:
    """As those of torch.distributed are, and the frameworks' methods that only call them."""
    return any(word in function for word in _COLLECTIVE_WORDS)
