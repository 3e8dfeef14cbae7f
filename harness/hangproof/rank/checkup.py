"""The job that `hangproof doctor` runs: one real all-reduce. Its arguments are the backend and the device."""

from __future__ import annotations

import contextlib
import fcntl
import ipaddress
import json
import os
import socket
import sys

import torch
import torch.distributed as dist

from hangproof.rank.state import state

_SIOCGIFADDR = 0x8915
_ELEMENTS = 1 << 20  # enough for the transports that small messages do not use


def main(backend: str, device_name: str, facts_file: str) -> None:
    """`device_name` may have `{rank}` in it."""
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    device = torch.device(device_name.format(rank=rank))
    if backend == "nccl" and size > 1 and "{rank}" not in device_name:
        os.environ["NCCL_HOSTID"] = f"hangproof-{rank}"  # NCCL then takes the ranks for two machines
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group(backend)
    total = torch.full((_ELEMENTS,), rank + 1.0, device=device)
    dist.all_reduce(total)
    if wrong := int((total != size * (size + 1) / 2).sum()):
        raise RuntimeError(f"the all-reduce gave {wrong} wrong values of {_ELEMENTS}")
    if backend == "gloo" and rank == 0:
        interfaces = ", ".join(f"{_interface_of(address)} ({address})" for address in _listening())
        with open(facts_file, "w") as file:
            json.dump({"interface": interfaces, "compiled": state.call_cache is not None}, file)
    # Nobody leaves while a peer still checks. Not with a temporary, for as long as torch 2.4 is supported:
    # it can deadlock as it frees one.
    dist.all_reduce(total)
    total[0].item()
    dist.destroy_process_group()


def _listening() -> list[str]:
    """The store is hosted elsewhere, so these addresses are gloo's."""
    found = set()
    for fd in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError), socket.socket(fileno=os.dup(fd)) as own:
            if own.family != socket.AF_UNIX and own.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                found.add(own.getsockname()[0].partition("%")[0])
    return sorted(found)


def _interface_of(address: str) -> str:
    wanted = ipaddress.ip_address(address)
    if wanted.is_loopback:
        return "lo"
    if wanted.version == 6:
        with open("/proc/net/if_inet6") as table:
            return next((row.split()[-1] for row in table if row.startswith(wanted.packed.hex())), "unknown")
    for _, name in socket.if_nameindex():
        with contextlib.suppress(OSError), socket.socket() as probe:
            if fcntl.ioctl(probe, _SIOCGIFADDR, name.encode().ljust(40, b"\0"))[20:24] == wanted.packed:
                return name
    return "unknown"


if __name__ == "__main__":
    main(*sys.argv[1:])
