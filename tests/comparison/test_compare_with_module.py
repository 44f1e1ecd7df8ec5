"""`compare` with a torch module as the reference."""

import copy
import sys

import numpy as np
import pytest
import torch
from support import WORLD, run
from torch import nn
from torch_models import ARCHITECTURES, inputs_for, settings_for, tiny_model

import graphsdk as gs
from graphsdk import ops
from graphsdk.formats import torch as importer
from graphsdk.formats.torch.reference import results_in_float64

FEEDS = {"x": np.random.default_rng(0).standard_normal((8, 16))}


class MLP(nn.Module):
    def __init__(self, activation=torch.relu):
        super().__init__()
        torch.manual_seed(0)
        self.up, self.down, self.activation = nn.Linear(16, 48, bias=False), nn.Linear(48, 16), activation

    def forward(self, x):
        return self.down(self.activation(self.up(x)))


def total(x):
    return ops.HcomAllReduce(x, "sum", WORLD)


def by_hand(module, finish=lambda y, bias: total(y) + bias):
    graphs = []
    for up, down in zip(module.up.weight.chunk(2), module.down.weight.chunk(2, 1), strict=True):
        b = gs.GraphBuilder()
        up, down, bias = b.create_const(up.T), b.create_const(down.T), b.create_const(module.down.bias, name="bias")
        x = b.create_input(0, name="x", data_type=up.data_type, shape=["batch", 16])
        graphs.append(b.build_and_reset([finish(ops.Relu(x @ up) @ down, bias)]))
    return graphs


def with_bias_twice(y, bias):
    return total(y + bias).named("summed")


def slightly_off(y, bias):
    return total(y) + bias * 1.0001


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_a_right_split_passes_and_a_wrong_one_is_located(dtype):
    module = MLP().to(dtype)
    report = gs.compare(module, by_hand(module), FEEDS)
    assert report.ok and "the 2 ranks give the reference's results" in str(report), report
    report = gs.compare(module, by_hand(module, with_bias_twice), FEEDS)
    assert not report.ok and report.node == "Add_0" and "bias counted 2 times" in str(report), report


def test_a_fault_little_above_rounding_is_found():
    assert not gs.compare(MLP(), by_hand(MLP(), slightly_off), FEEDS)


def test_a_module_that_cannot_be_imported_still_gives_the_verdict():
    module = MLP(lambda x: x.relu() if x.abs().sum() > 0 else x)
    assert gs.compare(module, by_hand(module), FEEDS)
    report = gs.compare(module, by_hand(module, with_bias_twice), FEEDS)
    assert not report.ok and report.node is None
    assert "Its rms error is" in str(report) and "the module cannot be imported" in str(report)


def test_the_eager_results_decide_and_not_the_imported_graph():
    module = MLP(lambda x: x.relu() if torch.compiler.is_exporting() else x.tanh())
    report = gs.compare(module, gs.from_torch(module, (torch.ones(8, 16),)), FEEDS)
    assert not report.ok and report.node is None and "does not give its eager results either" in str(report)


def test_a_module_is_not_imported_if_the_ranks_are_right(monkeypatch):
    monkeypatch.delattr(importer, "import_for_feeds")
    assert gs.compare(MLP(), by_hand(MLP()), FEEDS)


def test_a_module_that_refuses_float64_is_judged_by_a_fixed_bound():
    def only_fp32(x):
        assert x.dtype is torch.float32
        return x.relu()

    module = MLP(only_fp32)
    assert results_in_float64(module, FEEDS) is None
    assert gs.compare(module, by_hand(module), FEEDS)
    assert not gs.compare(module, by_hand(module, slightly_off), FEEDS)


def test_a_mask_that_relies_on_rounding_is_no_fault():
    module = MLP(lambda x: torch.softmax(x + torch.finfo(x.dtype).min, -1)).half()
    program = gs.shard(gs.from_torch(module, (torch.ones(8, 16).half(),)), nproc=2)
    assert (report := gs.compare(module, program, FEEDS)), report


def test_the_run_in_float64_leaves_nothing_in_fp32():
    module = MLP(lambda x: torch.softmax(x.float() * torch.arange(48).float().cos(), -1, dtype=torch.float32))
    up, down, bias = (parameter.detach().double().numpy() for parameter in module.parameters())
    powers = np.exp(FEEDS["x"] @ up.T * np.cos(np.arange(48)))
    (got,) = results_in_float64(module, FEEDS)
    np.testing.assert_allclose(got, powers / powers.sum(-1, keepdims=True) @ down.T + bias, rtol=0, atol=1e-14)


def test_the_module_stays_as_it_was():
    module = nn.Sequential(nn.Linear(16, 4), nn.BatchNorm1d(4))
    before, tensors = copy.deepcopy(module.state_dict()), [*module.parameters(), *module.buffers()]
    b = gs.GraphBuilder()
    assert not gs.compare(module, b.build_and_reset([b.create_input(0, name="x", shape=[8, 16])]), FEEDS)
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    assert list(map(id, tensors)) == list(map(id, [*module.parameters(), *module.buffers()]))


@pytest.mark.parametrize(
    ("forward", "arg_count", "keywords"),
    [
        (lambda x, unused=None, y=None: x - y, 1, ["y"]),
        (lambda x, **others: x - others["y"], 1, ["y"]),
        (lambda x, y, /: x - y, 2, []),
        (lambda *terms: terms[0] - terms[1], 2, []),
    ],
)
def test_feeds_reach_the_right_parameters_in_any_order(forward, arg_count, keywords):
    module = nn.Module()
    module.forward = forward
    graph = gs.from_torch(module, [torch.ones(2)] * arg_count, dict.fromkeys(keywords, torch.ones(2)))
    first, second = graph.input_names
    assert gs.compare(module, graph, {second: [1, 2], first: [30, 50]})


def test_a_wrong_weight_is_named():
    program = gs.shard(gs.from_torch(MLP(), (torch.ones(8, 16),)), nproc=2)
    module = MLP()
    module.up.weight.data[3] += 0.01
    assert "it reads 'up.weight'" in str(gs.compare(module, program, FEEDS))


def test_the_ranks_can_have_their_own_feeds():
    graph = gs.from_torch(MLP(), (torch.ones(4, 16),))
    report = gs.compare(MLP(), graph, FEEDS, [{"x": half} for half in np.split(FEEDS["x"], 2)])
    assert report.ok and "concatenated" in str(report)


@pytest.mark.parametrize(
    ("module", "feeds", "error", "message"),
    [
        (MLP(nn.Dropout(0.5)), FEEDS, gs.GraphError, r"draws random numbers.*eval\(\)"),
        (MLP().to("meta"), FEEDS, gs.GraphError, "on the meta device"),
        (MLP(), {"y": FEEDS["x"]}, gs.FeedError, "there is no input 'y'"),
        (nn.Linear(3, 3), FEEDS, gs.RunError, "Linear failed on the feeds"),
        (nn.GRU(16, 4), FEEDS, gs.GraphError, "the reference has 2 outputs"),
        (MLP, FEEDS, gs.GraphError, "Graph or a torch module first"),
    ],
)
def test_what_cannot_be_compared_is_refused(module, feeds, error, message):
    with pytest.raises(error, match=message):
        gs.compare(module, by_hand(MLP()), feeds)


def test_a_graph_with_collectives_still_needs_a_number_of_ranks():
    with pytest.raises(gs.ConfigError, match="nproc="):
        gs.compare(MLP(), by_hand(MLP())[0], FEEDS)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "dtype"), [("llama", torch.bfloat16), ("mixtral", torch.float32), ("resnet", torch.float32)]
)
def test_a_sharded_model_passes_until_one_of_its_weights_changes(name, dtype):
    architecture = ARCHITECTURES[name]
    model = tiny_model(architecture).to(dtype)
    inputs = inputs_for(architecture, batch=2, length=9)
    inputs = {key: value.to(dtype) if value.is_floating_point() else value for key, value in inputs.items()}
    program = gs.shard(gs.from_torch(copy.deepcopy(model), (), inputs | settings_for(architecture)), nproc=2)
    assert (report := gs.compare(model, program, inputs)), report
    with torch.no_grad():
        [parameter for parameter in model.parameters() if parameter.ndim > 1][-2].mul_(2)
    report = gs.compare(model, program, inputs)
    assert not report.ok and report.node is not None, report


def test_a_refused_comparison_of_graphs_does_not_load_torch():
    script = """
import sys, graphsdk as gs
try:
    gs.compare("a module", [], {})
except gs.GraphError:
    print("torch" in sys.modules)
"""
    assert run(sys.executable, "-c", script).stdout.strip() == "False"
