"""`fixed_point`, and what each operator becomes."""

import functools
import importlib.resources
import json
from collections.abc import Callable, Sequence
from typing import Any, get_args

import numpy as np

from graphsdk import ops
from graphsdk.builder import node_of, remove_dead_nodes, value_of
from graphsdk.builder.constants import as_weight
from graphsdk.errors import ConfigError, GraphError, RuleError, require
from graphsdk.ir import REGISTRY, ArrayWeight, Node, OpTable, PortKind, dtypes
from graphsdk.ir.graph import Graph, GraphsT, map_graphs
from graphsdk.ops import fixed, linalg
from graphsdk.ops.arithmetic import is_square
from graphsdk.ops.control import branches
from graphsdk.ops.functions import is_natural
from graphsdk.ops.linalg import MATMULS
from graphsdk.ops.rules.tensors import as_dtype
from graphsdk.ops.state import Const, Data, Variable
from graphsdk.transforms.decompose import decompose
from graphsdk.transforms.fixed_point import numbers
from graphsdk.transforms.fixed_point.writer import Format, Tensor, Wide, Writer, is_float

Results = Tensor | Sequence[Tensor] | None  # None: the rule has copied the node.
Rule = Callable[[Writer, Node], Results]
RULES: OpTable[Rule] = OpTable("fixed-point rule")
rule = RULES.register
_WHERE_LISTED = "docs/operator-support.md shows which operators have one"


def fixed_point(
    graph: GraphsT, frac_bits: int = 24, *, rounding: fixed.Rounding = "stochastic", exact_functions: bool = False
) -> GraphsT:
    """The graph, Program or list of graphs in int32 fixed point. It takes floats, and gives its floats as doubles.

    Products round pseudo-stochastically, or to the "nearest" even. With `exact_functions`, Sigmoid, Tanh and Rsqrt
    give what a full table would, in place of polynomials.
    """
    if not isinstance(frac_bits, int | np.integer) or frac_bits not in fixed.FRAC_BITS:
        raise ConfigError(f"frac_bits must be even, from 2 to 30; got {frac_bits!r:.40}")
    if rounding not in get_args(fixed.Rounding):
        raise ConfigError(f"rounding must be 'stochastic' or 'nearest'; got {rounding!r:.40}")
    format = Format(int(frac_bits), rounding, bool(exact_functions))
    return map_graphs(lambda own: _converted(own, format), graph)


def _converted(graph: Graph, format: Format, is_branch: bool = False) -> Graph:
    """A branch takes and gives fixed values."""
    graph = _decomposed(remove_dead_nodes(graph))
    w = Writer(graph, format)
    for node in graph.nodes:
        with w.replay.at(node):
            try:
                _convert(w, node, is_branch)
            except RuleError as error:
                raise GraphError(f"fixed_point: {node.explain(error)}") from None
    for value in dict.fromkeys(graph.outputs):
        if is_float(value) and not is_branch:
            with w.replay.at(value.node):
                w.replay.values[value] = value_of(fixed.FromFixed(w.plain(value), **w.bits))
    return remove_dead_nodes(w.replay.finish())


def _lacks_rule(node: Node) -> bool:
    return node.op not in RULES and any(map(is_float, (*node.operands, *node.outputs)))


def _decomposed(graph: Graph) -> Graph:
    """Replace each operator that has no rule by its decomposition, or say which step of that has no rule either."""
    decomposed = decompose(graph, _lacks_rule)
    if decomposed is graph:
        return graph
    for node in graph.nodes:
        if node.op.rules.decomposition and _lacks_rule(node):
            steps = (step for step in decomposed.nodes if node.name in (step.name, step.name.rpartition("/")[0]))
            if step := next(filter(_lacks_rule, steps), None):
                problem = f"{node.op.name} has no fixed-point form, because it is computed with {step.op.name}"
                raise GraphError(f"fixed_point: {node.explain(f'{problem}; {_WHERE_LISTED}')}")
    return decomposed


def _convert(w: Writer, node: Node, is_branch: bool) -> None:
    require(node.op.name not in ("ToFixed", "FromFixed"), "the graph is in fixed point already")
    if not node.subgraphs and not any(map(is_float, (*node.operands, *node.outputs))):
        w.replay.copy(node)
    elif node.is_input and is_branch:
        w.replay.copy(node, attrs={**node.attrs, "dtype": dtypes.INT32})
    elif node.op not in RULES:
        raise RuleError(f"{node.op.name} has no fixed-point form; {_WHERE_LISTED}")
    else:
        start = len(w.draft.nodes)
        if (results := RULES[node.op](w, node)) is None:
            return
        results = [results] if isinstance(results, Tensor) else results
        w.replay.replace(node, [value_of(tensor) for tensor in results])
        for added in w.draft.nodes[start:]:  # Reports and fetches then go by the user's names.
            if added is node_of(results[0]) and not node.is_input:
                w.draft.rename(added, node.name)
            elif added.traits.saturates or added.effect:
                w.draft.rename(added, w.draft.fresh_name(f"{node.name}/{added.op.name}"))


@rule(*(op for op in REGISTRY.values() if op.traits.same_in_fixed_point))
def _unchanged(w: Writer, node: Node) -> None:
    ports = zip(node.op.port_of_each(len(node.inputs)), node.inputs, strict=True)
    w.replay.copy(
        node, inputs=[x and value_of((w.fixed if port.kind is PortKind.OPERAND else w.plain)(x)) for port, x in ports]
    )


@rule(ops.MaskedFill)
def _masked_fill(w: Writer, node: Node) -> None:
    require(is_float(node.input("x")), "x must be a float if value is")
    _unchanged(w, node)


@rule(Data)
def _data(w: Writer, node: Node) -> Tensor:
    """In doubles, which hold every fixed value, so that a result can be fed again."""
    fed = w.replay.copy(node, attrs={**node.attrs, "dtype": dtypes.FP64})
    return fixed.ToFixed(w.replay.tensor(fed.outputs[0]), **w.bits)


@rule(Const)
def _const(w: Writer, node: Node) -> Tensor | None:
    raw = numbers.scaled(as_weight(node.attrs["value"], dtypes.FP64).read(), w.format.frac_bits)
    if np.abs(raw).max(initial=0) <= fixed.LARGEST:
        w.replay.copy(node, attrs={"value": ArrayWeight(raw.astype(np.int32))})
        return None
    # It stays wide, so that each run reports it.
    limbs = np.divmod(np.clip(np.ldexp(raw, w.format.frac_bits), -(2.0**93), 2.0**93), 2.0**32)
    return w.narrow(Wide(w.draft.constant(np.stack(limbs, -1).astype(np.int64))))


@rule(Variable)
def _variable(w: Writer, node: Node) -> None:
    value = ArrayWeight(numbers.to_state(node.attrs["value"].read(), w.format.frac_bits))
    name = numbers.state_name(node.attrs["shared_name"], w.format.frac_bits)
    w.replay.copy(node, attrs={**node.attrs, "value": value, "shared_name": name})


@rule(ops.HcomReceive)
def _receive(w: Writer, node: Node) -> None:
    w.replay.copy(node, attrs={**node.attrs, "dtype": dtypes.INT32})


@rule(ops.If)
def _if(w: Writer, node: Node) -> None:
    w.replay.copy(node, attrs={name: _converted(branch, w.format, True) for name, branch in branches(node).items()})


@rule(ops.Cast)
def _cast(w: Writer, node: Node) -> Tensor:
    x = w.fixed(node.operands[0])
    if is_float(node.outputs[0]):
        return x
    return as_dtype(x if node.type.dtype is dtypes.BOOL else x / (1 << w.format.frac_bits), node.type.dtype)


@rule(ops.Add, ops.Sub)
def _add(w: Writer, node: Node) -> Tensor:
    return (fixed.FixedAdd if node.op.name == "Add" else fixed.FixedSub)(*map(w.fixed, node.operands), **w.bits)


@rule(ops.Mul, ops.Pow)
def _mul(w: Writer, node: Node) -> Tensor:
    require(node.op.name == "Mul" or is_square(node), "Pow has no fixed-point form, but for the power 2")
    return fixed.FixedMul(*w.factors(node), **w.rounded)


@rule(ops.Div, ops.RealDiv)
def _div(w: Writer, node: Node) -> Tensor:
    """As in a mean and its gradient."""
    x, by = node.operands
    whole = by.node.attrs["value"].read() if by.node.is_constant and is_float(by) else None
    is_whole = whole is not None and bool(((whole == np.rint(whole)) & (np.abs(whole) <= fixed.LARGEST)).all())
    require(
        is_float(x) and (is_whole or not is_float(by)),
        f"{node.op.name} has no fixed-point form, but by whole numbers; multiply by the reciprocal",
    )
    divisor = w.draft.constant(whole, dtypes.INT64) if is_whole else as_dtype(w.plain(by), dtypes.INT64)
    return w.narrow(Wide(w.widened(x), divisor))


@rule(*MATMULS)
def _matmul(w: Writer, node: Node) -> Tensor:
    """The bias comes after the rounding, as it does where `shard` adds it after an all-reduce."""
    flip1, flip2 = linalg.transposes(node)
    y = fixed.FixedMatMul(*w.factors(node), adj_x1=flip1, adj_x2=flip2, **w.rounded)
    return fixed.FixedAdd(y, w.fixed(bias), **w.bits) if (bias := linalg.bias_of(node)) else y


@rule(*(op for op in REGISTRY.values() if op.traits.sums_elements))
def _sum(w: Writer, node: Node) -> Tensor:
    return w.narrow(w.total(node))


@rule(ops.ScatterElements)
def _scatter_elements(w: Writer, node: Node) -> Results:
    (data, indices, updates), axis = node.operands, node.attrs["axis"]
    require(node.attrs["reduction"] != "mul", "its reduction 'mul' has no fixed-point form")
    if node.attrs["reduction"] == "none":
        return _unchanged(w, node)
    index = ops.ConcatV2([ops.Unsqueeze(w.plain(indices), axes=[-1])] * 2, -1)
    total = ops.ScatterElements(w.widened(data), index, w.widened(updates), axis=axis - (axis < 0), reduction="add")
    return w.narrow(Wide(total))


@functools.cache
def _pieces(name: str) -> ArrayWeight:
    fitted = json.loads(importlib.resources.files(__package__).joinpath("polynomials.json").read_text())
    return ArrayWeight(np.array(fitted[name], np.int32))


@rule(ops.Sigmoid, ops.Tanh, ops.Rsqrt)
def _function(w: Writer, node: Node) -> Tensor:
    """The coefficients go into the graph, so that a saved graph keeps its bits whatever is fitted later."""
    name = "rsqrt" if node.op.name == "Rsqrt" else "sigmoid"
    pieces = None if w.format.exact_functions else w.draft.constant(_pieces(name))
    return w.draft.add(REGISTRY[f"Fixed{node.op.name}"], [w.fixed(node.operands[0]), pieces], w.bits)[0]


@rule(ops.Log)
def _log(w: Writer, node: Node) -> Tensor:
    require(
        is_natural(node.attrs), "Log has no fixed-point form with a base, a scale or a shift; multiply or add those"
    )
    return fixed.FixedLog(w.fixed(node.input("x")), **w.bits)


@rule(ops.ApplyAdam, ops.ApplyAdamW)
def _adam(w: Writer, node: Node) -> list[Tensor]:
    var, m, v, *scalars, grad = map(w.fixed, node.operands)
    settings = ops.ConcatV2([ops.Reshape(scalar, [1]) for scalar in scalars], 0)
    kind: dict[str, Any] = {
        "is_adam_w": node.op.name == "ApplyAdamW",
        "use_nesterov": node.attrs.get("use_nesterov", False),
    }
    return fixed.FixedAdam(var, m, v, -grad if node.attrs.get("maximize") else grad, settings, **kind, **w.rounded)


@rule(ops.HcomAllReduce, ops.HcomReduce, ops.HcomReduceScatter)
def _reduce_over_ranks(w: Writer, node: Node) -> Results:
    """Every sum travels wide, so that ranks agree on its type whatever their parts are made of."""
    require(node.attrs["reduction"] != "prod", "its reduction 'prod' has no fixed-point form")
    if node.attrs["reduction"] != "sum":
        return _unchanged(w, node)
    limbs, divisor = w.part(node.operands[0])
    total = w.summed[node.outputs[0]] = Wide(w.draft.add(node.op, [limbs], node.attrs)[0], divisor)
    return w.narrow(total)


@rule(ops.MatmulAllReduce)
def _matmul_all_reduce(w: Writer, node: Node) -> Tensor:
    require(is_float(node.operands[0]), "on int8 it has no fixed-point form")
    return w.narrow(Wide(ops.HcomAllReduce(w.product(node, node.inputs[2:4]), "sum", node.attrs["group"])))
