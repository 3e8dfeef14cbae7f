"""The faults that data and storage produce have their real effect."""

import errno
from collections import UserDict, namedtuple
from pathlib import Path

import numpy as np
import pytest
import torch

from hangproof.rank.faults import samples


def printed(verdict, rank):
    return (Path(verdict.run_dir) / f"rank-{rank}.stdout.log").read_text().splitlines()


PICTURES = """
from torch.utils.data import DataLoader
data = [{"label": n % 2, "image": None if n == 6 else torch.ones(2)} for n in range(12)]
def collate(items):
    return [item["label"] for item in items], sum(item["image"] is not None for item in items)
for labels, images in DataLoader(data, batch_size=4, collate_fn=collate, num_workers=WORKERS):
    print(labels, images)
"""


@pytest.mark.parametrize(
    ("keys", "workers", "later"),
    [
        ("", 0, ["[0, 0, 0, 0] 4", "[0, 1, 0, 1] 4"]),
        (",sample=2", 0, ["[1, 1, 1, 1] 4", "[0, 1, 0, 1] 4"]),
        (",sample=3,times=all", 1, ["[0, 0, 0, 0] 0", "[0, 0, 0, 0] 0"]),
    ],
)
def test_a_uniform_batch_goes_through_the_jobs_own_collate_function(run_job, keys, workers, later):
    verdict = run_job(
        PICTURES.replace("WORKERS", str(workers)), faults=[f"uniform-batch:rank=1,batch=2{keys}"]
    )
    assert printed(verdict, 0) == ["[0, 1, 0, 1] 4", "[0, 1, 0, 1] 3", "[0, 1, 0, 1] 4"]
    assert printed(verdict, 1) == ["[0, 1, 0, 1] 4", *later]


def test_a_uniform_batch_of_a_stream_and_of_a_models_input(run_job):
    body = """
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return ((torch.tensor([float(n)]), n) for n in range(4))
    class Model(nn.Linear):
        def forward(self, rows, *, labels):
            print(rows.flatten().tolist(), labels.tolist())
    for rows, labels in torch.utils.data.DataLoader(Stream(), batch_size=2):
        Model(1, 1)(rows, labels=labels)
    """
    verdict = run_job(
        body, faults=["uniform-batch:rank=0,batch=2", "uniform-batch:rank=1,forward=1,sample=2"]
    )
    assert printed(verdict, 0) == ["[0.0, 1.0] [0, 1]", "[2.0, 2.0] [2, 2]"]
    assert printed(verdict, 1) == ["[1.0, 1.0] [1, 1]", "[2.0, 3.0] [2, 3]"]


def test_the_sample_that_is_least_like_the_first_is_chosen_among_many_classes():
    batch = [{"id": n, "label": np.int64(n), "boxes": torch.ones(0 if n == 5 else 2, 4)} for n in range(8)]
    assert [samples.choose(batch, nth) for nth in (1, 2, 3, 99)] == [0, 5, 1, 7]


def test_each_part_of_a_collated_batch_keeps_its_type():
    pair = namedtuple("pair", "rows names")
    batch = UserDict(pair=pair(torch.arange(3), ["a", "b", "c"]), array=np.arange(3), table=torch.arange(5))
    changed = samples.repeat_row(batch, 2)
    assert (changed["pair"].rows.tolist(), changed["pair"].names) == ([1, 1, 1], ["b", "b", "b"])
    assert (type(changed), changed["array"].tolist(), len(changed["table"])) == (UserDict, [1, 1, 1], 5)
    assert batch["array"].tolist() == [0, 1, 2]
    assert samples.repeat_row([torch.ones(1, 4)], 1) is None


READERS = """
import json, numpy, pathlib
names = [f"{rank}.json", f"{rank}.txt", f"{rank}.npy", f"{rank}.pt"]
for name in names[:2]:
    pathlib.Path(name).write_text("[1]")
numpy.save(names[2], [1])
torch.save([1], names[3])
readers = [lambda n: json.load(open(n)), lambda n: json.loads(pathlib.Path(n).read_text()), numpy.load, torch.load]
for read, name in zip(readers, names):
    try:
        print(int(read(name)[0]))
    except Exception as error:
        print(type(error).__name__, getattr(error, "errno", ""), getattr(error, "filename", ""))
"""


def test_a_read_error_whichever_way_the_file_is_opened(run_job):
    faults = ["read-error:rank=0,read=2,times=3", "read-error:rank=1,error=FileNotFoundError"]
    verdict = run_job(READERS, faults=faults)
    assert printed(verdict, 0) == ["1", *(f"OSError {errno.EIO} 0.{end}" for end in ("txt", "npy", "pt"))]
    assert printed(verdict, 1) == [f"FileNotFoundError {errno.ENOENT} 1.json", "1", "1", "1"]
    assert "The file was 0.txt." in verdict.report


def test_a_corrupt_file_makes_each_parser_raise_its_own_error_and_stays_whole_on_disk(run_job):
    verdict = run_job(READERS, faults=["corrupt-file:times=all"])
    errors = [line.split()[0] for line in printed(verdict, 0)]
    assert errors == ["JSONDecodeError", "JSONDecodeError", "ValueError", "UnpicklingError"]
    assert (printed(verdict, 1), torch.load("0.pt")) == (["1"] * 4, [1])


def test_a_read_in_a_worker_fails_inside_the_dataset_and_a_native_one_in_the_loader(run_job):
    body = """
    class Files(torch.utils.data.Dataset):
        def __len__(self):
            return 3
        def __getitem__(self, index):
            try:
                return len(open("data").read()) if rank else 1
            except OSError:
                return -1
    if rank:
        open("data", "w").write("x")
    batches = iter(torch.utils.data.DataLoader(Files(), num_workers=rank))
    for _ in range(3):
        try:
            print(next(batches).item())
        except OSError:
            print("failed")
    """
    verdict = run_job(body, faults=["read-error:rank=all,batch=2"])
    assert (printed(verdict, 0), printed(verdict, 1)) == (["1", "failed", "1"], ["1", "-1", "1"])


def test_only_the_jobs_own_files_are_points_and_polling_counts_once(run_job):
    body = """
    import glob, importlib.metadata, pathlib
    importlib.metadata.version("torch")
    open("/proc/self/status").close()
    open(__file__).close()
    for _ in range(5):
        os.path.exists("flag")
    pathlib.Path("other").is_file()
    glob.glob("*.pt")
    dist.barrier()
    """
    verdict = run_job(body, faults=["read-error", "kill:lookup=99"])
    assert "never fired, as rank 0 had 0 file reads" in verdict.report
    assert "never fired, as rank 0 had 3 file lookups" in verdict.report


def test_a_rank_that_is_late_for_a_lookup_loses_the_race(run_job):
    body = """
    if not os.path.exists("cache"):
        if rank == 0:
            open("cache", "w").close()
        dist.barrier()
    dist.all_reduce(x)
    """
    verdict = run_job(body, faults=["delay:rank=1,lookup=1,seconds=1"])
    assert (verdict.outcome, verdict.cause) == ("hang", "extra-collective"), verdict.report
