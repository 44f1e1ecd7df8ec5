"""What each operator becomes in fixed point. One that has no rule converts if its decomposition does."""

import functools
import importlib.resources
import json
from collections.abc import Callable, Sequence

import numpy as np

from graphsdk import ops
from graphsdk.builder import value_of
from graphsdk.builder.constants import as_weight
from graphsdk.errors import require
from graphsdk.ir import REGISTRY, ArrayWeight, Node, OpTable, PortKind, Value, dtypes
from graphsdk.ir.dtypes import Array
from graphsdk.ops import fixed, linalg
from graphsdk.ops.arithmetic import is_square
from graphsdk.ops.functions import is_natural
from graphsdk.ops.hcom import HcomReceiveSized
from graphsdk.ops.optimizers import ADAM_SCALARS, ADAM_W_SCALARS, STATE_PORTS
from graphsdk.ops.rules.tensors import as_dtype
from graphsdk.ops.state import Const, Data, Variable
from graphsdk.transforms.fixed_point import accumulators, numbers
from graphsdk.transforms.fixed_point.converter import Accumulator, Converter, Tensor, is_float

# A rule returns the tensors that stand for the node's outputs, or None if it has copied the node by itself.
# The driver adds the rule for If, which converts the branches.
Results = Tensor | Sequence[Tensor] | None
RULES: OpTable[Callable[[Converter, Node], Results]] = OpTable("fixed-point rule")

_LIMB_BASE = 2.0**32
_LARGEST_ACCUMULATED_CONSTANT = 2.0**93


@RULES.register(*(op for op in REGISTRY.values() if op.traits.same_in_fixed_point))
def _same_operator(converter: Converter, node: Node) -> None:
    """Copy a node that only picks, compares, negates or moves its operands."""
    inputs: list[Value | None] = []
    for port, value in zip(node.op.port_of_each(len(node.inputs)), node.inputs, strict=True):
        if value is None:
            inputs.append(None)
        elif port.kind is PortKind.OPERAND:
            inputs.append(value_of(converter.to_fixed(value)))
        else:
            inputs.append(value_of(converter.tensor(value)))
    converter.replay.copy(node, inputs=inputs)


@RULES.register(ops.MaskedFill)
def _masked_fill(converter: Converter, node: Node) -> None:
    require(is_float(node.input("x")), "it has no fixed-point form if value is a float and x is not")
    _same_operator(converter, node)


@RULES.register(ops.Resize)
def _resize(converter: Converter, node: Node) -> None:
    require(node.attrs["mode"] == "nearest", "Resize has no fixed-point form, except in the mode 'nearest'")
    _same_operator(converter, node)


@RULES.register(Data)
def _data(converter: Converter, node: Node) -> Tensor:
    """Take the input in doubles. They hold every fixed value exactly, so a result can be fed again."""
    fed = converter.replay.copy(node, attrs={**node.attrs, "dtype": dtypes.FP64})
    return fixed.ToFixed(converter.replay.tensor(fed.outputs[0]), frac_bits=converter.frac_bits)


@RULES.register(Const)
def _const(converter: Converter, node: Node) -> Tensor | None:
    integers = numbers.scale_and_round(as_weight(node.attrs["value"], dtypes.FP64).read(), converter.frac_bits)
    if np.abs(integers).max(initial=0) <= fixed.LARGEST:
        converter.replay.copy(node, attrs={"value": ArrayWeight(integers.astype(np.int32))})
        return None
    # A constant that does not fit is stored as an accumulator. It then saturates in each run, which reports that.
    limit = _LARGEST_ACCUMULATED_CONSTANT
    exact = np.clip(np.ldexp(integers, converter.frac_bits), -limit, limit)
    limbs = np.stack(np.divmod(exact, _LIMB_BASE), axis=-1).astype(np.int64)
    return converter.narrow(Accumulator(converter.draft.constant(limbs, placement=node.placement)))


@RULES.register(Variable)
def _variable(converter: Converter, node: Node) -> None:
    value = ArrayWeight(numbers.to_state(node.attrs["value"].read(), converter.frac_bits))
    name = numbers.state_name(node.attrs["shared_name"], converter.frac_bits)
    converter.replay.copy(node, attrs={**node.attrs, "value": value, "shared_name": name})


@RULES.register(ops.Cast)
def _cast(converter: Converter, node: Node) -> Tensor:
    x = converter.to_fixed(node.input("x"))
    if is_float(node.outputs[0]):
        return x
    if node.type.dtype is not dtypes.BOOL:
        x = x / (1 << converter.frac_bits)  # An integer division drops the fraction, as the Cast does.
    return as_dtype(x, node.type.dtype)


@RULES.register(ops.Add)
def _add(converter: Converter, node: Node) -> Tensor:
    x1, x2 = converter.to_fixed(node.input("x1")), converter.to_fixed(node.input("x2"))
    return fixed.FixedAdd(x1, x2, frac_bits=converter.frac_bits)


@RULES.register(ops.Sub)
def _subtract(converter: Converter, node: Node) -> Tensor:
    x1, x2 = converter.to_fixed(node.input("x1")), converter.to_fixed(node.input("x2"))
    return fixed.FixedSub(x1, x2, frac_bits=converter.frac_bits)


@RULES.register(ops.Mul)
def _multiply(converter: Converter, node: Node) -> Tensor:
    x1, x2 = accumulators.factors(converter, node)
    return fixed.FixedMul(x1, x2, frac_bits=converter.frac_bits, rounding=converter.rounding)


@RULES.register(ops.Pow)
def _power(converter: Converter, node: Node) -> Results:
    require(is_square(node), "Pow has no fixed-point form, except for the power 2")
    return _multiply(converter, node)


@RULES.register(ops.Div, ops.RealDiv)
def _divide(converter: Converter, node: Node) -> Tensor:
    """Divide by whole numbers, which is all that a mean and its gradient need."""
    problem = f"{node.op.name} has no fixed-point form, except by whole numbers; multiply by the reciprocal"
    dividend, divisor = node.input("x1"), node.input("x2")
    require(is_float(dividend), problem)
    if is_float(divisor):
        require(divisor.node.is_constant, problem)
        elements = divisor.node.attrs["value"].read()
        require(_are_whole_int32(elements), problem)
        integer_divisor = converter.draft.constant(elements, dtypes.INT64, placement=divisor.node.placement)
    else:
        integer_divisor = as_dtype(converter.tensor(divisor), dtypes.INT64)
    return converter.narrow(Accumulator(converter.widen(dividend), integer_divisor))


def _are_whole_int32(elements: Array) -> bool:
    return bool(np.all(elements == np.rint(elements)) and np.all(np.abs(elements) <= fixed.LARGEST))


@RULES.register(ops.FloorDiv)
def _floor_divide(converter: Converter, node: Node) -> Tensor:
    """Both operands have the same scale, so the quotient of their integers is the whole number that is wanted."""
    quotient = ops.FloorDiv(converter.to_fixed(node.input("x1")), converter.to_fixed(node.input("x2")))
    return fixed.ToFixed(quotient, frac_bits=converter.frac_bits)


@RULES.register(ops.Floor)
def _floor(converter: Converter, node: Node) -> Tensor:
    whole = ops.FloorDiv(converter.to_fixed(node.input("x")), 1 << converter.frac_bits)
    return fixed.ToFixed(whole, frac_bits=converter.frac_bits)


@RULES.register(ops.Ceil)
def _ceil(converter: Converter, node: Node) -> Tensor:
    whole = -ops.FloorDiv(-converter.to_fixed(node.input("x")), 1 << converter.frac_bits)
    return fixed.ToFixed(whole, frac_bits=converter.frac_bits)


@RULES.register(*linalg.MATMULS)
def _matmul(converter: Converter, node: Node) -> Tensor:
    return _rounded_product(converter, node, *accumulators.factors(converter, node))


def _rounded_product(converter: Converter, node: Node, x1: Tensor, x2: Tensor) -> Tensor:
    """Add the bias after the rounding, since that is where `shard` adds it when it splits the sum over ranks."""
    x1_is_transposed, x2_is_transposed = linalg.transposes(node)
    product = fixed.FixedMatMul(
        x1,
        x2,
        adj_x1=x1_is_transposed,
        adj_x2=x2_is_transposed,
        frac_bits=converter.frac_bits,
        rounding=converter.rounding,
    )
    bias = linalg.bias_of(node)
    if bias is None:
        return product
    return fixed.FixedAdd(product, converter.to_fixed(bias), frac_bits=converter.frac_bits)


@RULES.register(*accumulators.SUMS)
def _sum(converter: Converter, node: Node) -> Tensor:
    return converter.narrow(accumulators.SUMS[node.op](converter, node))


@RULES.register(ops.ScatterElements)
def _scatter_elements(converter: Converter, node: Node) -> Tensor | None:
    require(node.attrs["reduction"] != "mul", "its reduction 'mul' has no fixed-point form")
    if node.attrs["reduction"] != "add":
        _same_operator(converter, node)
        return None
    indices = ops.Unsqueeze(converter.tensor(node.input("indices")), axes=[-1])
    limbs = ops.ScatterElements(
        indices=ops.ConcatV2([indices, indices], -1),  # Both limbs of an element go to the same place.
        data=converter.widen(node.input("data")),
        updates=converter.widen(node.input("updates")),
        axis=accumulators.axis_with_limbs(node.attrs["axis"]),
        reduction="add",
    )
    return converter.narrow(Accumulator(limbs))


@RULES.register(ops.ScatterNdUpdate)
def _scatter_nd(converter: Converter, node: Node) -> Tensor | None:
    require(node.attrs["reduction"] != "mul", "its reduction 'mul' has no fixed-point form")
    if node.attrs["reduction"] != "add":
        _same_operator(converter, node)
        return None
    x, updates = converter.widen(node.input("x")), converter.widen(node.input("updates"))
    limbs = ops.ScatterNdUpdate(x, converter.tensor(node.input("indices")), updates, reduction="add")
    return converter.narrow(Accumulator(limbs))


@functools.cache
def _fitted_coefficients(function: str) -> ArrayWeight:
    fitted = json.loads(importlib.resources.files(__package__).joinpath("polynomials.json").read_text())
    return ArrayWeight(np.array(fitted[function], np.int32))


def _polynomial_pieces(converter: Converter, function: str) -> Tensor | None:
    """Add the coefficients to the graph, so that a saved graph keeps its bits even if they are fitted anew."""
    return None if converter.exact_functions else converter.draft.constant(_fitted_coefficients(function))


@RULES.register(ops.Sigmoid)
def _sigmoid(converter: Converter, node: Node) -> Tensor:
    pieces = _polynomial_pieces(converter, "sigmoid")
    return fixed.FixedSigmoid(converter.to_fixed(node.input("x")), pieces, frac_bits=converter.frac_bits)


@RULES.register(ops.Tanh)
def _tanh(converter: Converter, node: Node) -> Tensor:
    pieces = _polynomial_pieces(converter, "sigmoid")  # tanh(x) is 2 sigmoid(2x) - 1.
    return fixed.FixedTanh(converter.to_fixed(node.input("x")), pieces, frac_bits=converter.frac_bits)


@RULES.register(ops.Rsqrt)
def _rsqrt(converter: Converter, node: Node) -> Tensor:
    pieces = _polynomial_pieces(converter, "rsqrt")
    return fixed.FixedRsqrt(converter.to_fixed(node.input("x")), pieces, frac_bits=converter.frac_bits)


@RULES.register(ops.Log)
def _log(converter: Converter, node: Node) -> Tensor:
    require(
        is_natural(node.attrs), "Log has no fixed-point form with a base, a scale or a shift; multiply or add those"
    )
    return fixed.FixedLog(converter.to_fixed(node.input("x")), frac_bits=converter.frac_bits)


@RULES.register(ops.ApplyAdam)
def _adam(converter: Converter, node: Node) -> list[Tensor]:
    return _adam_step(converter, node, ADAM_SCALARS, is_adam_w=False, use_nesterov=node.attrs["use_nesterov"])


@RULES.register(ops.ApplyAdamW)
def _adam_w(converter: Converter, node: Node) -> list[Tensor]:
    return _adam_step(converter, node, ADAM_W_SCALARS, is_adam_w=True, maximize=node.attrs["maximize"])


def _adam_step(
    converter: Converter,
    node: Node,
    scalar_ports: Sequence[str],
    *,
    is_adam_w: bool,
    use_nesterov: bool = False,
    maximize: bool = False,
) -> list[Tensor]:
    weight, first_moment, second_moment = (converter.to_fixed(node.input(port)) for port in STATE_PORTS)
    scalars = [converter.to_fixed(node.input(port)) for port in scalar_ports]
    gradient = converter.to_fixed(node.input("grad"))
    settings = ops.ConcatV2([ops.Reshape(scalar, [1]) for scalar in scalars], 0)
    return fixed.FixedAdam(
        weight,
        first_moment,
        second_moment,
        -gradient if maximize else gradient,
        settings,
        is_adam_w=is_adam_w,
        use_nesterov=use_nesterov,
        frac_bits=converter.frac_bits,
        rounding=converter.rounding,
    )


@RULES.register(ops.HcomReceive, HcomReceiveSized)
def _receive(converter: Converter, node: Node) -> None:
    converter.replay.copy(node, attrs={**node.attrs, "dtype": dtypes.INT32})


@RULES.register(ops.HcomAllReduce, ops.HcomReduce, ops.HcomReduceScatter)
def _reduce_over_ranks(converter: Converter, node: Node) -> Tensor | None:
    """Send every sum as an accumulator, so that the ranks agree on its type however each computed its part."""
    require(node.attrs["reduction"] != "prod", "its reduction 'prod' has no fixed-point form")
    if node.attrs["reduction"] != "sum":
        _same_operator(converter, node)
        return None
    part = accumulators.contribution(converter, node.input("x"))
    (limbs,) = converter.draft.add(node.op, [part.limbs], node.attrs)
    total = Accumulator(limbs, part.divisor)
    converter.accumulators[node.outputs[0]] = total
    return converter.narrow(total)


@RULES.register(ops.MatmulAllReduce)
def _matmul_all_reduce(converter: Converter, node: Node) -> Tensor:
    require(is_float(node.input("x1")), "it has no fixed-point form on int8")
    limbs = accumulators.matrix_product(converter, node, [node.optional_input("bias"), node.optional_input("x3")])
    return converter.narrow(Accumulator(ops.HcomAllReduce(limbs, "sum", node.attrs["group"])))


@RULES.register(ops.MatmulReduceScatter)
def _matmul_reduce_scatter(converter: Converter, node: Node) -> Tensor:
    limbs = accumulators.matrix_product(converter, node, [node.optional_input("bias")])
    own_limbs = ops.HcomReduceScatter(limbs, "sum", node.attrs["group"], node.attrs["rank_size"])
    return converter.narrow(Accumulator(own_limbs))


@RULES.register(ops.AllGatherMatmul)
def _all_gather_matmul(converter: Converter, node: Node) -> list[Tensor]:
    x1, x2 = accumulators.factors(converter, node)
    gathered = ops.HcomAllGather(x1, node.attrs["rank_size"], node.attrs["group"])
    gather_out = gathered if node.attrs["is_gather_out"] else converter.draft.constant([], x1.data_type)
    return [_rounded_product(converter, node, gathered, x2), gather_out]
