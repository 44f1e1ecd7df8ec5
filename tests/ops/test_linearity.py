"""Partial sums may pass where an operator's traits say that it is linear, so those traits must be true."""

import numpy as np
import pytest
from support import feed_of, graph_of
from sweep_cases import SWEPT

import graphsdk as gs
from graphsdk.analysis.linearity import linear_inputs
from graphsdk.builder import Replay, value_of
from graphsdk.ir import REGISTRY, Graph, dtypes


def claims(case):
    """Each float output of the case's nodes, with each set of inputs in which it is said to be linear."""
    graph = graph_of(case.function, case.arrays(0, case.dtypes[0]))
    floats = [value for node in graph.nodes for value in node.outputs if value.type.dtype in dtypes.FLOATS]
    found = [(value, indexes) for value in floats for indexes in linear_inputs(value)]
    return graph, [own for own in found if all(own[0].node.inputs[i].type.dtype in dtypes.FLOATS for i in own[1])]


def with_scaled_inputs(graph, found, factors):
    """A graph whose outputs are those of the claims, with the inputs in each set multiplied by each factor."""
    replay, outputs = Replay(graph), []
    for node in graph.nodes:
        replay.copy(node)
    for value, indexes in found:
        for factor in factors:
            inputs = list(replay.inputs(value.node))
            for index in indexes:
                inputs[index] = value_of(replay.tensor(inputs[index]) * factor)
            outputs.append(replay.add_like(value.node, inputs=inputs).outputs[value.index])
    return Graph("scaled", replay.draft.nodes, outputs, list(map(str, range(len(outputs)))), {})


CASES = [case for case in SWEPT if claims(case)[1]]


def test_every_operator_with_linear_ports_has_a_case():
    declared = {name for name, op in REGISTRY.items() if op.traits.linear_ports is not type(op.traits).linear_ports}
    assert declared <= {value.node.op.name for case in CASES for value, _ in claims(case)[1]}


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_scaling_the_inputs_scales_the_output(case):
    graph, found = claims(case)
    results = gs.simulate(with_scaled_inputs(graph, found, [1, -2]), feed_of(case.arrays(0, case.dtypes[0])))[0]
    for (value, indexes), plain, scaled in zip(found, results[::2], results[1::2], strict=True):
        np.testing.assert_allclose(
            np.float64(scaled), -2 * np.float64(plain), rtol=1e-4, atol=1e-5, err_msg=f"{value} in {indexes}"
        )
