"""Modules that change their buffers, over several runs of one Session."""

import copy

import pytest
import torch
from torch import nn
from torch_calls import Function, assert_gradients_match, assert_runs_as, graph_of

import graphsdk as gs


def count(self, x):
    self.steps += 1
    return x * self.steps


def rebind(self, x):
    before = self.average
    self.average = 0.9 * self.average + 0.1 * x.mean(0)
    return x - self.average, before


def swap(self, x):
    self.first, self.second = self.second, self.first + x[0]
    return self.first * x


def attend_to_cache(self, x):
    positions = self.length + torch.arange(x.shape[0])
    self.cache.index_copy_(0, positions, x)
    self.length.add_(x.shape[0])
    is_filled = torch.arange(len(self.cache)) < self.length
    return nn.functional.scaled_dot_product_attention(x, self.cache, self.cache, is_filled[None])


def shift_history(self, x):
    oldest = self.history[0].clone()
    self.history[:-1] = self.history[1:].clone()
    self.history[-1] = x.sum(0)
    return oldest


def decay_parameter(self, x):
    with torch.no_grad():
        self.weight.mul_(0.5).add_(x[0])
    return x * self.weight


def write_one_of_two_names(self, x):
    self.first.add_(x[0])
    return x * self.second


MODULES = {
    "counter": Function(count, steps=torch.tensor(0)),
    "kv_cache": Function(attend_to_cache, cache=torch.zeros(12, 4), length=torch.tensor(0)),
    "history": Function(shift_history, history=torch.zeros(2, 4)),
    "parameter": Function(decay_parameter, weight=nn.Parameter(torch.ones(4))),
    "batch_norm": Function(lambda self, x: (self.norm(x), self.norm.running_var * 1), norm=nn.BatchNorm1d(4)),
    "instance_norm": Function(
        lambda self, x: (self.norm(x.t().expand(2, 4, -1)), self.norm.running_var * 1),
        norm=nn.InstanceNorm1d(4, track_running_stats=True),
    ),
    "spectral_norm": Function(
        lambda self, x: self.layer(x), layer=nn.utils.parametrizations.spectral_norm(nn.Linear(4, 3))
    ),
}


# torch itself cannot rewrite these without writes in place.
OTHER_MODULES = {
    "tied": Function(write_one_of_two_names, **dict.fromkeys(["first", "second"], torch.ones(4))),
    "rebound": Function(rebind, average=torch.ones(4)),
    "swapped": Function(swap, first=torch.ones(4), second=torch.zeros(4)),
}


def side_by_side(modules):
    """Tracing one module is quicker than tracing many."""
    parts = nn.ModuleDict(copy.deepcopy(modules))
    return Function(lambda self, x: {name: part(x) for name, part in self.parts.items()}, parts=parts)


@pytest.mark.parametrize(
    ("module", "decomposed"),
    [
        (side_by_side(MODULES | OTHER_MODULES), False),
        (Function(rebind, average=torch.ones(4)), False),
        pytest.param(side_by_side(MODULES), True, marks=pytest.mark.slow),
    ],
    ids=["submodules", "root", "decomposed"],
)
def test_buffers_carry_over_from_run_to_run(module, decomposed):
    torch.manual_seed(0)
    graph = graph_of(module, {"x": torch.randn(3, 4)}, {"x": ["rows", None]}, decomposed=decomposed)
    assert any(node.is_variable for node in graph.nodes)
    assert_runs_as(graph, module, *({"x": torch.randn(rows, 4)} for rows in (2, 5, 3)))


def grow(self, x):
    self.keys = torch.cat([self.keys, x])
    return self.keys.sum(0)


def test_a_buffer_that_grows_is_refused():
    module = side_by_side({"cache": Function(grow, keys=torch.ones(1, 4))})
    with pytest.raises(gs.GraphError, match="the buffer parts.cache.keys another shape"):
        graph_of(module, {"x": torch.ones(2, 4)})
    assert module.parts.cache.keys.tolist() == [[1] * 4]


def test_batch_norm_in_training_has_its_gradient():
    module, inputs = Function(lambda self, x: self.norm(x), norm=nn.BatchNorm2d(3)), {"x": torch.randn(2, 3, 2, 2)}
    assert_gradients_match(graph_of(module, inputs), module, inputs)
