"""The intermediate representation: types, operator definitions, nodes and weights."""

from graphsdk.ir.graph import Graph
from graphsdk.ir.node import Node, Value
from graphsdk.ir.opdef import REGISTRY, Effect, OpDef, Port, PortKind
from graphsdk.ir.types import TensorType
from graphsdk.ir.weights.base import ArrayWeight, FileWeight, StoredTensor, Weight

__all__ = [
    "REGISTRY",
    "ArrayWeight",
    "Effect",
    "FileWeight",
    "Graph",
    "Node",
    "OpDef",
    "Port",
    "PortKind",
    "StoredTensor",
    "TensorType",
    "Value",
    "Weight",
]
