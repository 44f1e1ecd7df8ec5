"""A dump as graphs of opaque nodes, and what its stage and level of detail let one rely on."""

import functools
from collections.abc import Iterator

import onnx

from graphsdk.analysis.communication import UNKNOWN_DTYPE
from graphsdk.errors import FileError
from graphsdk.formats.pbtxt import model_text, reader
from graphsdk.formats.pbtxt.dumps import FIRST_STAGE, LAST_STAGE
from graphsdk.formats.pbtxt.ge.files import DumpFile, read_without_weights
from graphsdk.formats.pbtxt.ge.nodes import Descriptor, DumpEdge, DumpNode, Side
from graphsdk.formats.schema import Detail

_SUBGRAPH_HOLDER = "subgraph"
_STAGES_WITH_TYPES = ("AfterInfershape", "PreRunAfterPrepare", LAST_STAGE)
_DEFAULT_DESCRIPTOR = Descriptor("float32", ())
_DAMAGE_REMEDY = "If GE was stopped while it wrote the file, use an earlier stage; else copy the file again"


class DumpGraph:
    """The root graph of a dump, or a subgraph."""

    def __init__(self, proto: onnx.GraphProto, name: str) -> None:
        self.name = name
        self.nodes = [DumpNode(node) for node in proto.node if node.op_type != _SUBGRAPH_HOLDER]
        self.node_named = {node.name: node for node in self.nodes}

    def producer(self, node: DumpNode, port: int) -> DumpNode | None:
        """Return the node that feeds an input, if the input is connected."""
        return self.node_named.get(node.inputs[port].producer) if port < len(node.inputs) else None


class Dump:
    """The graphs in one file."""

    def __init__(self, model: onnx.ModelProto, file: DumpFile) -> None:
        self.file = file
        self.root = DumpGraph(model.graph, model.graph.name)
        self.subgraphs = list(_subgraphs(model.graph))
        self.nodes = [node for graph in (self.root, *self.subgraphs) for node in graph.nodes]

    @classmethod
    def read(cls, file: DumpFile) -> "Dump":
        model = model_text.parse_model(read_without_weights(file.path), file.path, _DAMAGE_REMEDY)
        if not reader.is_from_ge(model):
            raise FileError(f"{file.path} was not written by GE; to use graphsdk's own files, name one for each rank")
        return cls(model, file)

    @functools.cached_property
    def level(self) -> Detail:
        """The level that the contents fit. Level 1 shows only in weights and in strings, such as a group's name."""
        if not any(node.has_attributes for node in self.nodes):
            return Detail.STRUCTURE
        is_full = any(node.has("value_data") or node.text("group") for node in self.nodes)
        return Detail.FULL if is_full else Detail.NO_WEIGHTS

    @functools.cached_property
    def has_streams(self) -> bool:
        """Whether streams have been assigned. Until the last stage, every node seems to be on stream 0."""
        streams = {node.stream for node in self.nodes} - {None}
        may_be_built = self.file.stage is None or self.file.stage.startswith(LAST_STAGE)
        return bool(streams) if may_be_built else bool(streams - {0})

    @functools.cached_property
    def has_inferred_types(self) -> bool:
        """Whether shapes have been inferred. Where the stage does not tell, a computed value with dimensions does."""
        if self.file.stage in (FIRST_STAGE, *_STAGES_WITH_TYPES):
            return self.file.stage != FIRST_STAGE
        return any(node.predecessors and node.descriptor("output", 0).shape for node in self.nodes)

    def port_type(self, graph: DumpGraph, node: DumpNode, side: Side, port: int) -> Descriptor:
        """Return what is known of a port's type. For an input, the producer may know more than the node."""
        own = self._without_defaults(node.descriptor(side, port))
        if side == "output" or port >= len(node.inputs):
            return own
        return completed(own, self.edge_type(graph, node.inputs[port]))

    def edge_type(self, graph: DumpGraph, edge: DumpEdge) -> Descriptor:
        producer = graph.node_named.get(edge.producer)
        return self._without_defaults(producer.descriptor("output", edge.port)) if producer else Descriptor()

    def _without_defaults(self, written: Descriptor) -> Descriptor:
        """Before shapes are inferred, a port that nobody has described looks like a scalar of float32."""
        if self.has_inferred_types or written.shape != ():
            return written
        return Descriptor() if written == _DEFAULT_DESCRIPTOR else Descriptor(written.dtype)


def completed(known: Descriptor, other: Descriptor) -> Descriptor:
    """Return a type, with what it lacks taken from another."""
    return Descriptor(
        dtype=other.dtype if known.dtype == UNKNOWN_DTYPE else known.dtype,
        shape=other.shape if known.shape is None else known.shape,
    )


def _subgraphs(proto: onnx.GraphProto) -> Iterator[DumpGraph]:
    for node in proto.node:
        if node.op_type == _SUBGRAPH_HOLDER:
            for attribute in node.attribute:
                if attribute.HasField("g"):
                    yield DumpGraph(attribute.g, node.name)
                    yield from _subgraphs(attribute.g)
