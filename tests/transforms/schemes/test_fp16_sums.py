"""In which dtype the ranks join the parts of an fp16 product."""

import pytest
from scheme_models import LENGTH, HalfDecoder, assert_same_outputs, batch

import graphsdk as gs
from graphsdk import ops
from graphsdk.ir import dtypes


@pytest.mark.parametrize("mlp", ["dense", "sorted_mixture"])
@pytest.mark.parametrize("options, dtype", [({}, dtypes.FP32), ({"fp16_sums": True}, dtypes.FP16)])
def test_parts_are_joined_in_fp16_only_on_request(mlp, options, dtype):
    model = HalfDecoder(dtypes.FP16, mlp, layers=1, shape=(2, LENGTH), dropout=0.0, is_tied=False)
    graph = model.b.build_and_reset([model.logits])
    program = gs.shard(graph, tp=2, hints={"table": "replicated"}, **options)
    assert gs.check(program) == []
    assert [node.type.dtype for node in program.graphs[0].nodes if node.op is ops.HcomAllReduce] == [dtype] * 2
    assert_same_outputs(program, graph, batch(0, rows=2), tolerance=0.02)
