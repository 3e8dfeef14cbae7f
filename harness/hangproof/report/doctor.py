"""The text of `hangproof doctor`."""

from __future__ import annotations

from hangproof.model import doctor
from hangproof.model.wording import count_of

_LITTLE_SHARED_MEMORY = 1 << 30

_Rows = list[tuple[str, str]]  # a name, and its text


def as_text(finding: doctor.Finding) -> str:
    return "\n".join(f"{name:16}{text}" for name, text in _rows(finding))


def _rows(finding: doctor.Finding) -> _Rows:
    match finding:
        case doctor.Software(versions):
            return [
                ("versions", ", ".join(f"{name} {number}" for name, number in versions.items() if number))
            ]
        case doctor.Hardware():
            return _hardware(finding)
        case doctor.SharedMemory():
            return [("shared memory", _shared_memory(finding))]
        case doctor.AllReduce(title, failure, is_experiment):
            if failure is None:
                return [("all-reduce", f"{title}: ok")]
            return [
                ("all-reduce", f"{title}: {'does not work' if is_experiment else 'FAILED'}"),
                ("", failure),
            ]
        case doctor.Remedy(setting, helped):
            typed = " ".join(f"{name}={value}" for name, value in setting.items())
            advice = "helped: with that it works. Set it for your jobs on this machine"
            return [("", f"{typed} {advice if helped else 'did not help'}")]
        case doctor.NcclNotRun(reason):
            return [("all-reduce", f"NCCL between GPUs: not run. {reason}")]
        case doctor.StartMethod(forks):
            fork = "fork; spawn for scripts that forking could change"
            spawn = "spawn: importing torch starts CUDA here, which a forked rank could not use"
            return [("ranks start by", fork if forks else spawn)]
        case doctor.RankFacts(compiled, interface, problem):
            slower = "in Python, until a long job or `hangproof doctor --compile` has built a faster one"
            slower = f"in Python, which is slower: {problem}" if problem else slower
            if interface.startswith("lo "):
                interface += ". Other machines cannot reach that: for several nodes, set GLOO_SOCKET_IFNAME"
            recorder = "compiled" if compiled else slower
            return [("recorder", recorder), ("gloo uses", interface or "an unknown interface")]


def _hardware(found: doctor.Hardware) -> _Rows:
    gpus = f"{len(found.gpus)} found"
    if found.visible_devices is not None:
        gpus += f", with CUDA_VISIBLE_DEVICES={found.visible_devices}"
    if not found.gpus and not found.built_with_cuda:
        gpus += "; this torch was built without CUDA"
    backends = ", ".join(found.backends) or "none: this torch was built without torch.distributed"
    rows = [("backends", backends), ("GPUs", gpus)]
    for index, (name, memory, identity) in enumerate(found.gpus):
        rows.append(("", f"cuda:{index}  {name}, {memory / 2**30:.0f} GiB, {identity}"))
    return [*rows, ("CPUs", count_of(found.cores, "core"))]


def _shared_memory(found: doctor.SharedMemory) -> str:
    if found.problem:
        return f"none: /dev/shm: {found.problem}. NCCL and DataLoader workers need it"
    text = f"{found.free >> 20} MiB free of {found.total >> 20} MiB in /dev/shm"
    if found.total < _LITTLE_SHARED_MEMORY:
        text += ". NCCL and DataLoader workers may need more: give a container --shm-size=1g"
    return text
