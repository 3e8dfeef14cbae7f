"""The on-disk form of a ledger. docs/reference.md describes it for readers."""

from __future__ import annotations

import struct
from typing import Any

from hangproof.model.frames import Frame, Stack

FORMAT = 1

# number, kind, thread, site, detail, index, count, time, low bits of the number again.
# The last field is written last, so a record whose two numbers agree is whole.
RECORD = struct.Struct("<QBxHIIqqdI")
CAPACITY = 1 << 17  # records in the ring: 6 MiB
MAX_DEFINITION_BYTES = 32 << 20

RECORDS = ".records"
DEFINITIONS = ".definitions"
SIGNALS = ".signals"  # a byte for each signal that the process handled
CELLS = ".cells"  # the source of a notebook's cells. It may hold secrets, so it is deleted with the job's end
GAVE_UP = ".gave-up"  # the signals file, renamed when recording stops: that needs no free block

# Plain integers, as these are on the recorder's hot path.
CALLED = 1  # detail: operation. index: sequence number or tag. count: elements
ACCEPTED = 2  # index: the number of the CALLED record, as in the five below
REJECTED = 3
# detail: other threads and callbacks. count: timeout in milliseconds. site: 0 if that of the call
WAITING = 4
RETURNED = 5
WAIT_FAILED = 6  # detail: 1, so that it has a time
DROPPED = 7
FORWARD = 8
STEP = 9  # count: optimizer steps so far
EPOCH = 10  # count: the epoch that starts
HANDLING = 11  # detail: the exception in flight during the thread's next call
# detail: the exception that ended the user's code. index: 1 for a `sys.exit` outside any signal handler
FAILED = 12
EXITING = 13
# detail: an operation. index: its group's next sequence number. Repeated, as the ring wraps
NEXT_SEQUENCE = 14
LOADER = 15  # a pass over a DataLoader starts
CAUGHT = 16  # detail: an exception that the user's code caught
STOPPING = 17  # site: the line that set a framework's flag, such as one to stop training. Labelled with it
UNWINDING = 18  # detail: the exception in flight as the main thread starts to wait; 0 afterwards
THREAD_DIED = 19  # detail: the exception that ended another thread
POINT = 20  # site: where a fault could be aimed, labelled with the point. count: its nth. Only with faults
# site: where it fires, labelled with any file that it acts on. index: its place in the list. count: 1 if it pauses
# the rank for a time
FAULT = 21
FAULT_OVER = 22
# Only on backends that queue their calls. index: the number of a CALLED record.
HELD = 23  # the device's later work waits for the call
PLACED = 24  # detail: the device on which the call connects its group
STARTED = 25  # the device has reached the rank's first collective, which is taking long
FINISHED = 26  # that collective has ended
LEFT = 27  # detail: an operation, of a group that is being destroyed
# On any backend.
DESTROYED = 28  # the default group
ABORTED = 29  # detail: an operation, of the group
RESCUED = 30  # from the deadlock that startup/teardown.py prevents
TRAINING = 31  # a Trainer starts. count: its step, which is above 0 if it has resumed
MODULE = (
    32  # a sharded module's forward starts. site: labelled with its name, which is empty for the whole model
)


def decode_stack(frames: list[list[Any]]) -> Stack:
    return tuple(Frame(str(file), int(line), str(name), str(library)) for file, line, name, library in frames)
