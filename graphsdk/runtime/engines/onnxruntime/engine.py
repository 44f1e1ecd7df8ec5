"""Deciding which nodes run on onnxruntime, and making a session for each partition.

A partition is a sequence of consecutive nodes that the engine takes. Its session is made from the symbolic graph, which
still has names for its sizes. So one session serves every shape, and holds the only copy of its weights.
"""

import math
from collections.abc import Hashable, Sequence

import torch

from graphsdk.errors import GraphSDKError
from graphsdk.formats.onnx.emitter import Unsupported
from graphsdk.formats.onnx.model import make_model
from graphsdk.ir import Node, TensorType, Value, dims
from graphsdk.ir.graph import Graph
from graphsdk.runtime.engines.nodes import NodeError, is_resolved, kernel_inputs
from graphsdk.runtime.engines.onnxruntime.attention import (
    LAST_KEY_TYPE,
    is_cached_attention,
    last_key_input,
    values_read,
)
from graphsdk.runtime.engines.onnxruntime.binding import BoundSession, LoadedModel
from graphsdk.runtime.engines.onnxruntime.emitter import EngineEmitter
from graphsdk.runtime.engines.onnxruntime.loading import MAX_INLINE_BYTES, LoadError, SessionLoader
from graphsdk.runtime.engines.onnxruntime.rules import ENGINE_RULES, check_supported
from graphsdk.runtime.engines.partitions import Partition
from graphsdk.runtime.engines.schedule import Step
from graphsdk.support.log import logger
from graphsdk.transforms.optimize.basic import reads_blocks

_REMEDY = "use the engine 'torch'"


class Engine:
    """The sessions of one optimised graph.

    It is made from the symbolic graph. Its methods get nodes of the same graph with one run's shapes.
    """

    name = "onnxruntime"

    def __init__(self, symbolic: Graph) -> None:
        self._graph = symbolic
        self._symbolic_nodes = {node.name: node for node in symbolic.nodes}
        self._readers = {value: list(users) for value, users in symbolic.users.items()}
        for node in symbolic.nodes:
            for value in values_read(node):
                self._readers[value].append(node)
        self._models: dict[tuple[str, ...], LoadedModel] = {}
        self._trial_results: dict[Hashable, str | None] = {}

    def takes(self, step: Step, *, is_in_place: bool, is_first: bool) -> bool:
        """Whether the step runs on onnxruntime. One of several nodes is a collective, and never does.

        Raises:
            NodeError: The node's rule fails, or gives a model that is invalid. Running on torch would hide that fault.
        """
        node = step[0]
        reason = self._reason_for_torch(node, is_in_place)
        if reason is not None:
            logger.debug("%s runs on torch: %s", node.name, reason)
        return reason is None

    def can_extend(self, steps: Sequence[Step], node: Node) -> bool:
        # The position of a cached attention is checked before its session runs, so that session cannot compute it.
        return not (is_cached_attention(node) and (node.input("position").node,) in steps)

    def partition(self, steps: Sequence[Step]) -> Partition:
        nodes = [node for (node,) in steps]
        names = tuple(node.name for node in nodes)
        if names not in self._models:
            try:
                self._models[names] = self._load([self._symbolic_nodes[name] for name in names], is_trial=False)
            except (LoadError, Unsupported) as error:
                message = f"onnxruntime cannot load the nodes from {nodes[0].label} on: {error}; {_REMEDY}"
                raise NodeError(message) from None
        model = self._models[names]
        values = {value.name: value for node in nodes for value in (*values_read(node), *node.outputs)}
        inputs = [values[name] for name in model.input_names]
        outputs = [values[name] for name in model.output_names]
        session = BoundSession(model, inputs, outputs, attentions=list(filter(is_cached_attention, nodes)))
        return Partition(session.run, session.arguments, outputs)

    def _reason_for_torch(self, node: Node, is_in_place: bool) -> str | None:
        """Return why the node is left to torch, or None if it is not."""
        symbolic = self._symbolic_nodes[node.name]
        try:
            check_supported(symbolic)
        except Unsupported as error:
            return str(error)
        # A shape or a list of axes does not count. It is empty in a sum over all axes, for example.
        types = [*node.types, *(value.type for value in kernel_inputs(node, node.inputs) if value)]
        if not is_resolved(node) or not all(type.is_static for type in types):
            return "a shape depends on data"
        if any(math.prod(type.sizes) == 0 for type in types):
            return "a tensor is empty"
        if is_cached_attention(node) and not is_in_place:
            return "its cache cannot be updated in place"
        used_outputs = tuple(map(self._is_used, symbolic.outputs))
        if not any(used_outputs):
            return "nothing reads its outputs, and a model must have one"
        if reads_blocks(node):  # A trial would have to read the whole weight, and MatMulNBits has only one dtype.
            return None
        input_types = tuple(value and value.type for value in symbolic.inputs)
        key = (node.op, tuple(symbolic.attrs.values()), input_types, used_outputs)
        if key not in self._trial_results:
            self._trial_results[key] = self._try_alone(symbolic)
        return self._trial_results[key]

    def _try_alone(self, node: Node) -> str | None:
        """Load a model of just this node, and return why it is left to torch, or None if it is not.

        Only trying tells whether this build of onnxruntime has kernels for the node's dtypes.
        """
        try:
            self._load([node], is_trial=True)
        except Unsupported as error:
            return str(error)
        except LoadError as error:
            if error.is_missing_kernel:
                return str(error)
            raise NodeError(node.explain(f"onnxruntime refuses the model of this node: {error}; {_REMEDY}")) from None
        return None

    def _is_used(self, value: Value) -> bool:
        return bool(self._graph.users[value])

    def _load(self, nodes: Sequence[Node], *, is_trial: bool) -> LoadedModel:
        """Make the session for these symbolic nodes. In a trial, large weights are inputs, so they are not read."""
        emitter = EngineEmitter(ENGINE_RULES, self._is_used)
        members = set(nodes)
        inputs: dict[Value, str] = {}
        for node in nodes:
            for value in values_read(node):
                is_stored = value.node.is_constant and (not is_trial or value.type.nbytes <= MAX_INLINE_BYTES)
                if value.node not in members and not is_stored and value not in inputs:
                    inputs[value] = emitter.bind(value, f"in{len(inputs)}")
            _translate(emitter, node)

        read_outside = [
            value for node in nodes for value in node.outputs if not members.issuperset(self._readers[value])
        ]
        # No copy is put before an output. So a cache is updated in place if the output is bound to its memory.
        outputs = dict(
            zip(read_outside, emitter.as_outputs([emitter.get(value) for value in read_outside]), strict=True)
        )
        needed = emitter.remove_unused(outputs.values())
        inputs = {value: name for value, name in inputs.items() if name in needed}

        input_types = {name: _without_size_names(value.type) for value, name in inputs.items()}
        input_types |= {last_key_input(node): LAST_KEY_TYPE for node in nodes if is_cached_attention(node)}
        output_types = {name: _without_size_names(value.type) for value, name in outputs.items()}
        loader = SessionLoader()
        model = make_model(
            emitter, self._graph.name, inputs=input_types, outputs=output_types, write_tensor=loader.write_tensor
        )
        return LoadedModel(
            loader.load(model, thread_count=1 if is_trial else torch.get_num_threads()),
            input_names={value.name: name for value, name in inputs.items()},
            output_names={value.name: name for value, name in outputs.items()},
        )


def _translate(emitter: EngineEmitter, node: Node) -> None:
    """Translate a node, and turn a fault in its rule into an error that names it."""
    try:
        emitter.translate(node)
    except (Unsupported, GraphSDKError, MemoryError):
        raise
    except Exception as error:
        problem = f"its rule for onnxruntime failed with {type(error).__name__}: {error}; {_REMEDY}"
        raise NodeError(node.explain(problem)) from error


def _without_size_names(type: TensorType) -> TensorType:
    """Make named sizes unknown. When onnxruntime plans its buffers, it trusts equal names without checking them."""
    if type.shape is None:
        return type
    return type.with_shape(tuple(size if isinstance(size, int) else dims.UNKNOWN for size in type.shape))
