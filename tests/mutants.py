"""Planting one fault in a sharded graph, from which every trace of the plan has been removed."""

import collections
import contextlib
import itertools
import re
from typing import NamedTuple

import numpy as np
import torch_models
from random_graphs import RandomGraph
from support import WORLD

import graphsdk as gs
from graphsdk import ops
from graphsdk.builder import Replay, remove_dead_nodes, value_of
from graphsdk.errors import SourceLocation
from graphsdk.ir import Graph, Node

MESH = {"dp": 2, "tp": 2}
ROUNDING = 1e-4  # A smaller relative error does not count as a change.


def rebuilt(graph, describe):
    """A copy in which each node has only the name, attributes and line that `describe(number, node)` gives it."""
    values, nodes = {}, {}
    for number, node in enumerate(graph.nodes):
        name, attrs, source = describe(number, node)
        inputs = tuple(value and values[value] for value in node.inputs)
        controls = tuple(nodes[control] for control in node.controls)
        nodes[node] = Node(node.op, name, inputs, attrs, controls=controls, source=source, original=node)
        values.update(zip(node.outputs, nodes[node].outputs, strict=True))
    outputs = [values[value] for value in graph.outputs]
    return Graph(graph.name, list(nodes.values()), outputs, graph.output_names, graph.groups)


def with_a_line_for_each_node(graph):
    """A model's layers share their lines, which would make a report's line right too easily."""
    return rebuilt(graph, lambda number, node: (node.name, node.attrs, SourceLocation("model.py", number + 1)))


def stripped(graph):
    """The graph with no placement, no provenance, no `replicated=`, and names that tell nothing."""

    def describe(number, node):
        attrs = {**node.attrs, "replicated": False, "replicated_in": None} if "replicated" in node.attrs else node.attrs
        return node.name if node.is_input or node.is_variable else f"{node.op.name}_{number}", attrs, node.source

    return rebuilt(graph, describe)


class Subject(NamedTuple):
    name: str
    reference: Graph
    feeds: dict
    expected: list
    graphs: list


def subjects_of(name, graph, feeds, ways):
    reference = with_a_line_for_each_node(graph)
    (expected,) = gs.simulate(reference, feeds)
    for way in ways:
        with contextlib.suppress(gs.GraphError):  # A hint may not fit this graph.
            yield Subject(
                f"{name} {way}", reference, feeds, expected, list(map(stripped, gs.shard(reference, **way).graphs))
            )


def random_subjects(seed):
    random = RandomGraph(seed, with_gradients=seed % 4 == 0)
    ways = [
        {"nproc": 2},
        {"mesh": MESH, "hints": {"x": {"dp": 0}}},
        {"nproc": 3},
        {"nproc": 2, "hints": {"x": 2}},
        {"nproc": 2, "hints": {"x": 0}},
    ]
    return subjects_of(f"seed {seed}", random.graph, random.feeds, [ways[seed % len(ways)]])


def model_subjects(name, ways=("tp",)):
    architecture = torch_models.ARCHITECTURES[name]
    inputs = torch_models.inputs_for(architecture, 4, 6)
    graph = gs.from_torch(torch_models.tiny_model(architecture), (), inputs | torch_models.settings_for(architecture))
    on_mesh = {"mesh": MESH, "hints": {name: {"dp": 0} for name in inputs}}
    by_name = {"tp": {"nproc": 2}, "uneven": {"nproc": 4}, "mesh": on_mesh}
    return subjects_of(name, graph, {name: own.numpy() for name, own in inputs.items()}, [by_name[way] for way in ways])


class Unfit(Exception):
    """The fault cannot be planted at this collective."""


def edited(graph, changes):
    """The graph with `changes[node](replay, node)` in place of some nodes. Each gives the first output."""
    replay = Replay(graph)
    for node in graph.nodes:
        if node in changes:
            with replay.at(node):
                result = changes[node](replay, node)
            replay.values[node.outputs[0]] = value_of(result)
        else:
            replay.copy(node)
    return remove_dead_nodes(replay.finish())


def passed_on(replay, node):
    return replay.tensor_for(node.inputs[0])


def copied(replay, node, **attrs):
    return replay.tensor(replay.copy(node, attrs={**node.attrs, **attrs}).outputs[0])


def followed_by(collective):
    """A change that keeps a node, and applies a collective like this all-reduce to its result."""

    def change(replay, node):
        result = copied(replay, node)
        with replay.at(collective):
            return ops.HcomAllReduce(result, collective.attrs["reduction"], collective.attrs["group"])

    return change


def data_readers(graph, node):
    readers = [own for value in node.outputs for own in graph.users[value]]
    return list(dict.fromkeys(own for own in readers if own and not own.traits.reads_only_shape))


def joining_node(graph, gather):
    """The concatenation with which `shard` puts equal blocks in their place."""
    for split in data_readers(graph, gather):
        for join in data_readers(graph, split) if split.op is ops.Split else ():
            if join.op is ops.ConcatV2 and join.input_list("x") == split.outputs:
                return join
    raise Unfit


def drop(graph, node):
    return {node: passed_on}


def drop_with_its_join(graph, node):
    return {node: passed_on, joining_node(graph, node): lambda replay, _: passed_on(replay, node)}


def double(graph, node):
    return {node: followed_by(node)}


def move_down(graph, node):
    """Past the next node that does more than pass the value on."""
    reader = node
    while reader is node or reader.traits.copies_input:
        readers = data_readers(graph, reader)
        if not readers:
            raise Unfit
        reader = readers[0]
    return {node: passed_on, reader: followed_by(node)}


def move_up(graph, node):
    sources = [value for value in node.inputs[0].node.operands if value.node.inputs and value.index == 0]
    floats = [value.node for value in sources if value.type.dtype is node.type.dtype]
    if not floats:
        raise Unfit
    return {node: passed_on, floats[0]: followed_by(node)}


def reshape_in_place_of_join(graph, node):
    join = joining_node(graph, node)
    return {join: lambda replay, _: ops.Reshape(replay.tensor_for(node.outputs[0]), replay.sizes(join.type.shape))}


def join_along_another_dimension(graph, node):
    join = joining_node(graph, node)
    others = [dim for dim in range(1, len(join.type.shape)) if dim != join.static_ints("concat_dim")[0]]
    if not others:
        raise Unfit

    def change(replay, _):
        joined = ops.ConcatV2([replay.tensor_for(value) for value in join.input_list("x")], others[-1])
        return ops.Reshape(joined, replay.sizes(join.type.shape))

    return {join: change}


def with_group(choose):
    def plant(graph, node):
        if len(graph.groups) < 2:
            raise Unfit
        return {node: lambda replay, _: copied(replay, node, group=choose(node.attrs["group"]))}

    return plant


def other_axis(group):
    return "dp" if group == "tp" else "tp"


FAULTS = {  # by kind and operator
    ("drop", ops.HcomAllReduce): [drop],
    ("drop", ops.HcomAllGather): [drop, drop_with_its_join],
    ("double", ops.HcomAllReduce): [double],
    ("move", ops.HcomAllReduce): [move_down, move_up],
    ("dimension", ops.HcomAllGather): [reshape_in_place_of_join, join_along_another_dimension],
    ("group", ops.HcomAllReduce): [with_group(other_axis), with_group(lambda _: WORLD)],
    ("group", ops.HcomAllGather): [with_group(other_axis)],
}
KINDS = list(dict.fromkeys(kind for kind, _ in FAULTS))


class Mutant(NamedTuple):
    name: str
    kind: str
    graphs: list
    lines: set  # of the nodes that were changed


def mutants_of(subject, rng, count):
    """Up to `count` mutants that can be built and whose collectives still match, drawn from all that there are."""
    collectives = [[node for node in graph.nodes if node.traits.collective] for graph in subject.graphs]
    sites = [
        (kind, plant, nodes)
        for nodes in zip(*collectives, strict=True)
        for (kind, op), plants in FAULTS.items()
        for plant in plants
        if op is nodes[0].op
    ]
    mutants = (planted(subject, *sites[index]) for index in rng.permutation(len(sites)))
    return itertools.islice(filter(None, mutants), count)


def planted(subject, kind, plant, nodes):
    try:
        changes = [plant(graph, node) for graph, node in zip(subject.graphs, nodes, strict=True)]
        graphs = [edited(graph, own) for graph, own in zip(subject.graphs, changes, strict=True)]
    except (Unfit, gs.GraphError):
        return None
    lines = {node.source for node in (nodes[0], *changes[0])}
    return Mutant(f"{subject.name}: {plant.__name__} {nodes[0].name}", kind, graphs, lines)


def error_of(subject, graphs):
    """The largest error of any output relative to its size, whole or concatenated. It is None if the ranks fail."""
    try:
        results = gs.simulate(graphs, subject.feeds)
    except gs.GraphSDKError:
        return None
    return max(output_error(want, parts) for want, *parts in zip(subject.expected, *results, strict=True))


def output_error(want, parts):
    distinct = list({part.tobytes(): part for part in parts}.values())
    errors = [np.inf]
    wholes = [parts]
    for dim in range(want.ndim):
        with contextlib.suppress(ValueError):
            wholes += [[np.concatenate(own, dim)] for own in (parts, distinct)]
    if len(parts) == len(MESH) ** 2 and len(distinct) == len(parts):
        for first, second in itertools.permutations(range(want.ndim), 2):
            with contextlib.suppress(ValueError):
                wholes.append([np.concatenate([np.concatenate(parts[i : i + 2], second) for i in (0, 2)], first)])
    for arrays in wholes:
        if all(array.shape == want.shape for array in arrays):
            error = max(np.linalg.norm(np.float64(array) - want) for array in arrays)
            errors.append(np.nan_to_num(error / (np.linalg.norm(np.float64(want)) + 1e-6), nan=np.inf))
    return min(errors)


def names_the_line(report, mutant):
    """Whether the node that a report blames, or the one that its remedy is about, has the line of the planted fault."""
    nodes = {node.name: node for graph in reversed(mutant.graphs) for node in graph.nodes}
    in_remedy = [word for word in re.findall(r"[\w/]+", report.remedy or "") if word in nodes]
    lines = {nodes[name].source for name in [report.node, *in_remedy[:1]] if name in nodes}
    return any(f"({line})" in str(report) for line in lines & mutant.lines)


def all_reduced(group, reduction):
    return lambda replay, node: ops.HcomAllReduce(copied(replay, node), reduction, group)


def changes_for(remedy, blamed, nodes):
    """Do as a remedy says, word for word. `nodes` has this graph's node for each name. None if it needs a person."""
    if found := re.fullmatch(r"all-reduce (\S+) over '(\w+)'(?: with the reduction '(\w+)')?", remedy):
        return {nodes[found[1]]: all_reduced(found[2], found[3] or "sum")}
    if found := re.fullmatch(r"move (\S+) (?:up|down), so that it reduces (\S+)", remedy):
        return {nodes[found[1]]: passed_on, nodes[found[2]]: followed_by(nodes[found[1]])}
    if remedy == "remove the second all-reduce":
        return {nodes[blamed]: passed_on}
    if found := re.match(r"remove (Hcom\w+)", remedy):
        return {nodes[found[1]]: passed_on}
    if found := re.fullmatch(r"give (\S+) the (group|reduction) '(\w+)'", remedy):
        return {nodes[found[1]]: lambda replay, node: copied(replay, node, **{found[2]: found[3]})}
    return None


def with_advice_followed(report, graphs):
    """The graphs after the change that a remedy asks for, or None. Its names are those of the first rank."""
    mended = []
    for graph in graphs:
        nodes = {node.name: own_term(graph, graph.nodes[pair]) for node, pair in paired_nodes(graphs[0], graph)}
        changes = changes_for(report.remedy or "", report.node, nodes)
        if changes is None:
            return None
        mended.append(edited(graph, changes))
    return mended


def own_term(graph, node):
    """A rank that repeats another rank's heads brings zeros in place of its product."""
    return next(
        (
            reader
            for reader in data_readers(graph, node)
            if reader.op is ops.ZerosLike and reader.source == node.source and node.traits.matmul
        ),
        node,
    )


def paired_nodes(first, graph):
    """Each node of the first rank, with the position in another graph of the last one with its line and operator."""
    positions = {}
    for position, node in enumerate(graph.nodes):
        positions.setdefault((node.op, node.source), []).append(position)
    for node in reversed(first.nodes):
        if positions.get((node.op, node.source)):
            yield node, positions[node.op, node.source].pop()


class Tally:
    """How `check` and `compare` fare on the mutants whose numbers really change, by kind of fault."""

    def __init__(self):
        self.counts = collections.defaultdict(collections.Counter)
        self.unmutated = 0
        self.false_alarms, self.harmful_advice = [], []

    def add(self, subject, rng, count, compared=None):
        """Try `count` mutants of a subject. Only the first `compared` of them go to `compare`, which takes longer."""
        self.unmutated += 1
        self.false_alarms += [f"{subject.name}: {finding}" for finding in gs.check(subject.graphs)]
        errors = ((mutant, error_of(subject, mutant.graphs)) for mutant in mutants_of(subject, rng, count))
        changed = [(mutant, error) for mutant, error in errors if error is not None and error > ROUNDING]
        for mutant, _ in changed:
            self.counts[mutant.kind].update(mutants=1, flagged=bool(gs.check(mutant.graphs)))
        for mutant, error in changed[:compared]:
            self._compare(subject, mutant, error)

    def _compare(self, subject, mutant, error):
        report = gs.compare(subject.reference, mutant.graphs, subject.feeds)
        counts = self.counts[mutant.kind]
        counts.update(compared=1, right_line=names_the_line(report, mutant), nearest="nearest to" in str(report))
        mended = with_advice_followed(report, mutant.graphs)
        if mended is not None:
            error_after = error_of(subject, mended)
            counts.update(followed=1, mended=error_after is not None and error_after <= ROUNDING)
            if error_after is None or error_after > error * (1 + ROUNDING):
                self.harmful_advice.append(f"{mutant.name}: {report}")

    def total(self, name):
        return sum(counts[name] for counts in self.counts.values())
