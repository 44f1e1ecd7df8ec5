"""What `graphsdk view` draws for --layer, --around and --collectives."""

import functools
from pathlib import Path
from typing import NamedTuple

import onnx

from graphsdk.errors import ConfigError, FileError, GraphSDKError
from graphsdk.formats.excerpts.collectives import draw_collectives
from graphsdk.formats.excerpts.from_graph import outline_of_graph
from graphsdk.formats.excerpts.from_model import outline_of_dump, outline_of_model
from graphsdk.formats.excerpts.nodes import draw_nodes, needs_box
from graphsdk.formats.excerpts.outline import NodeKind, Outline, OutlineNode
from graphsdk.formats.excerpts.surroundings import find_node, nodes_around
from graphsdk.formats.kinds import is_onnx_file, refuse_torch_file
from graphsdk.formats.onnx import import_onnx
from graphsdk.formats.onnx.importing.files import read_onnx
from graphsdk.formats.pbtxt import model_text, reader
from graphsdk.formats.pbtxt.ge.files import DumpFile, is_dump, read_without_weights
from graphsdk.ir import Graph
from graphsdk.support.garbage import collector_paused
from graphsdk.transforms.excerpts.layers import GraphLayers

# The time that netron's layout takes grows faster than the number of boxes.
MAX_BOXES = 200
_BIG_GRAPH_NODES = 1000


class Picture(NamedTuple):
    model: onnx.ModelProto
    note: str  # a line that tells the user what it shows


def choose_picture(path: str, *, layer: int | None, around: str | None, steps: int, only_collectives: bool) -> Picture:
    """Return the whole file, or the part of it that the flags ask for."""
    refuse_torch_file(path)
    file = _ViewedFile(path)
    with collector_paused():
        if layer is not None:
            return _layer(file, layer, only_collectives=only_collectives)
        if only_collectives:
            return _collectives(file.outline(), around)
        if around is not None:
            return _surroundings(file.outline(), around, steps)
        return _whole(file.whole_model)


class _ViewedFile:
    """A graph file, an ONNX model or a dump by GE. Text is read only once, because it may come through a pipe."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.is_onnx = is_onnx_file(path)

    @functools.cached_property
    def whole_model(self) -> onnx.ModelProto:
        return read_onnx(self.path) if self.is_onnx else model_text.read_model(self.path)

    @functools.cached_property
    def _model(self) -> onnx.ModelProto:
        """The model, without the text of a dump's weights, which can take gigabytes."""
        if self.is_onnx or not is_dump(self.path):
            return self.whole_model
        return model_text.parse_model(read_without_weights(Path(self.path)), self.path, "Copy the file again")

    def outline(self) -> Outline:
        if reader.is_from_ge(self._model):
            return outline_of_dump(self._model, DumpFile.at(self.path))
        return outline_of_model(self._model)

    def graph(self) -> Graph:
        """Return the graph, whose operators and types tell where its layers are."""
        others = "--around and --collectives work on it"
        if not self.is_onnx and (is_dump(self.path) or reader.is_from_ge(self._model)):
            raise ConfigError(f"--layer cannot find layers in {self.path}, which is a dump by GE; {others}")
        model = self._model  # If the file cannot even be read, no other flag helps.
        try:
            return import_onnx(self.path) if self.is_onnx else reader.to_graph(model, self.path)
        except GraphSDKError as error:
            raise FileError(f"--layer needs a file that graphsdk can load, though {others}: {error}") from None


def _whole(model: onnx.ModelProto) -> Picture:
    count = _node_count(model.graph)
    if count <= _BIG_GRAPH_NODES:
        return Picture(model, "")
    flags = "--around NODE" if reader.is_from_ge(model) else "--layer N, --around NODE"
    return Picture(model, f"netron may take minutes for these {count} nodes; {flags} or --collectives shows a part")


def _node_count(graph: onnx.GraphProto) -> int:
    inner = (attribute.g for node in graph.node for attribute in node.attribute if attribute.HasField("g"))
    return len(graph.node) + sum(map(_node_count, inner))


def _layer(file: _ViewedFile, number: int, *, only_collectives: bool) -> Picture:
    graph = file.graph()
    layers = GraphLayers(graph)
    if not layers.count:
        raise ConfigError("--layer finds no layers, as the graph has no product with a weight; try --around NODE")
    stage = "; a stage of a pipeline numbers its own layers from 0" if layers.is_stage else ""
    valid = f"layers 0 to {layers.count - 1}" if layers.count > 1 else "only layer 0"
    if number not in range(layers.count):
        raise ConfigError(f"there is no layer {number}: the graph has {valid}{stage}")

    outline = outline_of_graph(graph)
    names = {node.name for node in layers.nodes_of(number)}
    nodes = [node for node in outline.nodes if node.name in names and needs_box(node)]
    title = f"layer {number}"
    if layers.has_microbatches:
        title += " for the first micro-batch"
    if file.is_onnx:
        title += " as graphsdk imports it"
    if not only_collectives:
        note = f"showing {title}, with {len(nodes)} nodes; the graph has {valid}{stage}"
        return Picture(draw_nodes(outline, nodes, title, with_names=False), note)
    calls = [node for node in nodes if node.kind is NodeKind.COLLECTIVE]
    if not calls:
        raise ConfigError(f"--collectives finds none in layer {number}; leave it out")
    note = f"showing the collectives of {title}: {len(calls)} of {len(outline.queues)}{stage}"
    return Picture(draw_collectives(outline, calls, title), note)


def _surroundings(outline: Outline, name: str, steps: int) -> Picture:
    centre = find_node(outline, name)
    near = nodes_around(outline, centre, steps)
    shown = set(near[:MAX_BOXES])
    count = f"the nearest {MAX_BOXES} of {len(near)}" if len(near) > MAX_BOXES else len(near)
    nodes = [node for node in outline.nodes if node in shown]
    model = draw_nodes(outline, nodes, f"around {centre.name}", with_names=True)
    return Picture(model, f"showing the nodes within --steps {steps} of {centre.name!r}: {count}")


def _collectives(outline: Outline, around: str | None) -> Picture:
    calls = list(outline.queues)
    if not calls:
        raise ConfigError("--collectives finds none in the graph; view a rank's file, as `graphsdk shard` writes it")
    middle = 0 if around is None else _calls_before(outline, find_node(outline, around))
    start = max(0, min(middle - MAX_BOXES // 2, len(calls) - MAX_BOXES))
    shown = calls[start : start + MAX_BOXES]
    note = f"showing all collectives: {len(calls)}"
    if len(shown) < len(calls):
        note = f"showing collectives {start + 1} to {start + len(shown)} of {len(calls)}; add --around NODE for others"
    return Picture(draw_collectives(outline, shown, "collectives"), note)


def _calls_before(outline: Outline, node: OutlineNode) -> int:
    if node in outline.queues:
        return list(outline.queues).index(node)
    return sum(earlier in outline.queues for earlier in outline.nodes[: outline.nodes.index(node)])
