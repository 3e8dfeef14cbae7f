"""What hangproof's own processes offer to other machines and other users."""

import json

JOB = """
import json
from pathlib import Path
import psutil

def sockets(pid):
    links = [os.readlink(fd) for fd in Path(f"/proc/{pid}/fd").iterdir() if fd.exists()]
    return {link[8:-1] for link in links if link.startswith("socket:")}

def table(name):
    file = Path("/proc/net", name)
    return [line.split() for line in file.read_text().splitlines()[1:]] if file.exists() else []

def offered(pids):
    own = set().union(*map(sockets, pids))
    tcp = [row[1] for name in ("tcp", "tcp6") for row in table(name) if row[9] in own and row[3] == "0A"]
    udp = [row[1] for name in ("udp", "udp6") for row in table(name) if row[9] in own]
    unix = [row[7:] for row in table("unix") if row[6] in own]
    return {"tcp": tcp, "udp": udp, "unix": unix}

ranks = [None] * world
dist.all_gather_object(ranks, (os.getpid(), os.getppid()))
if rank == 0:
    servers = [parent for _, parent in ranks]
    stores = [p.pid for p in psutil.process_iter(["ppid"]) if p.info["ppid"] in servers and p.pid not in dict(ranks)]
    port = int(os.environ["MASTER_PORT"])
    Path("found").write_text(json.dumps([offered(servers), offered(stores), port]))
dist.barrier()
"""


def test_the_store_is_on_loopback_and_the_servers_have_no_address(run_job, tmp_path):
    verdict = run_job(JOB)
    assert verdict.outcome == "pass", verdict.report
    servers, store, port = json.loads((tmp_path / "found").read_text())
    assert servers == {"tcp": [], "udp": [], "unix": [[], []]}  # each has its end of a socket pair
    assert (store["tcp"], store["udp"], any(store["unix"])) == ([f"0100007F:{port:04X}"], [], False)
