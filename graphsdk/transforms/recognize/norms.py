"""Finding RMS norms and layer norms over the last dimension."""

from typing import NamedTuple

from graphsdk import ops
from graphsdk.ir import Graph, Value, dims, dtypes
from graphsdk.ops.define import Tensor
from graphsdk.ops.rules.tensors import as_dtype, scalar_like
from graphsdk.transforms.recognize.matching import (
    DIVISIONS,
    Lookup,
    Replacement,
    argument_of,
    in_either_order,
    number_in,
    operands_of,
    producer,
)


class _Norm(NamedTuple):
    x: Value
    epsilon: float
    is_centred: bool
    gamma: Value | None = None
    beta: Value | None = None


def find_norm(graph: Graph, value: Value) -> Replacement | None:
    norm = _shifted_norm(value) or _scaled_norm(value) or _plain_norm(value)
    if norm is None or norm.x.type.shape != value.type.shape or not dims.is_static((value.type.shape or ())[-1]):
        return None

    def replace(new: Lookup) -> Tensor:
        # In a half type, the operators compute in fp32 by themselves.
        narrow = argument_of(norm.x, ops.Cast)
        is_widened = narrow is not None and narrow.type.dtype is value.type.dtype and narrow.type.dtype in dtypes.HALVES
        x = new(narrow if narrow is not None and is_widened else norm.x)

        def parameter(given: Value | None, default: float) -> Tensor:
            return ops.Fill(value.type.sizes[-1:], scalar_like(x, default)) if given is None else new(given)

        gamma = parameter(norm.gamma, 1)
        if norm.is_centred:
            beta = parameter(norm.beta, 0)
            y = ops.LayerNorm(x, gamma, beta, begin_norm_axis=-1, begin_params_axis=-1, epsilon=norm.epsilon).y
        else:
            y = ops.RmsNorm(x, gamma, epsilon=norm.epsilon).y
        return as_dtype(y, value.type.dtype)

    return replace


def _is_parameter_for(vector: Value, x: Value) -> bool:
    return vector.type.dtype in dtypes.FLOATS and vector.type.shape == (x.type.shape or ())[-1:]


def _shifted_norm(value: Value) -> _Norm | None:
    for scaled, beta in in_either_order(value, ops.Add):
        norm = _scaled_norm(scaled) if _is_parameter_for(beta, scaled) else None
        if norm and norm.is_centred:
            return norm._replace(beta=beta)
    return None


def _scaled_norm(value: Value) -> _Norm | None:
    for normalized, gamma in in_either_order(value, ops.Mul):
        if _is_parameter_for(gamma, normalized) and (norm := _plain_norm(_before_rounding(normalized, value))):
            return norm._replace(gamma=gamma)
    return None


def _before_rounding(value: Value, result: Value) -> Value:
    """Skip a cast to the half type that the result has too. Llama rounds there, and the operator only at its end."""
    source = argument_of(value, ops.Cast)
    is_rounding = value.type.dtype is result.type.dtype and value.type.dtype in dtypes.HALVES
    return source if source is not None and is_rounding else value


def _plain_norm(value: Value) -> _Norm | None:
    """Match x / sqrt(mean(x^2) + epsilon), where x may be y - mean(y)."""
    candidates = [(x, argument_of(root, ops.Sqrt)) for x, root in operands_of(value, *DIVISIONS)]
    candidates += [(x, _under_reciprocal_root(factor)) for x, factor in in_either_order(value, ops.Mul)]
    for x, radicand in candidates:
        for mean_square, epsilon in in_either_order(radicand, ops.Add) if radicand else ():
            number = number_in(epsilon)
            squared = _averaged(mean_square)
            base = _base_of_square(squared) if squared else None
            if number is not None and number >= 0 and base and _is_same(base, x):
                centred = [y for y, mean in operands_of(x, ops.Sub) if _averaged(mean) == y]
                return _Norm(centred[0] if centred else base, number, is_centred=bool(centred))
    return None


def _is_same(base: Value, x: Value) -> bool:
    """Whether two values are equal: the same one, the same cast or difference, or a half type and its cast to fp32."""
    if base == x or (argument_of(base, ops.Cast) == x and x.type.dtype in dtypes.HALVES):
        return base.type.dtype in dtypes.FLOATS
    is_repeatable = producer(base, ops.Cast, ops.Sub) and producer(x, base.node.op)
    return bool(is_repeatable) and base.node.inputs == x.node.inputs and base.type == x.type


def _under_reciprocal_root(value: Value) -> Value | None:
    roots = [argument_of(value, ops.Reciprocal)]
    roots += [root for one, root in operands_of(value, *DIVISIONS) if number_in(one) == 1]
    radicands = [argument_of(root, ops.Sqrt) for root in roots if root]
    radicands += [base for base, power in operands_of(value, ops.Pow) if number_in(power) == -0.5]
    return argument_of(value, ops.Rsqrt) or next(filter(None, radicands), None)


def _averaged(value: Value) -> Value | None:
    """Return x, if the value is its mean over the last dimension."""
    node = producer(value, ops.ReduceMean)
    if node is None or not node.attrs["keep_dims"] or not value.type.shape:
        return None
    return node.input("x") if node.input("axes").type.ints in ((-1,), (len(value.type.shape) - 1,)) else None


def _base_of_square(value: Value) -> Value | None:
    bases = [base for base, power in operands_of(value, ops.Pow) if number_in(power) == 2 or power.type.ints == (2,)]
    bases += [first for first, second in operands_of(value, ops.Mul) if first == second]
    return bases[0] if bases else None
