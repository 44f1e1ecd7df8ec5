"""A rank's side of its collectives: starting them at the launcher, waiting for them, and watching their tensors."""

import dataclasses
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from graphsdk.formats.torch.distributed import internals
from graphsdk.formats.torch.distributed.geometry import Geometry
from graphsdk.formats.torch.distributed.messages import Ending, Misuse, RecordedCall, RecordedGroup, RecordingSettings
from graphsdk.formats.torch.distributed.sites import Sites, called_function
from graphsdk.formats.torch.distributed.tape import Tape
from graphsdk.formats.torch.distributed.transfers import Transfer
from graphsdk.formats.torch.tensors import borrowed_array_of, is_known_dtype, tensor_of
from graphsdk.ir.dtypes import Array
from graphsdk.support.channel import Channel


@dataclasses.dataclass(eq=False)
class OpenCall:
    """A call that the rank has started, and has not yet waited for."""

    number: int
    call: RecordedCall
    group: RecordedGroup
    transfer: Transfer
    # The storage and the geometry of each tensor, and whether the call writes to it.
    memory: list[tuple[int, Geometry, bool]]
    sender: int = 0  # where a receive's data came from, once it is done

    @property
    def stays_on_rank(self) -> bool:
        """In a group of one rank, the result is the input, and need not travel."""
        return len(self.group.ranks) == 1 and not self.call.is_point_to_point


class RankCommunicator:
    """The rank's connection to the launcher.

    Attributes:
        lock: Whoever holds it may use the channel.
        groups: The groups that the rank has made, by their keys.
        open_calls: The calls that have not been waited for, by their numbers.
        misuses: The mistakes that the rank has seen, one for each code and call.
    """

    def __init__(
        self, channel: Channel, settings: RecordingSettings, sites: Sites, tape: Tape, end: Callable[[Ending], None]
    ) -> None:
        """`end` ends the rank, and does not return."""
        self.lock = threading.RLock()
        self.groups: dict[str, RecordedGroup] = {}
        self.open_calls: dict[int, OpenCall] = {}
        self.misuses: dict[tuple[str, str], Misuse] = {}
        self.call_count = 0
        self._groups_by_name: dict[str, RecordedGroup] = {}  # torch gives the names anew after it is set up again.
        self._channel = channel
        self._settings = settings
        self._sites = sites
        self._tape = tape
        self._end = end
        self._is_alone = False

    def declare(self, name: str, group: RecordedGroup) -> None:
        self.groups[group.key] = self._groups_by_name[name] = group
        self._send({"group": group})

    def _send(self, message: dict[str, Any]) -> None:
        with self.lock:
            if not self._is_alone:
                self._channel.send(message)

    def start(self, transfer: Transfer, process_group: dist.ProcessGroup) -> OpenCall:
        if self.call_count == self._settings.max_collectives:
            self._end("collective limit")
        group = self._groups_by_name[process_group.group_name]
        tensors = [*transfer.inputs, *transfer.outputs]
        call = self._call_of(transfer, group, tensors)
        self.check_access(transfer.inputs, transfer.outputs, by=group)
        self._check_strides(transfer, call, group)
        memory = [
            (internals.storage_key(own), Geometry.of(own), index >= len(transfer.inputs))
            for index, own in enumerate(tensors)
            if own.layout is torch.strided
        ]
        started = self.open_calls[self.call_count] = OpenCall(self.call_count, call, group, transfer, memory)
        self._tape.start_call(started.number, call, transfer)
        self.call_count += 1
        self._send({"start": call, "array": None if started.stays_on_rank else _payload(transfer)})
        return started

    def _call_of(self, transfer: Transfer, group: RecordedGroup, tensors: Sequence[torch.Tensor]) -> RecordedCall:
        dtypes = {str(tensor.dtype).removeprefix("torch.") for tensor in tensors}
        if len(dtypes) > 1:
            raise TypeError(f"the tensors of one {transfer.kind} need one dtype; got {' and '.join(sorted(dtypes))}")
        return RecordedCall(
            kind=transfer.kind,
            group=group.key,
            function=called_function() or transfer.kind,
            place=self._sites.current_place(),
            dtype=next(iter(dtypes), ""),
            shape=None if transfer.shape is None else list(transfer.shape),
            send_counts=transfer.send_counts,
            recv_counts=transfer.recv_counts,
            reduction=transfer.reduction,
            root=transfer.root,
            peer=transfer.peer,
            tag=transfer.tag if group.is_gloo or transfer.tag is None else 0,  # Only gloo has tags.
        )

    def wait(self, started: OpenCall, *, polls: bool = False) -> bool:
        """Wait for a call and store its result. With `polls`, return False instead if no rank can complete it yet."""
        if started.number not in self.open_calls:
            return True
        with internals.without_function_modes():
            for earlier in self._completed_with(started):
                self.wait(earlier)
            answer = self._ask(started, polls)
            if "not_yet" in answer:
                return False
            del self.open_calls[started.number]
            started.sender = answer.get("sender", 0)
            _store(
                _payload(started.transfer) if started.stays_on_rank else answer.get("result"), started.transfer.outputs
            )
            self._tape.end_call(started.number)
        return True

    def wait_for_all(self) -> None:
        for started in list(self.open_calls.values()):
            self.wait(started)

    def _completed_with(self, started: OpenCall) -> list[OpenCall]:
        """A card runs a group's collectives one after the other. gloo does not, but its barrier waits for all."""
        if started.call.is_point_to_point or (started.group.is_gloo and started.call.kind != "barrier"):
            return []
        earlier = [own for own in self.open_calls.values() if own.number < started.number]
        return [own for own in earlier if own.group is started.group and not own.call.is_point_to_point]

    def _ask(self, started: OpenCall, polls: bool) -> dict[str, Any]:
        if self._is_alone:
            return {}
        with self.lock:
            self._channel.send({"wait": started.number, "polls": polls})
            answer = self._channel.receive()
            self._is_alone = answer.get("goes_on_alone", False)
            if "goes_on_alone" in answer and not self._is_alone:
                self._end("stopped")
        return answer

    def check_access(
        self, read: Iterable[torch.Tensor], written: Iterable[torch.Tensor], *, by: RecordedGroup | None = None
    ) -> None:
        """Note it if a tensor is used while an open call may be using it. `by` is the group of a collective."""
        accesses = [(tensor, False) for tensor in read] + [(tensor, True) for tensor in written]
        for started in list(self.open_calls.values()):
            is_write = self._conflict(started, accesses)
            if is_write is None:
                continue
            if started.group is by and not by.is_gloo and not started.call.is_point_to_point:
                self.wait(started)  # A card runs the two one after the other.
            else:
                code, verb = ("write-before-wait", "changed") if is_write else ("read-before-wait", "read")
                message = f"a tensor of {started.call.label} is {verb} before that call is waited for"
                self._note(started.call, Misuse(code, message, f"{verb} at {self._sites.current_place()}"))

    def _conflict(self, started: OpenCall, accesses: Sequence[tuple[torch.Tensor, bool]]) -> bool | None:
        """Return whether the first access that conflicts with an open call is a write, or None if there is none."""
        for tensor, is_write in accesses:
            key = internals.storage_key(tensor) if tensor.layout is torch.strided else None
            for own_key, geometry, is_output in started.memory:
                if own_key == key and (is_write or is_output) and geometry.overlaps(Geometry.of(tensor)):
                    return is_write
        return None

    def _check_strides(self, transfer: Transfer, call: RecordedCall, group: RecordedGroup) -> None:
        for tensor in transfer.direct:
            if tensor.layout is torch.strided and not _is_accepted(tensor, transfer, group):
                message = (
                    f"{call.function} is given a view of the shape {list(tensor.shape)} with the strides "
                    f"{list(tensor.stride())}; a backend refuses that, or silently uses other elements"
                )
                self._note(call, Misuse("strided-view", message, call.label))

    def _note(self, call: RecordedCall, misuse: Misuse) -> None:
        self.misuses.setdefault((misuse.code, call.label), misuse)


def _is_accepted(tensor: torch.Tensor, transfer: Transfer, group: RecordedGroup) -> bool:
    """Return whether the backend handles a tensor's strides. gloo copies some tensors, where NCCL refuses them."""
    formats = (torch.contiguous_format, torch.channels_last, torch.channels_last_3d)
    if any(tensor.is_contiguous(memory_format=own) for own in formats):
        return True
    if group.is_gloo and transfer.kind in ("all_gather", "reduce_scatter"):
        return True
    return group.is_gloo and transfer.kind in ("all_reduce", "reduce", "broadcast") and Geometry.of(tensor).is_dense


def _payload(transfer: Transfer) -> Array | None:
    if not transfer.inputs or internals.is_faking() or not all(map(internals.has_data, transfer.inputs)):
        return None
    with internals.unrecorded():
        inputs = [own.to_dense() if own.is_sparse else own for own in transfer.inputs]
        arrays = [_flat_array_of(own if transfer.factor is None else own * transfer.factor) for own in inputs]
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)


def _flat_array_of(tensor: torch.Tensor) -> Array:
    """Return the elements in order. Those of a dtype that numpy lacks come as their parts or their bytes."""
    flat = tensor.resolve_conj().contiguous().view(-1)
    if flat.is_complex():
        flat = torch.view_as_real(flat).view(-1)
    return borrowed_array_of(flat if is_known_dtype(flat.dtype) else flat.view(torch.uint8))


def _store(result: Array | None, outputs: Sequence[torch.Tensor]) -> None:
    for output in outputs:
        internals.forget_constant(output)
    if result is None or not result.size or not outputs:
        return
    with internals.unrecorded(), torch.inference_mode(any(own.is_inference() for own in outputs)):
        flat = tensor_of(result, is_copied=False).view(outputs[0].dtype)
        for output, part in zip(outputs, flat.split([own.numel() for own in outputs]), strict=True):
            if output.is_sparse:
                output.copy_(part.view(output.shape).to_sparse(output.sparse_dim()))
            else:
                output.data.copy_(part.view(output.shape))  # As with a backend, autograd does not see the write.


class RecordedWork(dist.Work):
    """What an asynchronous call returns to the script."""

    def __init__(self, communicator: RankCommunicator, calls: Sequence[OpenCall]) -> None:
        super().__init__()
        self._communicator = communicator
        self._calls = calls
        self._results = [own for call in calls for own in call.transfer.outputs or call.transfer.inputs]

    def wait(self, timeout: Any = None) -> bool:
        return all(map(self._communicator.wait, self._calls))

    def is_completed(self) -> bool:
        return all(self._communicator.wait(call, polls=True) for call in self._calls)

    def is_success(self) -> bool:
        return True

    def get_future(self) -> "torch.futures.Future[Any]":
        """torch waits for a future where no mode can see it, so the call is waited for now."""
        self.wait()
        future: torch.futures.Future[Any] = torch.futures.Future()
        future.set_result(self._results)
        return future

    def result(self) -> list[torch.Tensor]:
        return self._results

    def _source_rank(self) -> int:
        return self._calls[0].sender

    source_rank = _source_rank
