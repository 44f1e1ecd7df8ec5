"""The same graph in float64, as a yardstick for rounding."""

from typing import Any

from graphsdk.builder import Replay, value_of
from graphsdk.builder.constants import as_weight
from graphsdk.errors import GraphError
from graphsdk.ir import PortKind, Value, Weight, dtypes
from graphsdk.ir.dtypes import DataType
from graphsdk.ir.graph import Graph
from graphsdk.ops.rules.tensors import as_dtype


def in_float64(graph: Graph) -> Graph:
    """Nodes keep their names. One that cannot work in float64 stays as it is, between casts."""
    replay = Replay(graph)

    def cast(value: Value, dtype: DataType) -> Value:
        return value_of(as_dtype(replay.tensor(value), dtype))

    for node in graph.nodes:
        attrs = {name: False if name == "half_to_float" else _widened(value) for name, value in node.attrs.items()}
        with replay.at(node):
            for narrowed in ((), (PortKind.AUXILIARY,), tuple(PortKind)):
                ports = node.op.port_of_each(len(node.inputs))
                inputs = [
                    cast(new, old.type.dtype) if new and old and port.kind in narrowed else new
                    for port, old, new in zip(ports, node.inputs, replay.inputs(node), strict=True)
                ]
                is_last = len(narrowed) == len(PortKind)
                try:
                    outputs = replay.copy(node, inputs=inputs, attrs=node.attrs if is_last else attrs).outputs
                except GraphError:
                    if is_last:
                        raise
                else:
                    replay.values.update(
                        (old, cast(new, _widened(new.type.dtype)))
                        for old, new in zip(node.outputs, outputs, strict=True)
                    )
                    break
    return replay.finish()


def _widened(value: Any) -> Any:
    if isinstance(value, DataType) and value in dtypes.FLOATS:
        return dtypes.FP64
    if isinstance(value, Weight):
        return as_weight(value, _widened(value.dtype))
    return in_float64(value) if isinstance(value, Graph) else value
