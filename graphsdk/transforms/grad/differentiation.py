"""`grad`: checking what it is asked, finding what the ranks share, and starting the backward pass."""

import functools
from collections.abc import Collection, Iterable, Sequence

from graphsdk.builder import TensorHolder, draft_of, node_of, scopes, value_of, with_provenance
from graphsdk.errors import SourceLocation, caller, require
from graphsdk.ir import Node, Value, dtypes
from graphsdk.ir.node import WORLD_GROUP
from graphsdk.ops.define import explaining_misuse
from graphsdk.ops.hcom import HcomCheckLoss
from graphsdk.ops.rules.tensors import as_dtype, at_least_fp32, filled_like, sum_all
from graphsdk.transforms.grad.backward import BackwardPass
from graphsdk.transforms.grad.exchanges import StageCalls, is_exchange, needed_for
from graphsdk.transforms.grad.mesh import NO_AXES, Axes, Mesh
from graphsdk.transforms.grad.sharing import Sharing, collective_groups
from graphsdk.transforms.grad.ties import Ties, is_loss_count

Groups = str | Sequence[str]
Through = Sequence[TensorHolder] | None


@explaining_misuse
def grad(
    y: TensorHolder, xs: Sequence[TensorHolder], *, sum_over: Groups = (), through: Through = None
) -> list[TensorHolder]:
    """Add the gradient of the sum of y's elements with respect to each of xs, as new nodes of the same builder.

    Args:
        y: The loss. In a graph with collectives it must be the same on every rank, which the run checks. A stage of a
            pipeline that has no loss passes its HcomSend.
        xs: A list of float tensors.
        sum_over: The name of a group, or a list of names, whose ranks each have a loss of their own. The result is
            then the gradient of the sum of those losses.
        through: In a pipeline, a list of results of HcomSend and HcomReceive. Gradients then travel back along only
            these, y, and the receives that they depend on. By default they travel along the exchanges of y's
            micro-batch, which docs/training.md defines.

    Returns:
        A gradient for each of xs, of its shape and dtype. It is zero where y does not depend on x.

    Raises:
        GraphError: An operator between an x and y has no gradient.
    """
    return Differentiation(y, xs, sum_over, through).gradients()


class Differentiation:
    """One call of `grad`. `minimize` also asks it which ranks share each gradient."""

    def __init__(self, y: TensorHolder, xs: Sequence[TensorHolder], sum_over: Groups, through: Through) -> None:
        require(isinstance(y, TensorHolder), f"y must be a tensor; got {y!r:.60}")
        require(isinstance(xs, list | tuple), f"xs must be a list of tensors, such as [x]; got {xs!r:.60}")
        self.draft = draft_of(y)
        self.xs = list(xs)
        self._last_node = node_of(self.draft.check_own(y))
        self.y = None if self._last_node.direction == "send" else y
        for tensor in self.xs if self.y is None else [self.y, *self.xs]:
            require(
                self.draft.check_own(tensor).data_type in dtypes.FLOATS,
                f"{node_of(tensor).label} gives {tensor.data_type}, which has no gradient; only floats have one",
            )
        self._through = self._checked_nodes(through)
        self.is_pipeline = any(map(is_exchange, self.draft.nodes))
        exchanges = StageCalls.of(self.draft).candidates(self._last_node, self._through) if self.is_pipeline else ()
        self.nodes = needed_for(self.draft.nodes, [self._last_node, *exchanges, *map(node_of, xs)])
        # A stage may make its backward pass again, when the earlier passes have other nodes than now.
        self._analysed_again = functools.partial(Differentiation, y, self.xs, sum_over, through and list(through))

        summed_groups = self.draft.check_groups(sum_over)
        computing = [node for node in self.nodes if not is_loss_count(node)]
        in_collectives = [group for node in computing for group in collective_groups(node)]
        sources = [node for node in map(node_of, xs) if node.is_input or node.is_variable]
        declared = [group for node in sources for group in node.attrs["replicated_in"] or ()]
        used = [*in_collectives, *summed_groups, *declared]
        if not used and any(node.attrs["replicated"] for node in sources):
            used = [WORLD_GROUP]
        whole_mesh = Mesh(used, self.draft.groups)
        self.summed = whole_mesh.within(summed_groups)
        # In a pipeline, an axis that this stage has no collective on may lead to another stage. See ties.py.
        self.tied = whole_mesh.axes - whole_mesh.within(in_collectives) if self.is_pipeline else NO_AXES
        self.mesh = whole_mesh.without(self.tied)
        self.sharing = Sharing(self.mesh, self.nodes, None if self.y is None else value_of(self.y), self.summed)
        declared_sharing = Sharing(whole_mesh, self.nodes if self.tied else ())
        self._tied_axes = {x: declared_sharing.of_value.get(x, NO_AXES) & self.tied for x in map(value_of, xs)}

    def _checked_nodes(self, through: Through) -> list[Node] | None:
        if through is None:
            return None
        require(isinstance(through, list | tuple), f"through must be a list, such as [send]; got {through!r:.60}")
        nodes = [node_of(self.draft.check_own(tensor)) for tensor in through]
        for node in nodes:
            require(
                node.direction is not None or node.provenance.gradient_of is not None,
                f"through holds {node.label}; list only results of HcomSend, of HcomReceive and of an earlier grad",
            )
        return nodes

    def shared_axes(self, x: TensorHolder) -> Axes:
        """Return the axes along which the ranks get the same gradient for one of xs."""
        return self.sharing.of_value.get(value_of(x), NO_AXES) | self._tied_axes[value_of(x)]

    def gradients(self, scale: TensorHolder | None = None) -> list[TensorHolder]:
        """Add the gradients of `scale` times y. If that fails, no node is added."""
        source = self.draft.source or caller()

        def add_pass(exchanges: Collection[Node]) -> list[TensorHolder]:
            return self._analysed_again()._add_pass(exchanges, scale, source)

        with scopes.without_controls():
            if self.is_pipeline:
                results = StageCalls.of(self.draft).add_call(self._last_node, self._through, self.xs, add_pass)
            else:
                results = self._add_pass((), scale, source)
        if self.mesh.axes or self.is_pipeline:
            self._record_gradient_groups()
        return results

    def _add_pass(
        self, exchanges: Collection[Node], scale: TensorHolder | None, source: SourceLocation | None
    ) -> list[TensorHolder]:
        """Add a backward pass through these exchanges, without the nodes that turn out not to be needed."""
        draft = self.draft
        node_count = len(draft.nodes)
        try:
            with draft.located_at(source):
                results = self._backward_pass(exchanges, scale)
        except BaseException:
            del draft.nodes[node_count:]
            raise
        added = draft.nodes[node_count:]
        draft.nodes[node_count:] = needed_for(added, [*map(node_of, results), *(node for node in added if node.effect)])
        return results

    def _backward_pass(self, exchanges: Collection[Node], scale: TensorHolder | None) -> list[TensorHolder]:
        backward = BackwardPass(self.draft, self.sharing, exchanges)
        y = self.y
        with with_provenance(gradient_of=self._last_node.name):
            ties = Ties(self.draft, self.tied, y, self.summed)
            if y is not None:
                if self.sharing.assumed:
                    for group in self.mesh.groups(self.sharing.assumed):
                        HcomCheckLoss(sum_all(at_least_fp32(y)), group)
                seed = filled_like(y, 1) if scale is None else as_dtype(filled_like(y, 1) * scale, y.data_type)
                backward.accumulate(value_of(y), self.mesh.axes - self.summed, ties.share_of(seed))
        dxs = backward.run(needed_for(self.nodes, [self._last_node, *exchanges]), self.xs)
        with with_provenance(gradient_of=self._last_node.name):
            return ties.join(self.xs, dxs, [self._tied_axes[value_of(x)] for x in self.xs])

    def _record_gradient_groups(self) -> None:
        """Only the checker sees all ranks, and so whether more of them hold a variable than share its gradient."""
        for x in self.xs:
            node = node_of(x)
            if node.is_variable:
                node.provenance = node.provenance._replace(gradient_groups=tuple(sorted(self.shared_axes(x))))

    def has_gradient(self, x: TensorHolder) -> bool:
        """Whether any gradient can arrive at one of xs. Where none can, torch would give None."""
        return value_of(x) in self._reached or bool(self._tied_axes[value_of(x)])

    @functools.cached_property
    def _reached(self) -> set[Value]:
        return _reached_by_gradients(self.nodes, [] if self.y is None else [value_of(self.y)])


def _reached_by_gradients(nodes: Sequence[Node], ys: Iterable[Value]) -> set[Value]:
    reached = set(ys)
    for node in reversed(nodes):
        outputs = [value for value in node.outputs if value in reached]
        if node.traits.stops_gradient or not (outputs or node.direction == "send"):
            continue
        operands = _reached_through_branches(node, outputs) if node.is_if else node.operands
        reached.update(value for value in operands if value.type.dtype in dtypes.FLOATS)
    return reached


def _reached_through_branches(node: Node, outputs: Sequence[Value]) -> list[Value]:
    operands = []
    for branch in node.subgraphs.values():
        inside = _reached_by_gradients(branch.nodes, [branch.outputs[value.index] for value in outputs])
        passed = zip(node.input_list("input"), branch.inputs, strict=False)
        operands += [value for value, data in passed if data.outputs[0] in inside]
    return operands
