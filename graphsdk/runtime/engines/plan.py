"""A plan, which is a flat list of kernel calls over numbered slots, and the loop that runs it."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch

from graphsdk.errors import GraphError, RuleError
from graphsdk.ir import Node, TensorType, Value
from graphsdk.runtime.engines.kernels import Kernel
from graphsdk.runtime.engines.nodes import NodeError, which_inputs_are_static

Tensor = torch.Tensor


class KernelCall(NamedTuple):
    """One call of a kernel in a plan.

    Attributes:
        kernel: The function to call.
        inputs: The slots of its arguments.
        output: The slot of its result, or a slot for each if it returns a sequence.
        last_uses: The slots that nothing reads afterwards. Clearing them frees their memory.
        nodes: The node that it computes. A batch of all-reduces and another engine's partition have several.
        engine: The engine that runs it, for profiles.
        timed_kernel: For a partition that can time its own nodes: the kernel, with a list of spans as first argument.
    """

    kernel: Kernel
    inputs: tuple[int, ...]
    output: int | tuple[int, ...]
    last_uses: tuple[int, ...]
    nodes: tuple[Node, ...]
    engine: str = "torch"
    timed_kernel: Kernel | None = None


# An observer gets each call with its arguments, and must run the kernel and return its result.
Observer = Callable[[KernelCall, list[Any]], Any]


class Plan(NamedTuple):
    """Everything that one rank does to run a graph on inputs of given shapes.

    Attributes:
        slots: What each slot holds as a run starts, which is a constant or None.
        inputs: The slot of each input.
        steps: The kernel calls, in order.
        outputs: The slot of each output.
    """

    slots: list[Tensor | None]
    inputs: list[int]
    steps: list[KernelCall]
    outputs: list[int]

    def run(self, inputs: Iterable[Tensor], observer: Observer | None = None) -> list[Tensor]:
        """Call the kernels in order, and return the outputs. A failure is raised as a NodeError that names the node."""
        slots: list[Any] = self.slots.copy()
        for slot, tensor in zip(self.inputs, inputs, strict=False):
            slots[slot] = tensor
        try:
            for call in self.steps:
                kernel, sources, target, last_uses, _, _, _ = call
                if observer is not None:
                    result = observer(call, [slots[slot] for slot in sources])
                elif len(sources) == 2:  # Spelling out the usual cases takes a third off the time of a tiny call.
                    result = kernel(slots[sources[0]], slots[sources[1]])
                elif len(sources) == 1:
                    result = kernel(slots[sources[0]])
                else:
                    result = kernel(*[slots[slot] for slot in sources])
                if isinstance(target, int):
                    slots[target] = result
                else:
                    for slot, tensor in zip(target, result, strict=True):
                        slots[slot] = tensor
                # Only the slots may keep tensors alive, so that clearing one frees its memory.
                result = tensor = None  # type: ignore[assignment]
                for slot in last_uses:
                    slots[slot] = None
        except GraphError as error:  # It comes from a type rule that could be checked only now, and names the node.
            raise NodeError(str(error)) from None
        except RuleError as error:
            raise NodeError(call.nodes[0].explain(error)) from None
        except (RuntimeError, MemoryError) as error:
            raise NodeError(call.nodes[0].explain(f"{type(error).__name__}: {error}")) from None
        return [slots[slot] for slot in self.outputs]


def outputs_of(result: Any) -> Sequence[Tensor]:
    """Return a kernel's result as a sequence, even if it is a single tensor."""
    return (result,) if isinstance(result, Tensor) else result


def actual_input_types(node: Node, tensors: Sequence[Tensor | None]) -> tuple[TensorType | None, ...]:
    """Return the types of a node's inputs with the shapes of these tensors, and the elements of the static ones."""
    types: list[TensorType | None] = []
    for value, tensor, is_static in zip(node.inputs, tensors, which_inputs_are_static(node), strict=True):
        if value is None or tensor is None:
            types.append(None)
        else:
            elements = tuple(tensor.reshape(-1).tolist()) if is_static else None
            types.append(TensorType(value.type.dtype, tuple(tensor.shape), elements))
    return tuple(types)


def resolved(node: Node, tensors: Sequence[Tensor | None]) -> Node:
    """Return a copy of the node whose inputs have the types of these tensors. Making it runs the type rule again."""
    inputs: list[Value | None] = []
    for value, type in zip(node.inputs, actual_input_types(node, tensors), strict=True):
        inputs.append(None if value is None or type is None else value._replace(type=type))
    return Node(node.op, node.name, tuple(inputs), node.attrs, source=node.source)
