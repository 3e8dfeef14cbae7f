"""Random gloo jobs, and a model of gloo that says which of them finish. The model shares no code with hangproof.

A job starts out correct, as its calls follow one global order. Most then get a change in one rank, which may or
may not break them.
"""

import random
from collections import defaultdict
from typing import NamedTuple

from support import PRELUDE

_OPS = ("all_reduce", "all_gather", "barrier")  # none of them lets a member leave before all have come
_DELAYS = (0, 0, 0.3, 0.8)  # of a thread. The longest outlasts the supervisor's wait before a proof


class Step(NamedTuple):
    """A call, or the wait for one. `number` is also the call's size or its tag, so no two calls are alike."""

    number: int
    op: str
    where: int  # a collective's group, or a message's peer
    mode: str  # "blocking", "async", "thread" or "wait"
    delay: float = 0


class GeneratedJob:
    def __init__(self, seed):
        self._random = random.Random(seed)
        self.nproc = self._random.randint(2, 4)
        everyone = list(range(self.nproc))
        self.groups = [everyone, self._some_ranks(), self._some_ranks()]
        self.steps = [[] for _ in everyone]
        for number in range(1, self._random.randint(4, 12)):
            self._random.choice([self._add_collective, self._add_message])(number)
        for steps in self.steps:
            self._add_waits(steps)
        if self._random.random() < 0.75:
            self._change(self._random.choice(self.steps))
        for steps in self.steps:
            steps.append(Step(0, "barrier", 0, "blocking"))

    def source(self):
        lines = ["import threading", f"groups = [dist.new_group(ranks) for ranks in {self.groups}]"]
        for rank, steps in enumerate(self.steps):
            lines.append(f"if rank == {rank}:")
            lines += [f"    {line}" for step in steps for line in self._lines(step)]
        return PRELUDE + "\n".join(lines) + "\n"

    def finishes(self):
        """Whether every rank gets to its end, with each collective paired with one like it."""
        made = defaultdict(list)  # by group and rank, in order
        messages, is_done = set(), {}

        def begin(rank, step):
            if step.op in ("send", "recv"):
                messages.add((step.number, step.op))
                return lambda: {(step.number, "send"), (step.number, "recv")} <= messages
            call, position = (step.op, step.number * (step.op != "barrier")), len(made[step.where, rank])
            made[step.where, rank].append(call)
            members = self.groups[step.where]
            return lambda: all(made[step.where, each][position : position + 1] == [call] for each in members)

        todo, has_moved = [list(steps) for steps in self.steps], True
        while has_moved:
            has_moved = False
            for rank, steps in enumerate(todo):
                if not steps:
                    continue
                step = steps[0]
                if (rank, step.number) not in is_done:
                    is_done[rank, step.number], has_moved = begin(rank, step), True
                if step.mode in ("async", "thread") or is_done[rank, step.number]():
                    del steps[0]
                    has_moved = True
        return not any(todo)

    def _some_ranks(self):
        return sorted(self._random.sample(range(self.nproc), self._random.randint(2, self.nproc)))

    def _add_collective(self, number):
        group, modes = self._random.randrange(3), ["blocking", "blocking", "async"]
        if self._random.random() < 0.25:  # threads that share a group could make their calls in any order
            self.groups.append(self._some_ranks())
            group, modes = len(self.groups) - 1, ["blocking", "thread"]
        op = self._random.choice(_OPS)
        for rank in self.groups[group]:
            self._add(rank, Step(number, op, group, self._random.choice(modes)))

    def _add_message(self, number):
        sender, receiver = self._random.sample(range(self.nproc), 2)
        modes = ["blocking", "blocking", "async", "thread"]
        self._add(sender, Step(number, "send", receiver, self._random.choice(modes)))
        self._add(receiver, Step(number, "recv", sender, self._random.choice(modes)))

    def _add(self, rank, step):
        delay = self._random.choice(_DELAYS) if step.mode == "thread" else 0
        self.steps[rank].append(step._replace(delay=delay))

    def _add_waits(self, steps):
        for step in [step for step in steps if step.mode != "blocking"]:
            steps.insert(self._random.randint(steps.index(step) + 1, len(steps)), step._replace(mode="wait"))

    def _change(self, steps):
        """Drop a call, move it forward, or make it block."""
        calls = [step for step in steps if step.mode != "wait"]
        if not calls:
            return
        step, how = self._random.choice(calls), self._random.choice(["drop", "move", "move", "block"])
        at = steps.index(step)
        if how == "move":
            steps.insert(self._random.randint(0, max(at - 1, 0)), steps.pop(at))
            return
        steps[:] = [other for other in steps if other.number != step.number]
        if how == "block":
            steps.insert(self._random.randint(0, at), step._replace(mode="blocking"))

    def _lines(self, step):
        name = f"call_{step.number}"
        match step.mode:
            case "blocking":
                return [self._call(step, is_async=False)]
            case "async":
                return [f"{name} = {self._call(step, is_async=True)}.wait"]
            case "thread":
                return [
                    f"thread = threading.Timer({step.delay}, lambda: {self._call(step, is_async=False)})",
                    f"{name} = thread.join",
                    "thread.start()",
                ]
        return [f"{name}()"]

    def _call(self, step, is_async):
        if step.op in ("send", "recv"):
            return f"dist.{'i' * is_async}{step.op}(torch.ones(1), {step.where}, tag={step.number})"
        tensor = f"torch.ones({step.number})"
        outputs = f"[{tensor} for _ in {self.groups[step.where]}]"
        tensors = {"all_reduce": f"{tensor}, ", "all_gather": f"{outputs}, {tensor}, ", "barrier": ""}[
            step.op
        ]
        return f"dist.{step.op}({tensors}group=groups[{step.where}], async_op={is_async})"


def assert_judged_as_the_model_says(seed, run_job):
    job = GeneratedJob(seed)
    # A correct job gets a stall limit that it cannot reach by being slow.
    verdict = run_job(job.source(), job.nproc, prelude="", stall=60 if job.finishes() else 2)
    expected = ["pass"] if job.finishes() else ["hang", "desync"]
    assert verdict.outcome in expected, f"seed {seed}:\n{job.source()}\n{verdict.report}"
