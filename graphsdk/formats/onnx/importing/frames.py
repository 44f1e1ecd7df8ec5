"""The surroundings of an ONNX node: the names that it can read, and the function or subgraph that it is in."""

import collections
import dataclasses
import re
from collections.abc import Iterable, Mapping

import onnx

from graphsdk.errors import SourceLocation
from graphsdk.formats.onnx.importing.problems import InvalidModel, require_valid
from graphsdk.formats.onnx.importing.schemas import Attributes
from graphsdk.formats.onnx.importing.values import Imported, TargetGraph


class Failed:
    """Stands for a value that could not be imported. The problem is on the list already."""


# None stands for an optional input that is left out.
MaybeImported = Imported | Failed | None


def domain_of(name: str) -> str:
    """Return a domain in its usual spelling, which is "" for ONNX's own."""
    return "" if name == "ai.onnx" else name


def read_opsets(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {domain_of(entry.domain): entry.version for entry in imports}


@dataclasses.dataclass(frozen=True)
class OnnxFrame:
    """What the nodes of one graph or function share.

    Attributes:
        values: What each name stands for. A subgraph also sees the names around it.
        opsets: The version of each domain.
        attributes: Within a function, the attributes of its call.
        calls: The nodes whose functions are being translated, from the outermost on.
        depth: The number of functions and subgraphs around the nodes.
    """

    target: TargetGraph
    values: collections.ChainMap[str, MaybeImported]
    opsets: Mapping[str, int]
    attributes: Attributes = dataclasses.field(default_factory=dict)
    calls: tuple["OnnxNode", ...] = ()
    depth: int = 0

    def define(self, name: str, value: Imported | Failed) -> None:
        require_valid(name not in self.values.maps[0], f"two values have the name {name!r}")
        self.values[name] = value

    def look_up(self, name: str, reader: str) -> MaybeImported:
        if name and name not in self.values:
            raise InvalidModel(f"{reader} reads {name!r}, which is no input, initializer or output of an earlier node")
        return self.values[name] if name else None


class OnnxNode:
    """A node, with its inputs and attributes looked up.

    Attributes:
        name: Its own name, or else its first output's. Within a function, the call's name comes before it.
        function_key: What a function of the model must have, to be the one that this node calls.
    """

    def __init__(self, proto: onnx.NodeProto, frame: OnnxFrame) -> None:
        self.proto = proto
        self.frame = frame
        own_name = proto.name or next(filter(None, proto.output), proto.op_type)
        self.name: str = f"{frame.calls[-1].name}/{own_name}" if frame.calls else own_name
        self.label = f"the node {self.name!r}"
        self.domain = domain_of(proto.domain)
        self.operator_name = f"{self.domain}.{proto.op_type}" if self.domain else proto.op_type
        self.function_key = (self.domain, proto.op_type, proto.overload)
        self.inputs = [frame.look_up(name, self.label) for name in proto.input]
        self.attributes = self._resolve_attributes()

    def _resolve_attributes(self) -> dict[str, onnx.AttributeProto]:
        """Within a function, an attribute can refer to one of the call, which may be absent."""
        resolved = {}
        for attribute in self.proto.attribute:
            require_valid(attribute.name not in resolved, f"{self.label} has two attributes {attribute.name}")
            reference = attribute.ref_attr_name
            require_valid(not reference or self.frame.calls, f"{self.label} refers to a function, and is in none")
            if not reference:
                resolved[attribute.name] = attribute
            elif reference in self.frame.attributes:
                resolved[attribute.name] = renamed = onnx.AttributeProto()
                renamed.CopyFrom(self.frame.attributes[reference])
                renamed.name = attribute.name
        return resolved

    @property
    def recorded_line(self) -> SourceLocation | None:
        """The line of the model's code that made the node, if torch's exporter has recorded it."""
        for entry in self.proto.metadata_props:
            if entry.key == "pkg.torch.onnx.stack_trace":
                for file, line in reversed(re.findall(r'File "([^"\n]+)", line ([0-9]{1,9})', entry.value)):
                    if not re.search(r"[/\\]torch[/\\]", file):  # The innermost lines are in torch's own layers.
                        return SourceLocation(file, int(line))
        return None

    @property
    def place(self) -> str:
        """The node as the list of problems names it."""
        return f"{self.label} ({self.recorded_line})" if self.recorded_line else self.label
