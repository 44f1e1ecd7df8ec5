"""A finished list of instructions with its memory, and running it."""

import ctypes
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from graphsdk.errors import RuleError
from graphsdk.ir import Node
from graphsdk.ir.dtypes import Array
from graphsdk.runtime.engines.native.arena import Arena, place_by_liveness
from graphsdk.runtime.engines.native.encoding import STATUSES, Bytecode, Progress
from graphsdk.runtime.engines.native.processor import Processor
from graphsdk.runtime.engines.native.views import Buffer
from graphsdk.runtime.engines.nodes import NodeError
from graphsdk.runtime.engines.timing import source_of
from graphsdk.runtime.profile import TimedSpan
from graphsdk.runtime.transport.base import Transport

ENGINE_NAME = "native"
_ARENA_REGION = 1  # Region 0 stands for an absent operand. The arguments come next, and then the constants.
_FIRST_ARGUMENT_REGION = 2

IndexCheck = Callable[[int, int], None]  # It gets the smallest and the largest index, and raises a RuleError.


class InstructionOrigin(NamedTuple):
    """What errors and profiles need to know of an instruction."""

    node: Node
    check: IndexCheck | None = None
    bytes_sent: int | None = None  # None unless it communicates


class _Run(ctypes.Structure):
    """The struct Run of core.h."""

    _fields_ = (
        ("kernels", ctypes.c_void_p),
        ("threads", ctypes.c_void_p),
        ("program", ctypes.c_void_p),
        ("words", ctypes.c_int64),
        ("regions", ctypes.c_void_p),
        ("finish_times", ctypes.c_void_p),
        ("progress", Progress),
    )


def address_of(array: Array) -> int:
    """Return where an array's data starts."""
    try:  # This way is three times as fast, but takes neither read-only memory nor bfloat16.
        return ctypes.addressof(ctypes.c_char.from_buffer(array))  # type: ignore[arg-type]
    except (TypeError, ValueError):
        address: int = array.ctypes.data
        return address


class NativeProgram:
    """Instructions whose buffers all have a place.

    Attributes:
        regions: The address of each region of memory.
        region_bytes: The size of each.
    """

    def __init__(
        self,
        code: Bytecode,
        arguments: Sequence[Buffer],
        processor: Processor,
        arena: Arena,
        *,
        origins: Sequence[InstructionOrigin] = (),
        transport: Transport | None = None,
    ) -> None:
        """`arguments` are the buffers that `bind` gives memory to. Those that have none otherwise go to the arena."""
        self._processor = processor
        self._arena = arena
        self._origins = origins
        self._transport = transport
        self._is_parallel = code.most_tasks > 1
        self._constants: list[Array] = []  # They must live as long as their addresses are in use.
        self.region_bytes = [0, 0, *(buffer.nbytes for buffer in arguments)]
        self.words = self._link(code, arguments)
        self.regions = (ctypes.c_void_p * len(self.region_bytes))()
        for region, memory in enumerate(self._constants, _FIRST_ARGUMENT_REGION + len(arguments)):
            self.regions[region] = memory.ctypes.data
        self._run = _Run(
            processor.kernels, None, self.words.ctypes.data, len(self.words), ctypes.addressof(self.regions)
        )
        self._run_address = ctypes.addressof(self._run)
        self._run.progress.may_spin = bool(transport and transport.pipes and transport.pipes.may_spin)

    def _link(self, code: Bytecode, arguments: Sequence[Buffer]) -> Array:
        """Give every buffer a region and an offset, and return the words with those filled in."""
        places = {buffer: (region, 0) for region, buffer in enumerate(arguments, _FIRST_ARGUMENT_REGION)}
        constant_regions: dict[int, int] = {}
        lifetimes: dict[Buffer, tuple[int, int]] = {}
        for _, buffer, instruction in code.addresses:
            if buffer in places:
                continue
            if buffer.memory is None:
                lifetimes[buffer] = (lifetimes.get(buffer, (instruction,))[0], instruction)
                continue
            if id(buffer.memory) not in constant_regions:
                constant_regions[id(buffer.memory)] = len(self.region_bytes)
                self._constants.append(buffer.memory)
                self.region_bytes.append(buffer.memory.nbytes)
            assert buffer.start + buffer.nbytes <= buffer.memory.nbytes
            places[buffer] = (constant_regions[id(buffer.memory)], buffer.start)
        offsets, self.region_bytes[_ARENA_REGION] = place_by_liveness(lifetimes)
        places.update((buffer, (_ARENA_REGION, offset)) for buffer, offset in offsets.items())
        words = code.words.copy()
        for position, buffer, _ in code.addresses:
            words[position], offset = places[buffer]
            words[position + 1] += offset
        return np.array(words, np.int64)

    def bind(self, first: int, arrays: Sequence[Array]) -> None:
        """Give the arguments from `first` on these contiguous arrays, which the caller keeps alive during a run."""
        for region, array in enumerate(arrays, _FIRST_ARGUMENT_REGION + first):
            if array.nbytes != self.region_bytes[region]:
                raise AssertionError(f"an argument of {self.region_bytes[region]} bytes got {array.nbytes}")
            self.regions[region] = address_of(array)

    def run(self) -> None:
        """Run all instructions, or raise a NodeError. Python gets a turn ten times a second, to handle signals."""
        if arena_bytes := self.region_bytes[_ARENA_REGION]:
            self.regions[_ARENA_REGION] = self._arena.address_for(arena_bytes)
        if self._is_parallel:
            self._run.threads = self._processor.threads()
        try:
            while status := self._processor.run(self._run_address):
                self._handle(status)
        except BaseException:
            self._run.progress = Progress(may_spin=self._run.progress.may_spin)
            raise

    def _handle(self, status: int) -> None:
        if status == STATUSES["paused"]:
            return
        progress = self._run.progress
        if status == STATUSES["waiting"]:
            assert self._transport and self._transport.pipes
            if self._origins:
                self._transport.position = self._origins[progress.instructions_done].node.label
            self._transport.pipes.await_semaphore(progress.awaited_semaphore, progress.awaited_count)
            return
        node, check, _ = self._origins[progress.instructions_done]
        assert check is not None
        try:
            check(progress.smallest_index, progress.largest_index)
        except RuleError as error:
            raise NodeError(node.explain(error)) from None
        raise AssertionError(f"the core refused indices of {node.label} that are in range")

    def run_timed(self, spans: list[TimedSpan]) -> None:
        """Run, and add a span for each node that has instructions of its own. A fused chain counts as its last node."""
        assert self._transport
        finish_times = np.zeros(len(self._origins), np.int64)
        self._run.finish_times = finish_times.ctypes.data
        previous = time.clock_gettime(time.CLOCK_MONOTONIC)
        start = time.monotonic()
        try:
            self.run()
        finally:
            self._run.finish_times = None
        last_node = None
        for origin, finish in zip(self._origins, (finish_times / 1e9).tolist(), strict=True):
            node, seconds = origin.node, finish - previous
            if node is not last_node:
                span = TimedSpan(
                    self._transport.rank, node.name, node.op.name, source_of(node), start, 0, [], 0, ENGINE_NAME
                )
                spans.append(span)
            if origin.bytes_sent is not None:
                span.waits.append((start, seconds))
            span = spans[-1] = span._replace(
                seconds=span.seconds + seconds, bytes_sent=span.bytes_sent + (origin.bytes_sent or 0)
            )
            last_node, previous, start = node, finish, start + seconds
