"""ONNX's own node tests. None may be wrong or crash, so each either passes or is refused by name."""

import collections
import copy
import re

import onnx
import pytest
from onnx_conformance import as_array, judge_graphsdk, ordinary_cases

pytestmark = pytest.mark.slow

# The cases vary with the release of onnx, so a share is held as well as a number.
MIN_SHARE_PASSED = 0.85
MIN_PASSED = 1300


@pytest.fixture(scope="module")
def cases():
    return ordinary_cases()


def count_passed(cases):
    results = {case.name: judge_graphsdk(case) for case in cases}
    assert {name: result for name, result in results.items() if result[0] in ("wrong", "crashed")} == {}
    return collections.Counter(outcome for outcome, _ in results.values())["passed"]


def changed(case, *, is_constant, names_sizes):
    """The case as models have it: with some inputs as initializers, and perhaps names for the others' sizes."""
    case = copy.copy(case)
    case.model = copy.deepcopy(case.model)
    graph = case.model.graph
    inputs, outputs = case.data_sets[0]
    fed = []
    for position, (info, value) in enumerate(zip(list(graph.input), map(as_array, inputs), strict=False)):
        if is_constant(position, value):
            graph.initializer.append(onnx.numpy_helper.from_array(value, info.name))
            graph.input.remove(info)
        else:
            fed.append(value)
            for dim in info.type.tensor_type.shape.dim if names_sizes else ():
                if dim.dim_value > 1:
                    dim.dim_param = f"n{dim.dim_value}"
    case.data_sets = [(fed, outputs)]
    for opset in case.model.opset_import:
        if re.match("test_(convinteger|matmulinteger|qlinear|and|or|xor|not)", case.name):  # These did not change.
            opset.version = max(opset.version, 11)
    return case


def test_as_they_are(cases):
    assert count_passed(cases) >= max(MIN_PASSED, MIN_SHARE_PASSED * len(cases))


def test_with_constant_inputs(cases):
    plain = [case for case in cases if "expanded" not in case.name]
    folded = [changed(case, is_constant=lambda *_: True, names_sizes=False) for case in plain]
    assert count_passed(folded) >= MIN_SHARE_PASSED * len(plain)


def test_with_named_sizes(cases):
    def is_setting(position, value):
        return position > 0 and value.ndim <= 1 and value.size <= 8

    plain = [case for case in cases if "expanded" not in case.name]
    named = [changed(case, is_constant=is_setting, names_sizes=True) for case in plain]
    assert count_passed(named) >= 0.75 * len(plain)
