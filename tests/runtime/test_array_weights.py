"""Weights that are views of the user's own memory, such as a torch module's parameters, under torch's names."""

import tracemalloc

import numpy as np
import pytest
import torch
from support import assert_close, assert_same_bits, bfloat16, in_stock_onnxruntime, random_array

import graphsdk as gs
from graphsdk import ops, training
from graphsdk.builder.constants import view_as_array
from graphsdk.ir import ArrayWeight

UP, DOWN, BIAS = (f"model.layers.0.mlp.{name}" for name in ("up_proj.weight", "down_proj.weight", "down_proj.bias"))
FEEDS = {"x": random_array(np.random.default_rng(1), (3, 32))}


def read_only(array):
    view = array.view()
    view.flags.writeable = False
    return view


LAYOUTS = {
    "read-only": read_only,
    "transposed": lambda array: read_only(np.asfortranarray(array)),
    "strided": lambda array: np.repeat(array, 2, axis=-1)[..., ::2],
    "reversed": lambda array: array[::-1].copy()[::-1],
}


def parameters(layout=np.asarray):
    rng = np.random.default_rng(0)
    shapes = {UP: (32, 1024), DOWN: (1024, 32), BIAS: (32,)}
    return {name: layout(random_array(rng, shape) / 8) for name, shape in shapes.items()}


def mlp(arrays):
    b = gs.GraphBuilder("mlp")
    x = b.create_input(0, name="x", shape=["batch", 32])
    up, down, bias = (b.create_const(ArrayWeight(array), name=name) for name, array in arrays.items())
    return b.build_and_reset([ops.Relu(x @ up) @ down + bias])


def results_everywhere(graph, executor):
    program = gs.shard(graph, nproc=2)
    assert gs.check(program) == [] and gs.compare(graph, program, FEEDS).ok
    return [
        *gs.simulate(graph, FEEDS, fetch=[UP, f"{BIAS}:0"])[0],
        *gs.simulate(graph, FEEDS, engine="onnxruntime")[0],
        *executor.run(program, FEEDS)[1],
        *gs.simulate([gs.load(path) for path in program.save("ranks")], FEEDS)[1],
        *gs.simulate(gs.quantize(program, "q8_0"), FEEDS)[1],
        *gs.simulate(gs.fixed_point(graph, 16), {"x": FEEDS["x"][:1]})[0],
        *in_stock_onnxruntime(graph, FEEDS),
    ]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_how_a_weight_lies_in_memory_changes_no_result(layout, world):
    got = results_everywhere(mlp(parameters(LAYOUTS[layout])), world(2))
    assert_same_bits(got, results_everywhere(mlp(parameters()), world(2)))
    up, down, bias = parameters().values()
    assert_close(got[0], np.maximum(FEEDS["x"].astype(float) @ up, 0) @ down + bias)


@pytest.mark.parametrize("layout", [np.asarray, read_only, LAYOUTS["transposed"]])
def test_training_and_checkpoints_leave_the_users_arrays_alone(layout):
    arrays = parameters(layout)
    b = gs.GraphBuilder()
    (y,) = b.inline(mlp(arrays), [b.create_input(0, name="x", shape=[3, 32])], trainable=["model.layers.*.weight"])
    training.minimize(ops.ReduceSum(y * y, [0, 1]), training.Adam(0.1))
    step = b.build_and_reset([y])
    with gs.Session() as session, gs.Session() as later:
        session.run(step, FEEDS)
        training.load_checkpoint(later, step, training.save_checkpoint(session, step, "state.safetensors"))
        assert not np.array_equal(training.read_variables(later, step)[UP], arrays[UP])
        assert_same_bits(later.run(step, FEEDS), session.run(step, FEEDS))
    assert_same_bits(arrays.values(), parameters().values())


@pytest.mark.parametrize("disable_passes", [(), "all"])
def test_a_run_neither_writes_to_a_weight_nor_hands_it_out(disable_passes):
    array = np.arange(-3, 3, dtype=np.float32)
    b = gs.GraphBuilder()
    weight = b.create_const(ArrayWeight(array))
    summed = ops.HcomAllReduce(weight, "sum", "hccl_world_group")
    outputs = [weight, ops.Reshape(weight, [2, 3]), summed, ops.Relu(weight), weight + b.create_input(0, name="x")]
    graph = b.build_and_reset(outputs)
    for nproc in (1, 2):
        results = gs.simulate(graph, {"x": np.ones(6)}, nproc=nproc, disable_passes=disable_passes)
        assert not any(np.shares_memory(result, array) for own in results for result in own)
        assert array.tolist() == [-3, -2, -1, 0, 1, 2]


@pytest.mark.parametrize("layout", [np.asarray, read_only])
def test_large_weights_are_not_copied(layout):
    """Two products share their input, as in a gated MLP. numpy reports its allocations to tracemalloc."""
    gate, up = (np.full((2048, 1280), fill, np.float32) for fill in (1, 2))
    b = gs.GraphBuilder()
    x = b.create_input(0, name="x", shape=[1, 1280])
    products = [x @ ops.Transpose(b.create_const(ArrayWeight(layout(array))), [1, 0]) for array in (gate, up)]
    graph = b.build_and_reset([products[0] + products[1]])
    feeds = {"x": np.ones((1, 1280), np.float32)}
    with gs.Session() as session:
        tracemalloc.start()
        try:
            assert gs.simulate(graph, feeds)[0][0][0, 0] == session.run(graph, feeds)[0][0, 0] == 3 * 1280
            _, peak_bytes = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
        assert peak_bytes < gate.nbytes / 2
        gate[0] = 5  # Only a run that reads the user's own memory can see this.
        assert session.run(graph, feeds)[0][0, 0] == 7 * 1280


def test_a_file_is_sound_if_the_user_has_changed_a_weight_since_the_last_save():
    arrays = parameters()
    graph = mlp(arrays)
    graph.save("before.pbtxt")
    arrays[UP] += 1
    (up,) = gs.simulate(gs.load(graph.save("after.pbtxt")), FEEDS, fetch=[UP])[0][1:]
    assert np.array_equal(up, arrays[UP])


def test_a_bf16_torch_tensor_is_viewed_in_place():
    parameter = torch.nn.Parameter(torch.arange(6, dtype=torch.bfloat16).reshape(2, 3))
    array = view_as_array(parameter.T)
    assert array.dtype == bfloat16 and array.tolist() == [[0, 3], [1, 4], [2, 5]]
    assert array.ctypes.data == parameter.data_ptr()
    assert view_as_array(parameter[1, 2]) == 5


def test_a_read_only_bf16_weight_is_not_copied():
    array = np.zeros((4, 2), bfloat16)
    b = gs.GraphBuilder()
    ids = b.create_input(0, name="ids", data_type=np.int64, shape=[1])
    graph = b.build_and_reset([ops.GatherV2(b.create_const(ArrayWeight(read_only(array))), ids, 0)])
    with gs.Session() as session:
        session.prepare(graph, {"ids": [3]})
        array[3] = 1.5
        assert session.run(graph, {"ids": [3]})[0].tolist() == [[1.5, 1.5]]
