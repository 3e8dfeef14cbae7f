"""A package index in a folder, so that uv really builds environments, and needs no network."""

import tarfile
import zipfile

import pytest

LOOP = """\
import torch
import torch.distributed as dist

def fit(after_epoch):
    for _ in range(4):
        {each_batch}
    after_epoch()
    dist.all_reduce(torch.ones(1))

def save():
    {on_save}
"""
FLAG = "dist.broadcast(torch.zeros(1), src=0)"
# By release: the module `toyloop.loop`, and the package's own first lines.
RELEASES = {
    "1.0": (LOOP.format(each_batch="pass", on_save="pass"), ""),
    "1.1": ("\n\n" + LOOP.format(each_batch=FLAG, on_save="pass"), ""),
    "1.3": ("", "raise ImportError('no module named ancient')"),
    "2.0": (LOOP.format(each_batch=FLAG, on_save="dist.barrier()"), ""),
}
UNBUILDABLE = "1.2"
GATED = """\
import os, time
open(os.environ["ENTERED"], "a").write("x")
while os.path.exists(os.environ["GATE"]):
    time.sleep(0.01)
"""


def write_wheel(index, name, version, files, requires=()):
    (index / name).mkdir(exist_ok=True)
    info = f"{name}-{version}.dist-info"
    metadata = [
        f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}",
        *(f"Requires-Dist: {r}" for r in requires),
    ]
    files = {
        **files,
        f"{info}/METADATA": "\n".join(metadata) + "\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nGenerator: tests\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    with zipfile.ZipFile(index / name / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        for path, text in files.items():
            wheel.writestr(path, text)
        wheel.writestr(f"{info}/RECORD", "".join(f"{path},,\n" for path in [*files, f"{info}/RECORD"]))


@pytest.fixture(scope="session")
def index(tmp_path_factory):
    folder = tmp_path_factory.mktemp("index")
    for version, (loop, first_lines) in RELEASES.items():
        files = {
            "toyloop/__init__.py": f"{first_lines}\n__version__ = {version!r}\n",
            "toyloop/loop.py": loop,
        }
        write_wheel(folder, "toyloop", version, files, ["torch>=2"])
    project = tmp_path_factory.mktemp("source") / "pyproject.toml"
    project.write_text('[build-system]\nrequires = []\nbuild-backend = "no_such_backend"\n')
    with tarfile.open(folder / "toyloop" / f"toyloop-{UNBUILDABLE}.tar.gz", "w:gz") as source:
        source.add(project, f"toyloop-{UNBUILDABLE}/pyproject.toml")
    write_wheel(folder, "needy", "1.0", {"needy.py": "import forgotten"})
    write_wheel(folder, "needy", "2.0", {"needy.py": ""}, ["torch<1"])
    write_wheel(folder, "forgotten", "0.5", {"forgotten.py": ""})
    write_wheel(folder, "gated", "1.0", {"gated.py": GATED})
    for package in folder.iterdir():
        links = [f'<a href="{file.name}">{file.name}</a>' for file in package.iterdir()]
        (package / "index.html").write_text("\n".join(links))
    return folder


@pytest.fixture
def project(index, tmp_path, tmp_path_factory, monkeypatch):
    """A working folder, with that index. Its environments are shared, so each is built once."""
    caches = tmp_path_factory.getbasetemp() / "cache with späce"
    for name in ("UV_INDEX", "UV_INDEX_URL", "UV_EXTRA_INDEX_URL", "UV_FIND_LINKS", "UV_TORCH_BACKEND"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("UV_NO_CONFIG", "1")
    monkeypatch.setenv("UV_DEFAULT_INDEX", index.as_uri())
    monkeypatch.setenv("UV_CACHE_DIR", str(caches / "uv"))
    monkeypatch.setenv("HANGPROOF_CACHE", str(caches))
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")  # as in a pytest that does not have hangproof
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text(
        "import torch.distributed as dist\n"
        "from toyloop import loop\n"
        'dist.init_process_group("gloo")\n'
        "def after_epoch():\n"
        "    if dist.get_rank() == 0:\n"
        "        loop.save()\n"
        "loop.fit(after_epoch)\n"
    )
    return tmp_path


@pytest.fixture
def empty_cache(project, tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache with späce")
    monkeypatch.setenv("HANGPROOF_CACHE", str(folder))
    return folder
