"""Finding this process's rank and device, and joining the other ranks."""

import atexit
import datetime
import importlib
import importlib.util
import os
import socket
import sys
import time
import zlib
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
import torch.distributed as dist

from graphsdk.errors import ConfigError, RunError
from graphsdk.formats.torch.standalone.rank_table import read_entries

BACKENDS = {"cpu": "gloo", "cuda": "nccl", "npu": "hccl"}  # the default for each kind of device

_LOOPBACK = "127.0.0.1"
_DEFAULT_MASTER_PORT = 29500
_SECONDS_FOR_THREADS = 0.25
_PORTS_FOR_TABLES = range(20000, 29000)  # below those that the system hands out


class LaunchPlace(NamedTuple):
    """What the environment says of this process."""

    launcher: Literal["torchrun", "rank table", "none"]
    rank: int = 0
    world_size: int = 1
    device_index: int = 0
    is_one_machine: bool = True


def find_place() -> LaunchPlace:
    """Read torchrun's variables if they are set, and else those of a rank table. With neither, there is one rank."""
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        world_size = _number("WORLD_SIZE")
        is_one_machine = _number("LOCAL_WORLD_SIZE", default=0) == world_size
        return LaunchPlace("torchrun", _rank("RANK", world_size), world_size, _number("LOCAL_RANK", 0), is_one_machine)
    if not os.environ.get("RANK_TABLE_FILE"):
        if _number("RANK_ID", default=0):
            raise ConfigError("RANK_ID is set, but RANK_TABLE_FILE is not; set both, or start the ranks with torchrun")
        return LaunchPlace("none", device_index=_number("DEVICE_ID", default=0))

    entries = read_entries(Path(os.environ["RANK_TABLE_FILE"]))
    rank = _rank("RANK_ID", len(entries))
    device_id = entries[rank].device_id
    if _number("DEVICE_ID", default=device_id) != device_id:
        raise ConfigError(f"DEVICE_ID is {os.environ['DEVICE_ID']}, but the rank table gives rank {rank} {device_id}")
    return LaunchPlace("rank table", rank, len(entries), device_id, len({entry.server for entry in entries}) == 1)


def _number(variable: str, default: int | None = None) -> int:
    text = os.environ.get(variable, "").strip()
    if not text and default is not None:
        return default
    if not text.isdecimal():
        raise ConfigError(f"{variable} must be set to a whole number; it is {text or 'not set':.40}")
    return int(text)


def _rank(variable: str, world_size: int) -> int:
    rank = _number(variable, default=0 if world_size == 1 else None)
    if rank >= world_size:
        raise ConfigError(f"{variable} is {rank}, but there are {world_size} ranks, which count from 0")
    return rank


def choose_device(name: str | None, index: int) -> torch.device:
    """Make a device the current one, and return it. By default it is NPU `index`, else that GPU, else the CPU."""
    kind, _, number = (name or _available_kind()).partition(":")
    if kind not in BACKENDS or (number and not number.isdecimal()):
        raise ConfigError(f"there is no device {name!r}; use cpu, cuda or npu, perhaps with a number, as in cuda:0")
    if kind == "cpu":
        return torch.device("cpu")
    if not _is_available(kind):
        needs = "torch_npu and an Ascend card" if kind == "npu" else "a GPU, and a build of torch with CUDA"
        raise ConfigError(f"the device {kind} needs {needs}; use --device cpu to run without")
    module = getattr(torch, kind)
    index = int(number) if number else index
    if index >= module.device_count():
        raise ConfigError(
            f"this rank needs {kind}:{index}, but the machine has {module.device_count()} such cards; start fewer "
            f"ranks on it, or let them share one with --device {kind}:0 --backend gloo"
        )
    module.set_device(index)
    return torch.device(kind, index)


def _available_kind() -> str:
    return next((kind for kind in ("npu", "cuda") if _is_available(kind)), "cpu")


def _is_available(kind: str) -> bool:
    if kind == "npu" and not hasattr(torch, "npu"):
        if importlib.util.find_spec("torch_npu") is None:
            return False
        importlib.import_module("torch_npu")  # It adds the device and its back end to torch.
    return bool(getattr(torch, kind).is_available())


def join(place: LaunchPlace, device: torch.device, backend: str | None, timeout: datetime.timedelta | None) -> None:
    """Start torch.distributed. `timeout` is how long a rank waits for the others."""
    backend = backend or BACKENDS[device.type]
    if backend not in ("gloo", BACKENDS[device.type]):
        raise ConfigError(f"the back end {backend} does not serve the device {device.type}; leave --backend out")
    if place.is_one_machine and backend == "gloo":  # Otherwise gloo listens on the address of the host's name.
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    try:
        store = None if place.launcher == "torchrun" else _store(place, timeout or dist.default_pg_timeout)
        dist.init_process_group(backend, store=store, rank=place.rank, world_size=place.world_size, timeout=timeout)
    except (OSError, RuntimeError, ValueError) as error:
        raise RunError(
            f"the {place.world_size} ranks did not meet: {error}. Start all of them, and check MASTER_ADDR and "
            "MASTER_PORT"
        ) from None
    atexit.register(_leave)


def _leave() -> None:
    """End gloo's threads while Python still runs. One that frees a tensor any later would abort the process."""
    if dist.is_initialized() and dist.get_backend() == "gloo":
        dist.destroy_process_group()
        if "torch._dynamo" in sys.modules:  # Compiled code keeps its groups, so their threads can only be given time.
            time.sleep(_SECONDS_FOR_THREADS)


def _store(place: LaunchPlace, timeout: datetime.timedelta) -> Any:
    """Return the store at which ranks meet that torchrun did not start. No address in the rank table is used."""
    stores: Any = dist  # torch's type information leaves the stores out.
    if place.world_size == 1:
        return stores.HashStore()
    is_master = place.rank == 0
    if not place.is_one_machine:
        if not os.environ.get("MASTER_ADDR"):
            raise ConfigError("the rank table has several servers; set MASTER_ADDR to an address of rank 0's server")
        port = _number("MASTER_PORT", default=_DEFAULT_MASTER_PORT)
        return stores.TCPStore(os.environ["MASTER_ADDR"], port, place.world_size, is_master, timeout)

    job = f"{os.getuid()} {Path(os.environ['RANK_TABLE_FILE']).resolve()} {os.environ.get('GRAPHSDK_JOB_ID', '')}"
    port = _number("MASTER_PORT", default=_PORTS_FOR_TABLES[zlib.crc32(os.fsencode(job)) % len(_PORTS_FOR_TABLES)])
    # Left to itself, the store would listen on every address of the machine.
    listener = socket.create_server((_LOOPBACK, port)).detach() if is_master else None
    return stores.TCPStore(_LOOPBACK, port, place.world_size, is_master, timeout, master_listen_fd=listener)
