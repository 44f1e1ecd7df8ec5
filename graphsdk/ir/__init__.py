"""The intermediate representation: types, operator definitions, nodes, graphs and weights."""

from graphsdk.ir.graph import Graph
from graphsdk.ir.node import Node, Value
from graphsdk.ir.opdef import REGISTRY, Effect, OpDef, OpTable, Port, PortKind
from graphsdk.ir.placement import Placement, SplitDimension
from graphsdk.ir.provenance import Provenance
from graphsdk.ir.types import TensorType
from graphsdk.ir.weights.base import ArrayWeight, FileWeight, MissingWeight, StoredTensor, Weight

__all__ = [
    "REGISTRY",
    "ArrayWeight",
    "Effect",
    "FileWeight",
    "Graph",
    "MissingWeight",
    "Node",
    "OpDef",
    "OpTable",
    "Placement",
    "Port",
    "PortKind",
    "Provenance",
    "SplitDimension",
    "StoredTensor",
    "TensorType",
    "Value",
    "Weight",
]
