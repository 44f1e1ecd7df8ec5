"""Named sizes, and the shape arithmetic that is folded to them."""

import itertools

import numpy as np
import onnx
import pytest
from onnx_models import assert_matches_onnxruntime, floats, model_from

import graphsdk as gs

END = 2**63 - 1


def output_shapes(graph):
    return [value.type.shape for value in graph.outputs]


def test_torchs_ways_to_view_and_expand_keep_the_names():
    text = """g (float[batch, seq, 12] x) => (float[] heads, float[] rows, float[] repeated) {
        s = Shape(x)  b = Gather(s, zero)  n = Gather(s, one)  b1 = Unsqueeze(b, first)  n1 = Unsqueeze(n, first)
        view = Concat<axis = 0>(b1, n1, open, four)  heads = Reshape(x, view)
        count = Mul(b1, n1)  flat = Concat<axis = 0>(count, open)  rows = Reshape(x, flat)
        wanted = Concat<axis = 0>(four, b1, open, open)  length = Shape(wanted)
        ones = ConstantOfShape<value = int64[1] {1}>(length)  minus = Neg(ones)  is_open = Equal(wanted, minus)
        sizes = Where(is_open, ones, wanted)  repeated = Expand(x, sizes)
    }"""
    model = model_from(text, zero=0, one=1, first=[0], open=[-1], four=[4])
    graph = assert_matches_onnxruntime(model, {"x": floats(2, 5, 12)}, {"x": floats(1, 1, 12)})
    assert output_shapes(graph) == [("batch", "seq", 3, 4), ("batch*seq", 12), (4, "batch", "seq", 12)]
    assert not {"SelectV2", "Equal", "Fill"} & {node.op.name for node in graph.nodes}


def test_a_size_that_only_the_run_knows_leaves_the_others_known():
    text = """g (float[?, ?, 12] x) => (float[] y) {
        s = Shape<end = 2>(x)  doubled = Mul(s, factors)  view = Concat<axis = 0>(doubled, six)
        is_open = Equal(view, open)  sizes = Where(is_open, six, view)  y = Reshape(x, sizes)
    }"""
    graph = assert_matches_onnxruntime(model_from(text, factors=[1, 2], six=[6], open=[-1]), {"x": floats(2, 5, 12)})
    assert output_shapes(graph) == [(-1, -1, 6)]


@pytest.mark.parametrize(
    "op_type", ["Add", "Sub", "Mul", "Div", "Mod", "Min", "Max", "Equal", "Less", "GreaterOrEqual"]
)
def test_folded_arithmetic_is_right_for_every_size(op_type):
    text = f"""g (float[a, b, ?] x) => (int64[?, ?] y) {{
        s = Shape(x)  scaled = Mul(s, two)  shifted = Sub(s, nine)  more = Add(s, two)
        all = Concat<axis = 0>(s, scaled, shifted, more, numbers)  column = Unsqueeze(all, one)
        result = {op_type}(column, all)  y = Cast<to = 7>(result)
    }}"""
    model = model_from(text, two=2, nine=9, one=[1], numbers=[-3, 1, 2])
    assert_matches_onnxruntime(model, *({"x": floats(*shape)} for shape in [(1, 1, 1), (3, 8, 2), (12, 5, 11)]))


@pytest.mark.parametrize("size", ["4", "n", "?"])
@pytest.mark.parametrize("step", [1, 2, -1])
def test_slices_clamp_their_bounds_as_onnx_does(size, step):
    bounds = ["zero", "two", "minus_one", "far_back", "end", "m", "minus_m"]
    pairs = list(itertools.product(bounds, bounds if step > 0 else [own for own in bounds if own != "end"]))
    outputs = ", ".join(f"float[?] {start}_{stop}_" for start, stop in pairs)
    slices = "\n".join(f"{start}_{stop}_ = Slice(x, {start}, {stop}, zero, step)" for start, stop in pairs)
    text = f"g (float[{size}] x, float[m] other) => ({outputs}) {{ m = Shape(other)  minus_m = Neg(m)\n{slices} }}"
    model = model_from(text, zero=[0], two=[2], minus_one=[-1], far_back=[-99], end=[END], step=[step])
    lengths = itertools.product([4] if size == "4" else [1, 4], [0, 3, 6])
    assert_matches_onnxruntime(model, *({"x": floats(n), "other": floats(m)} for n, m in lengths))


TABLE = """g (float[batch, seq] x) => (float[] y) {{
    seq = Shape<start = 1>(x)  positions = Slice(table, zero, seq)  y = {use}
}}"""


def test_a_table_cut_to_a_named_size_has_that_size_where_it_must():
    model = model_from(TABLE.format(use="Add(x, positions)"), table=floats(8), zero=[0])
    graph = assert_matches_onnxruntime(model, {"x": floats(2, 5)}, {"x": floats(1, 8)})
    assert output_shapes(graph) == [("batch", "seq")]
    with pytest.raises(gs.FeedError, match="reach outside"):  # onnxruntime fails too, at the Add.
        gs.simulate(graph, {"x": floats(2, 9)})


@pytest.mark.parametrize("use", ["Neg(positions)", "Add(positions, positions)", "Concat<axis = 0>(positions, table)"])
def test_elsewhere_the_table_is_cut_short(use):
    model = model_from(TABLE.format(use=use), table=floats(8), zero=[0])
    assert_matches_onnxruntime(model, {"x": floats(2, 5)}, {"x": floats(2, 11)})


def test_positions_after_a_cache_keep_the_name_of_their_number():
    text = """g (float[past] cache, float[seq] x) => (int64[?] y) {
        p = Size(cache)  n = Size(x)  total = Add(p, n)  y = Range(p, total, one)
    }"""
    graph = assert_matches_onnxruntime(model_from(text, one=1), {"cache": floats(3), "x": floats(2)})
    assert output_shapes(graph) == [("seq",)]


def test_names_that_are_no_identifiers_stay_apart_and_are_no_sums():
    model = model_from("g (float[a, b, c, d, e, f] x) => (int64[6] y) { y = Shape(x) }")
    labels = ["past + 1", "past_1", "past", "2x", "?", "?"]
    for dim, label in zip(model.graph.input[0].type.tensor_type.shape.dim, labels, strict=True):
        dim.dim_param = label
    graph = assert_matches_onnxruntime(model, {"x": floats(1, 2, 3, 4, 5, 6)})
    assert graph.inputs[0].type.shape == ("past_1_", "past_1", "past", "size_2x", -1, -1)


def test_a_zero_in_a_shape_copies_the_size_even_if_only_the_run_tells_it():
    text = "g (float[n, 6] x, int64[2] s) => (float[] y, float[] z) { y = Reshape(x, s)  z = Reshape(x, fixed) }"
    feeds = [{"x": floats(2, 6), "s": sizes} for sizes in ([0, 6], [-1, 0], [3, 4])]
    assert output_shapes(assert_matches_onnxruntime(model_from(text, fixed=[0, 2, -1]), *feeds))[1] == ("n", 2, 3)


def test_expand_keeps_a_size_where_the_shape_turns_out_to_be_one():
    model = model_from("g (float[n] x, float[m] other) => (float[?] y) { s = Shape(other)  y = Expand(x, s) }")
    assert_matches_onnxruntime(model, *({"x": floats(n), "other": floats(m)} for n, m in [(3, 1), (1, 3), (3, 3)]))


@pytest.mark.parametrize("auto_pad", ["SAME_UPPER", "SAME_LOWER"])
def test_automatic_pads_follow_the_size_of_the_feed(auto_pad):
    text = f'g (float[1, 2, h, w] x) => (float[] y) {{ y = Conv<auto_pad = "{auto_pad}", strides = [2, 3]>(x, k) }}'
    feeds = [{"x": floats(1, 2, height, width)} for height, width in [(6, 7), (7, 9), (5, 8)]]
    assert_matches_onnxruntime(model_from(text, k=floats(3, 2, 3, 4)), *feeds)


def test_an_input_without_a_shape_takes_any():
    model = model_from("g (float[1] x) => (float[] y) { s = Shape(x)  flat = Flatten(x)  y = Reshape(flat, s) }")
    model.graph.input[0].type.CopyFrom(onnx.helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, None))
    graph = assert_matches_onnxruntime(model, {"x": floats(2, 3)}, {"x": floats(2, 3, 4)})
    assert graph.inputs[0].type.shape is None


def test_a_split_that_does_not_divide_has_a_shorter_last_part():
    model = model_from("g (float[n] x) => (float[?] a, float[?] b, float[?] c) { a, b, c = Split<num_outputs = 3>(x) }")
    assert_matches_onnxruntime(model, {"x": np.arange(7, dtype="f")}, {"x": floats(6)})


@pytest.mark.parametrize(("last_sizes", "operators"), [([4, 5], {"Transpose"}), ([5, 4], {"Transpose", "Reshape"})])
def test_keys_that_are_transposed_in_one_merged_batch_keep_their_heads(last_sizes, operators):
    text = """g (float[b, 3, 5, 4] x) => (float[] y) {
        merged = Reshape(x, flat)  swapped = Transpose<perm = [0, 2, 1]>(merged)
        batch = Shape<end = 2>(x)  sizes = Concat<axis = 0>(batch, last)  y = Reshape(swapped, sizes)
    }"""
    graph = assert_matches_onnxruntime(model_from(text, flat=[-1, 5, 4], last=last_sizes), {"x": floats(2, 3, 5, 4)})
    assert {node.op.name for node in graph.nodes} & {"Transpose", "Reshape"} == operators
