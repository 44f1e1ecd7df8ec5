"""Blocks with other modes, branches, and sizes that depend on data."""

import pytest
import torch
from torch import nn
from torch_calls import Function, assert_gradients_match, assert_runs_as, feeds_of, graph_of

import graphsdk as gs

ROWS = {"x": ["rows", None]}
DECOMPOSED = pytest.mark.parametrize("decomposed", [False, pytest.param(True, marks=pytest.mark.slow)])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def partly_without_gradient(self, x):
    clipped, total = x * 2, torch.zeros(4)
    with torch.no_grad():
        scale = x.abs().amax()
        clipped.clamp_(-1, 1)  # Autograd does not see this, and passes the gradient straight through.
        total[1:] += x[0, 1:]
        with torch.enable_grad():
            square = x * x
    return x / scale, clipped * x, square, total * x


def test_no_gradient_flows_through_a_no_grad_block():
    module, inputs = Function(partly_without_gradient), {"x": torch.randn(3, 4)}
    graph = graph_of(module, inputs)
    assert_runs_as(graph, module, inputs)
    assert_gradients_match(graph, module, inputs)


def mixed_precision(self, x):
    with torch.autocast("cpu", torch.bfloat16):
        hidden = self.layer(x)
        scores = torch.einsum("ik,jk->ij", hidden, x)
        with torch.autocast("cpu", enabled=False):
            exact = x @ x.t()
        with torch.no_grad():
            rough = x @ x.t()
        loss = nn.functional.mse_loss(hidden, x)
        attended = nn.functional.scaled_dot_product_attention(x[None], hidden[None], x[None])
        others = torch.cat([hidden, x]), hidden.softmax(-1), x.double() @ x.double().t(), hidden.prod(0)
        tiny = (x[:1] * 0 + 1.001) @ torch.tensor([1.0, -1 / 1.001, 0, 0]) * 1000  # 0 in float32, and not in bfloat16
    return hidden, scores, exact, rough, loss.bfloat16(), attended, tiny, others[0].bfloat16(), *others[1:]


def test_autocast_gives_torchs_dtypes():
    module, inputs = Function(mixed_precision, layer=nn.Linear(4, 4)), {"x": torch.randn(3, 4)}
    assert_runs_as(graph_of(module, inputs), module, inputs)


def nested_branches(self, x):
    rows = x.shape[0]

    def if_positive(x):
        inner = torch.cond(x[0, 0] > 1, lambda x: self.layer(x), lambda x: x * self.scale + rows, [x])
        return inner, x.sum(0)

    def otherwise(x):
        return x.flip(0) - torch.arange(rows)[:, None], x.new_ones(4)

    y, total = torch.cond(x.sum() > 0, if_positive, otherwise, [x])
    return y.reshape(rows * 2, 2), total, torch.cond(rows > 3, lambda x: x[:-1] * 2, lambda x: x[1:].cos(), [x]) + 1


@pytest.mark.slow
def test_cond_nests_and_takes_weights_and_sizes():
    module = Function(nested_branches, layer=nn.Linear(4, 4), scale=torch.randn(4))
    graph = graph_of(module, {"x": torch.randn(5, 4)}, ROWS)
    calls = [{"x": torch.rand(rows, 4) + offset} for rows, offset in ((3, 1), (6, 0), (4, -1))]
    with torch.compiler.set_stance("force_eager"):
        assert_runs_as(graph, module, *calls)


@pytest.mark.slow
def test_branches_with_results_of_different_sizes_are_refused():
    module = Function(lambda _, x: torch.cond(x.sum() > 0, lambda x: x[:2] * 2, lambda x: x + 1, [x]))
    with pytest.raises(gs.GraphError, match="cond: the sizes of its results depend on the branch"):
        graph_of(module, {"x": torch.ones(3)})


def write_from(x, start):
    y = x.clone()
    y[start:] += 1
    y.select(1, start % 4).mul_(2)
    return y


def sizes_from_data(_, x):
    is_positive = x > 0
    count = is_positive[:, 0].sum().item()
    torch._check(count >= 0)
    torch._check(count <= x.shape[0])
    offset = (is_positive[:, 2].sum() - 2).item()
    chosen = x[is_positive[:, 1]]
    doubled = x.clone()
    doubled[is_positive] = x[is_positive] * 2
    return {
        "items": (x * x.max().item(), x + count, x * is_positive.any().item()),
        "sized": (x[:count], x[count:], torch.arange(count), x.new_ones(count, 2), x[:, 0].topk(count).values),
        "unchecked": (x[offset : offset + 2], x.select(1, offset % 4), write_from(x, offset)),
        "masked": (chosen, chosen.sum(0), chosen @ x.t(), torch.cat([chosen, x]), chosen.shape[0], doubled),
        "positions": (is_positive.nonzero(), torch.where(is_positive), x.masked_select(is_positive)),
        "distinct": (
            x.round().unique(return_inverse=True, return_counts=True),
            x[:, 0].round().unique_consecutive(return_counts=True),
        ),
        "padded": torch.nonzero_static(is_positive, size=5),
        "repeated": x.repeat_interleave(is_positive.sum(1), dim=0),
        "counted": torch.bincount(is_positive.sum(1), minlength=2),
    }


@DECOMPOSED
def test_sizes_can_depend_on_data(decomposed):
    module = Function(sizes_from_data)
    graph = graph_of(module, {"x": torch.randn(3, 4)}, ROWS, decomposed=decomposed)
    assert_runs_as(graph, module, {"x": torch.randn(6, 4)}, {"x": -torch.ones(2, 4)}, {"x": torch.ones(1, 4)})


def test_gradients_flow_through_masks():
    module, inputs = Function(lambda _, x: (x[x > 0] ** 2, x[x[:, 0] < 0].sum(0))), {"x": torch.randn(5, 4)}
    assert_gradients_match(graph_of(module, inputs), module, inputs)


def checked(_, x):
    count = (x > 0).sum().item()
    torch._check(count <= 2)
    torch._assert_async(x.isfinite().all(), "x must be finite")
    return x + count


@pytest.mark.parametrize(("values", "message"), [([1, 1, 1], "<= 2"), ([0, 0, torch.inf], "x must be finite")])
def test_a_run_fails_where_the_models_checks_do(values, message):
    module, good = Function(checked), {"x": torch.tensor([1.0, -1, 2])}
    graph = graph_of(module, good)
    assert_runs_as(graph, module, good)
    with pytest.raises(gs.GraphSDKError, match=message):
        gs.simulate(graph, feeds_of({"x": torch.tensor(values, dtype=torch.float32)}))


@pytest.mark.slow
def test_a_loop_is_refused_by_name():
    module = Function(lambda _, x: torch.while_loop(lambda x: x.sum() < 9, lambda x: (x * 2,), [x]))
    with pytest.raises(gs.GraphError, match="while_loop: graphsdk has no such operator"):
        graph_of(module, {"x": torch.ones(2)})


@pytest.mark.slow
def test_vmap_is_refused_with_a_remedy_that_works():
    module, inputs = Function(lambda _, x: torch.vmap(lambda row: row @ row)(x)), {"x": torch.randn(3, 2)}
    with pytest.raises(gs.GraphError, match="torch.vmap must be traced away.*run_decompositions"):
        graph_of(module, inputs)
    assert_runs_as(graph_of(module, inputs, decomposed=True), module, inputs)
