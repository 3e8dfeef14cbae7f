"""Install hangproof's patches in a process. Their order is decided here, and nowhere else.

    when the process starts     stack dumps, the sandbox; under watch, a launcher's waitpid and kill
    when it may be a rank       under watch, how it exits
    when a ledger is opened     caught exceptions, exec; under run, probes in the modules that load from then on
    when torch is imported      the responder thread, collectives, groups, waits, frameworks; under watch,
                                the rank's identity
    then, under --compare-ranks the checksums
    when the default group forms, if the job has faults: the fault points

A later patch of a function wraps an earlier one, so it runs first. Each stage imports its own modules, as most
processes under `hangproof watch` reach only the first. Those may run Python 3.8, and ranks 3.9.
"""

from __future__ import annotations

import contextlib
import os
import sys

from hangproof.rank.patching import hide_modules_from_dynamo, when_imported
from hangproof.rank.startup import launchers, stack_dumps
from hangproof.rank.state import state
from hangproof.rank.variables import COMPARE, OVERLAY

_OLDEST_TORCH = (2, 4)
_OLDEST_PYTHON = (3, 9)


def to_any_process(ledgers: str, answers: bool = True) -> None:
    """Answer requests for stacks, and enter the sandbox. This comes before any of the job's code.

    Without `answers`, the process gets no thread of ours unless it becomes a rank.
    """
    with contextlib.suppress(OSError):
        stack_dumps.answer_anonymously()
        state.install_once(stack_dumps.install)
    enter_sandbox(ledgers)
    if answers:
        answer_for_threads()


def answer_for_threads() -> None:
    """Start the responder thread with torch, and so not in a process that has nothing to do with training."""
    when_imported("torch", _start_responder)


def _start_responder(_: object) -> None:
    from hangproof.rank.threads import responder

    responder.start()


def enter_sandbox(ledgers: str) -> None:
    """This precedes the ledger, and the fault points: a write that a fault cuts short is in the sandbox."""
    if root := os.environ.get(OVERLAY):
        from hangproof.rank.sandbox import file_functions, layout, renames

        if os.path.exists(os.path.join(root, layout.MARK)):
            state.install_once(renames.install)
        else:
            file_functions.use_overlay(root, ledgers)
            state.install_once(file_functions.install)


def to_watched_process(ledgers: str) -> None:
    """Prepare a process that may turn out to be a launcher, a rank, both or neither."""
    state.watch_folder = ledgers
    state.install_once(launchers.install)
    if numbers := launchers.claim_rank_variables():
        from hangproof.rank.startup.identity import RankIdentity

        _prepare_possible_rank()
        identity, pid = RankIdentity(open_ledger), os.getpid()
        if not state.is_monitored:
            identity.expect(*numbers)
        elif numbers[1] > 1:  # a rank starts a supervisor, and a batch script gives `pip` rank variables too
            when_imported("torch", lambda _: identity.expect(*numbers) if os.getpid() == pid else None)
    when_imported("torch", lambda _: state.install_once(_patch_watched_torch))


def install_hooks() -> None:
    """Patch torch when it is imported. The patches do nothing until a ledger is opened."""
    state.install_once(_wait_for_torch)


def open_ledger(folder: str, rank: int, world_size: int, **facts: object) -> None:
    """Start recording as this rank. `facts` go in the ledger's header."""
    from hangproof.rank.startup import ledger_files

    ledger_files.open_ledger(folder, rank, world_size, facts)
    _patch_for_ledger()


def resume_ledger(handover: str) -> None:
    """Go on recording, in a rank that has replaced its program."""
    from hangproof.rank.startup import reexec

    if reexec.resume(handover):
        _patch_for_ledger()
        _prepare_possible_rank()


def _patch_for_ledger() -> None:
    from hangproof.rank.record import exceptions, output, tasks
    from hangproof.rank.startup import reexec

    if state.stacks_fd is not None:
        state.install_once(stack_dumps.install)
    if state.is_monitored:
        answer_for_threads()
    if state.recorder:
        # No earlier: it wraps sys.stdout, which a forked rank replaces, and it slows a process that catches much.
        state.install_once(exceptions.install, reexec.install)
        if state.watch_folder:
            state.install_once(tasks.install)
            output.keep(state.recorder.writer.stem)
        _note_missing_patches()
        if os.environ.get(COMPARE):
            state.recorder.models.is_compared = True
            state.recorder.define("comparing")
            when_imported("torch", lambda _: _compare_ranks())


def _compare_ranks() -> None:
    """Not with the other patches, as a fork server installs those before it knows what a job asks for."""
    state.install_once(_patch_torch)
    if os.environ.get(COMPARE) and not state.cannot_record:
        from hangproof.frameworks import FRAMEWORKS

        state.install_once(*(each.install_comparing for each in FRAMEWORKS))


def _prepare_possible_rank() -> None:
    from hangproof.rank.record import exit_status

    install_hooks()
    state.install_once(exit_status.install)


def _wait_for_torch() -> None:
    from hangproof.rank.startup import ledger_files

    os.register_at_fork(after_in_child=ledger_files.close_ledger)  # a child keeps answering for its stack
    when_imported("torch", lambda _: state.install_once(_patch_torch))


def _patch_watched_torch() -> None:
    from hangproof.rank.startup.identity import RankIdentity

    _prepare_possible_rank()
    state.install_once(_patch_torch)
    _compare_ranks()  # a script may build its loaders before it becomes a rank
    # After the recorder's patches of the same functions, so that a ledger is open when they see the call.
    # It also works on releases of torch that cannot be recorded.
    RankIdentity(open_ledger).install()


def _patch_torch() -> None:
    try:
        _check_versions()
        from hangproof.frameworks import FRAMEWORKS
        from hangproof.ledger import writer
        from hangproof.model import frames
        from hangproof.rank.record import (
            accelerators,
            async_calls,
            backend_calls,
            callbacks,
            calls,
            dispatcher,
            exceptions,
            groups,
            hand_built,
            loop_keys,
            native,
            other_threads,
            recorder,
            sites,
            waits,
        )
        from hangproof.rank.startup import teardown

        hide_modules_from_dynamo(recorder, calls, sites, exceptions, loop_keys, writer, frames)
        hide_modules_from_dynamo(dispatcher, groups, waits, async_calls, accelerators, other_threads)
        hide_modules_from_dynamo(backend_calls, hand_built)
        state.call_cache = native.load(state)  # the next two leave repeated calls to it
        dispatcher.install()
        waits.install()
        if state.adds_probes:
            from hangproof.rank.paths import probes

            probes.use_the_compiled_recorder()
        groups.install(on_default_group=_inject_faults)
        hand_built.install()
        async_calls.install()
        callbacks.install()
        teardown.install()  # its exit handler comes before the job's own, and so runs after them
        for framework in FRAMEWORKS:
            framework.install_recording()
    except Exception as error:
        state.cannot_record = str(error)
        _note_missing_patches()


def _inject_faults() -> None:
    """No earlier, as a fork server patches torch before it knows whether a job has faults."""
    from hangproof import faults

    if os.environ.get(faults.VARIABLE) and state.identity:
        from hangproof.frameworks import FRAMEWORKS
        from hangproof.rank.faults import collectives, files, points

        state.install_once(collectives.install, *(each.install_fault_points for each in FRAMEWORKS))
        points.arm(state.identity[0], os.environ[faults.VARIABLE])
        if files.are_needed():
            state.install_once(files.install)


def _check_versions() -> None:
    torch = sys.modules["torch"]
    version = str(torch.__version__)
    if tuple(map(int, version.split(".")[:2])) < _OLDEST_TORCH:
        raise RuntimeError(f"recording needs torch 2.4 or later, and this is {version}")
    if sys.version_info[:2] < _OLDEST_PYTHON:
        raise RuntimeError("recording needs Python 3.9 or later")
    if not torch.distributed.is_available():
        raise RuntimeError("this build of torch has no torch.distributed")


def _note_missing_patches() -> None:
    """Say in the ledger that it lacks collectives. It stays open, for how the rank ends."""
    if state.cannot_record and state.recorder:
        state.recorder.define("gap", reason=f"{state.cannot_record}, so there are only timeouts and stacks")
