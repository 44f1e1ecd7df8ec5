"""Going through the nodes of a traced graph, including those that hold graphs of their own."""

import contextlib
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from graphsdk import ops
from graphsdk.builder import GraphDraft, attr_scope, remove_dead_nodes, value_of
from graphsdk.errors import GraphError, RuleError, require
from graphsdk.formats.torch import internals
from graphsdk.formats.torch.autocast import Autocast
from graphsdk.formats.torch.internals import OpOverload, pytree
from graphsdk.formats.torch.locations import CallSite, UnsupportedParts, site_of
from graphsdk.formats.torch.memory import TorchTensor, with_gradient_of
from graphsdk.formats.torch.operators import OperatorTranslator
from graphsdk.formats.torch.sizes import SYMBOLIC
from graphsdk.formats.torch.tensors import data_type_of, weight_of
from graphsdk.ir import Graph, TensorType, dims, dtypes
from graphsdk.ops.define import Tensor
from graphsdk.ops.rules.tensors import as_dtype
from graphsdk.ops.state import Data

MODULE_ANNOTATION = "module"
Lazy = Callable[[], Any]  # gives the value of a placeholder when it is first read


class Translation:
    """Adds the nodes of a traced graph to a draft. What is unsupported goes into `problems`, and the work goes on."""

    def __init__(
        self, draft: GraphDraft, fake_mode: internals.FakeTensorMode, problems: UnsupportedParts, place: CallSite
    ) -> None:
        self.draft = draft
        self.operators = OperatorTranslator(draft, fake_mode)
        self.problems = problems
        self.place = place  # of the node that is being translated
        self._autocast: Autocast | None = None

    def run(self, module: torch.fx.GraphModule, inputs: Sequence[Lazy]) -> list[Any]:
        """Translate a graph, given its placeholders, and return its outputs."""
        pending = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
        values: dict[torch.fx.Node, Any] = {}

        def value_of_node(node: torch.fx.Node) -> Any:
            if node in pending:  # A weight thus gets the line of its first use.
                values[node] = pending.pop(node)()
            return values[node]

        for node in module.graph.nodes:
            if node.op == "get_attr":
                values[node] = operator.attrgetter(node.target)(module)
            elif node.op == "call_function":
                with self._at(node):
                    args, kwargs = torch.fx.map_arg((node.args, node.kwargs), value_of_node)
                    values[node] = self._translate_or_report(node, args, kwargs)
        return list(pytree.tree_leaves(torch.fx.map_arg(module.graph.output_node().args, value_of_node)))

    @contextlib.contextmanager
    def _at(self, node: torch.fx.Node) -> Iterator[None]:
        outer = self.place
        self.place = place = site_of(node, outer)
        annotations = {MODULE_ANNOTATION: place.module} if place.module else {}
        with self.draft.located_at(place.line), attr_scope(annotations):
            yield
        self.place = outer

    def _translate_or_report(self, node: torch.fx.Node, args: Any, kwargs: Any) -> Any:
        try:
            return self._translate(node.target, args, kwargs, node.meta.get("val"))
        except (RuleError, GraphError) as error:
            name = str(node.target) if isinstance(node.target, OpOverload) else getattr(node.target, "__name__", "")
            self.problems.add(name.removesuffix(".default"), str(error).partition("\n")[0], self.place)
            return self.stand_in(node.meta.get("val"))

    def report(self, what: str, why: object) -> None:
        """Note something unsupported, at the node that is being translated."""
        self.problems.add(what, why, self.place)

    def stand_in(self, fake: Any) -> Any:
        """Return something in place of a result that is unsupported, so that the nodes after it can be examined too."""
        if isinstance(fake, list | tuple):
            return [self.stand_in(item) for item in fake]
        sizes = self.operators.sizes
        for number in fake.shape if isinstance(fake, torch.Tensor) else [fake]:
            if isinstance(number, SYMBOLIC):
                sizes.define(internals.expression_of(number), self._unknown_number)
        if not isinstance(fake, torch.Tensor):
            return fake
        dtype = dtypes.BY_NAME.get(str(fake.dtype).removeprefix("torch."), dtypes.FP32)
        return TorchTensor(fake, ops.Fill(sizes.vector(sizes.of_value(fake)), self.draft.constant(0, dtype)))

    def _unknown_number(self) -> Tensor:
        """Return an int64 scalar whose value the type rules do not know."""
        return as_dtype(self.draft.constant(1.0), dtypes.INT64)

    def _translate(self, target: Any, args: Any, kwargs: Any, fake_result: Any) -> Any:
        if target is operator.getitem:
            return args[0][args[1]]
        if target is torch.ops.aten._assert_scalar.default and self._is_about_memory(args[0]):
            return None
        if isinstance(target, OpOverload):
            if self._autocast is not None:
                return self._autocast.apply(self.operators, target, args, kwargs, fake_result)
            return self.operators.apply(target, args, kwargs, fake_result)
        if target is torch.ops.higher_order.wrap_with_set_grad_enabled:
            return self._run_with_grad_mode(*args)
        if target is torch.ops.higher_order.wrap_with_autocast:
            return self._run_with_autocast(*args)
        if target is torch.ops.higher_order.cond:
            return self._cond(fake_result, *args)
        if target is internals.START_OF_VMAP:
            raise RuleError("torch.vmap must be traced away; pass torch.export.export(...).run_decompositions()")
        # Arithmetic on sizes needs no translation, since its result is an expression that says it all.
        require(isinstance(fake_result, (*SYMBOLIC, int, float)), "graphsdk has no such operator")
        return fake_result

    def _is_about_memory(self, condition: Any) -> bool:
        """Whether a condition has a symbol that is neither a size nor an item, such as a view's offset in memory."""
        sizes = self.operators.sizes
        return isinstance(condition, SYMBOLIC) and not sizes.can_compute(internals.expression_of(condition))

    def _run_inline(self, module: torch.fx.GraphModule, operands: Sequence[Any]) -> list[Any]:
        return self.run(module, [lambda operand=operand: operand for operand in operands])

    def _run_with_grad_mode(self, is_enabled: bool, module: torch.fx.GraphModule, *operands: Any) -> list[Any]:
        if is_enabled:
            return self._run_inline(module, operands)
        tensors = [operand for operand in operands if isinstance(operand, TorchTensor)]
        values_before = {tensor.owner(): tensor.owner().read() for tensor in tensors}
        outputs = self._run_inline(module, operands)
        for tensor, old in values_before.items():
            if tensor.read() is not old and old.data_type in dtypes.FLOATS:
                tensor.write(with_gradient_of(old, tensor.read()))
        detach = torch.ops.aten.detach.default
        # An operand comes out again if it was written to in place, and stays the tensor that it was.
        return [
            self.operators.apply_anew(detach, [x], {}) if isinstance(x, TorchTensor) and x not in tensors else x
            for x in outputs
        ]

    def _run_with_autocast(
        self, device: str, dtype: Any, is_enabled: bool, caches: Any, module: torch.fx.GraphModule, *operands: Any
    ) -> list[Any]:
        outer, self._autocast = self._autocast, Autocast(device, dtype) if is_enabled else None
        outputs = self._run_inline(module, operands)
        self._autocast = outer
        return outputs

    def _cond(
        self,
        fake_result: Any,
        predicate: Any,
        if_true: torch.fx.GraphModule,
        if_false: torch.fx.GraphModule,
        operands: Sequence[Any],
    ) -> Any:
        require(
            all(self.operators.sizes.can_compute_shape(fake) for fake in fake_result if isinstance(fake, torch.Tensor)),
            "the sizes of its results depend on the branch or on data; pad them to the same sizes",
        )
        condition = ops.Reshape(self.as_tensor(predicate), [])
        inputs = [self.as_tensor(operand) for operand in operands]
        types = [value_of(tensor).type for tensor in inputs]
        branches = [self._branch("then", if_true, types), self._branch("else", if_false, types)]
        return self.operators.wrap(fake_result, ops.If(condition, inputs, len(fake_result), *branches))

    def _branch(self, name: str, module: torch.fx.GraphModule, types: Sequence[TensorType]) -> Graph:
        placeholders = module.graph.find_nodes(op="placeholder")
        fakes = [node.meta.get("val") for node in placeholders]
        branch = Translation(GraphDraft(name), self.operators.fake_mode, self.problems, self.place)
        branch._autocast = self._autocast
        branch.draft.source = self.place.line
        operands = []
        for index, (fake, type) in enumerate(zip(fakes, types, strict=True)):
            shape = [size if str(size).isidentifier() or dims.is_static(size) else -1 for size in type.shape or ()]
            attrs = {"index": index, "dtype": type.dtype, "shape": shape}
            (tensor,) = branch.draft.add(Data, (), attrs, name=f"input_{index}")
            operands.append(branch.operators.wrap(fake, tensor))
        outputs = list(map(branch.as_tensor, branch._run_inline(module, operands)))
        outputs = branch.operators.assumptions.after_checks(outputs)
        return remove_dead_nodes(branch.draft.to_graph(list(map(value_of, outputs))))

    def as_tensor(self, value: Any) -> Tensor:
        """Return a tensor or a number of the traced program as a tensor of the graph."""
        if isinstance(value, torch.Tensor):
            return self.draft.constant(weight_of(value))
        require(not isinstance(value, TorchTensor) or not value.fake.is_complex(), "it is complex; use view_as_real")
        number = self.operators.graph_value(value)
        if not isinstance(number, Tensor):
            return self.draft.constant(number)
        return (
            as_dtype(number, data_type_of(torch.get_default_dtype())) if isinstance(value, torch.SymFloat) else number
        )
