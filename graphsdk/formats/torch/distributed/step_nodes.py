"""Translating recorded operators, with the rules of the importer. What those refuse becomes an opaque node."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from graphsdk.builder import GraphDraft, attr_scope
from graphsdk.errors import GraphError, RuleError
from graphsdk.formats.torch.distributed import internals
from graphsdk.formats.torch.distributed.formulas import contiguous_part, formula_of
from graphsdk.formats.torch.distributed.geometry import Geometry
from graphsdk.formats.torch.distributed.snapshots import type_in_graph
from graphsdk.formats.torch.distributed.source_nodes import SourceNodes
from graphsdk.formats.torch.distributed.steps import Handle, Operation, Replacement, replacing
from graphsdk.formats.torch.internals import FakeTensorMode, name_of
from graphsdk.formats.torch.memory import TorchTensor, ViewLink
from graphsdk.formats.torch.operators import OperatorTranslator
from graphsdk.ir import TensorType
from graphsdk.ops.define import Tensor
from graphsdk.ops.dropout import ApplyDropout
from graphsdk.ops.opaque import Opaque

aten = torch.ops.aten
# These are all the ways in which a rule or a decomposition says that it cannot follow a call.
_REFUSALS = (RuleError, GraphError)


class StepNodes:
    """Holds the graph's value of each handle, and adds the nodes of each step."""

    def __init__(self, draft: GraphDraft, sources: SourceNodes) -> None:
        self._draft = draft
        self._sources = sources
        self._operators = OperatorTranslator(draft, FakeTensorMode())
        self._tensors: dict[Handle, TorchTensor] = {}
        self._dropout_rates: dict[Handle, float] = {}  # of the masks that have been scaled

    def tensor(self, handle: Handle) -> TorchTensor:
        if handle not in self._tensors:
            assert handle.source is not None, "any other handle is made by a step"
            self._tensors[handle] = TorchTensor(self._fake(handle), self._sources.add(handle.source, handle))
        return self._tensors[handle]

    def _fake(self, handle: Handle) -> torch.Tensor:
        return internals.fake_like(self._operators.fake_mode, _on_meta_device(handle.geometry._replace(offset=0)))

    def has_value(self, handle: Handle) -> bool:
        """A rule leaves out a result that it cannot compute, such as attention's log-sum-exp."""
        try:
            self._tensors[handle].read()
        except (KeyError, *_REFUSALS):
            return False
        return True

    def read(self, handle: Handle) -> Tensor:
        try:
            return self.tensor(handle).read()
        except _REFUSALS:
            (value,) = self._opaque("a result that graphsdk lacks", [], [handle])
            return value

    def write(self, handle: Handle, value: Tensor) -> None:
        try:
            self.tensor(handle).write(value)
        except _REFUSALS:
            (whole,) = self._opaque("a write to a view", [self.read(handle.root), value], [handle.root])
            self.tensor(handle.root).write(whole)

    def replace(self, step: Replacement) -> None:
        self.write(step.handle, self._sources.add(step.source, step.handle))

    def add(self, step: Operation) -> None:
        if step.is_opaque:
            self._add_opaque(step)
            return
        try:
            self._bind(step.result, self._translated(step), step.makes)
        except Exception as error:  # No operator may stop a check, whatever torch's decomposition of it raises.
            with attr_scope({"reason": str(error).partition("\n")[0]}):
                self._add_opaque(step)

    def _translated(self, step: Operation) -> Any:
        op = step.op
        args, kwargs = replacing(Handle, self.tensor, step.args), replacing(Handle, self.tensor, step.kwargs)
        if dropped := self._as_dropout(step):
            return dropped
        is_contiguous_part = op is aten.as_strided.default and _is_contiguous_part(step.result, of=step.args[0])
        formula = contiguous_part if is_contiguous_part else formula_of(op)
        if formula is None:
            return self._operators.apply(op, args, kwargs, replacing(Handle, self._fake, step.result))
        result = self._operators.decompose(op, formula, args, kwargs)
        if is_contiguous_part or step.writes:
            return result
        return self._operators.wrap(replacing(Handle, self._fake, step.result), self._operators.graph_value(result))

    def _as_dropout(self, step: Operation) -> TorchTensor | None:
        """On the CPU, dropout draws a mask, divides that by the share that it keeps, and multiplies by it."""
        if step.op is aten.div_.Scalar and step.args[0] in self._sources.dropout_masks:
            rate = step.args[0].source.dropout_rate
            if math.isclose(step.args[1], 1 - rate):
                self._dropout_rates[step.args[0]] = rate
        if step.op is not aten.mul.Tensor or step.args[1] not in self._dropout_rates:
            return None
        x, mask = step.args
        if not x.geometry.dtype.is_floating_point or x.geometry.shape != mask.geometry.shape:
            return None
        dropped = ApplyDropout(self.read(x), self._sources.dropout_masks[mask], p=self._dropout_rates[mask])
        wrapped: TorchTensor = self._operators.wrap(self._fake(step.result), dropped)
        return wrapped

    def _bind(self, recorded: Any, translated: Any, makes: Sequence[Handle]) -> None:
        if isinstance(recorded, list):
            for own, part in zip(recorded, translated, strict=True):
                self._bind(own, part, makes)
        elif recorded in makes:
            self._tensors[recorded] = translated

    def _add_opaque(self, step: Operation) -> None:
        name = name_of(step.op)
        if step.makes and step.makes[0].root is not step.makes[0] and not step.writes:
            for view in step.makes:
                self._add_opaque_view(name, step.reads[0], view)
            return
        values = self._opaque(name, list(map(self.read, step.reads)), [*step.writes, *step.makes])
        for handle, value in zip(step.writes, values, strict=False):
            self.write(handle, value)
        for handle, value in zip(step.makes, values[len(step.writes) :], strict=True):
            self._tensors[handle] = TorchTensor(self._fake(handle), value)

    def _add_opaque_view(self, name: str, base: Handle, view: Handle) -> None:
        def take(whole: Tensor) -> Tensor:
            return self._opaque(name, [whole], [view])[0]

        def put_back(whole: Tensor, part: Tensor) -> Tensor:
            return self._opaque(f"a write through {name}", [whole, part], [base])[0]

        tensor = self._tensors[view] = TorchTensor(self._fake(view), take(self.read(base)))
        tensor.view = ViewLink(self.tensor(base), self.read(base), take, put_back, lambda: True)

    def _opaque(self, name: str, inputs: Sequence[Tensor], results: Sequence[Handle]) -> list[Tensor]:
        types = [str(TensorType(*type_in_graph(own.geometry))) for own in results]
        return self._draft.add(Opaque, [list(inputs)], {"op_type": name, "output_types": types})


def _is_contiguous_part(view: Handle, *, of: Handle) -> bool:
    return view.geometry.is_contiguous and of.geometry.is_contiguous


@functools.cache
def _on_meta_device(geometry: Geometry) -> torch.Tensor:
    return torch.empty_strided(geometry.shape, geometry.strides, dtype=geometry.dtype, device="meta")
