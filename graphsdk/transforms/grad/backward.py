"""`grad`: the walk back through a builder's nodes."""

import contextlib
import functools
from collections.abc import Collection, Iterable, Sequence

from graphsdk import ops
from graphsdk.analysis.communication import RECEIVE, SEND, branches, communicates
from graphsdk.builder import GraphBuilder, Replay, scopes
from graphsdk.builder.call import Call
from graphsdk.errors import GraphError, RuleError, caller, require
from graphsdk.ir import Node, Value, dims, dtypes
from graphsdk.ir.graph import Graph
from graphsdk.ir.marks import BACKWARD_MARK, SHARED_GRADIENT_MARK
from graphsdk.ir.node import WORLD_GROUP
from graphsdk.ops.backward import HcomCheckLoss
from graphsdk.ops.define import explaining_misuse
from graphsdk.ops.elementwise import as_dtype, widened
from graphsdk.ops.shape import shape_of
from graphsdk.transforms.decompose import DECOMPOSITIONS, spelled_out
from graphsdk.transforms.grad.mesh import NONE, Axes, Mesh, Sharing, collective_groups
from graphsdk.transforms.grad.rules import (
    FLAT,
    REFUSED,
    RULES,
    Gradients,
    Tensor,
    filled_like,
    or_zeros,
    rule,
    sum_all,
    total,
)
from graphsdk.transforms.grad.ties import Ties
from graphsdk.transforms.optimize.basic import remove_dead_nodes

Groups = str | Sequence[str]
_ALONE = Sharing(Mesh((), {}), (), None, NONE)


@explaining_misuse
def grad(y: Tensor, xs: Sequence[Tensor], *, sum_over: Groups = ()) -> list[Tensor]:
    """The gradient of the sum of y's elements for each of xs, as new nodes in the same builder.

    With collectives, y is one value that the ranks share; `sum_over` names groups whose ranks each have a y of
    their own, for the gradient of the sum of those. A pipeline stage that has no loss passes its HcomSend as y.
    """
    return Differentiation(y, xs, sum_over).gradients()


class Differentiation:
    def __init__(self, y: Tensor, xs: Sequence[Tensor], sum_over: Groups) -> None:
        require(isinstance(y, Tensor), f"y must be a tensor; got {y!r:.60}")
        require(isinstance(xs, list | tuple), f"xs must be a list of tensors, such as [x]; got {xs!r:.60}")
        self.builder, self.xs, self._end = y._builder, list(xs), y._node
        self.y = None if y._builder._own(y)._node.op.name == SEND else y
        for tensor in map(self.builder._own, [*xs] if self.y is None else [y, *xs]):
            require(
                tensor.data_type in dtypes.FLOATS,
                f"{tensor._node.label} gives {tensor.data_type}, which has no gradient; only floats have",
            )
        # Every exchange of floats takes part, so that both its sides agree without knowing each other's graphs.
        self.exchanges = [node for node in self.builder._nodes if _is_exchange(node)]
        self.nodes = _needed_for(self.builder._nodes, [y._node, *self.exchanges, *(x._node for x in xs)])
        summed_groups = self.builder._known_groups(sum_over)
        in_collectives = [group for node in self.nodes for group in collective_groups(node)]
        declared = [group for x in xs for group in x._node.attrs.get("replicated_in") or ()]
        used = [*in_collectives, *summed_groups, *declared]
        if not used and any(x._node.attrs.get("replicated") for x in xs):
            used = [WORLD_GROUP]
        whole_mesh = Mesh(used, self.builder._groups)
        self.summed = whole_mesh.of(summed_groups)
        # In a pipeline, an axis that this stage has no collective on may lead to another stage. See ties.py.
        self.tied = whole_mesh.axes - whole_mesh.of(in_collectives) if self.exchanges else NONE
        self.mesh = whole_mesh.without(self.tied)
        self.sharing = Sharing(self.mesh, self.nodes, None if self.y is None else self.y._value, self.summed)
        declared_sharing = Sharing(whole_mesh, self.nodes if self.tied else (), None, NONE)
        self._tied_axes = {x._value: declared_sharing.of_value.get(x._value, NONE) & self.tied for x in xs}

    def shared_axes(self, x: Tensor) -> Axes:
        """The axes along which the ranks get the same gradient for one of xs."""
        return self.sharing.of_value.get(x._value, NONE) | self._tied_axes[x._value]

    def gradients(self, scale: Tensor | None = None) -> list[Tensor]:
        """Those of `scale` times y."""
        builder, start, source = self.builder, len(self.builder._nodes), self.builder._source
        builder._source = source or caller()
        try:
            with scopes.entered(scopes.Scope(scopes.current.get().annotations)):
                results = self._backward_pass(scale)
        except BaseException:
            del builder._nodes[start:]
            raise
        finally:
            builder._source = source
        added = builder._nodes[start:]
        builder._nodes[start:] = _needed_for(added, [*(dx._node for dx in results), *(n for n in added if n.effect)])
        if self.mesh.axes or self.exchanges:
            self._tell_the_checker()
        return results

    def _backward_pass(self, scale: Tensor | None) -> list[Tensor]:
        walk, y = _Walk(self.builder, self.sharing), self.y
        with _marked(self._end):
            ties = Ties(self.builder, self.tied, y, self.summed)
            if y is not None:
                for group in self.mesh.groups(self.sharing.assumed) if self.sharing.assumed else ():
                    HcomCheckLoss(sum_all(widened(y)), group)
                seed = filled_like(y, 1) if scale is None else as_dtype(filled_like(y, 1) * scale, y.data_type)
                walk.add(y._value, self.mesh.axes - self.summed, ties.share_of(seed))
        dxs = walk.run(self.nodes, self.xs)
        with _marked(self._end):
            return ties.join(self.xs, dxs, [self._tied_axes[x._value] for x in self.xs])

    def _tell_the_checker(self) -> None:
        """Only the checker sees all ranks, and so whether more of them hold a variable than share its gradient."""
        for x in self.xs:
            if x._node.op.name == "Variable":
                x._node.annotations = {**x._node.annotations, SHARED_GRADIENT_MARK: tuple(sorted(self.shared_axes(x)))}

    def has_gradient(self, x: Tensor) -> bool:
        """Whether any gradient can arrive at one of xs. Where none can, torch would give None."""
        return x._value in self._reached or bool(self._tied_axes[x._value])

    @functools.cached_property
    def _reached(self) -> set[Value]:
        return _reached_by_gradients(self.nodes, [] if self.y is None else [self.y._value])


def _reached_by_gradients(nodes: Sequence[Node], ys: Iterable[Value]) -> set[Value]:
    reached = set(ys)
    for node in reversed(nodes):
        outputs = [value for value in node.outputs if value in reached]
        # The gradient through Round is zero, but it is a gradient.
        is_blocked = node.op.name in FLAT and node.op.name != "Round"
        if is_blocked or not (outputs or node.op.name == SEND):
            continue
        operands = [] if node.subgraphs else node.operands
        for branch in node.subgraphs.values():
            inner = _reached_by_gradients(branch.nodes, [branch.outputs[value.index] for value in outputs])
            passed = zip(node.operands[1:], branch.inputs, strict=False)
            operands += [value for value, data in passed if data.outputs[0] in inner]
        reached.update(value for value in operands if value.type.dtype in dtypes.FLOATS)
    return reached


def _is_exchange(node: Node) -> bool:
    return node.op.name in (SEND, RECEIVE) and (node.operands or node.outputs)[0].type.dtype in dtypes.FLOATS


def _needed_for(nodes: Sequence[Node], roots: Iterable[Node]) -> list[Node]:
    live = set(roots)
    for node in reversed(nodes):
        if node in live:
            live.update(value.node for value in node.operands)
    return [node for node in nodes if node in live]


def _marked(node: Node) -> contextlib.AbstractContextManager[None]:
    return scopes.marked({BACKWARD_MARK: node.name})


class _Walk:
    def __init__(self, builder: GraphBuilder, sharing: Sharing = _ALONE) -> None:
        self.builder, self.sharing = builder, sharing
        self.parts: dict[Value, dict[Axes, Tensor]] = {}  # by the axes along which a part is whole

    def add(self, value: Value, axes: Axes, part: Tensor) -> None:
        parts = self.parts.setdefault(value, {})
        part = as_dtype(part, value.type.dtype)
        parts[axes] = parts[axes] + part if axes in parts else part

    def whole(self, value: Value) -> Tensor | None:
        """The value's gradient, once all its users have added their parts."""
        axes, mesh = self.sharing.of_value.get(value, NONE), self.sharing.mesh
        terms = [x if own == axes else mesh.sum(x, axes - own) for own, x in self.parts.get(value, {}).items()]
        if (gradient := total(*terms)) is not None:
            self.parts[value] = {axes: gradient}
        return gradient

    def run(self, nodes: Sequence[Node], xs: Sequence[Tensor]) -> list[Tensor]:
        active = _depending_on({x._value for x in xs}, nodes)
        self._refuse_rounded(nodes, active)
        outer_source = self.builder._source
        for node in reversed(nodes):
            is_reached = any(value in self.parts for value in node.outputs)
            if _is_exchange(node) or (is_reached and node.op.name not in FLAT and not active.isdisjoint(node.operands)):
                self.builder._source = node.source
                with _marked(node):
                    self._step(node, active)
        self.builder._source = outer_source
        return [self._result(x) for x in xs]

    def _refuse_rounded(self, nodes: Sequence[Node], active: set[Value]) -> None:
        """Through a quantized value the gradient would be zero, which nobody means."""
        reached = {value.node for value in self.parts} | set(filter(_is_exchange, nodes))
        for node in reversed(nodes):
            if node in reached and node.op.name not in FLAT:
                reached.update(value.node for value in node.operands)
                if (remedy := _why_not(node)) and not active.isdisjoint(node.operands):
                    raise _no_gradient(node, remedy)

    def _step(self, node: Node, active: set[Value]) -> None:
        axes = self.sharing.of_node.get(node, NONE)
        dys = [self.whole(value) for value in node.outputs]
        if node.op.name == RECEIVE and axes and dys[0] is not None:  # The senders take what comes back for parts.
            dys = [self.sharing.mesh.share(dys[0], axes)]
        try:
            call = Call(self.builder, node)
            dxs = RULES[node.op.name](call, *dys) if node.op.name in RULES else None
            dxs = _by_decomposition(call, dys) if dxs is None else dxs
        except RuleError as error:
            raise _no_gradient(node, str(error)) from None
        for value, dx in zip(node.inputs, dxs, strict=False):
            if value in active and value is not None and dx is not None:
                self.add(value, axes, dx)

    def _result(self, x: Tensor) -> Tensor:
        with _marked(x._node):
            if (dx := self.whole(x._value)) is None:
                return filled_like(x, 0)
            is_vaguer = dx.shape != x.shape and x.shape is not None and dims.UNKNOWN not in x.shape
            return ops.Reshape(dx, shape_of(x)) if is_vaguer else dx


def _depending_on(sources: Collection[Value], nodes: Sequence[Node]) -> set[Value]:
    active = set(sources)
    for node in nodes:
        if node.op.name == RECEIVE or (node.op.name not in FLAT and not active.isdisjoint(node.operands)):
            active.update(value for value in node.outputs if value.type.dtype in dtypes.FLOATS)
    return active


def _why_not(node: Node) -> str | None:
    is_quantized = ("num_heads" in node.attrs and node.type.dtype is dtypes.INT8) or (
        node.op.name == "MatmulAllReduce" and node.operands[0].type.dtype is dtypes.INT8
    )
    if node.op.name in REFUSED or is_quantized:
        return REFUSED.get(node.op.name, REFUSED["DynamicQuant"])
    return None if node.op.name in RULES or node.op.name in DECOMPOSITIONS or not node.inputs else "it has no rule"


def _no_gradient(node: Node, why: str) -> GraphError:
    problem = f"{node.op.name} has no gradient here: {why}. To treat it as a constant, use ops.StopGradient"
    return GraphError(f"grad ({caller()}): {node.explain(problem)}")


def _through(
    builder: GraphBuilder, start: int, seeds: Iterable[tuple[Tensor, Tensor | None]], xs: Sequence[Tensor]
) -> list[Tensor]:
    """The gradients of xs through the builder's nodes from `start` on, given pairs of an output and its gradient."""
    nodes, walk = builder._nodes[start:], _Walk(builder)
    for y, dy in seeds:
        if dy is not None:
            walk.add(y._value, NONE, dy)
    return walk.run(nodes, xs)


def _by_decomposition(call: Call, dys: Gradients) -> Gradients:
    # One tensor can be at several ports, each with a gradient of its own.
    floats = {at: ops.Identity(x) for at, x in enumerate(call.inputs) if x is not None and x.data_type in dtypes.FLOATS}
    call.inputs = [floats.get(at, x) for at, x in enumerate(call.inputs)]
    start = len(call.builder._nodes)
    seeds = zip(spelled_out(call), dys, strict=False)
    found = dict(zip(floats, _through(call.builder, start, seeds, list(floats.values())), strict=True))
    return [found.get(at) for at in range(len(call.inputs))]


@rule("If")
def _if(call: Call, *dys: Tensor | None) -> Gradients:
    """Another If, whose branches compute their forward values again."""
    require(not communicates(call.node), "its branches communicate; move the collectives out of them")
    cond, *inputs = call.inputs
    seeds = {at: dy for at, dy in enumerate(or_zeros(call, dys)) if dy.data_type in dtypes.FLOATS}
    wanted = [at for at, x in enumerate(inputs) if x.data_type in dtypes.FLOATS]

    def backward(branch: Graph) -> Graph:
        replay = Replay(branch)
        for node in branch.nodes:
            replay.copy(node)
        builder, given = replay.builder, [replay.tensor(replay.values[node.outputs[0]]) for node in branch.inputs]
        for index, x in list(enumerate([*inputs, *seeds.values()]))[len(given) :]:
            name = builder._fresh_name("Data")
            given.append(builder.create_input(index, name=name, data_type=x.data_type, shape=_loose(x.shape)))
        outputs = [replay.tensor(replay.values[branch.outputs[at]]) for at in seeds]
        pairs = zip(outputs, given[len(inputs) :], strict=True)
        dxs = _through(builder, 0, pairs, [given[at] for at in wanted])
        return remove_dead_nodes(builder._graph({at: (dx._value, None) for at, dx in enumerate(dxs)}))

    # Not through ops.If, which would give the dropout masks new streams.
    backward_branches = {name: backward(branch) for name, branch in branches(call.node).items()}
    dxs = call.again(cond, *inputs, *seeds.values(), **backward_branches)
    found = dict(zip(wanted, dxs, strict=True))
    return [None, *(found.get(at) for at in range(len(inputs)))]


def _loose(shape: dims.Shape | None) -> dims.Shape | None:
    """An input cannot be declared with an expression for a size."""
    return shape and tuple(dim if isinstance(dim, int) or dim.isidentifier() else dims.UNKNOWN for dim in shape)
