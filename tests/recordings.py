"""Runs of real jobs, stored in tests/judge/recorded beside their reports. `make record` makes them again.

A run is stored as an archive of its folder, in the format of docs/reference.md. Its paths are moved under
/recorded, where no file is, so a replay sees only what the folder holds.
"""

import dataclasses
import hashlib
import io
import json
import re
import struct
import sys
import sysconfig
import tarfile
from pathlib import Path

import pytest

import hangproof
import hangproof_repros
import replay

RECORDED = Path(__file__).parent / "judge/recorded"
RECORD = struct.Struct("<QBxHIIqqdI")
CALLED, ACCEPTED, WAITING = 1, 2, 4  # kinds of record
KEPT_FILES = (
    "node.json",
    "ledgers/*.records",
    "ledgers/*.definitions",
    "ledgers/*.signals",
    "ledgers/*.paths",
)
KEPT_OF_RUN_JSON = ("format", "backend", "faults", "start", "world_size", "versions")
FIELDS = (
    "outcome cause certain culprit_ranks sites summary world_size backend collectives exit_codes notes faults "
    "first_divergence stacks fix blame decision"
).split()


class Recording:
    """One job's stored run and report. `job` is all that decides what the job does: its script and options."""

    def __init__(self, name, job):
        self.archive, self.report = RECORDED / f"{name}.tar.xz", RECORDED / f"{name}.txt"
        self.checksum = hashlib.sha256(repr(job).encode()).hexdigest().encode()

    def store(self, verdict, cwd):
        folder = Path(verdict.run_dir)
        described = json.loads((folder / "run.json").read_text())
        files = {
            "job.sha256": self.checksum,
            "run.json": json.dumps({key: described[key] for key in KEPT_OF_RUN_JSON}).encode(),
        }
        for path in sorted(path for pattern in KEPT_FILES for path in folder.glob(pattern)):
            content = path.read_bytes()
            if path.suffix == ".records":
                content = b"".join(
                    RECORD.pack(*record) for record in RECORD.iter_unpack(content) if record[0]
                )
            elif path.suffix not in (".signals", ".paths"):
                content = without_local_paths(content.decode(), cwd).encode()
            files[str(path.relative_to(folder))] = content
        self.archive.parent.mkdir(parents=True, exist_ok=True)
        with tarfile.open(self.archive, "w:xz") as archive:
            for name, content in files.items():
                member = tarfile.TarInfo(name)
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))

    def unpack(self, folder):
        if not self.archive.exists():
            pytest.fail(f"{self.archive.name} has not been recorded; run `make record`", pytrace=False)
        (folder / "ledgers").mkdir(parents=True)
        with tarfile.open(self.archive) as archive:
            for member in archive:
                (folder / member.name).write_bytes(archive.extractfile(member).read())
        if (folder / "job.sha256").read_bytes() != self.checksum:
            pytest.fail(f"the job has changed since {self.archive.name}; run `make record`", pytrace=False)
        return folder

    def replay(self, run, cwd, record):
        """Judge the stored run, and compare with the stored report. `record` is the value of `--record`."""
        if record == "runs":
            live = run()
            self.store(live, cwd)
        verdict = replay.explain(self.unpack(cwd / "replayed"))
        if record == "runs":
            # A stored run has no status for the ranks that hangproof killed after its verdict.
            live = dataclasses.replace(live, exit_codes=verdict.exit_codes)
            assert fields_of(verdict) == without_local_paths(fields_of(live), cwd)
        text = f"{verdict.report}\n\n{fields_of(verdict)}"
        if record:
            self.report.write_text(text, encoding="utf-8")
        expected = self.report.read_text(encoding="utf-8")
        assert text == expected, "if the new report is right, run `make record-reports`"
        return verdict


def fields_of(verdict):
    values = dataclasses.asdict(verdict)
    return "".join(f"{name}: {json.dumps(values[name])}\n" for name in FIELDS)


def without_local_paths(text, cwd):
    places = {
        str(cwd): "/recorded/project",
        str(Path(hangproof.__file__).parent): "/recorded/site-packages/hangproof",
        str(Path(hangproof_repros.__file__).parent): "/recorded/repros",
        sysconfig.get_path("purelib"): "/recorded/site-packages",
        f"{sys.prefix}/extra/site-packages": "/recorded/site-packages",  # where the Makefile puts DeepSpeed
        sysconfig.get_path("stdlib"): "/recorded/python",
    }
    for local in sorted(places, key=len, reverse=True):
        text = text.replace(local, places[local])
    return text


def name_for(test):
    """The test's file, name and parameters, as a path."""
    words = re.findall(r"[a-z0-9_]+", test.name.lower().replace("'", "").removeprefix("test_"))
    name = "-".join(word for word in words if word != "replayed")
    return f"{test.path.stem.removeprefix('test_')}/{name}"


def order_of_the_run(folder):
    """The rank of each record, in the order in which they were written.

    Only some records have a time. Those that follow a wait are placed just before the rank's next call, so
    that the ranks are in their waits together.
    """
    timed = []
    for path in (folder / "ledgers").glob("*.records"):
        rank, now, untimed = int(path.name.split("-")[1]), 0.0, 0
        for _, kind, *_, time, _ in RECORD.iter_unpack(path.read_bytes()):
            untimed += 1
            if time or (kind in (ACCEPTED, WAITING) and untimed == 1):
                now = max(now, time)
                timed += [(now, rank)] * untimed
                untimed = 0
        timed += [(float("inf"), rank)] * untimed
    return [rank for _, rank in sorted(timed)]


def orders_to_read_in(folder):
    """The order of the run, and those in which one rank's ledger arrives after all the others."""
    order = order_of_the_run(folder)
    yield order
    for late in (0, max(order)):
        yield [rank for rank in order if rank != late] + [rank for rank in order if rank == late]


def first_proof(folder, may_exit=True):
    """Cut the ledgers at every record. Return the first prefix that proves a hang or a mismatch, if any does."""
    for order in orders_to_read_in(folder):
        run, lengths = replay.PartialRun(folder), {rank: order.count(rank) for rank in set(order)}
        read, exited = dict.fromkeys(lengths, 0), set()
        for rank in order:
            read[rank] += 1
            if may_exit and read[rank] == lengths[rank]:
                exited.add(rank)
            run.read(read, exited)
            if proofs := run.proofs():
                return read, exited, proofs
    return None
