"""What from_torch makes of a module's arguments, sizes, weights and results, and what it refuses."""

import collections
import dataclasses
import inspect

import numpy as np
import pytest
import torch
from support import ENGINES
from torch import nn
from torch.export import Dim

import graphsdk as gs
from graphsdk import ops


class Function(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x, y=None):
        return self.function(self, x) if y is None else self.function(self, x, y)


def run(graph, **feeds):
    return gs.simulate(graph, {name: np.asarray(value) for name, value in feeds.items()})[0]


def weights_of(graph):
    return {node.name: node.attrs["value"] for node in graph.nodes if node.is_constant and "Const" not in node.name}


def shapes_of(graph):
    return [node.type.shape for node in graph.inputs]


def test_the_inputs_are_the_tensors_of_args_and_then_of_kwargs():
    class Mixed(nn.Module):
        def forward(self, X, pair, *rest, late=None, early=None, factor=1):
            return (X + pair[0] * pair[1]["inner"] - rest[0] + 10 * late + 100 * early) * factor

    one = torch.ones(2)  # One tensor in several places is several inputs.
    graph = gs.from_torch(Mixed(), (one, [one, {"inner": one}], one), {"early": one, "factor": 3, "late": one})
    assert graph.input_names == ("X", "pair_0", "pair_1_inner", "rest_0", "early", "late")
    (result,) = gs.simulate(graph, {name: [number] * 2 for number, name in enumerate(graph.input_names)})[0]
    assert result.tolist() == [(0 + 1 * 2 - 3 + 10 * 5 + 100 * 4) * 3] * 2


def test_sizes_can_vary_in_arguments_that_forward_does_not_name():
    class Variadic(nn.Linear):
        def forward(self, *args, **kwargs):
            return super().forward(args[0]) * kwargs["factor"] + kwargs["y"]

    module = Variadic(3, 3)
    x, y = torch.randn(2, 5, 3)
    graph = gs.from_torch(module, (x[:2],), {"y": y[:2], "factor": 2}, {"args_0": ["n"], "y": ["n"]})
    np.testing.assert_allclose(run(graph, args_0=x, y=y)[0], module(x, y=y, factor=2).detach(), atol=1e-6)
    assert list(weights_of(graph)) == ["weight", "bias"] and "forward" not in vars(module)


def test_a_compiled_module_imports_as_its_original():
    graph = gs.from_torch(torch.compile(nn.Linear(3, 2), backend="eager"), (torch.ones(3),))
    assert (graph.name, graph.input_names, list(weights_of(graph))) == ("Linear", ("input",), ["weight", "bias"])


Pair = collections.namedtuple("Pair", ["low", "high"])


@dataclasses.dataclass
class Record:
    total: torch.Tensor
    nothing: None = None


torch.export.register_dataclass(Record, serialized_type_name="tests.Record")


@pytest.mark.parametrize(
    ("function", "names", "values"),
    [
        (lambda _, x: x, ["output_0"], [1]),
        (lambda _, x: (x + 1, None, [x + 2, 7]), ["output_0", "output_1", "output_2"], [2, 3, 7]),
        (lambda _, x: {"a": x + 1, "b": (x + 2, x + 3), "c": None}, ["a", "b_0", "b_1"], [2, 3, 4]),
        (lambda _, x: Pair(x - 1, x + 1), ["low", "high"], [0, 2]),
        (lambda _, x: Record(x * 5), ["total"], [5]),
        (lambda _, x: {"a_0": x + 1, "a": [x + 2]}, ["a_0", "output_1"], [2, 3]),
    ],
)
def test_the_outputs_are_named_by_their_keys(function, names, values):
    graph = gs.from_torch(Function(function), (torch.ones(()),))
    assert list(graph.output_names) == names
    assert run(graph, x=1.0) == values


@pytest.mark.parametrize(
    ("dynamic_shapes", "shapes"),
    [
        (None, [(4, 6), (6,)]),
        ({"x": {0: "rows"}}, [("rows", 6), (6,)]),
        ((["rows", "n"], ["n"]), [("rows", "n"), ("n",)]),
        ([{-1: Dim("n")}, {0: Dim("n")}], [(4, "n"), ("n",)]),
        ({"x": [Dim.DYNAMIC, None], "y": None}, [("x_dim0", 6), (6,)]),
        ({"x": [Dim.AUTO, Dim.AUTO], "y": [Dim.STATIC]}, [("x_dim0", 6), (6,)]),
    ],
)
def test_sizes_that_vary_are_named_dimensions(dynamic_shapes, shapes):
    graph = gs.from_torch(Function(lambda _, x, y: x @ y), (torch.ones(4, 6), torch.ones(6)), None, dynamic_shapes)
    assert shapes_of(graph) == shapes
    assert graph.outputs[0].type.shape == shapes[0][:1]


def test_an_exported_program_keeps_the_names_of_its_dims():
    module = nn.Linear(3, 2)
    program = torch.export.export(module, (torch.ones(4, 3),), dynamic_shapes=({0: Dim("batch")},))
    x = torch.randn(5, 3)
    for own in (program, program.run_decompositions()):
        graph = gs.from_torch(own)
        assert shapes_of(graph) == [("batch", 3)]
        np.testing.assert_allclose(run(graph, input=x)[0], module(x).detach(), atol=1e-6)


def test_a_program_that_was_saved_and_loaded_imports():
    module = Function(lambda self, x: self.linear(x).relu_()[:, 1:].flatten(), linear=nn.Linear(3, 3))
    torch.export.save(torch.export.export(module, (torch.ones(4, 3),), dynamic_shapes=({0: Dim("n")},)), "model.pt2")
    x = torch.randn(5, 3)
    np.testing.assert_allclose(
        run(gs.from_torch(torch.export.load("model.pt2")), x=x)[0], module(x).detach(), atol=1e-6
    )


def test_a_size_can_follow_from_another():
    n = Dim("n")
    module = Function(lambda _, x, y: x[1:].reshape(-1, 2).sum(1) + y[2:])
    graph = gs.from_torch(module, (torch.ones(9), torch.ones(6)), dynamic_shapes=({0: 2 * n + 1}, {0: n + 2}))
    x, y = torch.randn(7), torch.randn(5)
    np.testing.assert_allclose(run(graph, x=x, y=y)[0], module(x, y), atol=1e-6)
    with pytest.raises(gs.GraphSDKError, match=r"traced for sizes with y_dim0 == n \+ 2"):
        run(graph, x=x, y=torch.randn(3))


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    ("function", "good", "bad", "message"),
    [
        (lambda _, x: x * 2 if len(x.shape) and x.shape[0] > 4 else x, 5, 4, "a size n of at least 5"),
        (lambda _, x: x + torch.arange(8.0)[: x.shape[0]], 8, 9, "a size n of at most 8"),
        (lambda _, x: x * 2 if x.shape[0] % 3 == 0 else x, 9, 8, r"sizes with Mod\(n, 3\) == 0"),
    ],
)
def test_sizes_that_would_take_another_path_are_refused_in_the_run(function, good, bad, message, engine):
    module = Function(function)
    graph = gs.from_torch(module, (torch.ones(6),), dynamic_shapes=(["n"],))
    graph = gs.load(graph.save("model.pbtxt"))
    with gs.Session(engine=engine) as session:
        x = torch.randn(good)
        np.testing.assert_array_equal(session.run(graph, {"x": x.numpy()})[0], module(x))
        with pytest.raises(gs.GraphSDKError, match=message):
            session.run(graph, {"x": np.ones(bad)})
    with pytest.raises(gs.GraphSDKError, match=message):
        run(gs.shard(graph, nproc=2), x=np.ones(bad))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_weights_keep_their_names_and_their_memory(dtype):
    module = nn.Sequential(nn.Embedding(5, 4), nn.LayerNorm(4), nn.Linear(4, 5, bias=False)).to(dtype)
    module[2].weight = module[0].weight
    weights = weights_of(gs.from_torch(module, (torch.tensor([1, 2]),)))
    assert list(weights) == ["0.weight", "1.weight", "1.bias"]
    for name, parameter in module.named_parameters():
        assert weights[name].read().ctypes.data == parameter.data_ptr()


def test_only_parameters_are_trainable():
    module = Function(
        lambda self, x: (x * self.x + self.table + self.plain + torch.tensor([1.0, 2.0])) * torch.sigmoid(x * self.one),
        x=nn.Parameter(torch.tensor([0.0, 1.0])),  # It has the name of the input, and looks like a mask.
        one=nn.Parameter(torch.ones(())),
        table=nn.Buffer(torch.full((2,), 5.0), persistent=False),
        plain=torch.full((2,), 7.0),
    )
    x = torch.randn(2)
    b = gs.GraphBuilder()
    outputs = b.inline(gs.load(gs.from_torch(module, (x,)).save("model.pbtxt")), [x], trainable=True)
    assert sorted(b.variables) == ["one", "x_0"]
    np.testing.assert_allclose(run(b.build_and_reset(outputs))[0], module(x).detach(), rtol=1e-6)


def test_importing_leaves_the_module_and_the_example_as_they_were():
    module = nn.BatchNorm1d(3)
    x = torch.randn(4, 3)
    before = x.clone()
    graph = gs.from_torch(module, (x,))
    assert {node.name for node in graph.nodes if node.is_variable} == dict(module.named_buffers()).keys()
    assert module.training and module.num_batches_tracked == 0 and torch.equal(x, before)


def test_a_module_on_the_meta_device_can_do_all_but_run():
    with torch.device("meta"):
        module = nn.Sequential(nn.Linear(1 << 16, 1 << 18), nn.GELU(), nn.Linear(1 << 18, 1 << 16))
    graph = gs.from_torch(module, (torch.empty(2, 1 << 16),), dynamic_shapes=({0: "batch"},))
    program = gs.shard(gs.load(graph.save("model.pbtxt")), nproc=4)
    assert gs.check(program) == []
    assert weights_of(program.graphs[3])["0.weight"].shape == (1 << 16, 1 << 16)
    with pytest.raises(gs.GraphError, match="meta device"):
        run(graph, input=np.ones((1, 1 << 16)))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x):
        x = self.linear(x)
        return torch.tanh(x)


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return first + next(number for number, line in enumerate(lines) if text in line)


def test_each_node_has_its_line_and_its_module():
    graph = gs.from_torch(nn.Sequential(nn.Identity(), Block()), (torch.ones(2, 4),))
    places = {node.name: (node.annotations["module"], *node.source) for node in graph.nodes if not node.is_input}
    in_linear = ("1.linear", __file__, line_of(Block.forward, "self.linear"))
    assert places == {
        "1.linear.weight": in_linear,
        "1.linear.bias": in_linear,
        "MatMul_0": in_linear,
        "Tanh_0": ("1", __file__, line_of(Block.forward, "tanh")),
    }
    assert graph.inputs[0].source.file == __file__


def test_the_scopes_of_a_builder_do_not_reach_an_import():
    b = gs.GraphBuilder()
    with gs.attr_scope({"stage": 1}), gs.control_dependency_scope([b.create_const(1)]):
        graph = gs.from_torch(nn.Tanh(), (torch.ones(2),))
    assert [(node.op, dict(node.annotations)) for node in graph.nodes[1:]] == [(ops.Tanh, {})]


class Unsupported(nn.Module):
    def forward(self, x):
        x = torch.fft.rfft(x).real
        x = nn.functional.dropout(x, 0.5)
        return torch.linalg.eigvalsh(x[:, :2])


def test_one_error_lists_all_that_is_unsupported():
    with pytest.raises(gs.GraphError) as raised:
        gs.from_torch(nn.Sequential(nn.Tanh(), Unsupported()), (torch.ones(2, 4),))
    for name, text in (("fft_rfft", "rfft"), ("dropout", "dropout"), ("linalg_eigvalsh", "eigvalsh")):
        entry = str(raised.value).partition(f"- aten.{name}: ")[2].splitlines()
        assert entry[1] == f"    in 1 ({__file__}:{line_of(Unsupported.forward, text)})"
    assert "call eval()" in str(raised.value)


def branching(_, x):
    return x if x.sum() > 0 else -x


X = torch.ones(2, 3)
TANH = nn.Tanh()
OVERLAPPING = {"a": nn.Buffer(X[0]), "b": nn.Buffer(X[0, :1])}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("model.pt", (X,)), "opens no file"),
        ((torch.tanh, (X,)), "takes a torch.nn.Module"),
        ((TANH,), r"do not fit Tanh.forward\(input\): missing"),
        ((TANH, {"input": X}), "args must be a tuple"),
        ((TANH, (X.numpy(),)), "input holds a numpy array; convert it with torch.from_numpy"),
        ((TANH, (X,), None, {"imput": ["n"]}), "did you mean 'input'"),
        ((TANH, (X,), None, ["n", None]), "has 2 entries"),
        ((TANH, (X,), None, ["n"]), "give a list with an entry for each dimension"),
        ((TANH, (X,), None, ({2: "n"},)), "dimension 2 of input, which has 2"),
        ((TANH, (X,), None, (["2*n"],)), "one word"),
        ((TANH, (X,), None, (["n", "n"],)), "both 2 and 3"),
        ((TANH, (X[:1],), None, (["n"],)), "size 2 or more"),
        ((nn.Linear(3, 1), (X,), None, ([None, "n"],)), "take that size out of dynamic_shapes"),
        ((nn.Linear(4, 1), (X,)), "Check that the module runs on these arguments"),
        ((Function(branching), (X,)), rf"(?s)from_torch.py:{branching.__code__.co_firstlineno + 1}.*torch.cond"),
        ((nn.ReLU(inplace=True), (X,)), "the input input: the module writes to it"),
        ((Function(lambda _, x: x[0].zero_() + 1), (X,)), "the input x: the module writes to it"),
        ((Function(lambda self, x: self.a.add_(1) + self.b, **OVERLAPPING), (X,)), "shares memory with b"),
        ((Function(lambda _, x: None), (X,)), "holds no tensor"),
        ((Function(lambda _, x: (x, "text")), (X,)), "the output 1"),
        ((TANH, (X.to(torch.complex64),)), "the input input: graphsdk has no dtype complex64"),
        ((Function(lambda self, x: x + self.w.float(), w=X.to(torch.float8_e5m2)), (X,)), "weight w.*float8_e5m2"),
        ((Function(lambda _, x, y: x * y), (X, 3), None, (None, Dim.DYNAMIC)), "only the sizes of tensors can vary"),
    ],
)
def test_a_bad_call_is_refused_with_its_remedy(arguments, message):
    with pytest.raises(gs.GraphError, match=message):
        gs.from_torch(*arguments)


def test_an_exported_program_takes_no_arguments():
    with pytest.raises(gs.GraphError, match="pass it alone"):
        gs.from_torch(torch.export.export(TANH, (X,)), (X,))


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, gradient):
        return gradient


class ReversedGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


@pytest.mark.parametrize(
    ("function", "name"), [(StraightThrough, "of StraightThrough in"), (ReversedGradient, "that returns its input")]
)
def test_a_backward_that_the_graph_lacks_is_warned_of(function, name):
    x = torch.tensor([0.4, 1.6])
    with pytest.warns(UserWarning, match=name) as caught:
        graph = gs.from_torch(Function(lambda _, x: function.apply(x * 2)), (x,))
    assert [warning.filename for warning in caught] == [__file__]
    np.testing.assert_array_equal(gs.simulate(graph, {"x": x})[0][0], function.apply(x * 2))


@pytest.mark.filterwarnings("error")
def test_a_straight_through_estimator_with_detach_has_its_gradient_and_no_warning():
    graph = gs.from_torch(Function(lambda _, x: x + (x.round() - x).detach()), (torch.ones(2),))
    b = gs.GraphBuilder()
    x = b.create_input(0, name="x", shape=[2])
    (y,) = b.inline(graph, [x])
    gradients = b.build_and_reset(gs.grad(ops.ReduceSum(y * y, [0]), [x]))
    assert gs.simulate(gradients, {"x": [0.4, 1.6]})[0][0].tolist() == [0, 4]
