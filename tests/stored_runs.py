"""Run folders that releases have written, and wider ones made from them."""

import json
import shutil
import sys
from pathlib import Path

import hangproof

STORED = Path(__file__).parent / "report/stored"
_PACKAGES = [str(Path(hangproof.__file__).parents[n] / name) for n, name in ((1, ""), (2, "repros"))]
# The command in a Python that has nothing but the standard library.
WITHOUT_TORCH = [
    sys.executable,
    "-S",
    "-c",
    f"import sys; sys.path += {_PACKAGES}; import hangproof.__main__",
]


def copy_of(name, folder):
    return Path(shutil.copytree(STORED / name, Path(folder) / name))


def widen(folder, world_size, like):
    """Turn a run of a few ranks into one of many. Each rank repeats the ledger of rank `like(rank)`."""
    node = json.loads((folder / "node.json").read_text())
    models = {int(name.split("-")[1]): (name, status) for name, status in node["fates"].items()}
    everyone = json.dumps(list(range(len(models)))), json.dumps(list(range(world_size)))
    contents = {
        rank: [(folder / "ledgers" / (name + suffix)).read_bytes() for suffix in (".definitions", ".records")]
        for rank, (name, _) in models.items()
    }
    for file in (folder / "ledgers").iterdir():
        file.unlink()
    node["fates"] = {}
    for rank in range(world_size):
        name, (definitions, records) = f"rank-{rank}-1-0000", contents[like(rank)]
        header = json.dumps({"id": 1, "kind": "process", "rank": rank, "world_size": world_size, "pid": 1})
        rest = definitions.decode().partition("\n")[2].replace(*everyone)
        (folder / f"ledgers/{name}.definitions").write_text(f"{header}\n{rest}")
        (folder / f"ledgers/{name}.records").write_bytes(records)
        node["fates"][name] = models[like(rank)][1]
    (folder / "node.json").write_text(json.dumps(node))
