"""Matrix products. A constant x2 is packed once, as it is stored, and any other x2 in each run."""

import math
from typing import Any

from graphsdk.ir import Node, dtypes
from graphsdk.ir.graph import Graph
from graphsdk.ops.linalg import MATMULS, FusedMatMul, bias_of, transposes
from graphsdk.runtime.engines.native.assembler import Assembler
from graphsdk.runtime.engines.native.encoding import FORMATS, LIMITS
from graphsdk.runtime.engines.native.expressions import FLOAT_TYPES
from graphsdk.runtime.engines.native.rules.elementwise import activated
from graphsdk.runtime.engines.native.rules.registry import Result, rule
from graphsdk.runtime.engines.native.views import View
from graphsdk.runtime.engines.native.weights import Panels, packed_bytes

# Rough times on one core, which decide only whether threads share an instruction.
_WEIGHT_BYTE_NANOSECONDS = 0.025
_MULTIPLY_ADD_NANOSECONDS = 0.01
_ELEMENT_NANOSECONDS = 0.25
_CACHE_BYTES = 32 << 20  # of a usual last-level cache
_MAX_REPACKED_ELEMENTS = 1 << 18
_MAX_REPACKED_MULTIPLY_ADDS = 1 << 25
_MAX_COLUMNS_FOR_STRIDED_ROWS = 64  # x1 is read again for each few columns, so with more of them a copy pays.


def _is_faster_on_torch(node: Node) -> bool:
    """Whether x2 is so large, or the product so long, that torch's BLAS beats packing x2 in each run."""
    x2 = node.input("x2")
    if x2.node.is_constant or any(value.type.dtype is not dtypes.FP32 for value in node.operands):
        return False
    depth = x2.type.sizes[-1 if transposes(node)[1] else -2]
    multiply_adds = math.prod(node.type.sizes) * depth
    return math.prod(x2.type.sizes) > _MAX_REPACKED_ELEMENTS or multiply_adds > _MAX_REPACKED_MULTIPLY_ADDS


def _can_multiply(node: Node) -> bool:
    if _is_faster_on_torch(node):
        return False
    if node.input("x2").type.dtype in dtypes.BLOCKS and not transposes(node)[1]:
        return False  # Its blocks would run across the outputs.
    return all(dtypes.unpacked(value.type.dtype) in FLOAT_TYPES for value in node.operands)


def _packed_in_each_run(asm: Assembler, node: Node, batch_shape: tuple[int, ...]) -> Panels:
    x2 = asm.view(node.input("x2"))
    if not transposes(node)[1]:
        x2 = x2.transposed()
    *_, rows, depth = x2.shape
    if batch_shape:
        x2 = x2.broadcast_to((*batch_shape, rows, depth))
    source = asm.reshaped(x2, (math.prod(batch_shape), rows, depth))
    sizes: dict[str, Any] = {"batch": source.shape[0], "rows": rows, "depth": depth}
    format = str(source.dtype)
    target = asm.allocate((packed_bytes(format, **sizes),), dtypes.UINT8)
    nanoseconds = source.size * _ELEMENT_NANOSECONDS
    asm.emit("Pack", nanoseconds=nanoseconds, format=FORMATS[format], source=source, panels=target, **sizes)
    return Panels(target, format, depth)


def _quantized(asm: Assembler, x: View, panels: Panels) -> View:
    """Return x in blocks of int8. Products that share their input, as those for Q, K and V do, share this too."""

    def quantize() -> View:
        _, rows, width = x.shape
        source = asm.contiguous(x)
        block_count = (rows + -rows % LIMITS["quantized_rows"]) * panels.depth // dtypes.BLOCK_SIZE
        result = asm.allocate((block_count * LIMITS["quantized_block_bytes"],), dtypes.UINT8)
        sizes: dict[str, Any] = {"rows": rows, "width": width, "first": panels.first, "depth": panels.depth}
        sizes["format"] = FORMATS[panels.format]
        asm.emit("Quantize", nanoseconds=x.size * _ELEMENT_NANOSECONDS, x=source, result=result, **sizes)
        return result

    return asm.once(("quantized", x, panels.format, panels.first, panels.depth), quantize)


def _has_many_weights(graph: Graph) -> bool:
    return sum(node.type.nbytes for node in graph.nodes if node.is_constant) > _CACHE_BYTES


def _product(asm: Assembler, node: Node) -> View:
    transpose_x1, transpose_x2 = transposes(node)
    x2 = node.input("x2")
    *all_batch_sizes, _, columns = node.type.sizes
    matrix_count = math.prod(x2.type.sizes[:-2])
    # With a single matrix for x2, the batch only adds rows.
    batch_shape = tuple(all_batch_sizes) if matrix_count > 1 else ()
    batch = math.prod(batch_shape)

    x = asm.floats(node.input("x1"))
    if transpose_x1:
        x = x.transposed()
    x = x.broadcast_to((*all_batch_sizes, *x.shape[-2:]))
    depth = x.shape[-1]
    x = asm.reshaped(x, (batch, x.size // batch // depth, depth))
    if columns > _MAX_COLUMNS_FOR_STRIDED_ROWS:
        x = asm.with_contiguous_rows(x)
    bias = bias_of(node)
    bias_view = bias and asm.contiguous(asm.floats(bias))
    if x2.node.is_constant and matrix_count == batch:
        panels = asm.weights.panels(x2.node.attrs["value"], transposed=not transpose_x2)
    else:
        panels = _packed_in_each_run(asm, node, batch_shape)
    assert panels.view.nbytes == packed_bytes(panels.format, batch=batch, rows=columns, depth=panels.depth)
    assert panels.first + depth <= panels.depth

    result = asm.allocate(node.type.sizes)
    nanoseconds = max(panels.view.nbytes * _WEIGHT_BYTE_NANOSECONDS, result.size * depth * _MULTIPLY_ADD_NANOSECONDS)
    fields: dict[str, Any] = {
        "format": FORMATS[panels.format],
        "rows": x.shape[1],
        "columns": columns,
        "depth": panels.depth,
        "is_streamed": x2.node.is_constant and asm.once("is streamed", lambda: _has_many_weights(asm.graph)),
        "panels": panels.view,
        "bias": bias_view,
        "result": result,
    }
    if panels.format in dtypes.BY_NAME:
        asm.emit("FloatProduct", nanoseconds=nanoseconds, batch=batch, x=x, **fields)
    else:
        asm.emit("BlockProduct", nanoseconds=nanoseconds, x=_quantized(asm, x, panels), **fields)
    return result


rule(*MATMULS, when=_can_multiply)(_product)


@rule(FusedMatMul, when=_can_multiply)
def fused_matmul(asm: Assembler, node: Node) -> Result:
    return activated(_product(asm, node), node.attrs["activation"])
