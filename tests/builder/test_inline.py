"""GraphBuilder.inline, against torch and numpy."""

import numpy as np
import pytest
import torch
from support import WORLD

import graphsdk as gs
from graphsdk import DataType, ops, training
from graphsdk.ir import FileWeight

rng = np.random.default_rng(0)
WEIGHTS = {
    name: rng.standard_normal(shape, np.float32) / 4
    for name, shape in {"up.weight": (32, 64), "up.bias": (64,), "down.weight": (64, 32)}.items()
}
X = rng.standard_normal((3, 32), np.float32)


def mlp(weights=WEIGHTS):
    b = gs.GraphBuilder("mlp")
    x = b.create_input(0, name="x", shape=["batch", 32])
    up, bias, down = (b.create_const(value, name=name) for name, value in weights.items())
    return b.build_and_reset([ops.Reshape(ops.Tanh(x @ up + bias) @ down * 0.5, ["batch", 32])])


def torch_mlp(x, up, bias, down):
    return torch.tanh(x @ up + bias) @ down * 0.5


def leaves(*arrays):
    return [torch.tensor(array, dtype=torch.float64, requires_grad=True) for array in arrays]


def start(shape=("rows", 32)):
    b = gs.GraphBuilder()
    return b, b.create_input(0, name="x", shape=shape)


def run(b, outputs, x=X):
    return gs.simulate(b.build_and_reset(outputs), {"x": x})[0]


def assert_all_close(got, wanted):
    for own, reference in zip(got, wanted, strict=True):
        np.testing.assert_allclose(own, reference.detach().numpy(), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("is_loaded", [False, True])
def test_a_graph_inlined_twice_has_tied_weights_and_torchs_gradients(is_loaded):
    def model():
        return gs.load(mlp().save("mlp.pbtxt")) if is_loaded else mlp()

    b, x = start()
    (hidden,) = b.inline(model(), [x], trainable=True)
    (y,) = b.inline(model(), {"x": hidden}, trainable=True)
    assert y.shape == ("rows", 32)
    assert list(b.variables) == list(WEIGHTS)
    tensors = leaves(X, *WEIGHTS.values())
    wanted = torch_mlp(torch_mlp(*tensors), *tensors[1:])
    got = run(b, [y, *gs.grad(y, [x, *b.variables.values()])])
    assert_all_close(got, [wanted, *torch.autograd.grad(wanted.sum(), tensors)])


def test_frozen_weights_are_shared_and_neither_read_nor_copied():
    big = {
        "up.weight": np.ones((32, 4096), "f4"),
        "up.bias": np.ones(4096, "f4"),
        "down.weight": np.ones((4096, 32), "f4"),
    }
    graph = gs.load(mlp(big).save("mlp.pbtxt"))
    weight = graph.values_by_name["up.weight"].node.attrs["value"]
    assert isinstance(weight, FileWeight)
    bytes_before = FileWeight.bytes_read
    b, x = start()
    twice = b.inline(graph, b.inline(graph, [x], ["down.weight"]), ["down.weight"])
    built = b.build_and_reset(twice)
    assert FileWeight.bytes_read == bytes_before
    assert [node.name for node in built.nodes if node.attrs.get("value") is weight] == ["up.weight"]
    assert sum(node.is_variable for node in built.nodes) == 1


def test_lora_through_replace_follows_torch():
    first, second = rng.standard_normal((32, 2), np.float32), rng.standard_normal((2, 64), np.float32) / 8
    b, x = start()
    factors = [b.create_variable(first, name="A"), b.create_variable(second, name="B")]
    replace = {
        "up.weight": lambda weight: weight + factors[0] @ factors[1],
        "up.bias": b.create_const(np.zeros(64, "f4")),
    }
    (y,) = b.inline(mlp(), [x], replace=replace)
    rows, up, _, down, *wanted_factors = leaves(X, *WEIGHTS.values(), first, second)
    wanted = torch_mlp(rows, up + wanted_factors[0] @ wanted_factors[1], 0, down)
    assert_all_close(run(b, [y, *gs.grad(y, factors)]), [wanted, *torch.autograd.grad(wanted.sum(), wanted_factors)])


def test_data_parallel_fine_tuning_follows_torch():
    b, x = start()
    (y,) = b.inline(mlp(), [x], ["*.weight"], replicated=True)
    loss = ops.HcomAllReduce(ops.ReduceSum(y * y, [0, 1]), "sum", WORLD)
    assert list(b.variables) == ["up.weight", "down.weight"]
    graph = b.build_and_reset(training.minimize(loss, training.SGD(0.01)).gradients)
    rows, up, bias, down = leaves(X, *WEIGHTS.values())
    wanted = torch.autograd.grad((torch_mlp(rows, up, bias, down) ** 2).sum(), [up, down])
    for got in gs.simulate(graph, [{"x": X[:1]}, {"x": X[1:]}]):
        assert_all_close(got, wanted)


def test_masks_scalars_shapes_and_rotary_tables_are_not_weights():
    b = gs.GraphBuilder()
    x = b.create_input(0, shape=[1, 1, 4, 4])
    angles = b.create_const(np.arange(4, dtype="f4"), name="frequencies") * 2.0
    x = ops.RotaryMul(x, ops.Cos(angles), b.create_const(rng.standard_normal((4, 4), "f4"), name="sines"))
    x = x + b.create_const(np.triu(np.full((8, 8), -np.inf, "f4"), 1), name="added_mask")[:4, :4]
    x = ops.SoftmaxV2(x) * b.create_const(np.tril(np.ones((4, 4), "f4")), name="kept")
    x = x * b.create_const(np.ones(4, "f4"), name="gain") + b.create_const(np.zeros(1, "f4"), name="bias")
    x = ops.Reshape(x, [4, 4]) @ b.create_const(np.eye(4, dtype="f4"), name="identity")
    graph = b.build_and_reset([x * b.create_const(3.0, name="temperature")])
    for trainable, names in [(True, ["gain", "bias", "identity"]), (["temperature", "g*"], ["gain", "temperature"])]:
        b, x = start([1, 1, 4, 4])
        b.inline(graph, [x], trainable)
        assert list(b.variables) == names


@pytest.mark.parametrize("type", ["q8_0", "f16"])
def test_quantized_weights_stay_packed_or_train_in_fp32(type):
    graph = gs.quantize(mlp(), type)
    (wanted,) = gs.simulate(graph, {"x": X})[0]
    b, x = start()
    outputs = (
        b.inline(graph, [x]) + b.inline(graph, [x], True) + b.inline(graph, [x], replace={"up.weight": ops.Identity})
    )
    assert {variable.data_type for variable in b.variables.values()} == {DataType.DT_FLOAT}
    training.minimize(outputs[1], training.SGD(0.1))
    for got in run(b, outputs):
        np.testing.assert_allclose(got, wanted, atol=0.02)


def counter(name):
    b = gs.GraphBuilder("counter")
    total = b.create_variable(np.float32(0), name=name)
    update = ops.Assign(total, total + b.create_input(0, name="step", shape=[]))
    with gs.control_dependency_scope([update]):
        return b.build_and_reset([total * 1.0])


@pytest.mark.parametrize(("name", "wanted"), [("total", [[1, 11], [12, 22]]), (None, [[1, 10], [2, 20]])])
def test_named_state_is_shared_and_unnamed_state_belongs_to_one_call(name, wanted):
    b, graph = gs.GraphBuilder(), counter(name)
    both = b.build_and_reset(b.inline(graph, [1]) + b.inline(graph, [10]))
    with gs.Session() as session:
        assert [session.run(both), session.run(both)] == wanted


def test_a_training_step_can_be_inlined_under_a_prefix():
    b, x = start()
    (y,) = b.inline(mlp(), [x], True)
    loss = ops.ReduceSum(y * y, [0, 1])
    training.minimize(loss, training.AdamW(0.01))
    step = b.build_and_reset([loss])
    b, x = start()
    outer = b.build_and_reset(b.inline(step, [x], prefix="copy/"))
    assert all(node.provenance.gradient_of in (None, *outer.values_by_name) for node in outer.nodes)
    with gs.Session() as session:
        losses = [(session.run(step, {"x": X})[0], session.run(outer, {"x": X})[0]) for _ in range(3)]
    assert all(first == second for first, second in losses) and losses[2][0] < losses[0][0]


def test_each_call_drops_other_elements_even_inside_an_if():
    b = gs.GraphBuilder()
    branch = b.build_and_reset([ops.Dropout(b.create_input(0), 7, p=0.5)])
    x = b.create_input(0)
    graph = b.build_and_reset([ops.Dropout(x, 7, p=0.5), *ops.If(True, [x], 1, branch, branch)])
    b, x = start([256])
    results = run(b, [ops.Dropout(x, 7, p=0.5), *b.inline(graph, [x]), *b.inline(graph, [x])], np.ones(256))
    assert len({result.tobytes() for result in results}) == 5


def test_scopes_lines_groups_and_placements():
    rank_graph = gs.shard(mlp(), mesh={"tp": 2}).graphs[1]
    b, x = start()
    first = ops.Neg(x)
    with gs.attr_scope({"part": "encoder"}), gs.control_dependency_scope([first]):
        outputs = b.inline(rank_graph, [x], True, replicated=True)
    built = b.build_and_reset(outputs)
    assert dict(built.groups) == {"tp": ((0, 1),)}
    for old in (node for node in rank_graph.nodes if not node.is_input):
        new = built.values_by_name[old.name].node
        assert (new.source, new.placement, new.annotations) == (old.source, old.placement, {"part": "encoder"})
        assert [control.name for control in new.controls] == ["Neg_0"]
    assert not built.values_by_name["up.weight"].node.attrs["replicated"]


def weight_in_branch():
    b = gs.GraphBuilder()
    branch = b.build_and_reset([b.create_input(0) @ np.ones((32, 2), "f4")])
    return b.build_and_reset(ops.If(True, [b.create_input(0)], 1, branch, branch))


def two_inputs():
    b = gs.GraphBuilder()
    b.create_group("pair", [0, 1])
    return b.build_and_reset([b.create_input(0, shape=["n"]), b.create_input(1, shape=["n"])])


def any_shape():
    b = gs.GraphBuilder()
    return b.build_and_reset([ops.Dropout(b.create_input(0), 1, p=0.5) @ np.ones((5, 2), "f4")])


def other_groups():
    b = gs.GraphBuilder()
    b.create_group("taken", [2, 3])
    return b.build_and_reset([b.create_const(1)])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda b, x: b.inline("mlp.pbtxt", [x]), "graph must be a Graph"),
        (lambda b, x: b.inline(mlp(), x), "inputs must be a list"),
        (lambda b, x: b.inline(mlp(), [x, x]), r"the length 2, but the graph 'mlp' takes \['x'\]"),
        (lambda b, x: b.inline(mlp(), {"y": x}), "there is no input 'y'"),
        (lambda b, x: b.inline(mlp(), {}), "the input 'x' is missing"),
        (lambda b, x: b.inline(mlp(), [None]), "the input 'x': expected an array"),
        (lambda b, x: b.inline(mlp(), [start()[1]]), "belongs to another builder"),
        (lambda b, x: b.inline(mlp(), [np.ones((2, 5))]), r"must be float32\[batch, 32\], but it is float32\[2, 5\]"),
        (lambda b, x: b.inline(mlp(), [x == x]), "convert it with ops.Cast"),
        (lambda b, x: b.inline(two_inputs(), [np.ones(2), np.ones(3)]), "dimension 'n' is 2 in .* but 3"),
        (lambda b, x: b.inline(any_shape(), [x]), "does not work on these inputs"),
        (lambda b, x: b.inline(other_groups(), []), "the group 'taken' with other ranks"),
        (lambda b, x: b.inline(mlp(), [x], "up.weight"), "a list of names"),
        (lambda b, x: b.inline(mlp(), [x], ["up.wieght"]), "did you mean 'up.weight'"),
        (lambda b, x: b.inline(mlp(), [x], ["*.gamma"]), "matches no weight"),
        (lambda b, x: b.inline(mlp(), [x], ["Tanh_0"]), "is not a constant"),
        (lambda b, x: b.inline(mlp(), [x], True), "another first value; pass prefix="),
        (lambda b, x: b.inline(counter("down.weight"), [1]), "pass prefix= to keep them apart"),
        (lambda b, x: b.inline(counter("n"), [1], replace={"n": x}), "the graph assigns it"),
        (lambda b, x: b.inline(weight_in_branch(), [x], True), "is in a branch of If_0"),
        (lambda b, x: b.inline(mlp(), [x], ["up.bias"], replace={"up.bias": x}), "cannot be trained"),
        (lambda b, x: b.inline(mlp(), [x], replace={"w": x}), "has no such constant"),
        (lambda b, x: b.inline(mlp(), [x], replace={"up.bias": 0}), "give a tensor of this builder"),
        (lambda b, x: b.inline(mlp(), [x], replace={"down.weight": lambda w: None}), "expected a tensor"),
        (lambda b, x: b.inline(mlp(), [x], replace={"down.weight": lambda w: w[0]}), r"must be float32\[64, 32\]"),
    ],
)
def test_a_refused_call_leaves_the_builder_as_it_was(call, message):
    def described(is_called):
        b, x = start()
        b.create_group("taken", [0, 1])
        b.create_variable(np.zeros((64, 32), "f4"), name="down.weight")
        if is_called:
            with pytest.raises(gs.GraphError, match=message) as caught:
                call(b, x)
            assert "test_inline.py" in str(caught.value)
        graph = b.build_and_reset(b.inline(mlp(), [ops.Dropout(x, 1, p=0.5)]))
        return [(node.name, node.attrs.get("stream")) for node in graph.nodes], dict(graph.groups)

    assert described(True) == described(False)
