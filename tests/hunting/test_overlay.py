"""Under the overlay, any sequence of file operations behaves as on the real disk, and leaves it unchanged."""

import json
import os
import subprocess
import sys

SCRIPT = """
import glob, json, os, pathlib, random, shutil, sys, tempfile
NAMES = ["a", "b", "d", "d/a", "d/e", "d/e/a", "new", "new/a", "link", "link/a"]
def write(mode):
    def act(path, other):
        with open(path, mode) as file:
            file.write(other)
    return act
def through_a_temporary(path, other):
    with tempfile.NamedTemporaryFile("w", dir=os.path.dirname(path) or ".", delete=False, prefix="t") as file:
        file.write(other)
    try:
        os.replace(file.name, path)
    finally:
        pathlib.Path(file.name).unlink(missing_ok=True)
ACTS = [
    write("w"), write("a"), write("x"), write("r+"), through_a_temporary, os.replace, shutil.copy2,
    lambda p, _: os.remove(p), lambda p, _: os.rmdir(p), lambda p, _: os.mkdir(p), lambda p, _: shutil.rmtree(p),
    lambda p, _: os.makedirs(p, exist_ok=True), lambda p, _: pathlib.Path(p).touch(),
    lambda p, _: os.symlink(os.path.abspath("b"), p), lambda p, _: os.truncate(p, 1),
]
def tree():
    paths = sorted(map(str, pathlib.Path().rglob("*")))
    return [(p, os.path.islink(p), open(p).read() if os.path.isfile(p) else sorted(glob.glob(p + "/*"))) for p in paths]
for seed in range(60):
    os.chdir(os.path.join(sys.argv[1], str(seed)))
    chance = random.Random(seed)
    for _ in range(8):
        act, path, other = chance.randrange(len(ACTS)), chance.choice(NAMES), chance.choice(NAMES)
        try:
            result = ACTS[act](path, other) and None
        except OSError:
            result = "refused"
        print(json.dumps([seed, act, path, other, result, tree()]))
"""


def populate(folder):
    for seed in range(60):
        (case := folder / str(seed) / "d/e").mkdir(parents=True)
        for name in ("a", "../a", "../../a", "../../b"):
            (case / name).write_text(name)
        (case / "../../link").symlink_to("d")
    return folder


def contents(folder):
    return {path: path.is_file() and path.read_text() for path in folder.rglob("*")}


def test_random_operations(tmp_path):
    plain, watched = populate(tmp_path / "plain"), populate(tmp_path / "watched")
    before = contents(watched)
    env = {**os.environ, "HANGPROOF_WATCH": "stacks-only", "HANGPROOF_OVERLAY": str(tmp_path / "layer")}
    runs = [
        subprocess.run([sys.executable, "-c", SCRIPT, folder], env=env, stdout=subprocess.PIPE, check=True)
        for folder, env in ((plain, None), (watched, env))
    ]
    assert contents(watched) == before
    for expected, got in zip(*(run.stdout.splitlines() for run in runs), strict=True):
        assert json.loads(got) == json.loads(expected)
