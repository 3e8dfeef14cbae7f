"""Keep a growing history bounded, and note how far its calls match so that they are checked only once."""

from __future__ import annotations

from hangproof.judge.blame import alignment
from hangproof.judge.proofs import matching
from hangproof.model.history import KEPT_CALLS, History

_AFTER_A_MISMATCH = 256  # calls to keep just after it, and at the end


def trim(history: History) -> None:
    for group, paired in history.paired.items():
        matched, mismatch = matching.scan(history, group)
        history.matched[group] = matched
        if len(paired) <= 2 * KEPT_CALLS:
            continue
        if mismatch:  # a watched job may go on after it
            at, newest = mismatch.one.seq, max(paired)
            history.paired[group] = {
                seq: calls
                for seq, calls in paired.items()
                if -KEPT_CALLS <= seq - at <= _AFTER_A_MISMATCH or newest - seq <= _AFTER_A_MISMATCH
            }
        elif (dropped := matched.seq - min(paired) - KEPT_CALLS) > KEPT_CALLS / 2:
            history.early_swap = history.early_swap or alignment.first_swap_in(history, group, dropped)
            history.paired[group] = {seq: c for seq, c in paired.items() if seq >= matched.seq - KEPT_CALLS}
