"""The rules of the collectives, each of which is a method of the runtime's RankGroup."""

from collections.abc import Mapping, Sequence
from typing import Any

from graphsdk import ops
from graphsdk.formats.torch.writer.code import Code, call, converted, dtype_text, tuple_text
from graphsdk.formats.torch.writer.operands import Argument
from graphsdk.formats.torch.writer.rules.products import product
from graphsdk.formats.torch.writer.rules.registry import rule
from graphsdk.ir import Node, TensorType, dtypes
from graphsdk.ir.dtypes import DataType
from graphsdk.ops.hcom import HcomCheckLoss, HcomReceiveSized

Inputs = Mapping[str, Any]


def _unless_sum(reduction: str) -> list[str]:
    return [] if reduction == "sum" else [f'"{reduction}"']


@rule(ops.HcomAllReduce)
def all_reduce(x: Argument, reduction: str, group: str, code: Code) -> str:
    return call(f"{code.group(group)}.all_reduce", x, *_unless_sum(reduction))


@rule(ops.HcomReduce)
def reduce(x: Argument, root_rank: int, reduction: str, group: str, code: Code) -> str:
    return call(f"{code.group(group)}.reduce", x, root_rank, *_unless_sum(reduction))


@rule(ops.HcomAllGather)
def all_gather(x: Argument, group: str, code: Code) -> str:
    return f"{code.group(group)}.all_gather({x})"


@rule(ops.HcomReduceScatter)
def reduce_scatter(x: Argument, reduction: str, group: str, code: Code) -> str:
    return call(f"{code.group(group)}.reduce_scatter", x, *_unless_sum(reduction))


@rule(ops.HcomBroadcast)
def broadcast(x: list[Argument], root_rank: int, group: str, code: Code) -> list[str]:
    return [f"{code.group(group)}.broadcast({tensor}, root={root_rank})" for tensor in x]


@rule(ops.HcomAllToAll)
def all_to_all(x: Argument, group: str, code: Code) -> str:
    return f"{code.group(group)}.all_to_all({x})"


@rule(ops.HcomAllToAllV)
def all_to_all_v(send_data: Argument, inputs: Inputs, group: str, code: Code) -> str:
    ports = ("send_counts", "send_displacements", "recv_counts", "recv_displacements")
    return call(f"{code.group(group)}.all_to_all_v", send_data, *(inputs[port].sequence for port in ports))


@rule(ops.HcomSend)
def send(x: Argument, group: str, dest_rank: int, code: Code) -> str:
    return f"{code.group(group)}.send({x}, destination={dest_rank})"


@rule(ops.HcomReceive, HcomReceiveSized)
def receive(shape: Argument | Sequence[int], dtype: DataType, group: str, src_rank: int, code: Code) -> str:
    sizes = shape.sequence if isinstance(shape, Argument) else tuple_text(shape)
    return call(f"{code.group(group)}.receive", sizes, dtype_text(dtype), code.device, source=src_rank)


@rule(ops.HcomRankId, ops.HcomRankSize)
def rank_or_size(group: str, node: Node, code: Code) -> str:
    assert node.traits.collective is not None
    return code.full("()", f"{code.group(group)}.{node.traits.collective.tells}", dtypes.INT64)


@rule(HcomCheckLoss)
def check_loss(x: Argument, group: str, code: Code) -> str:
    return f"{code.group(group)}.check_same_loss({x})"


@rule(ops.MatmulAllReduce)
def matmul_all_reduce(x1: Argument, x2: Argument, inputs: Inputs, node: Node, y: TensorType, code: Code) -> str:
    dtype = y.dtype
    if inputs["dequant_scale"] is None:
        local = product(node, x1, x2, inputs["bias"], dtype)
    else:
        dtype = dtypes.FP32
        integers = code.let("integers", product(node, x1, x2, inputs["bias"], dtypes.INT32))
        local = f"{integers}.float() * {inputs['dequant_scale'].to(dtype)}"
        if inputs["pertoken_scale"] is not None:
            local += f" * {inputs['pertoken_scale'].to(dtype)}.reshape(*{integers}.shape[:-1], 1)"
    if inputs["x3"] is not None:
        local += f" + {inputs['x3'].to(dtype)}"
    return f"{code.group(node.attrs['group'])}.all_reduce({converted(local, dtype, y.dtype)})"


@rule(ops.MatmulReduceScatter)
def matmul_reduce_scatter(x1: Argument, x2: Argument, bias: Argument | None, group: str, node: Node, code: Code) -> str:
    return f"{code.group(group)}.reduce_scatter({product(node, x1, x2, bias, node.type.dtype)})"


@rule(ops.AllGatherMatmul)
def all_gather_matmul(x1: Argument, x2: Argument, bias: Argument | None, node: Node, code: Code) -> list[str]:
    gathered = code.let("gathered", f"{code.group(node.attrs['group'])}.all_gather({x1})", has_effect=True)
    result = product(node, Argument(code, gathered, x1.dtype, None), x2, bias, node.type.dtype)
    return [result, gathered if node.attrs["is_gather_out"] else f"{x1}.new_empty(0)"]
