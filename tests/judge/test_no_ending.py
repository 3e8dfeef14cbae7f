"""Runs whose supervisor was killed, so that nobody wrote down how they ended."""

import pytest

from hangproof.judge.diagnose import diagnose
from hangproof.model.ending import Ending
from hangproof.model.frames import Frame
from hangproof.model.operations import Raised
from histories import call, group_of, new_history

LOST_PEER = "[gloo/transport/tcp/pair.cc:553] Connection closed by peer [127.0.0.1]:13221"


@pytest.mark.parametrize(("message", "outcome"), [(LOST_PEER, "inconclusive"), ("no such layer", "crash")])
def test_a_rank_that_saw_its_peer_killed_is_not_blamed(message, outcome):
    history = new_history(2)
    call(history, 0, "all_reduce", group_of(0, 1))
    log = history.ranks[0]
    log.failure, log.exiting = Raised("RuntimeError", message, (Frame("/nowhere/job.py", 1, "main"),)), True
    assert diagnose(history, Ending("unknown")).outcome == outcome
