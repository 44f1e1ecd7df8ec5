"""The onnxruntime engine: each partition of nodes between collectives as one session.

A session is made from the graph with its named dimensions, so it serves every shape and holds the only copy
of its weights. Its buffers are bound for each shape.
"""

import functools
import math
import operator
import os
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import onnx
import onnxruntime
import torch

from graphsdk.errors import RuleError
from graphsdk.formats.onnx import packed
from graphsdk.formats.onnx.emitter import Emitter
from graphsdk.formats.onnx.engine_rules import ENGINE_RULES, FLOATS_ONLY, INEXACT_IN_DOUBLE, last_key_input, values_read
from graphsdk.formats.onnx.model import assemble
from graphsdk.ir import Node, TensorType, Value, Weight, dims, dtypes
from graphsdk.ir.graph import Graph
from graphsdk.ir.weights.base import raw_bytes
from graphsdk.runtime.engines.kernels import Kernel
from graphsdk.runtime.engines.kernels.indexing import check_fits
from graphsdk.runtime.engines.plan import NodeError, is_resolved
from graphsdk.runtime.engines.tensors import TORCH
from graphsdk.support.log import logger
from graphsdk.transforms.optimize.basic import reads_blocks

_MAX_KEPT_BYTES = 1 << 20  # Larger outputs are allocated in each run, so that they are freed at their last use.
_MAX_INLINE_BYTES = 1024
_LAST_KEY = TensorType(dtypes.INT32, (1,))
# Rewrites by onnxruntime's optimiser that change results.
_UNSOUND_REWRITES = [
    "NoopElimination",  # drops x + 1e-60 and x * (1 + 1e-10) in double
    "DivMulFusion",  # turns (1 / x) * y into y / x
    "MatMulScaleFusion",  # moves a factor across a product, and rounds it to fp32
    "SkipLayerNormFusion",  # In onnxruntime 1.28, these two lose the variance where the mean is large.
    "EmbedLayerNormFusion",
]

# If onnxruntime was imported before graphsdk, it has not seen the variable. This stops what can still be stopped.
if os.environ.get("ORT_DISABLE_TELEMETRY") != "0":
    onnxruntime.disable_telemetry_events()


class _Session(NamedTuple):
    session: Any
    inputs: dict[str, str]  # from the name of an edge to that in the model
    outputs: dict[str, str]


class Partition(NamedTuple):
    kernel: Kernel
    inputs: list[Value]
    outputs: list[Value]
    buffers: list[torch.Tensor]  # outputs that every run overwrites


class Engine:
    """The sessions of one optimised graph."""

    def __init__(self, general: Graph) -> None:
        self._graph = general
        self._nodes = {node.name: node for node in general.nodes}
        self._readers = {value: list(users) for value, users in general.users.items()}
        for node in general.nodes:
            for value in values_read(node):
                self._readers[value].append(node)
        self._sessions: dict[tuple[str, ...], _Session] = {}
        self._takes: dict[Hashable, bool] = {}

    def can_extend(self, nodes: Sequence[Node], node: Node) -> bool:
        """Whether a node that the engine takes can join the partition that holds these nodes."""
        return not (_attends(node) and node.input("position").node in nodes)  # It is checked before a session runs.

    def takes(self, node: Node, *, is_in_place: bool) -> bool:
        """`node` is of the graph with this run's shapes."""
        if _attends(node) and not is_in_place:
            return False
        op, types = node.op, [*node.types, *(value.type for value in node.operands)]
        if (
            op not in ENGINE_RULES
            or not is_resolved(node)
            or not all(t.is_static and math.prod(t.sizes) for t in types)
        ):
            return False
        if op in FLOATS_ONLY and not all(t.dtype in dtypes.FLOATS for t in (node.type, node.operands[0].type)):
            return False
        if op in INEXACT_IN_DOUBLE and node.type.dtype is dtypes.FP64:
            return False
        general = self._nodes[node.name]
        if reads_blocks(node):
            return packed.fits(general)
        key = (
            op,
            *general.attrs.values(),
            *(value and value.type for value in general.inputs),
            *map(self._is_used, general.outputs),
        )
        if key not in self._takes:  # Only trying tells whether this build has kernels for these dtypes.
            try:
                self._make([general], with_weights=False)
            except (_LoadError, RuleError) as error:
                logger.debug("%s runs on torch: %s", node.label, error)
                self._takes[key] = False
        return self._takes.setdefault(key, True)

    def _is_used(self, value: Value) -> bool:
        return bool(self._graph.users[value])

    def _make(self, nodes: Sequence[Node], with_weights: bool = True) -> _Session:
        e, inside = Emitter(ENGINE_RULES, self._is_used), set(nodes)
        inputs: dict[Value, str] = {}
        for node in nodes:
            for value in values_read(node):
                is_constant = value.node.is_constant and (with_weights or value.type.nbytes <= _MAX_INLINE_BYTES)
                if value.node not in inside and not is_constant and value not in inputs:
                    inputs[value] = e.bind(value, f"in{len(inputs)}")
            e.lower(node)
        leaving = [v for node in nodes for v in node.outputs if not inside.issuperset(self._readers[v])]
        # A cache is written where it lies, because the operator's own output is what is bound to it.
        outputs = dict(zip(leaving, e.as_outputs([e.get(value) for value in leaving]), strict=True))
        needed = e.keep_only(outputs.values())
        inputs = {value: name for value, name in inputs.items() if name in needed}
        large: dict[str, Any] = {}

        def describe(proto: onnx.TensorProto, weight: Weight) -> None:
            proto.dims.extend(weight.shape)
            proto.data_type = dtypes.onnx_number(weight.dtype)
            if weight.nbytes <= _MAX_INLINE_BYTES:
                proto.raw_data = bytes(raw_bytes(weight.read()))
            else:  # Handed over in memory, past protobuf and its limit of 2 GiB.
                proto.data_location = onnx.TensorProto.EXTERNAL
                proto.external_data.add(key="location", value="memory")
                large[proto.name] = onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(
                    weight.read(), proto.data_type
                )

        types = [{name: _loosened(value.type) for value, name in names.items()} for names in (inputs, outputs)]
        types[0] |= dict.fromkeys(map(last_key_input, filter(_attends, nodes)), _LAST_KEY)
        model = assemble(e, self._graph.name, types[0], types[1], describe)
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        options.intra_op_num_threads = torch.get_num_threads() if with_weights else 1
        options.enable_cpu_mem_arena = False  # Each of many sessions would keep its own peak.
        options.add_session_config_entry("session.force_spinning_stop", "1")  # and its own threads busy
        if large:
            options.add_external_initializers(list(large), list(large.values()))
        session = _load(model.SerializeToString(), options)
        return _Session(session, *({value.name: name for value, name in names.items()} for names in (inputs, outputs)))

    def partition(self, nodes: Sequence[Node]) -> Partition:
        """One call for these nodes, which are of the graph with this run's shapes."""
        if (key := tuple(node.name for node in nodes)) not in self._sessions:
            try:
                self._sessions[key] = self._make([self._nodes[name] for name in key])
            except _LoadError as error:
                raise NodeError(
                    f"onnxruntime cannot load the nodes from {nodes[0].label} on: {error}; use the engine 'torch'"
                ) from None
        made = self._sessions[key]
        values = {value.name: value for node in nodes for value in (*values_read(node), *node.outputs)}
        inputs, outputs = ([values[edge] for edge in edges] for edges in (made.inputs, made.outputs))
        attentions = list(filter(_attends, nodes))
        call, positions = _Call(made, inputs, outputs, attentions), [node.operands[-1] for node in attentions]
        return Partition(call.run, inputs + positions, outputs, [buffer for buffer in call.kept if buffer is not None])


class _LoadError(Exception):
    """onnxruntime refuses a model. Its own errors have no base in common."""


def _load(model: bytes, options: Any) -> Any:
    """Make a session. If onnxruntime's optimiser breaks the model, it runs as written."""
    levels = onnxruntime.GraphOptimizationLevel
    for level in (levels.ORT_ENABLE_ALL, levels.ORT_DISABLE_ALL):
        options.graph_optimization_level = level
        try:
            return onnxruntime.InferenceSession(
                model, options, ["CPUExecutionProvider"], disabled_optimizers=_UNSOUND_REWRITES, enable_fallback=False
            )
        except Exception as error:
            problem = str(error)
            logger.debug("onnxruntime refuses a model at %s: %s", level.name, problem)
    raise _LoadError(problem)


def _attends(node: Node) -> bool:
    return node.op.name == "CachedAttention"


def _cache_behind(value: Value) -> Value | None:
    return value.node.inputs[value.index + 2] if _attends(value.node) and value.index else None


def _loosened(type: TensorType) -> TensorType:
    """onnxruntime would take two equal names for equal sizes when it plans its buffers, and know no better."""
    return type.with_shape(type.shape and tuple(size if isinstance(size, int) else dims.UNKNOWN for size in type.shape))


class _Call:
    def __init__(
        self, made: _Session, inputs: Sequence[Value], outputs: Sequence[Value], attentions: Sequence[Node]
    ) -> None:
        self._binding = binding = made.session.io_binding()
        try:  # The wrapper's checks are for WebGPU, and take a tenth of a decoder's small session.
            self._start = functools.partial(made.session._sess.run_with_iobinding, binding._iobinding, None)
        except AttributeError:
            self._start = functools.partial(made.session.run_with_iobinding, binding)
        self._inputs = [_Port(binding.bind_input, made.inputs[value.name], value.type) for value in inputs]
        self._outputs = [_Port(binding.bind_output, made.outputs[value.name], value.type) for value in outputs]
        self._caches = [inputs.index(cache) if (cache := _cache_behind(value)) else None for value in outputs]
        self._attentions = []
        for at, node in enumerate(attentions, len(inputs)):  # Their positions follow the inputs.
            port = _Port(binding.bind_input, last_key_input(node), _LAST_KEY)
            last_key = port.bind(port.allocate()).numpy().data
            self._attentions.append((node, at, node.type.sizes[1], node.types[1].sizes[2], last_key))
        self.kept = [
            port.allocate() if cache is None and port.type.nbytes <= _MAX_KEPT_BYTES else None
            for port, cache in zip(self._outputs, self._caches, strict=True)
        ]
        self._same: tuple[Sequence[torch.Tensor], Any] | None = None  # the last inputs and results, if they may stay

    def run(self, *tensors: Any) -> Any:
        """In a decoder's steps, each session gets the very tensors that it got before, and nothing has to be bound."""
        if self._same is None or not all(map(operator.is_, tensors, self._same[0])):
            held, results = self._bind(tensors)
        else:
            held, results = self._same
        for node, at, count, capacity, last_key in self._attentions:
            try:
                check_fits(start := tensors[at].item(), count, capacity)
            except RuleError as error:
                raise NodeError(node.explain(error)) from None
            last_key[0] = start + count - 1
        try:
            self._start()
        except Exception as error:
            raise NodeError(f"onnxruntime failed: {error}; the engine 'torch' may say more") from None
        del held  # The session has read it.
        return results

    def _bind(self, tensors: Sequence[torch.Tensor]) -> tuple[Sequence[torch.Tensor], Any]:
        held = [port.bind(tensor.contiguous()) for port, tensor in zip(self._inputs, tensors, strict=False)]
        results = [
            port.bind(kept if kept is not None else port.allocate() if cache is None else held[cache])
            for port, kept, cache in zip(self._outputs, self.kept, self._caches, strict=True)
        ]
        bound = held, results[0] if len(results) == 1 else results
        state = {id(held[cache]) for cache in self._caches if cache is not None}
        is_small = all(id(x) in state or x.untyped_storage().nbytes() <= _MAX_KEPT_BYTES for x in (*held, *results))
        self._same = bound if is_small else None
        return bound


class _Port:
    """Binds anew only when the memory has moved."""

    def __init__(self, bind: Callable[..., None], name: str, type: TensorType) -> None:
        self.type = type
        self._bind, self._name, self._address = bind, name, -1

    def allocate(self) -> torch.Tensor:
        return torch.empty(self.type.sizes, dtype=TORCH[self.type.dtype])

    def bind(self, tensor: torch.Tensor) -> torch.Tensor:
        if (address := tensor.data_ptr()) != self._address:
            self._bind(self._name, "cpu", 0, dtypes.onnx_number(self.type.dtype), self.type.sizes, address)
            self._address = address
        return tensor
