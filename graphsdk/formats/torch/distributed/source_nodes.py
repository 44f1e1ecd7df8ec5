"""The inputs, constants and variables of a recorded rank's graph."""

import collections
from collections.abc import Sequence

from graphsdk import ops
from graphsdk.builder import GraphDraft, fresh_scope, node_of, with_provenance
from graphsdk.formats.torch.distributed.operator_facts import COPIES, WEIGHT_POSITIONS
from graphsdk.formats.torch.distributed.steps import CallStart, Handle, Operation, Source, Step
from graphsdk.ir import dtypes
from graphsdk.ops.define import Tensor
from graphsdk.ops.dropout import DropoutMask
from graphsdk.ops.state import Data


class SourceNodes:
    """Adds a node for each source.

    A captured function has its arguments as inputs, and a variable for any earlier tensor that it writes to. A script
    has no arguments, so there the parameters and whatever is used like one become variables, and the rest inputs.

    Attributes:
        names: The name of each source's node.
        variables: The variable of each root that has one.
        dropout_masks: For a script, the mask of each root that dropout drew.
    """

    def __init__(self, draft: GraphDraft, steps: Sequence[Step], *, is_script: bool) -> None:
        self.names: dict[Source, str] = {}
        self.variables: dict[Handle, Tensor] = {}
        self.dropout_masks: dict[Handle, Tensor] = {}
        self._draft = draft
        self._is_script = is_script
        self._used_as_weights = _used_as_weights(steps) if is_script else set()
        self._name_counts = collections.Counter[str]()

    def add(self, source: Source, root: Handle) -> Tensor:
        with fresh_scope(), with_provenance(is_parameter=source.is_parameter):
            tensor = self._add_for_script(source, root) if self._is_script else self._add_for_function(source, root)
        self.names[source] = node_of(tensor).name
        return tensor

    def _add_for_function(self, source: Source, root: Handle) -> Tensor:
        if source.is_argument:
            return self._input(source)
        if source.is_state and root.is_written:
            return self._variable(source, root)
        return self._draft.constant(source.weight, name=source.name and self._name_for(source))

    def _add_for_script(self, source: Source, root: Handle) -> Tensor:
        weight = source.weight
        if source.dropout_rate is not None and source.dropout_rate < 1 and source.checksum is not None:
            # The checker tells by its seed whether the ranks' masks are the same.
            seed = self._draft.constant(int(source.checksum, 16))
            mask = self.dropout_masks[root] = DropoutMask(list(weight.shape), seed, p=source.dropout_rate, stream=0)
            return ops.Cast(mask, dst_type=weight.dtype)
        is_float_vector = len(weight.shape) == 1 and weight.dtype in dtypes.FLOATS
        if source.is_parameter or root in self._used_as_weights or (is_float_vector and source.name):
            return self._variable(source, root)
        return self._input(source) if weight.shape else self._draft.constant(weight)

    def _input(self, source: Source) -> Tensor:
        attrs = {"index": len(self._draft.inputs), "dtype": source.weight.dtype, "shape": source.weight.shape}
        return self._draft.add(Data, (), attrs, name=self._name_for(source))[0]

    def _variable(self, source: Source, root: Handle) -> Tensor:
        self.variables[root] = self._draft.variable(source.weight, name=self._name_for(source))
        return self.variables[root]

    def _name_for(self, source: Source) -> str:
        """A name that goes by the line is the same on all ranks, even if one of them has more sources."""
        stem = source.name or (f"tensor_of_line_{source.site.line.line}" if source.site.line else "tensor")
        name = stem
        while self._draft.is_taken(name):
            self._name_counts[stem] += 1
            name = f"{stem}_{self._name_counts[stem]}"
        return name


def _used_as_weights(steps: Sequence[Step]) -> set[Handle]:
    """Return the roots that a forward product takes as its weight, perhaps after a slice or a copy.

    What a rank sends on is no weight, but data such as the keys of ring attention.
    """
    originals: dict[Handle, Handle] = {}
    weights, sent = set(), set[Handle]()
    for step in steps:
        if isinstance(step, Operation) and not step.is_opaque:
            if step.op in COPIES:
                originals[step.result] = originals.get(step.args[0].root, step.args[0].root)
            elif step.op in WEIGHT_POSITIONS and not step.context.site.is_backward:
                root = step.args[WEIGHT_POSITIONS[step.op]].root
                weights.add(originals.get(root, root))
        elif isinstance(step, CallStart) and step.call.kind == "send":
            sent.update(own.root for own in step.inputs)
    return weights - sent
