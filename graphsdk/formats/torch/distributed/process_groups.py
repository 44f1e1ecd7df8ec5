"""Putting every process group on torch's fake backend, which opens no connection, and telling the launcher of it."""

import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing
from torch.distributed.device_mesh import DeviceMesh

from graphsdk.formats.torch.distributed import internals
from graphsdk.formats.torch.distributed.communicator import RankCommunicator
from graphsdk.formats.torch.distributed.internals import c10d
from graphsdk.formats.torch.distributed.messages import RecordedGroup
from graphsdk.formats.torch.distributed.patching import arguments_of, is_asked_by_script, wrapping
from graphsdk.formats.torch.distributed.sites import name_for_new_group, place_of
from graphsdk.formats.torch.internals import on_real_tensors
from graphsdk.ir.node import WORLD_GROUP

Function = Callable[..., Any]
_FAKE = "fake"
# These need real tensors even if only shapes are recorded. They are small.
_WITH_REAL_TENSORS = (
    "all_gather_object",
    "broadcast_object_list",
    "gather_object",
    "scatter_object_list",
    "send_object_list",
    "recv_object_list",
)


class ProcessGroups:
    """Replaces the functions that make groups."""

    def __init__(self, communicator: RankCommunicator) -> None:
        self._communicator = communicator
        self._rank = int(os.environ["RANK"])
        self._world_size = int(os.environ["WORLD_SIZE"])
        self._backends: dict[str, str] = {}  # what the script asked for, by the name of the group
        self._default_backend = ""
        self._init_count = 0  # torch numbers its groups anew after each init_process_group.

    def install(self) -> None:
        wrapping(c10d, "init_process_group")(self._init_process_group)
        wrapping(c10d, "new_group")(self._new_group)
        wrapping(c10d, "get_backend")(self._get_backend)
        wrapping(c10d, "monitored_barrier")(_monitored_barrier)
        wrapping(torch.multiprocessing, "start_processes")(self._start_processes)
        wrapping(torch.multiprocessing, "spawn")(self._start_processes)
        for name in ("is_nccl_available", "is_hccl_available"):
            setattr(dist, name, is_asked_by_script)
        for name in _WITH_REAL_TENSORS:
            wrapping(c10d, name)(_with_real_tensors)
        for name in ("__init__", "__getitem__", "_flatten", "from_group"):
            is_static = isinstance(vars(DeviceMesh)[name], staticmethod)
            wrapping(DeviceMesh, name)(_with_real_tensors)
            if is_static:
                setattr(DeviceMesh, name, staticmethod(getattr(DeviceMesh, name)))
        wrapping(torch.distributed.device_mesh, "init_device_mesh")(_with_real_tensors)
        wrapping(torch.distributed.utils, "_verify_param_shape_across_processes")(_with_real_tensors)

    def _init_process_group(self, original: Function, *args: Any, **kwargs: Any) -> None:
        given = arguments_of(original, args, kwargs).arguments
        for name, own in (("rank", self._rank), ("world_size", self._world_size)):
            if given.get(name, -1) not in (-1, own):
                raise ValueError(
                    f"init_process_group is given {name}={given[name]}, but this is rank {self._rank} of "
                    f"{self._world_size}; check the script on as many ranks as it expects"
                )
        original(_FAKE, rank=self._rank, world_size=self._world_size)
        self._init_count += 1
        self._default_backend = str(given.get("backend") or "gloo").lower()
        name = internals.default_group().group_name
        self._declare(name, range(self._world_size), WORLD_GROUP, self._default_backend)

    def _new_group(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        given = arguments_of(original, args, kwargs).arguments
        backend = str(given.pop("backend", None) or _FAKE).lower()
        for option in ("pg_options", "device_id"):
            given.pop(option, None)
        numbered_name = internals.next_group_name()
        group = original(**given)
        is_member = isinstance(group, dist.ProcessGroup)
        if is_member or not given.get("use_local_synchronization"):
            asked = range(self._world_size) if given.get("ranks") is None else sorted(map(int, given["ranks"]))
            ranks = dist.get_process_group_ranks(group) if is_member else asked
            label = (given.get("group_desc") or name_for_new_group()).removeprefix("mesh_")
            own_backend = self._default_backend if backend == _FAKE else backend
            self._declare(group.group_name if is_member else numbered_name, ranks, label, own_backend)
        return group

    def _declare(self, name: str, ranks: Sequence[int], label: str, backend: str) -> None:
        self._backends[name] = backend
        key = f"{self._init_count}/{name}"
        group = RecordedGroup(key, list(map(int, ranks)), label, place_of(sys._getframe()), is_gloo=backend == "gloo")
        self._communicator.declare(name, group)

    def _get_backend(self, original: Function, group: dist.ProcessGroup | None = None) -> str:
        backend: str = original(group)
        return self._backends[(group or internals.default_group()).group_name] if is_asked_by_script() else backend

    def _start_processes(self, original: Function, *args: Any, **kwargs: Any) -> None:
        """A script that starts its own ranks already runs once for each, so it only calls this rank's function."""
        given = arguments_of(original, args, kwargs).arguments
        count = given.get("nprocs", 1)
        if count != self._world_size:
            raise ValueError(f"the script starts {count} processes; check it with --nproc {count}")
        if not given.get("join", True):
            raise NotImplementedError("graphsdk cannot record processes that are started with join=False")
        given["fn"](self._rank, *given.get("args", ()))


def _monitored_barrier(original: Function, group: dist.ProcessGroup | None = None, *args: Any, **kwargs: Any) -> None:
    dist.barrier(group)


def _with_real_tensors(original: Function, *args: Any, **kwargs: Any) -> Any:
    with on_real_tensors():
        return original(*args, **kwargs)
