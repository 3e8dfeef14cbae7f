"""Simulate a job with tensor, data and pipeline parallelism on NCCL, and write the dumps that it would leave.

A host enqueues calls until it has to wait for its GPU. A GPU runs them in order, each with its peers.
"""

import itertools
import json
import pickle
from dataclasses import dataclass, field
from typing import NamedTuple

# host: it stops making calls. error: so does its watchdog, a little earlier, while its GPU runs what it has.
# kernel: its GPU stops. death: as host, and it writes no dump.
FAULTS = ("host", "error", "kernel", "death")


class Step(NamedTuple):
    op: str
    group: tuple  # its purpose and its members
    peer: int = -1
    is_async: bool = False  # later calls do not wait for it
    then_syncs: bool = False  # the host waits for all its calls


@dataclass
class Job:
    tp: int = 2
    dp: int = 2
    pp: int = 2
    steps: int = 4
    faults: dict = field(default_factory=dict)  # by rank: the kind, and the number of the call
    lost: tuple = ()  # ranks whose dumps are missing
    backend: str = "nccl"
    ring: int = 2000
    only_active: bool = False
    timing: bool = False
    async_sends: bool = False
    batched: bool = False
    as_json: bool = False

    @property
    def ranks(self):
        return range(self.tp * self.dp * self.pp)

    def groups_of(self, rank):
        def along(size, stride):
            first = rank - rank // stride % size * stride
            return tuple(range(first, first + size * stride, stride))

        return [
            ("default_pg", tuple(self.ranks)),
            ("TP", along(self.tp, 1)),
            ("DP", along(self.dp, self.tp)),
            ("PP", along(self.pp, self.tp * self.dp)),
        ]

    def program(self, rank):
        world, tp, dp, pp = self.groups_of(rank)
        stage = pp[1].index(rank)
        before, after = pp[1][:stage][-1:], pp[1][stage + 1 :][:1]
        layer = [Step("broadcast", tp), Step("_all_gather_base", tp), Step("all_reduce", tp)]
        step = []
        for source, target in ((before, after), (after, before)):
            step += [Step("recv", pp, peer) for peer in source] + layer
            step += [Step("send", pp, peer, self.async_sends) for peer in target] + layer[1:]
        step += [
            Step("_reduce_scatter_base", dp),
            Step("all_reduce", dp),
            Step("all_reduce", world, then_syncs=True),
        ]
        return [each for each in step * self.steps if len(each.group[1]) > 1]

    def write(self, folder):
        """Return the ranks whose faults came to act."""
        folder.mkdir(exist_ok=True)
        run = _Run(self)
        groups = sorted({group for rank in self.ranks for group in self.groups_of(rank)}, reverse=True)
        names = {group: str(number) for number, group in enumerate(groups)}
        for rank in self.ranks:
            if rank not in self.lost and (rank not in run.fired or self.faults[rank][0] != "death"):
                dump = run.dump(rank, names)
                content = json.dumps(dump).encode() if self.as_json else pickle.dumps(dump)
                (folder / f"trace_{rank}").write_bytes(content)
        return run.fired


class _Run:
    def __init__(self, job):
        self.job, self.fired = job, set()
        self.programs = {rank: job.program(rank) for rank in job.ranks}
        self.keys = {rank: _pairing(rank, program) for rank, program in self.programs.items()}
        self.enqueued = dict.fromkeys(job.ranks, 0)
        self.started = {rank: [] for rank in job.ranks}
        self.done = {rank: set() for rank in job.ranks}
        self.arrived = {}
        while sum(self._advance(rank) for rank in job.ranks):
            pass

    def _advance(self, rank):
        program, started, done = self.programs[rank], self.started[rank], self.done[rank]
        kind, at = self.job.faults.get(rank, ("", -1))
        before = (self.enqueued[rank], len(started), len(done))
        while (n := self.enqueued[rank]) < len(program) and not (
            n and program[n - 1].then_syncs and len(done) < n
        ):
            if n == at and kind != "kernel":
                self.fired.add(rank)
                break
            self.enqueued[rank] += 1
        while True:
            done.update(n for n in started if n not in done and self._can_finish(rank, n))
            n = len(started)
            if n == self.enqueued[rank] or (n and n - 1 not in done and not program[n - 1].is_async):
                break
            if (kind, at) == ("kernel", n):
                self.fired.add(rank)
                break
            started.append(n)
            self.arrived.setdefault(self.keys[rank][n], set()).add(rank)
        return before != (self.enqueued[rank], len(started), len(done))

    def _can_finish(self, rank, n):
        step, arrived = self.programs[rank][n], self.arrived[self.keys[rank][n]]
        if step.op == "broadcast":  # a small one is buffered
            return step.group[1][0] in arrived
        return len(arrived) == (2 if step.peer >= 0 else len(step.group[1]))

    def dump(self, rank, names):
        job, done = self.job, self.done[rank]
        if rank in self.fired and job.faults[rank][0] == "error":
            done = {n for n in done if n < self.enqueued[rank] - 4}
        is_hook = job.backend not in ("nccl", "xccl")
        used = sorted({step.group for step in self.programs[rank]}, key=lambda group: int(names[group]))
        counts = {group: {"collective": 0, "p2p": 0} for group in used}
        status = {group: {"last_enqueued_collective": -1, "last_completed_collective": -1} for group in used}
        entries = []
        for n, step in enumerate(self.programs[rank][: self.enqueued[rank]]):
            count, (purpose, members), name = counts[step.group], step.group, step.op
            count["p2p" if step.peer >= 0 else "collective"] += 1
            if step.peer >= 0:
                name += (
                    f" {members.index(rank)}{'->' if step.op == 'send' else '<-'}{members.index(step.peer)}"
                )
            number = sum(count.values()) - is_hook
            status[step.group]["last_enqueued_collective"] = number
            state = "started" if job.timing and not is_hook and n in self.started[rank] else "scheduled"
            if n in done:
                state, status[step.group]["last_completed_collective"] = "completed", number
            line = n % (len(self.programs[rank]) // job.steps) + 1
            entry = {
                "frames": [
                    {
                        "name": "step",
                        "filename": "/job/train.py",
                        "line": 99 if purpose == "default_pg" else line,
                    }
                ],
                "pg_id": used.index(step.group),
                "process_group": (names[step.group], purpose),
                "collective_seq_id": count["collective"],
                "p2p_seq_id": count["p2p"],
                "profiling_name": f"{job.backend}:{name}",
                "time_created_ns": 10**18 + n * 10**6,
                "input_sizes": [[8]],
                "input_dtypes": ["Float"],
                "output_sizes": [[8]],
                "output_dtypes": ["Float"],
                "state": state,
                "retired": n in done,
                "timeout_ms": 600_000,
            }
            if job.batched and step.peer >= 0 and not is_hook:
                entries.append({**entry, "state": "scheduled", "retired": False})
                entry["profiling_name"] = f"{job.backend}:coalesced"
            entries.append(entry)
        entries = [{"record_id": n, **entry} for n, entry in enumerate(entries)][-job.ring :]
        return {
            "version": "2.10",
            "pg_config": {names[group]: {"desc": group[0], "ranks": str(list(group[1]))} for group in used},
            "pg_status": {str(used.index(group)): own for group, own in status.items()},
            "entries": [entry for entry in entries if not (job.only_active and entry["retired"])],
        }


def _pairing(rank, program):
    """For each call, what it has in common with its peers' parts."""
    counters, keys = {}, []
    for step in program:
        route = (step.group, *{"send": (rank, step.peer), "recv": (step.peer, rank)}.get(step.op, ()))
        keys.append((route, next(counters.setdefault(route, itertools.count()))))
    return keys


def random_job(chance, kinds=FAULTS, most_faults=3):
    tp, dp, pp = chance.choice([(2, 2, 2), (4, 1, 3), (1, 4, 1), (2, 3, 1), (1, 2, 4), (2, 1, 4), (1, 1, 4)])
    flags = {name: chance.random() < 0.3 for name in "only_active timing async_sends batched as_json".split()}
    job = Job(tp, dp, pp, backend=chance.choice(["nccl", "nccl", "nccl2", "nccl-lazy", "xccl"]), **flags)
    job.ring = chance.choice([2000, 40])
    for rank in chance.sample(job.ranks, chance.randint(min(most_faults, 1), most_faults)):
        length = len(job.program(rank)) // job.steps
        job.faults[rank] = (chance.choice(kinds), 2 * length + chance.randrange(length))
    return job
