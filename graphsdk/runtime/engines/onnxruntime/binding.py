"""Running a session on the memory of torch's tensors, for one set of shapes."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from graphsdk.errors import RuleError
from graphsdk.ir import Node, TensorType, Value, dtypes
from graphsdk.runtime.engines.nodes import NodeError, check_fits
from graphsdk.runtime.engines.onnxruntime import internals
from graphsdk.runtime.engines.onnxruntime.attention import LAST_KEY_TYPE, is_cached_attention, last_key_input
from graphsdk.runtime.engines.tensors import TORCH

_MAX_PERSISTENT_BYTES = 1 << 20  # Larger outputs are allocated in each run, so that they are freed at their last use.


class LoadedModel(NamedTuple):
    """An onnxruntime session. The dicts lead from the name of a value in the graph to its name in the model."""

    session: Any
    input_names: dict[str, str]
    output_names: dict[str, str]


class _CacheWrite(NamedTuple):
    """What a run needs in order to tell a cached attention where to write."""

    node: Node
    position_index: int  # where its position is among the arguments of `BoundSession.run`
    token_count: int
    capacity: int
    last_key: Any  # the memory of the session's input


class _Slot:
    """One input or output of a session. It is bound anew only when its memory has moved."""

    def __init__(self, bind: Callable[..., None], name: str, type: TensorType) -> None:
        self.type = type
        self._bind = bind
        self._name = name
        self._address = -1

    def allocate(self) -> torch.Tensor:
        return torch.empty(self.type.sizes, dtype=TORCH[self.type.dtype])

    def bind(self, tensor: torch.Tensor) -> torch.Tensor:
        address = tensor.data_ptr()
        if address != self._address:
            self._bind(self._name, "cpu", 0, dtypes.onnx_number(self.type.dtype), self.type.sizes, address)
            self._address = address
        return tensor


def _cache_updated_by(value: Value) -> Value | None:
    """If the value is the next state of a KV cache, return the input that holds that cache."""
    node = value.node
    port = node.traits.updated_ports.get(value.index) if is_cached_attention(node) else None
    return None if port is None else node.input(port)


class BoundSession:
    """A session with its inputs and outputs bound for one set of shapes.

    Attributes:
        arguments: The values that `run` takes: the model's inputs, and then the position of each cached attention.
        persistent_buffers: The outputs whose memory every run overwrites.
    """

    def __init__(
        self, model: LoadedModel, inputs: Sequence[Value], outputs: Sequence[Value], attentions: Sequence[Node]
    ) -> None:
        binding = model.session.io_binding()
        self._binding = binding  # The function below may hold only its native part.
        self._run_session = internals.bound_run(model.session, binding)
        self._inputs = [_Slot(binding.bind_input, model.input_names[value.name], value.type) for value in inputs]
        self.arguments = list(inputs)

        self._cache_writes = []
        for node in attentions:
            slot = _Slot(binding.bind_input, last_key_input(node), LAST_KEY_TYPE)
            write = _CacheWrite(
                node,
                position_index=len(self.arguments),
                token_count=node.input("key").type.sizes[2],
                capacity=node.input("key_cache").type.sizes[2],
                last_key=slot.bind(slot.allocate()).numpy().data,
            )
            self._cache_writes.append(write)
            self.arguments.append(node.input("position"))

        # Each output has a slot, and may have the index of the input that it overwrites, or else a persistent buffer.
        self._outputs: list[tuple[_Slot, int | None, torch.Tensor | None]] = []
        for value in outputs:
            slot = _Slot(binding.bind_output, model.output_names[value.name], value.type)
            cache = _cache_updated_by(value)
            if cache is not None:
                self._outputs.append((slot, inputs.index(cache), None))
            elif value.type.nbytes <= _MAX_PERSISTENT_BYTES:
                self._outputs.append((slot, None, slot.allocate()))
            else:
                self._outputs.append((slot, None, None))
        self.persistent_buffers = [buffer for _, _, buffer in self._outputs if buffer is not None]

        # The inputs and the results of the last run, if they are small enough to be kept alive.
        self._last_bound: tuple[Sequence[torch.Tensor], Any] | None = None

    def run(self, *tensors: Any) -> Any:
        """Run the session. In a decoder's steps it gets the very tensors that it got before, and binds nothing."""
        if self._last_bound is None or not all(map(operator.is_, tensors, self._last_bound[0])):
            inputs, results = self._bind(tensors)
        else:
            inputs, results = self._last_bound
        for node, position_index, token_count, capacity, last_key in self._cache_writes:
            position = tensors[position_index].item()
            try:
                check_fits(position, token_count, capacity)
            except RuleError as error:
                raise NodeError(node.explain(error)) from None
            last_key[0] = position + token_count - 1
        try:
            self._run_session()
        except Exception as error:
            raise NodeError(f"onnxruntime failed: {error}; the engine 'torch' may say more") from None
        del inputs  # Any contiguous copies among them had to live until the session had read them.
        return results

    def _bind(self, tensors: Sequence[torch.Tensor]) -> tuple[Sequence[torch.Tensor], Any]:
        """Bind the memory for one run. Return the bound inputs, and the results in the form that a kernel returns."""
        inputs = [slot.bind(tensor.contiguous()) for slot, tensor in zip(self._inputs, tensors, strict=False)]
        outputs = []
        cache_ids = set()
        for slot, cache_index, buffer in self._outputs:
            if cache_index is not None:
                buffer = inputs[cache_index]
                cache_ids.add(id(buffer))
            elif buffer is None:
                buffer = slot.allocate()
            outputs.append(slot.bind(buffer))

        bound = inputs, outputs[0] if len(outputs) == 1 else outputs
        # Holding on to a cache costs nothing, since its variable does so too.
        is_cheap_to_keep = all(
            id(tensor) in cache_ids or tensor.untyped_storage().nbytes() <= _MAX_PERSISTENT_BYTES
            for tensor in (*inputs, *outputs)
        )
        self._last_bound = bound if is_cheap_to_keep else None
        return bound
