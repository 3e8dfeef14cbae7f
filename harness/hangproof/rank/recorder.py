"""The recorder under the names that tests/ledger uses. This may go once those import `record.recorder`."""

from hangproof.rank.record import recorder


class Recorder(recorder.Recorder):
    channel = recorder.Recorder.add_group
