"""The few operators on complex numbers with which models such as Llama 4 rotate their queries and keys.

A graph has no complex dtype. It holds a complex tensor with one more dimension, for the real and the imaginary part.
"""

from collections.abc import Callable
from typing import Any

from graphsdk import ops
from graphsdk.errors import require
from graphsdk.formats.torch.memory import TorchTensor
from graphsdk.formats.torch.rules.call import RULES, TorchCall, complex_rule
from graphsdk.ops.define import Tensor

# These only move the elements of their first argument, so their ordinary rules serve each part.
_MOVES = (
    *("alias", "clone", "contiguous", "detach", "expand", "permute", "transpose.int", "unsqueeze", "squeeze.dim"),
    *("view", "reshape", "_unsafe_view", "slice.Tensor", "select.int", "index.Tensor", "index_select"),
)


def _joined(call: TorchCall, real: Tensor, imaginary: Tensor) -> Tensor:
    parts = [call.broadcast(call.cast(part), call.sizes()) for part in (real, imaginary)]
    return ops.ConcatV2([ops.Unsqueeze(part, axes=[-1]) for part in parts], -1)


def _parts(call: TorchCall, position: int, value: Any) -> tuple[Tensor, Tensor]:
    """Return the real and the imaginary part of the argument at this position, which may also be a real number."""
    argument = call.arguments[position]
    if isinstance(argument, TorchTensor) and argument.fake.is_complex():
        return call.cast(value[..., 0]), call.cast(value[..., 1])
    if isinstance(value, complex):
        return call.cast(value.real), call.cast(value.imag)
    return call.cast(value), call.cast(0)


def _move(name: str) -> Callable[..., Tensor]:
    def translate(call: TorchCall, x: Tensor, *how: Any) -> Tensor:
        return _joined(call, *(RULES[name](call, part, *how) for part in _parts(call, 0, x)))

    return translate


for _name in _MOVES:
    complex_rule(_name)(_move(_name))


@complex_rule("view_as_complex", "view_as_real")
def _same_parts(call: TorchCall, x: Tensor) -> Tensor:
    return x


@complex_rule("sym_size.int", "_assert_tensor_metadata")
def _known_from_tracing(call: TorchCall, *arguments: Any) -> None:
    """Add nothing."""


@complex_rule("_to_copy", "to.dtype", "to.device", "to.dtype_layout")
def _convert(call: TorchCall, x: Tensor) -> Tensor:
    require(call.fake_result.is_complex(), "it drops an imaginary part; take `real` instead")
    return x if call.arguments[0].fake.is_complex() else _joined(call, x, call.cast(0))


@complex_rule("complex")
def _complex(call: TorchCall, real: Tensor, imaginary: Tensor) -> Tensor:
    return _joined(call, real, imaginary)


@complex_rule("polar")
def _polar(call: TorchCall, length: Tensor, angle: Tensor) -> Tensor:
    return _joined(call, length * ops.Cos(angle), length * ops.Sin(angle))


@complex_rule("mul.Tensor", "mul.Scalar")
def _mul(call: TorchCall, x: Any, other: Any) -> Tensor:
    (a, b), (c, d) = _parts(call, 0, x), _parts(call, 1, other)
    return _joined(call, a * c - b * d, a * d + b * c)
