"""A rank's constants, as the core reads them: matrices repacked into panels, and all in the order of their first use.

That order makes a run read its weights as one stream, so a product can prefetch the start of the next one.
"""

import weakref
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from graphsdk.errors import require
from graphsdk.ir import FileWeight, Weight, dtypes
from graphsdk.ir.dtypes import Array
from graphsdk.ir.weights import blocks
from graphsdk.ir.weights.derived import Decoded, Interleaved, Widened, origin
from graphsdk.runtime.engines.native import library
from graphsdk.runtime.engines.native.arena import Arena, allocate_pages, release_rest_of_huge_page, whole_lines
from graphsdk.runtime.engines.native.encoding import FORMATS, LIMITS, Bytecode
from graphsdk.runtime.engines.native.processor import Processor
from graphsdk.runtime.engines.native.program import NativeProgram
from graphsdk.runtime.engines.native.views import Buffer, View

_PANEL_ROWS = LIMITS["panel_rows"]
_FIRST_CHUNK_BYTES = 64 << 10
_LARGEST_CHUNK_BYTES = 256 << 20
_MAX_COPIED_BYTES = 64 << 10  # A larger constant that needs no repacking is used where it is.
_PIECE_BYTES = 1 << 20  # of a matrix that is read and packed at a time


class StoredForm(NamedTuple):
    """A weight in the most compact form that has exactly its values.

    Its rows have `depth` elements, of which the weight's own start at `first`. The two differ where `shard` has cut a
    block of Q4_K or Q6_K.
    """

    source: Weight  # It reads as floats, or as the bytes of blocks.
    format: str
    depth: int
    first: int = 0

    @property
    def is_in_blocks(self) -> bool:
        return self.format not in dtypes.BY_NAME


def stored_form(weight: Weight) -> StoredForm:
    """Look through the steps that only widen a weight to fp32."""
    if isinstance(weight, Interleaved):
        inner = stored_form(weight.source)
        return inner._replace(source=Interleaved(inner.source, *weight.settings))
    if isinstance(weight, Decoded) and weight.type_name.lower() in FORMATS:
        block_size, block_bytes = blocks.block_layout(weight.type_name)
        depth = weight.source.shape[-1] // block_bytes * block_size
        return StoredForm(weight.source, weight.type_name.lower(), depth, weight.first)
    if isinstance(weight, Widened):
        weight = weight.source
    elif isinstance(weight, FileWeight) and weight.stored.dtype in dtypes.HALVES:
        weight = FileWeight(weight.stored, block=weight.block)
    return StoredForm(weight, str(weight.dtype), weight.shape[-1])


def packed_bytes(format: str, *, batch: int, rows: int, depth: int) -> int:
    """Return the size of these matrices as panels."""
    panel_bytes: int = library.load().gs_panel_bytes(FORMATS[format], depth)
    return batch * -(-rows // _PANEL_ROWS) * panel_bytes


class Panels(NamedTuple):
    """Packed matrices. `depth` and `first` are as in StoredForm."""

    view: View
    format: str
    depth: int
    first: int = 0


class WeightStore:
    """Holds each constant once, for as long as its Weight or a program that reads it lives."""

    def __init__(self, processor: Processor, arena: Arena) -> None:
        self._processor = processor
        self._arena = arena
        self._plain: weakref.WeakKeyDictionary[Weight, View] = weakref.WeakKeyDictionary()
        self._panels: weakref.WeakKeyDictionary[Weight, dict[bool, Panels]] = weakref.WeakKeyDictionary()
        # The chunk that is being filled. It is held weakly, so that it goes with the last weight in it.
        self._chunk: weakref.ref[Array] | None = None
        self._used_bytes = 0

    def plain(self, weight: Weight) -> View:
        """Return a constant as it is."""
        if weight not in self._plain:
            self._plain[weight] = self.place(weight.read())
        return self._plain[weight]

    def place(self, array: Array) -> View:
        """Return a constant with the elements of this contiguous array."""
        if array.nbytes > _MAX_COPIED_BYTES:
            return View.of_array(array)
        buffer = self._allocate(array.nbytes)
        assert buffer.memory is not None
        buffer.memory[buffer.start : buffer.start + array.nbytes] = array.reshape(-1).view(np.uint8)
        return View.whole(buffer, dtypes.from_numpy(array.dtype), array.shape)

    def panels(self, weight: Weight, *, transposed: bool = False) -> Panels:
        """Return the matrices of a weight as panels of their rows, or of their columns if `transposed`."""
        forms = self._panels.setdefault(weight, {})
        if transposed not in forms:
            forms[transposed] = self._pack_columns(weight) if transposed else self._pack_rows(weight)
        return forms[transposed]

    def release_unused_memory(self) -> None:
        """Give back what the current chunk takes beyond its last weight. More weights can still follow it."""
        chunk = self._chunk() if self._chunk else None
        if chunk is not None:
            release_rest_of_huge_page(chunk, self._used_bytes)

    def _pack_rows(self, weight: Weight) -> Panels:
        stored = stored_form(weight)
        if len(weight.shape) > 2:
            return self._pack_matrices(_matrices_in(stored.source if not stored.is_in_blocks else weight))
        target = self._allocate_panels(stored.format, batch=1, rows=weight.shape[0], depth=stored.depth)
        row_bytes = library.load().gs_stored_row_bytes(FORMATS[stored.format], stored.depth)
        for start, stop, piece in _pieces(stored.source, row_bytes):
            rows = piece.read()
            require(rows.nbytes == (stop - start) * row_bytes, f"its rows do not have the size of {stored.format}")
            offset = packed_bytes(stored.format, batch=1, rows=start, depth=stored.depth)
            size = packed_bytes(stored.format, batch=1, rows=stop - start, depth=stored.depth)
            self._run_pack(stored.format, View.of_array(rows[None]), stored.depth, target.narrowed(0, offset, size))
        return Panels(target, stored.format, stored.depth, stored.first)

    def _pack_columns(self, weight: Weight) -> Panels:
        stored = stored_form(weight)
        return self._pack_matrices(_matrices_in(weight if stored.is_in_blocks else stored.source).transposed())

    def _pack_matrices(self, matrices: View) -> Panels:
        batch, rows, depth = matrices.shape
        format = str(matrices.dtype)
        target = self._allocate_panels(format, batch=batch, rows=rows, depth=depth)
        self._run_pack(format, matrices, depth, target)
        return Panels(target, format, depth)

    def _run_pack(self, format: str, source: View, depth: int, target: View) -> None:
        batch, rows, _ = source.shape
        fields = {"format": FORMATS[format], "batch": batch, "rows": rows, "depth": depth}
        code = Bytecode()
        code.append("Pack", self._processor.tasks_for(source.nbytes / 4), fields | {"source": source, "panels": target})
        NativeProgram(code, [], self._processor, self._arena).run()

    def _allocate_panels(self, format: str, *, batch: int, rows: int, depth: int) -> View:
        size = packed_bytes(format, batch=batch, rows=rows, depth=depth)
        return View.whole(self._allocate(size), dtypes.UINT8, (size,))

    def _allocate(self, size: int) -> Buffer:
        """Return the next free bytes. A new chunk is several times the last, and takes memory only as it fills."""
        chunk = self._chunk() if self._chunk else None
        if chunk is None or self._used_bytes + size > len(chunk):
            self.release_unused_memory()
            usual = _FIRST_CHUNK_BYTES if chunk is None else min(16 * len(chunk), _LARGEST_CHUNK_BYTES)
            chunk = allocate_pages(max(size, usual))
            self._chunk = weakref.ref(chunk)
            self._used_bytes = 0
        buffer = Buffer(size, chunk, self._used_bytes)
        self._used_bytes += whole_lines(size)
        return buffer


def _matrices_in(weight: Weight) -> View:
    return View.of_array(weight.read().reshape(-1, *weight.shape[-2:]))


def _pieces(matrix: Weight, row_bytes: int) -> Iterator[tuple[int, int, Weight]]:
    """Yield ranges of whole panels' rows, each with its part of the matrix, so that it is never in memory twice."""
    row_count = matrix.shape[0]
    source = origin(matrix)
    # A part of any other weight would read all of it again, to check its checksum or to derive it.
    reads_parts = isinstance(source, FileWeight) and source.stored.crc32 is None and source.shape[0] == row_count
    step = max(1, _PIECE_BYTES // row_bytes // 256) * 256 if reads_parts else row_count
    for start in range(0, row_count, step):
        stop = min(start + step, row_count)
        yield start, stop, matrix if step >= row_count else matrix.part(0, start, stop)
