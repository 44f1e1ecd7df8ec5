"""A flat list of kernel calls over numbered slots, and the loop that runs it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from graphsdk.errors import GraphError, RuleError, RunError
from graphsdk.ir import Node, PortKind, TensorType
from graphsdk.runtime.engines.kernels import Kernel

T = TypeVar("T")
Tensor = torch.Tensor
# Called in place of each step's kernel, with the step and its inputs.
Observer = Callable[["Step", list[Any]], Any]


class Step(NamedTuple):
    kernel: Kernel
    inputs: tuple[int, ...]
    output: int | tuple[int, ...]
    last_uses: tuple[int, ...]  # slots to clear afterwards
    nodes: tuple[Node, ...]  # one, but for a batch of all-reduces or an onnxruntime session
    engine: str = "torch"


class Plan(NamedTuple):
    slots: list[Tensor | None]  # as a run starts: constants, and None for everything else
    inputs: list[int]
    steps: list[Step]
    outputs: list[int]

    def run(self, inputs: Sequence[Tensor], observer: Observer | None = None) -> list[Tensor]:
        slots: list[Any] = self.slots.copy()
        for slot, tensor in zip(self.inputs, inputs, strict=False):
            slots[slot] = tensor
        try:
            for step in self.steps:
                kernel, sources, target, last_uses, _, _ = step
                if observer is not None:
                    result = observer(step, [slots[slot] for slot in sources])
                elif len(sources) == 2:  # Spelling out the usual cases takes a third off a tiny step.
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
                result = tensor = None  # type: ignore[assignment]
                for slot in last_uses:
                    slots[slot] = None
        except GraphError as error:  # A rule that could be checked only now.
            raise NodeError(str(error)) from None
        except RuleError as error:
            raise NodeError(step.nodes[0].explain(error)) from None
        except (RuntimeError, MemoryError) as error:
            raise NodeError(step.nodes[0].explain(f"{type(error).__name__}: {error}")) from None
        return [slots[slot] for slot in self.outputs]


class NodeError(RunError):
    """A node failed. The rank that ran it adds its number to the message."""


def outputs_of(result: Any) -> Sequence[Tensor]:
    return (result,) if isinstance(result, Tensor) else result


def _is_static_port(node: Node) -> list[bool]:
    return [port.kind is PortKind.STATIC for port in node.op.port_of_each(len(node.inputs))]


def kernel_inputs(node: Node, items: Sequence[T]) -> list[T]:
    return [item for item, is_static in zip(items, _is_static_port(node), strict=True) if not is_static]


def is_resolved(node: Node) -> bool:
    """Whether a kernel can be made before the run. If not, some shape or axis depends on data."""
    return all(
        value is None or (value.type.ints is not None if is_static else value.type.is_static)
        for value, is_static in zip(node.inputs, _is_static_port(node), strict=True)
    )


def resolution_key(node: Node, tensors: Sequence[Tensor | None]) -> tuple[TensorType | None, ...]:
    """The inputs' types, with all that the tensors tell."""
    return tuple(
        None
        if value is None or tensor is None
        else TensorType(
            value.type.dtype, tuple(tensor.shape), tuple(tensor.reshape(-1).tolist()) if is_static else None
        )
        for value, tensor, is_static in zip(node.inputs, tensors, _is_static_port(node), strict=True)
    )


def resolved(node: Node, tensors: Sequence[Tensor | None]) -> Node:
    """The node for these very inputs. Making it runs its type rule."""
    types = resolution_key(node, tensors)
    inputs = tuple(value and type and value._replace(type=type) for value, type in zip(node.inputs, types, strict=True))
    return Node(node.op, node.name, inputs, node.attrs, source=node.source)
