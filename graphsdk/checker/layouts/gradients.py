"""Mistakes in a backward pass or an update. `grad` places its own collectives, and can go wrong in only one way."""

from graphsdk.analysis.layouts import evidence, intent
from graphsdk.analysis.layouts.alignment import JointValue
from graphsdk.analysis.layouts.inference import Inference
from graphsdk.analysis.layouts.mistakes import Kind, Mistake
from graphsdk.analysis.linearity import is_product
from graphsdk.checker.findings import REMEDIES
from graphsdk.checker.layouts import partial_sums
from graphsdk.checker.layouts.explanation import Diagnosis, why_partial
from graphsdk.ir import Node
from graphsdk.ir.layout import PARTIAL_SUM, REPLICATED
from graphsdk.ir.provenance import CAPTURED_BACKWARD


def _in_backward_pass(diagnosis: Diagnosis | None) -> Diagnosis | None:
    if diagnosis is None or not diagnosis.remedy.startswith("all-reduce"):
        return diagnosis
    remedy = "pass that layer's input through an autograd.Function whose backward all-reduces the gradient"
    return diagnosis._replace(message=f"in the backward pass, {diagnosis.message}", remedy=remedy)


class BackwardPasses:
    """Judges the mistakes at nodes that `grad` and `minimize` added along one axis.

    `grad` takes a value that is not declared replicated to be each rank's own, and gives it a partial gradient on
    purpose. That is a mistake only for a variable that the ranks in fact share.
    """

    def __init__(self, inference: Inference) -> None:
        self._facts = inference.facts
        self._variables = [joint for joint in inference.joints if joint.node.is_variable]
        nodes = self._facts.graphs[0].nodes
        self._differentiated = {node.provenance.gradient_of for node in nodes}
        # Otherwise the gradients were taken on one device and then sharded, and are nodes like any other.
        self._is_across_ranks = any(
            (node.traits.collective and self._is_differentiated(node))
            or node.provenance.gradient_groups is not None
            or (node.is_input and not node.attrs["replicated"])
            for node in nodes
        )

    def _is_differentiated(self, node: Node) -> bool:
        """The all-gather of a fused product has a name below that of the node which `grad` saw."""
        return not self._differentiated.isdisjoint((node.name, node.name.rpartition("/")[0]))

    def concerns(self, mistake: Mistake) -> bool:
        node = mistake.at.node
        if mistake.kind is Kind.CONTRADICTION:
            return False
        is_in_backward = not node.provenance.is_forward or self._is_of_gradient(mistake)
        return self._is_own_loss(mistake) or (self._is_across_ranks and is_in_backward)

    def _is_own_loss(self, mistake: Mistake) -> bool:
        """Return whether an output is the loss over a rank's own examples, as `sum_over` takes it."""
        # A recorded backward pass does not say which value it starts from.
        is_differentiated = not self._differentiated.isdisjoint((mistake.at.name, CAPTURED_BACKWARD))
        is_loss = mistake.kind is Kind.PARTIAL_OUTPUT and not mistake.at.shape and is_differentiated
        return is_loss and not is_product(evidence.partial_origin(mistake.operand, self._facts).node)

    def _is_of_gradient(self, mistake: Mistake) -> bool:
        """Return whether the mistake's operand comes from a backward pass, perhaps through the user's nodes."""
        return not all(own.node.provenance.is_forward for own in evidence.partial_lineage(mistake.operand, self._facts))

    def diagnose(self, mistake: Mistake) -> Diagnosis | None:
        is_gradient = mistake.layout == PARTIAL_SUM and self._is_of_gradient(mistake)
        if is_gradient and self._lacks_sum_of_input_gradient(mistake):
            return _in_backward_pass(partial_sums.diagnose_partial(mistake, self._facts))
        is_inside_backward = mistake.at.node.provenance.gradient_of is not None and mistake.at is not mistake.operand
        variable = self._variable_of(mistake) if is_gradient and not is_inside_backward else None
        if variable is None or not self._is_shared(variable):
            return None
        group = self._facts.axis.name
        message = f"{variable.name!r} is used as a replicated weight, but its gradient is not summed over {group!r}"
        lines = why_partial(mistake.operand, self._facts)
        lines.append(f"that partial gradient goes to {mistake.at.label}, so the ranks' copies drift apart")
        return Diagnosis("unsummed-gradient", message, lines, REMEDIES["unsummed-gradient"], variable, variable)

    def _lacks_sum_of_input_gradient(self, mistake: Mistake) -> bool:
        """Return whether a recorded backward pass goes on with the partial gradient of a split layer's input."""
        origin = evidence.partial_origin(mistake.operand, self._facts)
        is_captured = all(own.node.provenance.gradient_of == CAPTURED_BACKWARD for own in (mistake.at, origin))
        has_own_weight = any(map(self._facts.is_differing_weight, origin.operands().values()))
        is_used = mistake.kind in (Kind.PARTIAL_NOT_LINEAR, Kind.PARTIAL_PLUS_WHOLE)
        return is_captured and is_used and is_product(origin.node) and has_own_weight

    def _variable_of(self, mistake: Mistake) -> JointValue | None:
        """Return the variable whose gradient the mistake's operand is."""
        gradient = mistake.operand
        for joint in intent.downstream(gradient, lambda reader, _: reader.shape == gradient.shape):
            variable = joint.inputs[0] if joint.node.is_assign and joint.inputs else None
            if variable is not None and variable.node.is_variable and variable.node.provenance.update_of is None:
                return variable
        # A gradient that leaves the graph does not say whose it is, but its type may.
        sources = [node for node in self._facts.graphs[0].nodes if not node.inputs and not node.traits.collective]
        owners = [node for node in sources if node.type == gradient.value.type and not node.is_constant]
        if mistake.kind is not Kind.PARTIAL_OUTPUT or any(node.is_input for node in owners):
            return None
        differentiated = [own for own in self._variables if own.node.provenance.gradient_groups is not None]
        return next((own for own in differentiated if own.values[0].node in owners and self._is_shared(own)), None)

    def _is_shared(self, variable: JointValue) -> bool:
        layouts = self._facts.possible[variable]
        return REPLICATED in layouts and not any(layout.is_split for layout in layouts)
