"""The intermediate representation: types, operator definitions, nodes and weights."""

from graphsdk.ir.node import GraphBody, Node, Value
from graphsdk.ir.opdef import REGISTRY, Effect, OpDef, Port, PortKind
from graphsdk.ir.types import TensorType
from graphsdk.ir.weights import ArrayWeight, FileWeight, StoredTensor, Weight

__all__ = [
    "REGISTRY",
    "ArrayWeight",
    "Effect",
    "FileWeight",
    "GraphBody",
    "Node",
    "OpDef",
    "Port",
    "PortKind",
    "StoredTensor",
    "TensorType",
    "Value",
    "Weight",
]
