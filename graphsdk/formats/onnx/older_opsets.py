"""Writing for an older opset. The rules write the newest, and this emitter rewrites what an older one lacks."""

import math
from typing import Any

from graphsdk import ops
from graphsdk.errors import ConfigError
from graphsdk.formats.onnx import DEFAULT_OPSET
from graphsdk.formats.onnx.emitter import Emitter, Unsupported
from graphsdk.ir import Node, OpTable
from graphsdk.ir.dtypes import DataType

# The oldest version of the file format that has each opset. Huawei's ATC documents opset 17.
IR_VERSIONS = {17: 8, 18: 8, 19: 9, 20: 9, DEFAULT_OPSET: 10}

# For the operators whose rule needs a later opset for some nodes: the attribute, its value there, and that opset.
_DECOMPOSED_BEFORE: OpTable[tuple[str, str, int]] = OpTable("limit in older opsets")
_DECOMPOSED_BEFORE.register(ops.PadV3)(("mode", "circular", 19))


def checked_opset(opset: object) -> int:
    if not isinstance(opset, int) or opset not in IR_VERSIONS:
        raise ConfigError(f"opset must be a number from {min(IR_VERSIONS)} to {DEFAULT_OPSET}; got {opset!r:.40}")
    return opset


def needs_decomposition(node: Node, opset: int) -> bool:
    """Whether a node's rule writes what this opset lacks, where its decomposition does not."""
    if node.op not in _DECOMPOSED_BEFORE:
        return False
    attribute, value, since = _DECOMPOSED_BEFORE[node.op]
    return node.attrs[attribute] == value and opset < since


class OpsetEmitter(Emitter):
    """An emitter whose nodes are valid in its `opset`."""

    def op(self, op_type: str, *inputs: str, dtype: DataType | None = None, **attrs: Any) -> str:
        since, rewrite = _CHANGES.get(op_type, (0, _unchanged))
        if self.opset >= since:
            return super().op(op_type, *inputs, dtype=dtype, **attrs)
        return rewrite(self, op_type, list(inputs), attrs)


def _unchanged(emitter: Emitter, op_type: str, inputs: list[str], attrs: dict[str, Any]) -> str:
    return Emitter.op(emitter, op_type, *inputs, **attrs)


def _refuse(emitter: Emitter, op_type: str, inputs: list[str], attrs: dict[str, Any]) -> str:
    raise Unsupported(f"ONNX has it only from opset 18 on, not in {emitter.opset}; export with opset=18")


def _scatter(emitter: Emitter, op_type: str, inputs: list[str], attrs: dict[str, Any]) -> str:
    rewrite = _refuse if attrs.get("reduction") in ("max", "min") else _unchanged
    return rewrite(emitter, op_type, inputs, attrs)


def _with_axes_as_attribute(emitter: Emitter, op_type: str, inputs: list[str], attrs: dict[str, Any]) -> str:
    if len(inputs) == 2:
        attrs["axes"] = emitter.weights[inputs.pop()].read().tolist()
    return _unchanged(emitter, op_type, inputs, attrs)


def _without_dilations(emitter: Emitter, op_type: str, inputs: list[str], attrs: dict[str, Any]) -> str:
    attrs.pop("dilations", None)  # AvgPoolV2 has none, so they are all 1.
    return _unchanged(emitter, op_type, inputs, attrs)


def _bitwise_not(emitter: Emitter, op_type: str, inputs: list[str], attrs: dict[str, Any]) -> str:
    (x,) = inputs
    return emitter.op("Sub", emitter.const(-1, x), x)


def _gelu(emitter: Emitter, op_type: str, inputs: list[str], attrs: dict[str, Any]) -> str:
    (x,) = inputs
    erf = emitter.op("Erf", emitter.op("Mul", x, emitter.const(math.sqrt(0.5), x)))
    half = emitter.const(0.5, x)
    return emitter.op("Mul", emitter.op("Add", emitter.op("Mul", erf, half), half), x)


# By ONNX's name: the opset that has the operator as the rules write it, and how to write it before that.
_CHANGES = {
    **dict.fromkeys(["BitwiseAnd", "BitwiseOr", "BitwiseXor"], (18, _refuse)),
    **dict.fromkeys(["ReduceMax", "ReduceMin", "ReduceProd"], (18, _with_axes_as_attribute)),
    "BitwiseNot": (18, _bitwise_not),
    "ScatterElements": (18, _scatter),
    "AveragePool": (19, _without_dilations),
    "Gelu": (20, _gelu),
}
