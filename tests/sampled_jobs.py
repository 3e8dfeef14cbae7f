"""Stacks built by hand, for the rules that judge a job without a ledger."""

from hangproof.model.frames import Frame
from hangproof.model.history import History, RankLog, ThreadStack
from hangproof.runs.sources import SourceStore

SCRIPT = "/job/train.py"


def line(number, function="<module>"):
    return (Frame(SCRIPT, number, function),)


def library(*places):
    """Frames of torch or of the standard library, each given as `file:function`."""
    pairs = (place.split(":") for place in places)
    return tuple(
        Frame(f"/lib/{file}", 1, function, "torch" if file.startswith("torch/") else "python")
        for file, function in pairs
    )


def call(op, number, function="<module>"):
    below = library("torch/distributed/c10d_logger.py:wrapper", f"torch/distributed/distributed_c10d.py:{op}")
    return line(number, function) + below


BACKWARD = library("torch/_tensor.py:backward", "torch/autograd/graph.py:_engine_run_backward")
LOADER = library(
    "torch/utils/data/dataloader.py:__next__", "multiprocessing/queues.py:get", "selectors.py:select"
)


def sources_of(source):
    sources = SourceStore(foreign=True)
    sources.add_files({SCRIPT: source} if source else {})
    return sources


def history_of(stacks, source):
    """None stands for a rank that was not seen."""
    logs = {
        rank: RankLog(rank, stacks=[ThreadStack(stack)] if stack else [], absent=stack is None)
        for rank, stack in enumerate(stacks)
    }
    return History(logs, sources_of(source))
