"""What the traits promise about the kernels' use of memory. The passes overwrite memory on the strength of it."""

import functools

import numpy as np
import pytest
import torch
from support import FLOATS, WORLD, graph_of
from sweep_cases import SWEPT

from graphsdk import ops
from graphsdk.ir import REGISTRY, OpDef, dtypes
from graphsdk.ir.rule import DeclarationError
from graphsdk.ir.traits import Collective, Traits
from graphsdk.runtime.engines.evaluation import make_kernel
from graphsdk.runtime.engines.kernels.registry import (
    COLLECTIVE_KERNELS,
    FIRST_OUTPUT_KERNELS,
    OVERWRITING_KERNELS,
    check_kernels_of,
)
from graphsdk.runtime.engines.nodes import kernel_inputs
from graphsdk.runtime.engines.plan import outputs_of, resolved
from graphsdk.runtime.engines.tensors import address_of, to_array, to_tensor
from graphsdk.runtime.transport.group import Group
from graphsdk.runtime.transport.local import LocalWorld


def bits_of(tensors):
    return [None if tensor is None else to_array(tensor).tobytes() for tensor in tensors]


def addresses_of(tensors):
    return {address_of(tensor) for tensor in tensors if tensor is not None and tensor.numel()}


def nodes_with_inputs(case):
    """Yield each node of a case that has a kernel, in each dtype, with the tensors that the kernel takes."""
    for dtype in case.dtypes:
        arrays = case.arrays(0, dtype)
        tensors = {None: None}
        for node in graph_of(case.function, arrays).nodes:
            inputs = [tensors[value] for value in node.inputs]
            if node.is_if:  # It has no kernel, and is the last node of its case.
                break
            if node.is_input:
                results = [to_tensor(arrays[node.attrs["index"]])]
            elif node.is_constant:
                results = [to_tensor(node.attrs["value"].read().copy())]
            else:
                known = resolved(node, inputs)
                yield known, kernel_inputs(node, inputs)
                results = outputs_of(make_kernel(known)(*kernel_inputs(node, inputs)))
            tensors.update(zip(node.outputs, results, strict=True))


def check_memory(node, kernel, inputs):
    before = bits_of(inputs)
    first_results = outputs_of(kernel(*inputs))
    second_results = outputs_of(kernel(*inputs))
    assert bits_of(inputs) == before, f"{node.op.name} wrote to an input in {node.type}"
    if node.traits.fresh_output and node.type.dtype in dtypes.FLOATS:
        output, *other_outputs = first_results
        # No output may be a view of an input, because that input can be overwritten once this node has run.
        assert not addresses_of(first_results) & addresses_of(inputs), f"{node.op.name} returned a view of an input"
        assert not addresses_of([output]) & addresses_of([*other_outputs, *second_results])
        assert output.untyped_storage().nbytes() >= output.nbytes, "an expanded tensor cannot be overwritten"


@pytest.mark.parametrize("case", SWEPT, ids=lambda case: case.name)
def test_kernels_leave_their_inputs_alone_and_fresh_outputs_are_new_memory(case):
    for node, inputs in nodes_with_inputs(case):
        check_memory(node, make_kernel(node), inputs)
        if node.op in FIRST_OUTPUT_KERNELS:
            check_memory(node, FIRST_OUTPUT_KERNELS[node.op](node), inputs)


@pytest.mark.parametrize("rank_count", [1, 2])
@pytest.mark.parametrize("dtype", FLOATS)
def test_an_all_reduce_gives_new_memory(rank_count, dtype):
    node = graph_of(lambda x: ops.HcomAllReduce(x, "sum", WORLD), [np.ones(4, dtype)]).outputs[0].node
    world = LocalWorld(rank_count)

    def on_rank(rank):
        kernel = COLLECTIVE_KERNELS[node.op](node, Group(world.transports[rank], range(rank_count)))
        check_memory(node, kernel, [to_tensor(np.full(4, rank + 1, dtype))])

    world.run([functools.partial(on_rank, rank) for rank in range(rank_count)])


def test_every_operator_that_makes_a_promise_is_checked():
    checked = {ops.HcomAllReduce}
    for case in SWEPT:
        graph = graph_of(case.function, case.arrays(0, case.dtypes[0]))
        checked.update(node.op for node in graph.nodes)
    promising = {op for op in REGISTRY.values() if op.traits.fresh_output or op.traits.can_overwrite_input}
    assert promising <= checked, "add a case to op_cases.py"


def test_overwriting_kernels_give_the_same_bits_and_touch_no_other_input():
    overwrote = set()
    for case in SWEPT:
        for node, inputs in nodes_with_inputs(case._replace(dtypes=[own for own in case.dtypes if own in FLOATS])):
            if not node.traits.can_overwrite_input:
                continue
            if {value.type.dtype for value in node.operands} != {node.type.dtype}:
                continue
            if node.traits.elementwise:
                inputs = [x.contiguous() for x in torch.broadcast_tensors(*inputs)]
            expected = make_kernel(node)(*inputs)
            for index in (index for index, x in enumerate(inputs) if x.shape == expected.shape):
                copies = [x.clone() for x in inputs]
                result = OVERWRITING_KERNELS[node.op](node, index)(*copies)
                assert bits_of([result]) == bits_of([expected]), case.name
                if result is copies.pop(index):
                    overwrote.add(node.op)
                assert bits_of(copies) == bits_of(inputs[:index] + inputs[index + 1 :]), case.name
    # A convolution overwrites only with a constant filter and in one memory layout, which no row has.
    assert overwrote == {op for op in OVERWRITING_KERNELS if op.traits.elementwise}


@pytest.mark.parametrize("kernel", [lambda x: x.add_(1).clone(), lambda x: x.view(-1), lambda x: x.sum().expand(3)])
def test_a_broken_promise_is_noticed(kernel):
    node = graph_of(ops.Neg, [np.ones(3)]).outputs[0].node
    with pytest.raises(AssertionError):
        check_memory(node, kernel, [torch.ones(3)])


@pytest.mark.parametrize(
    ("traits", "message"),
    [
        ({"can_overwrite_input": True}, "has the trait can_overwrite_input but no kernel.*@overwriting_kernel"),
        ({"updated_ports": {0: "x"}}, "has the trait updated_ports but no kernel.*@in_place_kernel"),
        ({"optimizer_step": True}, "has the trait optimizer_step but no kernel.*@in_place_kernel"),
        ({"saturates": True}, "cannot run.*@saturating_kernel"),
        ({"collective": Collective()}, "cannot run.*@collective_kernel"),
    ],
)
def test_a_trait_without_its_kernel_is_refused(traits, message):
    def like_softplus(**own_traits):
        return OpDef("Novel", ops.Softplus.ports, {}, Traits(**own_traits), ops.Softplus.rules)

    check_kernels_of(like_softplus())
    with pytest.raises(DeclarationError, match=f"Novel {message}"):
        check_kernels_of(like_softplus(**traits))
