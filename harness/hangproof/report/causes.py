"""The words for each cause: what happened, how to fix it, and why it happens.

Every `match` here returns on every branch, so mypy reports a cause that has no words as a missing return.
"""

from __future__ import annotations

from hangproof import frameworks
from hangproof.model import causes
from hangproof.model.causes import Cause, Waiters
from hangproof.model.findings import Finding
from hangproof.model.wording import count_of, join_words, name_missing, name_ranks, name_signal
from hangproof.report import attached, divergence, logs, silent
from hangproof.report.phrases import (
    PAIR_UP,
    START_EVERY_RANK,
    UNBLOCK,
    Words,
    moment,
    name_call,
    name_exception,
    why_missed,
)

_RUN_DOCTOR = "run `hangproof doctor`, which tries NCCL again with peer-to-peer off."
_FIND_FOLDERS = "watch every node with one shared --out, or give all their folders to `hangproof explain`."
_DUMP_AGAIN = "dump every rank while the job hangs, and give all the files to `hangproof explain`."


def words_of(finding: Finding) -> Words:
    words = describe(finding.evidence)
    if finding.decision and isinstance(finding.evidence, causes.UnansweredP2P | causes.P2PCycle):
        line = finding.decision.frame.line
        return words._replace(
            fix=f"answer the message on both ways of line {line}, or tell the peer to skip it too."
        )
    return Words(words.summary) if finding.is_injected else words


def describe(found: causes.Evidence) -> Words:
    match found:
        case causes.Diverged():
            return divergence.describe(found)
        case causes.InLog():
            return logs.describe(found.found)
        case causes.OnStacks():
            return attached.describe(found.found)
        case causes.Drifted():
            return silent.drifted(found)
        case causes.RepeatedData():
            return silent.repeated_data(found)
        case causes.UnsyncedMetric():
            return silent.unsynced_metric(found)
        case causes.OversizedSend(send, recv):
            return Words(
                f"rank {send.rank} sent {divergence.name_argument(send, 'size')} of {send.operation.dtype}, "
                f"but rank {recv.rank} had room for {recv.count} of {recv.operation.dtype}",
                "send the size first, and receive into a tensor of that size and dtype.",
            )
        case causes.UnansweredP2P(call, peer_exited):
            peer = "which finished without its part" if peer_exited else "whose part is not in its dump"
            return Words(f"rank {call.rank} waits in {name_call(call)}, {peer}{moment(call)}", PAIR_UP)
        case causes.P2PCycle(calls):
            waits = ", ".join(f"rank {call.rank} in {name_call(call)}" for call in calls[:4])
            return Words(f"the ranks wait for each other: {waits}{', ...' if calls[4:] else ''}", PAIR_UP)
        case causes.DroppedHandle(call):
            return Words(
                f"rank {call.rank} dropped the handle of its {name_call(call)}, which cancels it",
                "keep the handle that isend or irecv returns, and wait for it.",
            )
        case causes.QueuedBehindP2P(call, p2p):
            return Words(
                f"the {name_call(call)} of rank {call.rank} is queued behind its unanswered {name_call(p2p)}",
                "answer the message before the collective, or give messages a group of their own.",
            )
        case causes.MixedBatch(batched, plain):
            return Words(
                f"the {name_call(batched)} of rank {batched.rank} is in a batch, "
                f"but the {name_call(plain)} of rank {plain.rank} is not",
                "use batch_isend_irecv at both ends of a message, or at neither.",
                "A batch goes through the group's communicator, and a plain call through one for the pair.",
            )
        case causes.FirstBatch(call, lacking):
            return Words(
                f"the batched {name_call(call)} of rank {call.rank} is the first call on its group, "
                f"and {name_ranks(lacking)} took no part",
                "call a collective such as barrier on the group first, or pass device_id to init_process_group.",
                "A group connects in its first collective or batch, and that needs every member.",
            )

        case causes.HeldUp():
            summary, fix, why = _held_up(found)
            return Words(summary + _meanwhile(found.waiters), fix, why)
        case causes.HeldUpByException(rank, raised, ended_a_thread, waiters):
            what = f"raised {name_exception(raised)}, and is held up on its way out"
            if ended_a_thread:
                what = f"lost a thread to {name_exception(raised)}, and still waits"
            fix = "fix the exception, and wait for nothing that it prevents."
            return Words(f"rank {rank} {what}{_meanwhile(waiters)}", fix)
        case causes.CommandStalled(seconds):
            return Words(
                f"no rank was running, and the command made no progress for {seconds:g} s",
                "see what it waits for; a launcher may be waiting for its other nodes.",
            )
        case causes.CollectiveStalled((ranks, call, _), seconds):
            return Words(
                f"{name_ranks(ranks)} agreed on {name_call(call)}, but it did not finish in {seconds:g} s",
                "check the network and the devices; if the call is only slow, raise --stall.",
            )
        case causes.FirstCollectiveStalled(cause, (ranks, call, _), seconds):
            backend = "NCCL" if call.group.backend.startswith("nccl") else call.group.backend
            which = f"the first {backend} collective" if backend else "where the backend connects"
            how = "had not finished at the limit of" if cause == Cause.TIME_LIMIT else "did not finish in"
            return Words(
                f"{name_ranks(ranks)} agreed on {name_call(call)}, {which}, but it {how} {seconds:g} s",
                _RUN_DOCTOR,
                "Nothing has passed between the devices yet. That is often the machine, and not the code.",
            )
        case causes.WatchdogTimeout(call):
            return Words(
                f"{name_ranks(call.group.members)} agreed on {name_call(call)}, but it or an earlier call "
                f"did not finish in {call.operation.timeout:g} s",
                f"look for a kernel that never ends, check the network, and {_RUN_DOCTOR}",
            )
        case causes.RendezvousStalled():
            fix = START_EVERY_RANK
            return Words(_rendezvous(found), fix)
        case causes.TimeLimit(seconds, waiters, late):
            summary = f"the job was still running at its limit of {seconds:g} s"
            if waiters:
                summary += f", with {name_ranks(waiters.ranks)} waiting in {name_call(waiters.call)}"
                summary += f" for {name_ranks(late)}"
            return Words(summary, "if the job is only slow, raise the timeout.")
        case causes.KeptWaiting(seconds, waiters, late):
            who = name_ranks(waiters.ranks) if waiters else "some ranks"
            where = name_call(waiters.call) if waiters else "one call"
            whom = f"{name_ranks(late)}, which" if late else "each other, while another thread"
            return Words(
                f"{who} waited for {seconds:g} s in {where} for {whom} may still be working",
                "see whether that line is getting anywhere. If it is only slow, raise --stall.",
            )

        case causes.NodeLost(ranks, is_disconnected, waiters):
            what = "is dead: its connections closed, and" if is_disconnected else "is dead or cut off:"
            return Words(
                f"{name_missing(ranks)} {what} its record stops{_meanwhile(waiters)}",
                "look at that machine: its power, its network, its kernel log, and the scheduler's log.",
            )
        case causes.UncaughtException(ranks, raised):
            return Words(
                f"{name_ranks(ranks)} raised {name_exception(raised)}", frameworks.fix_for(raised.stack)
            )
        case causes.Killed(ranks, signal, may_be_out_of_memory):
            return Words(
                f"{_ranks_or_command(ranks)} died of {name_signal(signal) if signal else 'a signal'}",
                "if nobody sent it, look for the out-of-memory killer in `dmesg`."
                if may_be_out_of_memory
                else "",
            )
        case causes.ExitedWithStatus(ranks, status):
            return Words(f"{_ranks_or_command(ranks)} exited with status {status}")
        case causes.Signalled(ranks, signal):
            if ranks is None:
                return Words(f"the job was interrupted by {name_signal(signal)}")
            return Words(f"{name_ranks(ranks)} got {name_signal(signal)} and exited early")
        case causes.SharedDevice(ranks):
            return Words(
                f"{name_ranks(ranks)} picked {'the same device' if ranks[1:] else 'a device in use'}",
                'use torch.device("cuda", int(os.environ["LOCAL_RANK"])) for the model and the data, '
                "and pass it to torch.cuda.set_device first.",
                "Each rank of a group needs a GPU of its own. `cuda` without an index is GPU 0 on every rank.",
            )

        case causes.BrokenByFault(cause, ranks, firing):
            if cause == Cause.DISCONNECTED:
                return Words(f"the connections of {name_ranks(ranks)} were cut")
            verb = "skipped" if cause == Cause.SKIPPED_COLLECTIVE else "repeated"
            return Words(f"{name_ranks(ranks)} {verb} a collective{moment(firing)}")
        case causes.FaultNeverFired(fault, missed):
            return Words(f"nothing failed, but {fault.spec} never fired: {why_missed(fault, missed)}")

        case causes.NeverReached(late, (ranks, call, _)):
            return Words(
                f"{name_ranks(late)} never reached the {name_call(call)} that {name_ranks(ranks)} waited in",
                f"look at the output and the stack of rank {late[0]}, or run the job under `hangproof watch`.",
                "A dump does not show whether a rank skipped this call, ended, or is stuck before it.",
            )
        case causes.DumpsAgreeOnWait(cause, (ranks, call, _), missing):
            waited = f"{name_ranks(ranks)} waited in {name_call(call)}"
            if missing:
                fix = "a rank that wrote no dump has often died, or is stuck outside a collective: look at its output."
                return Words(f"{waited}, and there is no record of {name_ranks(missing)}", fix)
            fix = _DUMP_AGAIN if cause == Cause.MISSING_RECORD else "check the network and the devices."
            return Words(f"{waited}, which no rank is known to lack", fix)
        case causes.DumpsAgree(ranks, count, missing):
            summary = (
                f"the dumps of {name_ranks(ranks)} show no divergence in {count_of(count, 'collective')}"
            )
            summary += f", and there is no record of {name_ranks(missing)}" if missing else ""
            return Words(summary, _DUMP_AGAIN)

        case causes.NoEnding():
            return Words("the record has no ending: the job is still running, or hangproof was killed")
        case causes.RecordLost():
            return Words(
                "the record was lost: the run folder was deleted while the job ran",
                "give --out a folder that the job does not clean.",
            )
        case causes.OwnFailure(error):
            return Words(
                f"hangproof failed with {error}, and left the job alone",
                "report this as a bug in hangproof, with the run folder and the warning above.",
            )
        case causes.IncompleteLedgers(ranks):
            return Words(f"nothing failed, but the record of {name_ranks(ranks)} is incomplete")
        case causes.UnreadableLedgers(count):
            summary = f"nothing failed, but {count_of(count, 'ledger')} could not be written or read"
            return Words(summary, "is the disk full?")
        case causes.UnrecordedRanks(nodes, waiters, seconds):
            start = "nothing failed, but"
            if waiters:
                start = (
                    f"{name_ranks(waiters.ranks)} waited for {seconds:g} s in {name_call(waiters.call)}, and"
                )
            return Words(f"{start} there is no record of {name_missing(nodes)}", _FIND_FOLDERS)
        case causes.NoProcessGroup(ranks):
            if not ranks:
                return Words("the command started no rank, so nothing was tested")
            return Words(
                f"{name_ranks(ranks)} never formed a process group, so nothing was tested",
                "call torch.distributed.init_process_group(), or choose a distributed strategy.",
            )
        case causes.GroupsOfOne():
            return Words(
                "each rank formed a process group of its own, so nothing was tested",
                "take the rank and the world size from the environment.",
            )
        case causes.WrongBackend(wanted, used):
            return Words(
                f"the job was asked to use {wanted}, but used {' and '.join(used)}",
                "choose the backend from os.environ['HANGPROOF_BACKEND'].",
            )
        case causes.Passed(world_size, backends, count):
            finished = f"{count_of(world_size, 'rank')} finished on {' and '.join(backends)}"
            return Words(f"{finished}, after {count_of(count, 'collective')}")


def _held_up(found: causes.HeldUp) -> Words:
    ranks, how_long = name_ranks(found.ranks), "" if found.seconds is None else f" for {found.seconds:g} s"
    match found.cause:
        case Cause.STALLED_RANK if found.is_spinning:
            return Words(
                f"{ranks} spun on one line{how_long}",
                "look at what was queued on the GPU before that line. If it is only slow, raise --stall.",
                "A host spins while it waits for its GPU. That may be in a long kernel, in a collective that "
                "cannot finish, or in communication that does not go through torch.distributed.",
            )
        case Cause.STALLED_RANK:
            fix = UNBLOCK[found.blocker] if found.blocker else "see what that line waits for."
            if not how_long:
                return Words(f"{ranks} did not arrive in time", fix)
            return Words(f"{ranks} made no progress{how_long}", f"{fix} If it is only slow, raise --stall.")
        case Cause.STORE_WAIT:
            fix = "set the key on every path that its owner can take."
            return Words(f"{ranks} waited{how_long} for a key that no rank has set", fix)
        case Cause.BLOCKED_EXIT:
            fix = "stop the threads and child processes that are still running, or make them daemons."
            return Words(f"{ranks} finished, but could not exit{how_long}", fix)


def _rendezvous(found: causes.RendezvousStalled) -> str:
    how = "to connect, after" if found.is_connecting else "in"
    summary = f"{name_ranks(found.addresses)} waited for {found.seconds:g} s {how} init_process_group"
    if found.missing:
        return f"{summary}, and {name_missing(found.missing)} did not come"
    ranks_at: dict[str, list[int]] = {}
    for rank, address in found.addresses.items():
        ranks_at.setdefault(address, []).append(rank)
    named = [f"{name_ranks(ranks)} at {address}" for address, ranks in ranks_at.items() if address]
    return f"{summary}: {join_words(named[:3])}" if named else summary


def _meanwhile(waiters: Waiters | None) -> str:
    if waiters is None:
        return ""
    return f", while {name_ranks(waiters.ranks)} waited in {name_call(waiters.call)}{_behind(waiters)}"


def _behind(waiters: Waiters | None) -> str:
    if not waiters or not waiters.behind:
        return ""
    return f", with {name_ranks(waiters.behind)} waiting behind {'them' if waiters.ranks[1:] else 'it'}"


def _ranks_or_command(ranks: tuple[int, ...] | None) -> str:
    return "the command" if ranks is None else name_ranks(ranks)
