"""Running a session on the memory of torch's tensors, for one set of shapes."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from graphsdk.errors import RuleError
from graphsdk.ir import Node, TensorType, Value, dtypes
from graphsdk.runtime.engines.nodes import NodeError, check_fits
from graphsdk.runtime.engines.onnxruntime.attention import LAST_KEY_TYPE, is_cached_attention, last_key_input
from graphsdk.runtime.engines.tensors import TORCH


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
    """

    def __init__(
        self, model: LoadedModel, inputs: Sequence[Value], outputs: Sequence[Value], attentions: Sequence[Node]
    ) -> None:
        self._session = model.session
        self._binding = binding = model.session.io_binding()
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

        # Each output has a slot, and may have the index of the input that it overwrites.
        self._outputs: list[tuple[_Slot, int | None]] = []
        for value in outputs:
            slot = _Slot(binding.bind_output, model.output_names[value.name], value.type)
            cache = _cache_updated_by(value)
            self._outputs.append((slot, None if cache is None else inputs.index(cache)))

    def run(self, *tensors: Any) -> Any:
        """Run the session, and return its outputs in the form that a kernel returns."""
        inputs = [slot.bind(tensor.contiguous()) for slot, tensor in zip(self._inputs, tensors, strict=False)]
        outputs = [slot.bind(slot.allocate() if index is None else inputs[index]) for slot, index in self._outputs]
        for node, position_index, token_count, capacity, last_key in self._cache_writes:
            position = tensors[position_index].item()
            try:
                check_fits(position, token_count, capacity)
            except RuleError as error:
                raise NodeError(node.explain(error)) from None
            last_key[0] = position + token_count - 1
        try:
            self._session.run_with_iobinding(self._binding)
        except Exception as error:
            raise NodeError(f"onnxruntime failed: {error}; the engine 'torch' may say more") from None
        return outputs[0] if len(outputs) == 1 else outputs
