"""torch's operators through from_torch, against eager torch. Many calls share a module, because tracing is slow."""

import inspect

import pytest
import torch
from torch_calls import Function, assert_gradients_match, assert_runs_as, graph_of
from torch_operator_cases import FAMILIES, FAMILIES_FOR_ANY_SIZE, REFUSALS, SHAPES, inputs_of_size

import graphsdk as gs
from graphsdk.formats.torch import internals
from graphsdk.formats.torch.rules import COMPLEX_RULES, RULES, WRITE_BACKS
from graphsdk.formats.torch.rules.call import STORAGE_OPTIONS


class Calls(torch.nn.Module):
    """Gives each case the inputs that its parameters name. Its result stands under its line in the table."""

    def __init__(self, cases):
        super().__init__()
        self.cases = cases

    def forward(self, x, y, odd, ints, mask, index, image):
        inputs = locals()
        return {
            f"line{case.__code__.co_firstlineno}": case(*(inputs[name] for name in inspect.signature(case).parameters))
            for case in self.cases
        }


@pytest.mark.parametrize("family", FAMILIES)
def test_operators_and_their_gradients(family):
    module, inputs = Calls(FAMILIES[family]), inputs_of_size(5, 7)
    graph = graph_of(module, inputs)
    assert_runs_as(graph, module, inputs)
    assert_gradients_match(graph, module, inputs, ignored=["odd"])


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES_FOR_ANY_SIZE)
def test_operators_at_other_sizes(family):
    module = Calls(FAMILIES[family])
    assert_runs_as(graph_of(module, inputs_of_size(5, 7), SHAPES), module, inputs_of_size(9, 11))


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_operators_after_torch_has_decomposed_them(family):
    module, inputs = Calls(FAMILIES[family]), inputs_of_size(5, 7)
    assert_runs_as(graph_of(module, inputs, decomposed=True), module, inputs)


def test_what_has_no_exact_counterpart_is_refused_by_name():
    with pytest.raises(gs.GraphError) as raised:
        graph_of(Function(lambda _, x: [case(x) for case in REFUSALS.values()]), {"x": torch.ones(4, 4)})
    assert [text for text in REFUSALS if text not in str(raised.value)] == []


def overload_named(name):
    is_aten = not name.startswith(("prims.", "transformers."))
    namespace, packet, overload, *_ = f"{'aten.' if is_aten else ''}{name}.default".split(".")
    return getattr(getattr(getattr(torch.ops, namespace), packet), overload)


@pytest.mark.parametrize(("table", "extra_count"), [(RULES, 1), (COMPLEX_RULES, 1), (WRITE_BACKS, 2)])
def test_each_rule_fits_the_schema_of_a_real_operator(table, extra_count):
    import transformers.integrations.moe  # noqa: F401 (it registers its operator)

    misfits = []
    for name, rule in table.items():
        arguments = internals.schema_of(overload_named(name)).arguments
        count = extra_count + sum(argument.name not in STORAGE_OPTIONS for argument in arguments)
        try:
            inspect.signature(rule).bind(*range(count))
        except TypeError:
            misfits.append(name)
    assert misfits == []


def test_core_aten_is_covered_but_for_backward_operators_and_ffts():
    names = [name.removeprefix("aten::") for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::")]
    core = [op for op in map(overload_named, names) if torch.Tag.core in op.tags]
    uncovered = {
        internals.name_of(op)
        for op in core
        if internals.name_of(op).removesuffix("_") not in RULES
        and not (internals.is_composite(op) or internals.decomposition_of(op))
    }
    assert len(core) > 180
    assert {name for name in uncovered if not name.endswith("_backward")} == {"_fft_r2c", "_fft_c2r"}
