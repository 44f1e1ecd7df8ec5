"""Graphs whose weights have no data, as those of a torch module on the meta device."""

import re
import tracemalloc
from pathlib import Path

import numpy as np
import onnx
import pytest
from support import DATA, GRAPHSDK, WORLD, run

import graphsdk as gs
from graphsdk import ops, training
from graphsdk.formats.pbtxt.summary import summarize
from graphsdk.ir import MissingWeight, dtypes

SAMPLE = DATA / "format_3_missing"
UP = "model.layers.0.mlp.up_proj.weight"
# The sizes of Llama 3.1 70B.
VOCABULARY, WIDTH, MLP_WIDTH, HEADS, KV_HEADS, HEAD_SIZE = 128256, 8192, 28672, 64, 8, 128


def missing(*shape, dtype=dtypes.FP32):
    return MissingWeight(dtype, shape)


def decoder(layer_count):
    b = gs.GraphBuilder("decoder")
    tokens = b.create_input(0, name="tokens", data_type=np.int64, shape=[1, "length"])

    def weight(name, *shape):
        return b.create_const(missing(*shape, dtype=dtypes.BF16), name=f"model.{name}.weight")

    def linear(x, name, outputs):
        return ops.BatchMatMulV2(x, weight(name, outputs, x.shape[-1]), adj_x2=True)

    def heads(x, name, count):
        return ops.Reshape(linear(x, name, count * HEAD_SIZE), [1, "length", count, HEAD_SIZE])

    x = ops.GatherV2(weight("embed_tokens", VOCABULARY, WIDTH), tokens, 0)
    for layer in (f"layers.{index}" for index in range(layer_count)):
        normed = ops.RmsNorm(x, weight(f"{layer}.input_layernorm", WIDTH)).y
        query = heads(normed, f"{layer}.self_attn.q_proj", HEADS)
        key = heads(normed, f"{layer}.self_attn.k_proj", KV_HEADS)
        value = heads(normed, f"{layer}.self_attn.v_proj", KV_HEADS)
        attended = ops.PromptFlashAttention(
            query, key, value, num_heads=HEADS, num_key_value_heads=KV_HEADS, input_layout="BSND"
        )
        x = x + linear(ops.Reshape(attended, [1, "length", WIDTH]), f"{layer}.self_attn.o_proj", WIDTH)
        normed = ops.RmsNorm(x, weight(f"{layer}.post_attention_layernorm", WIDTH)).y
        gate = ops.Sigmoid(linear(normed, f"{layer}.mlp.gate_proj", MLP_WIDTH))
        x = x + linear(gate * linear(normed, f"{layer}.mlp.up_proj", MLP_WIDTH), f"{layer}.mlp.down_proj", WIDTH)
    return b.build_and_reset([linear(x, "lm_head", VOCABULARY)])


def training_step(model):
    b = gs.GraphBuilder("step")
    tokens = b.create_input(0, name="tokens", data_type=np.int64, shape=[1, "length"])
    (logits,) = b.inline(model, [tokens], trainable=True)
    loss = ops.ReduceSum(ops.Cast(logits, dst_type=dtypes.FP32), [0, 1, 2])
    training.minimize(loss, training.AdamW(1e-3))
    return b.build_and_reset([loss])


def mlp():
    """tests/data/format_3_missing holds this graph on 2 ranks."""
    b = gs.GraphBuilder("mlp")
    x = b.create_input(0, name="x", shape=["batch", 512])
    hidden = ops.Relu(x @ b.create_const(missing(512, 2048), name=UP))
    y = hidden @ b.create_const(missing(2048, 512), name="down") + b.create_variable(missing(512), name="bias")
    return b.build_and_reset([y * b.create_const(missing(), name="scale")])


def weights(graph):
    return {node.name: node.attrs["value"] for node in graph.missing_weights}


def records(graph):
    return [(node.name, node.type, node.placement, node.attrs["value"].fingerprint) for node in graph.missing_weights]


def reloaded(graphs):
    return [gs.load(path) for path in gs.Program(graphs).save("ranks")]


def codes(graphs):
    return [finding.code for finding in gs.check(graphs)]


def test_a_decoder_of_70b_sizes_is_trained_sharded_checked_and_saved_without_memory_for_weights():
    tracemalloc.start()
    try:
        step = training_step(decoder(layer_count=1))
        program = gs.shard(step, nproc=2)
        assert codes(program) == []
        assert UP in str(program) and UP in program.graphs[0]._repr_html_()
        paths = program.save("ranks")
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 30 << 20
    assert sorted(path.name for path in Path("ranks").iterdir()) == ["rank0.pbtxt", "rank1.pbtxt"]
    loaded = [gs.load(path) for path in paths]
    assert codes(loaded) == []
    assert list(map(records, loaded)) == list(map(records, program.graphs))
    up = next(node for node in loaded[1].missing_weights if node.name == UP)
    assert up.is_variable and str(up.type) == "float32[14336, 8192]"
    assert str(up.placement) == "dimension 0, 14336:28672 of 28672"


def test_a_decoder_gets_two_all_reduces_a_layer_and_one_for_its_embedding():
    program = gs.shard(decoder(layer_count=2), nproc=16)
    assert sum(node.op is ops.HcomAllReduce for node in program.graphs[5].nodes) == 5
    assert codes(program) == []


def test_only_the_same_part_of_the_same_weight_is_equal():
    whole = missing(4, 4)
    others = [missing(4, 4), whole.converted(dtypes.FP16).converted(dtypes.FP32)]
    others += [whole.part(0, 0, 2), whole.part(0, 2, 4), whole.part(1, 0, 2), missing(4, 4).part(0, 0, 2)]
    assert len({weight.fingerprint for weight in [whole, *others]}) == 7
    assert whole.part(0, 2, 4).fingerprint == whole.part(0, 2, 4).fingerprint
    assert whole.part(1, 0, 4).fingerprint == whole.fingerprint


def test_short_integer_weights_have_no_known_elements():
    b = gs.GraphBuilder()
    ids = b.create_const(missing(3, dtype=dtypes.INT64))
    graph = b.build_and_reset([ops.GatherV2(b.create_input(0, shape=[5, 2]), ids, 0)])
    assert str(gs.load(graph.save("graph.pbtxt")).outputs[0].type) == "float32[3, 2]"


def test_inline_ties_the_weights_of_one_model_but_not_those_of_two():
    model = mlp()
    b = gs.GraphBuilder()
    x = b.create_input(0, shape=[1, 512])
    (x,) = b.inline(model, [x], trainable=True)
    (x,) = b.inline(gs.load(model.save("mlp.pbtxt")), [x], trainable=True)
    with pytest.raises(gs.GraphError, match="with another first value"):
        b.inline(mlp(), [x], trainable=True)
    assert sorted(node.name for node in b.build_and_reset([x]).nodes if node.is_variable) == ["bias", "down", UP]


def summed_with_bias(bias):
    b = gs.GraphBuilder()
    partial = b.create_input(0, name="x", shape=[2, 4]) @ b.create_const(missing(4, 3))
    return b.build_and_reset([ops.HcomAllReduce(partial + b.create_const(bias, name="bias"), "sum", WORLD)])


@pytest.mark.parametrize("stored", [list, reloaded])
def test_the_checker_knows_one_bias_on_two_ranks_from_two_biases(stored):
    bias = missing(3)
    want = codes([summed_with_bias(np.ones(3, np.float32)) for _ in range(2)])
    assert want and codes(stored([summed_with_bias(bias), summed_with_bias(bias)])) == want
    assert codes(stored([summed_with_bias(missing(3)), summed_with_bias(missing(3))])) == []


def trained_on_own_data(weight):
    b = gs.GraphBuilder()
    y = b.create_input(0, name="x", shape=[2, 4]) @ b.create_variable(weight, name="w")
    loss = ops.HcomAllReduce(ops.ReduceSum(y * y, [0, 1]), "sum", WORLD)
    training.minimize(loss, training.SGD(0.1))
    return b.build_and_reset([loss])


@pytest.mark.parametrize("stored", [list, reloaded])
def test_the_checker_knows_copies_of_one_variable_from_its_parts(stored):
    whole = missing(4, 6)
    assert codes(stored([trained_on_own_data(whole), trained_on_own_data(whole)])) == ["unsummed-gradient"]
    assert codes(stored([trained_on_own_data(whole.part(1, start, start + 3)) for start in (0, 3)])) == []


def test_a_file_of_format_3_keeps_which_weights_are_the_same():
    first, second = (gs.load(SAMPLE / f"rank{rank}.pbtxt") for rank in range(2))
    same = [name for name, weight in weights(first).items() if weight.fingerprint == weights(second)[name].fingerprint]
    assert same == ["bias", "scale"]
    assert [record[:3] for record in records(second)] == [
        record[:3] for record in records(gs.shard(mlp(), nproc=2).graphs[1])
    ]
    assert codes([first, second]) == []
    assert second.save("again.pbtxt").read_bytes() == (SAMPLE / "rank1.pbtxt").read_bytes()


def test_a_saved_graph_is_valid_onnx_and_can_be_summarized_and_drawn():
    path = mlp().dump_to_file()
    onnx.checker.check_model(onnx.load(path, format="textproto"))
    summary = summarize(path)
    assert summary.origin == "graphsdk format 3, with missing weights; can be sharded and checked but not run"
    assert summary.weight_bytes == 4 * (2 * 512 * 2048 + 512 + 1)
    assert "float32[512, 2048]" in mlp().save("mlp.dot").read_text()


@pytest.mark.parametrize(
    ("pattern", "replacement", "message"),
    [
        ('value: "3"', 'value: "2"', "its weight is missing, which needs format version 3"),
        (r'doc_string: "[0-9a-f]{32}"', "", "lacks a size or its identity"),
        ("dim_value: 2048", 'dim_param: "n"', "lacks a size or its identity"),
        ("dim_value: 2048", "dim_value: -2", r"impossible shape \[512, -2\]"),
        ("elem_type: 1", "elem_type: 8", "unsupported ONNX type 8"),
    ],
)
def test_a_damaged_missing_weight_is_refused(pattern, replacement, message):
    path = mlp().save("mlp.pbtxt")
    path.write_text(re.sub(pattern, replacement, path.read_text()))
    with pytest.raises(gs.FileError, match=message):
        gs.load(path)


REFUSAL = f"'mlp': it has no values for the weights '{UP}', 'down', 'bias' and 1 more. .* meta device .* on the CPU"


@pytest.mark.parametrize(
    "use",
    [
        lambda graph: gs.simulate(gs.shard(graph, nproc=2)),
        lambda graph: gs.compare(graph, gs.shard(graph, nproc=2), {}),
        lambda graph: gs.export_onnx(graph, "mlp.onnx"),
        lambda graph: gs.quantize(graph, "q8_0"),
        gs.fixed_point,
    ],
    ids=["simulate", "compare", "export_onnx", "quantize", "fixed_point"],
)
def test_what_needs_the_values_says_which_are_missing(use):
    with pytest.raises(gs.GraphError, match=REFUSAL):
        use(mlp())
    assert list(Path().iterdir()) == []


def test_runners_refuse_a_run_or_a_checkpoint_and_stay_open(world):
    b = gs.GraphBuilder()
    other = b.build_and_reset([b.create_const(7)])
    with gs.Session() as session:
        for runner in (session, world(2)):
            with pytest.raises(gs.GraphError, match=f"cannot run {REFUSAL}"):
                runner.run(mlp())
            with pytest.raises(gs.GraphError, match=f"cannot run {REFUSAL}"):
                runner.prepare([mlp()] * runner.world_size)
            for checkpoint in (training.save_checkpoint, training.load_checkpoint):
                with pytest.raises(gs.GraphError, match=REFUSAL):
                    checkpoint(runner, mlp(), "state.safetensors")
            assert np.all(np.array(runner.run(other)) == 7)
    assert list(Path().iterdir()) == []


def test_a_missing_weight_in_a_branch_is_found():
    def branch(weight):
        b = gs.GraphBuilder()
        return b.build_and_reset([b.create_const(weight, name="w")])

    b = gs.GraphBuilder("choice")
    condition = b.create_input(0, data_type=np.bool_, shape=[])
    branches = {"then_branch": branch(np.ones(2, np.float32)), "else_branch": branch(missing(2))}
    graph = b.build_and_reset(ops.If(condition, [], 1, **branches))
    with pytest.raises(gs.GraphError, match="no values for the weight 'w'"):
        gs.simulate(gs.load(graph.save("choice.pbtxt")))


def test_the_run_command_refuses_before_it_starts_ranks():
    result = run(*GRAPHSDK, "run", *sorted(SAMPLE.glob("*.pbtxt")), "--nproc", "2", "--out", "results")
    assert result.returncode != 0 and re.search(REFUSAL, result.stderr) and "Traceback" not in result.stderr
