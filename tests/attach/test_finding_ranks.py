"""Which processes are ranks, of which job, and with which numbers; on process lists built by hand."""

import pytest

from hangproof.attaching import jobs
from hangproof.attaching.candidates import Candidate
from hangproof.importers.py_spy import Thread, Variable
from sampled_jobs import LOADER, call, library, line

GLOO = frozenset({"gloo"})
AGENT = library("torch/distributed/run.py:main", "torch/distributed/elastic/agent/server/api.py:run")
JOINS = line(9) + library("torch/multiprocessing/spawn.py:join", "selectors.py:select")
STARTED = library("multiprocessing/process.py:_bootstrap", "multiprocessing/process.py:run")
WRAP = library("torch/multiprocessing/spawn.py:_wrap")


def process(pid, parent, stack=None, values=None, backends=frozenset(), has_torch=True, **variables):
    """`values` are those of each frame, by its function."""
    stack = line(5) if stack is None else stack
    own = ((values or {}).get(frame.function, {}) for frame in stack)
    frames = tuple({name: Variable(0, str(value)) for name, value in each.items()} for each in own)
    main, texts = Thread(pid, stack, False, frames), {name: str(value) for name, value in variables.items()}
    return Candidate(pid, parent, texts, main, has_torch=has_torch, backends=backends)


def spawned(pid, parent, index, variables=None, **values):
    stack = STARTED + WRAP + line(3, "train")
    return process(pid, parent, stack, {"_wrap": {"i": index}, "train": values}, **variables or {})


def found(*processes):
    """Each job's pids by rank, and its world size."""
    parents = {each.pid: each.parent for each in processes}

    def ancestors(pid):
        return (parents[pid], *ancestors(parents[pid])) if pid in parents else ()

    listed = jobs.among([each._replace(ancestors=ancestors(each.pid)) for each in processes])
    return [({rank: each.pid for rank, each in job.ranks.items()}, job.world_size) for job in listed]


def torchrun(pid, port, first=0, world=2, **inherited):
    own = {"WORLD_SIZE": world, "MASTER_PORT": port, "TORCHELASTIC_RUN_ID": "none", **inherited}
    ranks = [process(pid + 1 + n, pid, RANK=first + n, LOCAL_RANK=n, **own) for n in range(2)]
    return [process(pid, 1, AGENT, **inherited), *ranks]


def test_torchrun_under_srun():
    assert found(*torchrun(10, 29500, 2, 4, SLURM_PROCID=1, SLURM_NTASKS=2)) == [({2: 11, 3: 12}, 4)]


def test_children_of_a_rank_are_no_ranks():
    agent, *ranks = torchrun(10, 29500)
    worker = process(20, 11, line(5) + STARTED + LOADER, **ranks[0].variables)
    tracker = process(21, 11, (), has_torch=False, **ranks[0].variables)
    assert found(agent, *ranks, worker, tracker) == [({0: 11, 1: 12}, 2)]


@pytest.mark.parametrize("port", [29500, 29501])
def test_two_jobs(port):
    assert found(*torchrun(10, 29500), *torchrun(20, port)) == [({0: 11, 1: 12}, 2), ({0: 21, 1: 22}, 2)]


def test_two_agents_of_one_job():
    assert found(*torchrun(10, 1, 0, 4), *torchrun(20, 1, 2, 4)) == [({0: 11, 1: 12, 2: 21, 3: 22}, 4)]


@pytest.mark.parametrize(
    "variables", [{}, {"RANK": 0, "WORLD_SIZE": 1}, {"SLURM_PROCID": 0, "SLURM_JOB_ID": 7}]
)
def test_mp_spawn_numbers_its_ranks_whatever_they_inherit(variables):
    parent = process(10, 1, JOINS, **variables)
    assert found(parent, spawned(11, 10, 1, variables), spawned(12, 10, 0, variables)) == [
        ({0: 12, 1: 11}, 2)
    ]


def test_mp_spawn_on_a_second_node():
    ranks = [spawned(11 + n, 10, n, rank=2 + n, world_size=4) for n in range(2)]
    assert found(process(10, 1, JOINS), *ranks) == [({2: 11, 3: 12}, 4)]


@pytest.mark.parametrize("node", [0, 1])
@pytest.mark.parametrize("inherited", [{}, {"RANK": 0}, {"SLURM_PROCID": 0, "SLURM_JOB_ID": 7}])
def test_under_lightning_the_parent_is_the_first_rank(node, inherited):
    own = {"NODE_RANK": node, "WORLD_SIZE": 6, "MASTER_PORT": 1, **inherited}
    children = [process(10 + n, 10, LOCAL_RANK=n, **own) for n in (1, 2)]
    assert found(process(10, 1, **inherited), *children) == [({3 * node + n: 10 + n for n in range(3)}, 6)]


@pytest.mark.parametrize(
    ("rank", "size"),
    [
        ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
        ("PMI_RANK", "PMI_SIZE"),
        ("SLURM_PROCID", "SLURM_NTASKS"),
    ],
)
def test_the_variables_of_mpirun_and_srun(rank, size):
    assert found(*(process(11 + n, 10, **{rank: 4 + n, size: 8}) for n in range(2))) == [({4: 11, 5: 12}, 8)]


def test_ranks_below_a_wrapper_each():
    ranks = [process(21 + n, 11 + n, SLURM_PROCID=n, SLURM_NTASKS=2, SLURM_JOB_ID=7) for n in range(2)]
    wrappers = [process(each.parent, 10, (), has_torch=False, **each.variables) for each in ranks]
    assert found(*wrappers, *ranks) == [({0: 21, 1: 22}, 2)]


def test_ranks_that_a_shell_gave_different_ports():
    ranks = [process(11 + n, 10, call("init_process_group", 1), RANK=n, MASTER_PORT=n) for n in range(2)]
    assert found(*ranks) == [({0: 11, 1: 12}, 2)]


def test_a_rank_that_has_not_imported_torch_yet():
    early = process(12, 10, (), has_torch=False, RANK=1, WORLD_SIZE=2)
    assert found(process(11, 10, call("init_process_group", 1), RANK=0, WORLD_SIZE=2), early) == [
        ({0: 11, 1: 12}, 2)
    ]


def test_plain_multiprocessing():
    stack = STARTED + line(3, "train")
    ranks = [
        process(11, 10, stack, {"train": {"rank": 1}}, GLOO),
        process(12, 10, stack, {"train": {"rank": 0}}),
    ]
    assert found(process(10, 1), *ranks) == [({0: 12, 1: 11}, 2)]


def test_ranks_that_nothing_numbers_are_said_to_be_so():
    (job,) = jobs.among([process(11, 10, backends=GLOO), process(12, 10, backends=GLOO)])
    assert job.is_numbered_by_start


def test_a_single_process_is_no_distributed_job():
    assert found(process(10, 1), process(20, 2, SLURM_PROCID=0, SLURM_NTASKS=1)) == []


@pytest.mark.parametrize(
    "stack", [(), STARTED[:1] + library("threading.py:_shutdown")], ids=["starts", "exits"]
)
def test_a_spawned_rank_outside_its_function_gets_the_number_that_is_left(stack):
    parent = process(10, 1, JOINS, {"<module>": {"nprocs": 2}})
    outside = process(11, 10, stack)._replace(command=("python", "-c", "...", "--multiprocessing-fork"))
    assert found(parent, outside, spawned(12, 10, 0)) == [({0: 12, 1: 11}, 2)]
