"""Views and writes in place, against eager torch."""

import random

import pytest
import torch
from torch_calls import Function, assert_gradients_match, assert_runs_as, graph_of

import graphsdk as gs

# Each gets a tensor and one of its dimensions. Some give a view or a copy, depending on the strides.
VIEWS = [
    lambda x, dim: x,
    lambda x, dim: x.clone(),
    lambda x, dim: x.contiguous(),
    lambda x, dim: x.float(),
    lambda x, dim: x.double().float(),
    lambda x, dim: torch.nn.functional.dropout(x.view_as(x), training=False),
    lambda x, dim: x.transpose(0, dim),
    lambda x, dim: x.movedim(dim, -1),
    lambda x, dim: x.mT,
    lambda x, dim: x.unsqueeze(dim),
    lambda x, dim: x.flatten(dim),
    lambda x, dim: x.reshape(x.shape[-1], -1),
    lambda x, dim: x.view_as(x),
    lambda x, dim: x.expand_as(x),
    lambda x, dim: x.select(dim, -1),
    lambda x, dim: x.narrow(dim, 1, 1),
    lambda x, dim: x[1:],
    lambda x, dim: x[..., :-1],
    lambda x, dim: x[..., ::2],
    lambda x, dim: x[-2:, None],
    lambda x, dim: x.split([1, x.shape[dim] - 1], dim)[1],
    lambda x, dim: x.chunk(2, dim)[0],
    lambda x, dim: x.diagonal(1, 0, -1),
    lambda x, dim: x.unfold(dim, 2, 2),
    lambda x, dim: x.flip(dim),
    lambda x, dim: x[[0]],
]
# Each gets a tensor and a scalar that depends on the input.
WRITES = [
    lambda x, value: x.add_(value),
    lambda x, value: x.mul_(-1.5),
    lambda x, value: x.copy_(value),
    lambda x, value: x.copy_(x.flip(0)),
    lambda x, value: x.fill_(value),
    lambda x, value: x.zero_(),
    lambda x, value: x.clamp_(min=-0.25),
    lambda x, value: x.masked_fill_(x > 0, -2),
    lambda x, value: x.index_fill_(0, torch.tensor([0]), 3),
    lambda x, value: x.__setitem__(0, value),
    lambda x, value: x.__setitem__(x < 0, 1),
    lambda x, value: x.__setitem__((..., [-1]), value),
    lambda x, value: x.unsqueeze_(0),
    lambda x, value: x.transpose_(0, -1),
]


def run_steps(steps, x):
    tensors = [x * 2]
    for function, position, dim in steps:
        tensor = tensors[position]
        if function in VIEWS:
            tensors.append(function(tensor, dim % tensor.ndim))
        else:
            function(tensor, tensors[dim].sum() / 8)
    return tensors


def random_steps(seed, examples):
    """Draw steps one by one, and keep those that torch takes on all examples."""
    rng = random.Random(seed)
    steps, count = [], 1
    while len(steps) < 12:
        function = rng.choice(rng.choice([VIEWS, VIEWS, WRITES] if len(steps) < 7 else [VIEWS, WRITES, WRITES]))
        step = (function, rng.randrange(count), rng.randrange(count))
        try:
            results = [run_steps([*steps, step], x) for x in examples]
        except (RuntimeError, IndexError, ZeroDivisionError):
            continue
        if all(result[-1].numel() for result in results):
            steps, count = [*steps, step], len(results[0])
    return steps


def check_random_programs(seeds, dynamic_shapes):
    torch.manual_seed(0)
    example, other = torch.randn(7, 4, 6), torch.randn(19 if dynamic_shapes else 7, 4, 6)
    programs = {seed: random_steps(seed, [example, other]) for seed in seeds}
    module = Function(lambda _, x: {f"seed{seed}": run_steps(steps, x) for seed, steps in programs.items()})
    assert_runs_as(graph_of(module, {"x": example}, dynamic_shapes), module, {"x": other})


@pytest.mark.parametrize("first", [0, pytest.param(100, marks=pytest.mark.slow)])
def test_random_programs_of_views_and_writes(first):
    check_random_programs(range(first, first + 20), None)


@pytest.mark.slow
def test_random_programs_with_a_size_that_varies():
    check_random_programs(range(200, 212), {"x": ["rows", None, None]})


def write_through_views(_, x):
    y = x * 2
    row, columns = y[1], y.t()[::2]
    columns.mul_(3)
    y.diagonal().add_(row.sum())
    y.view(-1)[-2:] = x[0, :2] ** 2
    y[:, 1] += x[:, 0]
    return y, row * 1


def test_gradients_flow_through_writes():
    module, inputs = Function(write_through_views), {"x": torch.randn(3, 4)}
    assert_gradients_match(graph_of(module, inputs), module, inputs)


def other_ways_to_write(_, x):
    y, total, whole = x.clone(), torch.zeros(3, 4), torch.ones(3, 4, dtype=torch.int32)
    torch.add(x[0], 1, out=total[1])
    total.detach()[2].sub_(x[2].double())
    first, second, _ = y.unbind()
    first.add_(second).relu_()
    y.as_strided((2, 2), (4, 1), 5).neg_()
    whole[1:] <<= 2
    whole[0] = x[0] * 5
    values, positions = torch.empty(3), torch.empty(3, dtype=torch.int64)
    torch.max(y, 1, out=(values, positions))
    return y, total, whole, values, positions


@pytest.mark.parametrize("decomposed", [False, True])
def test_out_arguments_and_other_dtypes(decomposed):
    module, inputs = Function(other_ways_to_write), {"x": torch.randn(3, 4)}
    assert_runs_as(graph_of(module, inputs, decomposed=decomposed), module, inputs)


@pytest.mark.parametrize("decomposed", [False, True])
def test_a_write_to_a_view_of_an_input_is_refused(decomposed):
    with pytest.raises(gs.GraphError, match="the input .*x: the module writes to it"):
        graph_of(Function(lambda _, x: x.t()[0].add_(1) * 2), {"x": torch.ones(2, 2)}, decomposed=decomposed)
