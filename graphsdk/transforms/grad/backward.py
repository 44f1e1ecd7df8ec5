"""The backward pass: visiting nodes in reverse, and applying each operator's gradient rule or decomposition."""

from collections.abc import Collection, Iterable, Sequence

from graphsdk import ops
from graphsdk.analysis.communication import communicates
from graphsdk.builder import GraphDraft, Replay, TensorHolder, node_of, remove_dead_nodes, value_of, with_provenance
from graphsdk.errors import GraphError, RuleError, caller, require
from graphsdk.ir import Graph, Node, Value, dims, dtypes
from graphsdk.ops.control import branches
from graphsdk.ops.hcom import own_block
from graphsdk.ops.rules.gradients import Call, Gradients, OutputGradients, add_present, or_zeros, unbroadcast
from graphsdk.ops.rules.tensors import as_dtype, filled_like, shape_of
from graphsdk.ops.state import Data
from graphsdk.transforms.decompose import add_decomposition
from graphsdk.transforms.grad.gathers import gather_behind, gathered_x1, one_step_back
from graphsdk.transforms.grad.mesh import NO_AXES, Axes, Mesh
from graphsdk.transforms.grad.sharing import Sharing

InputGradients = Sequence[TensorHolder | None]  # one for each of a node's flat inputs
_ON_ONE_RANK = Sharing(Mesh(used=(), declared={}), nodes=())


class BackwardPass:
    """Adds the gradients of some nodes to the graph that has them."""

    def __init__(self, draft: GraphDraft, sharing: Sharing = _ON_ONE_RANK, exchanges: Collection[Node] = ()) -> None:
        """`exchanges` are the sends and receives to go back through, whether or not a gradient reaches them."""
        self._draft = draft
        self._sharing = sharing
        self._exchanges = exchanges
        # The terms of each value's gradient so far, by the mesh axes along which a term needs no all-reduce.
        self._terms: dict[Value, dict[Axes, TensorHolder]] = {}

    def accumulate(self, value: Value, axes: Axes, term: TensorHolder) -> None:
        """Add a term to a value's gradient. The term is complete along `axes`, and partial along the others."""
        _add_term(self._terms.setdefault(value, {}), axes, as_dtype(term, value.type.dtype))

    def run(self, nodes: Sequence[Node], xs: Sequence[TensorHolder]) -> list[TensorHolder]:
        """Take the gradients that have been accumulated back through these nodes, and return those of xs."""
        wanted = set(map(value_of, xs))
        active = _depending_on(wanted, nodes)
        self._refuse_nodes_without_gradient(nodes, active)
        for node in reversed(nodes):
            is_reached = any(value in self._terms for value in node.outputs)
            leads_to_xs = node.traits.passes_gradient and not active.isdisjoint(node.operands)
            if node in self._exchanges or (is_reached and leads_to_xs):
                with self._draft.located_at(node.source), with_provenance(gradient_of=node.name):
                    if node.types and wanted.isdisjoint(node.outputs):
                        self._scatter_partial_terms(node.outputs[0])
                    if node.gathers_x1:
                        self._step_through_gathering_product(node, active)
                    elif node in self._exchanges or any(value in self._terms for value in node.outputs):
                        self._step(node, active)
        return [self._result(x) for x in xs]

    def _gradient(self, value: Value) -> TensorHolder | None:
        """Return a value's whole gradient, once all its users have added their terms."""
        shared = self._sharing.of_value.get(value, NO_AXES)
        terms = [
            term if axes == shared else self._sharing.mesh.sum(term, shared - axes)
            for axes, term in self._terms.get(value, {}).items()
        ]
        gradient = add_present(*terms)
        if gradient is not None:
            self._terms[value] = {shared: gradient}
        return gradient

    def _refuse_nodes_without_gradient(self, nodes: Sequence[Node], active: set[Value]) -> None:
        """Look through integers too: through a quantized value the gradient would be zero, which nobody means."""
        reached = {value.node for value in self._terms} | set(self._exchanges)
        for node in reversed(nodes):
            if node in reached and node.traits.passes_gradient:
                reached.update(value.node for value in node.operands)
                if not active.isdisjoint(node.operands) and (reason := _why_no_gradient(node)):
                    raise _no_gradient(node, reason)

    def _scatter_partial_terms(self, value: Value) -> None:
        """If a value was gathered, send on its terms that are partial over that group, without an all-reduce.

        Each rank needs only its own block of their sum, which a reduce-scatter gives with half the traffic.
        """
        mesh, gather = self._sharing.mesh, gather_behind(value)
        if gather is None or not mesh.has_all_of(gather.attrs["group"]) or value not in self._terms:
            return
        group, terms = gather.attrs["group"], self._terms[value]
        group_axes = mesh.within([group])
        for axes in [own for own in terms if own.isdisjoint(group_axes)]:
            term = terms.pop(axes)
            if value.node is gather:
                part = ops.HcomReduceScatter(term, "sum", group, gather.attrs["rank_size"])
                other_axes = self._sharing.of_node[gather]
                self.accumulate(gather.input("x"), other_axes, mesh.sum(part, other_axes - axes))
            else:
                earlier, moved = one_step_back(value, term)
                self.accumulate(earlier, axes, moved)
        if not terms:
            del self._terms[value]

    def _step(self, node: Node, active: set[Value]) -> None:
        axes = self._sharing.of_node.get(node, NO_AXES)
        dys = [self._gradient(value) for value in node.outputs]
        if node.direction == "receive" and axes and dys[0] is not None:
            dys = [self._sharing.mesh.share(dys[0], axes)]  # The senders treat what comes back as partial.
        dxs = _explained_input_gradients(Call(self._draft, node), dys)
        self._accumulate_active(node.inputs, axes, dxs, active)

    def _accumulate_active(
        self, values: Sequence[Value | None], axes: Axes, dxs: InputGradients, active: set[Value]
    ) -> None:
        for value, dx in zip(values, dxs, strict=True):
            if value is not None and value in active and dx is not None:
                self.accumulate(value, axes, dx)

    def _step_through_gathering_product(self, node: Node, active: set[Value]) -> None:
        """Go back through the product and then the gather, so that all uses of the gathered x1 share one collective."""
        product, gathered = node.outputs
        gathered_terms = dict(self._terms.get(gathered, {})) if node.attrs["is_gather_out"] else {}
        if (dy := self._gradient(product)) is not None:
            axes = self._sharing.of_value.get(product, NO_AXES)
            call = Call(self._draft, node)
            call.inputs["x1"] = gathered_x1(call, needs_elements=node.input("x2") in active)
            d_gathered, *dxs = _explained_input_gradients(call, [dy, None])
            self._accumulate_active(node.inputs[1:], axes, dxs, active)
            assert d_gathered is not None
            _add_term(gathered_terms, axes, d_gathered)
        if node.input("x1") in active:
            for axes, term in gathered_terms.items():
                self._accumulate_own_block(node, axes, term)

    def _accumulate_own_block(self, node: Node, axes: Axes, term: TensorHolder) -> None:
        """Take a term of the gradient of a gathered x1 back to this rank's x1."""
        mesh, group, rank_size = self._sharing.mesh, node.attrs["group"], node.attrs["rank_size"]
        shared = self._sharing.of_value.get(node.outputs[1], NO_AXES)
        group_axes = mesh.within([group])
        if axes.isdisjoint(group_axes):
            block = ops.HcomReduceScatter(term, "sum", group, rank_size)
        else:
            block = own_block(mesh.sum(term, group_axes - axes), rank_size, group)
        other_axes = shared - group_axes
        self.accumulate(node.input("x1"), other_axes, mesh.sum(block, other_axes - axes))

    def _result(self, x: TensorHolder) -> TensorHolder:
        with with_provenance(gradient_of=node_of(x).name):
            dx = self._gradient(value_of(x))
            if dx is None:
                return filled_like(x, 0)
            x_is_better_known = dx.shape != x.shape and x.shape is not None and dims.UNKNOWN not in x.shape
            return ops.Reshape(dx, shape_of(x)) if x_is_better_known else dx


def _add_term(terms: dict[Axes, TensorHolder], axes: Axes, term: TensorHolder) -> None:
    terms[axes] = terms[axes] + term if axes in terms else term


def _depending_on(sources: Collection[Value], nodes: Sequence[Node]) -> set[Value]:
    """Return the floats that can carry a gradient back to the sources, or to another rank."""
    active = set(sources)
    for node in nodes:
        if node.direction == "receive" or (node.traits.passes_gradient and not active.isdisjoint(node.operands)):
            active.update(value for value in node.outputs if value.type.dtype in dtypes.FLOATS)
    return active


def _why_no_gradient(node: Node) -> str | None:
    declared = node.traits.no_gradient
    if reason := declared(node) if callable(declared) else declared:
        return reason
    rules = node.op.rules
    return None if rules.gradient or rules.decomposition or node.is_if else "it has no rule"


def _no_gradient(node: Node, reason: str) -> GraphError:
    problem = f"{node.op.name} has no gradient here: {reason}. To treat it as a constant, use ops.StopGradient"
    return GraphError(f"grad ({caller()}): {node.explain(problem)}")


def _explained_input_gradients(call: Call, dys: OutputGradients) -> InputGradients:
    try:
        return _input_gradients(call, dys)
    except RuleError as error:
        raise _no_gradient(call.node, str(error)) from None


def _input_gradients(call: Call, dys: OutputGradients) -> InputGradients:
    node = call.node
    ys = [call.draft.tensor(value) for value in node.outputs]
    if node.is_if:
        return _through_if(call, or_zeros(dys, ys))
    gradients = None
    if rule := node.op.rules.gradient:
        first_dy, first_y = (dys[0], ys[0]) if ys else (None, None)
        gradients = rule(list(call.inputs.values()), node.attrs, dy=first_dy, dys=dys, y=first_y, ys=ys, call=call)
    if gradients is None:
        return _through_decomposition(call, dys)
    for port in gradients:
        node.op.port_number(port)  # It refuses a misspelt port, whose gradient would be lost.
    if node.traits.elementwise and len(node.inputs) > 1:
        gradients = unbroadcast(gradients, call.inputs)
    return _flattened(node, gradients)


def _flattened(node: Node, gradients: Gradients) -> InputGradients:
    flat: list[TensorHolder | None] = [None] * len(node.inputs)
    for port, gradient in gradients.items():
        if gradient is not None and (indexes := node.input_indexes(port)):
            tensors = [gradient] if isinstance(gradient, TensorHolder) else gradient
            for index, tensor in zip(indexes, tensors, strict=True):
                flat[index] = tensor
    return flat


def _gradients_within(
    draft: GraphDraft,
    first_node: int,
    seeds: Iterable[tuple[TensorHolder, TensorHolder | None]],
    xs: Sequence[TensorHolder],
) -> list[TensorHolder]:
    """Return the gradients of xs through the nodes from `first_node` on, given some outputs and their gradients."""
    nodes = draft.nodes[first_node:]
    backward = BackwardPass(draft)
    for y, dy in seeds:
        if dy is not None:
            backward.accumulate(value_of(y), NO_AXES, dy)
    return backward.run(nodes, xs)


def _through_decomposition(call: Call, dys: OutputGradients) -> InputGradients:
    draft = call.draft
    inputs = [value and draft.tensor(value) for value in call.node.inputs]
    # One tensor can be at several ports, and each needs a gradient of its own.
    floats = {
        index: ops.Identity(x) for index, x in enumerate(inputs) if x is not None and x.data_type in dtypes.FLOATS
    }
    first_node = len(draft.nodes)
    outputs = add_decomposition(draft, call.node, [floats.get(index, x) for index, x in enumerate(inputs)])
    dxs = _gradients_within(draft, first_node, zip(outputs, dys, strict=True), list(floats.values()))
    by_index = dict(zip(floats, dxs, strict=True))
    return [by_index.get(index) for index in range(len(inputs))]


def _through_if(call: Call, dys: Sequence[TensorHolder]) -> InputGradients:
    """Add another If, whose branches compute their forward values again and then their gradients."""
    require(not communicates(call.node), "its branches communicate; move the collectives out of them")
    inputs: list[TensorHolder] = call.inputs["input"]
    seeds = {index: dy for index, dy in enumerate(dys) if dy.data_type in dtypes.FLOATS}
    wanted = [index for index, x in enumerate(inputs) if x.data_type in dtypes.FLOATS]
    arguments = [*inputs, *seeds.values()]
    backward_branches = {
        name: _backward_branch(branch, arguments, list(seeds), wanted) for name, branch in branches(call.node).items()
    }
    # This does not go through ops.If, which would give the dropout masks new streams.
    dxs = dict(zip(wanted, call.again(input=arguments, **backward_branches), strict=True))
    return [None, *(dxs.get(index) for index in range(len(inputs)))]


def _backward_branch(
    branch: Graph, arguments: Sequence[TensorHolder], seeded: Sequence[int], wanted: Sequence[int]
) -> Graph:
    """Return the graph from a branch's inputs and the gradients of its `seeded` outputs to its `wanted` gradients."""
    replay = Replay(branch)
    for node in branch.nodes:
        replay.copy(node)
    inputs = [replay.tensor_for(node.outputs[0]) for node in branch.inputs]
    for index in range(len(inputs), len(arguments)):
        attrs = {"index": index, "dtype": arguments[index].data_type, "shape": _declarable(arguments[index].shape)}
        inputs += replay.draft.add(Data, (), attrs)
    outputs = [replay.tensor_for(branch.outputs[index]) for index in seeded]
    seeds = zip(outputs, inputs[len(arguments) - len(seeded) :], strict=True)
    dxs = _gradients_within(replay.draft, 0, seeds, [inputs[index] for index in wanted])
    return remove_dead_nodes(replay.draft.to_graph([value_of(dx) for dx in dxs]))


def _declarable(shape: dims.Shape | None) -> dims.Shape | None:
    """Return the shape with -1 for each expression, which an input cannot be declared with."""
    return shape and tuple(size if isinstance(size, int) or size.isidentifier() else dims.UNKNOWN for size in shape)
