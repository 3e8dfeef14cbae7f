"""Damage a stored run in many ways, and explain each. `python fuzzer.py COUNT [FIRST_SEED]`, in a scratch folder."""

import contextlib
import faulthandler
import json
import os
import random
import resource
import shutil
import struct
import sys
from pathlib import Path

from hangproof.ledger.records import RECORD
from hangproof.model.errors import HangproofError
from hangproof.runs.folder import RunFolder
from hangproof.session import pages, stored
from stored_runs import copy_of

NUMBERS = [0, 1, 2, 3, -1, 7, 255, 65_535, 2**31 - 1, 2**32 - 1, 2**63 - 1, -(2**63)]
VALUES = [*NUMBERS, 10**400, 1e308, float("nan"), float("inf"), None, True, "", "\0\ud800", "x" * 100_000]
VALUES += [[], [[]], {}, [0, 0], [5, 6], ["", 0, "", ""], "barrier", "send", "recv", "nccl", "new_group"]


def places_in(value):
    for key in range(len(value)) if isinstance(value, list) else value if isinstance(value, dict) else ():
        yield value, key
        yield from places_in(value[key])


def change_a_value(file, chance):
    by_line = file.suffix == ".definitions"
    texts = file.read_text().splitlines() if by_line else [file.read_text()]
    at = chance.randrange(len(texts))
    value = json.loads(texts[at])
    holder, key = chance.choice(list(places_in(value)))
    if chance.random() < 0.15:
        del holder[key]
    else:
        holder[key] = chance.choice(VALUES)
    texts[at] = json.dumps(value)
    file.write_text("".join(f"{text}\n" for text in texts))


def change_records(file, chance):
    records = [list(record) for record in RECORD.iter_unpack(file.read_bytes()) if record[0]]
    for _ in range(chance.randint(1, 5)):
        record, field = chance.choice(records[-chance.choice([8, 1000]) :]), chance.randrange(1, 8)
        before = record[field]
        record[field] = chance.choice([chance.randrange(40), chance.choice(VALUES)])
        try:
            RECORD.pack(*record)
        except (struct.error, OverflowError):
            record[field] = before
    file.write_bytes(b"".join(RECORD.pack(*record) for record in records))


def replace_the_file(file, chance):
    how = chance.randrange(5)
    if how < 2:
        os.truncate(file, 8 << 30 if how else chance.randrange(file.stat().st_size))
        return
    file.unlink()
    [os.mkfifo, os.mkdir, lambda path: path.write_text("[" * 1_000_000 + "\n")][how - 2](file)


def try_one(seed):
    chance, folder = random.Random(seed), copy_of("format-1", ".")
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    for file in chance.sample(files, chance.randint(1, 2)):
        if file.suffix == ".log" or chance.random() < 0.03:
            replace_the_file(file, chance)
        else:
            (change_records if file.suffix == ".records" else change_a_value)(file, chance)
    with contextlib.suppress(HangproofError):
        result = stored.explain([folder], Path.cwd())
        pages.write(result, RunFolder(Path.cwd()))
        assert result.verdict.outcome != "pass"
    shutil.rmtree(folder)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))
    count, first = int(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 0
    for seed in range(first, first + count):
        print(seed, flush=True)
        faulthandler.dump_traceback_later(60, exit=True)  # a guard against a hang, and no measure of speed
        try_one(seed)
