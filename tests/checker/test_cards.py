"""`check(target="a2")`."""

import json

import numpy as np
import pytest
from support import WORLD, bfloat16, graph_of

import graphsdk as gs
from graphsdk import DataType, ops
from graphsdk.cli import main


def findings(function, dtype):
    return gs.check(graph_of(function, [np.ones((2, 2, 32), dtype)]), 2, target="a2")


def reduced(reduction):
    return lambda x: [ops.HcomAllReduce(x, reduction, WORLD)]


def attention(x):
    return [ops.PromptFlashAttention(x, x, x, num_heads=2)]


def scattered(reduction):
    return lambda x: [ops.ScatterElements(x, np.zeros((2, 2, 32), int), x, reduction=reduction)]


@pytest.mark.parametrize(
    ("function", "taken", "refused", "code"),
    [
        (reduced("sum"), bfloat16, np.float64, "card-dtype"),
        (reduced("prod"), np.int32, np.int16, "card-reduction"),
        (reduced("prod"), np.float16, bfloat16, "card-reduction"),
        (lambda x: [ops.HcomReduceScatter(x, "max", WORLD, 2)], np.int16, bfloat16, "card-dtype"),
        (lambda x: [ops.HcomAllToAll(x, WORLD)], np.float64, bfloat16, "card-dtype"),
        (attention, np.float16, np.float32, "card-dtype"),
        (lambda x: [ops.BatchMatMul(x, x, adj_x2=True)], np.int32, np.int8, "card-dtype"),
        (lambda x: [ops.Gelu(x)], np.float32, np.float64, "card-dtype"),
        (lambda x: ops.DynamicQuant(x), bfloat16, np.float32, "card-dtype"),
    ],
)
def test_what_the_card_takes_and_refuses(function, taken, refused, code):
    assert findings(function, taken) == []
    assert [(own.severity, own.code, own.ranks) for own in findings(function, refused)] == [("warning", code, [0, 1])]


def test_scatter_has_no_maximum_and_no_operator_reads_blocks():
    assert [own.code for own in findings(scattered("max"), np.float32)] == ["card-reduction"]
    assert findings(scattered("add"), np.float32) == []
    product = graph_of(lambda x: [x @ np.ones((64, 64), np.float32)], [np.ones((2, 64), np.float32)])
    (finding,) = gs.check(gs.quantize(product, DataType.DT_Q8_0), 1, target="a2")
    assert finding.message.endswith("not q8_0")


def test_a_line_is_reported_once_and_can_be_silenced():
    def layers(x):
        for _ in range(3):
            x = ops.Gelu(x)
        with gs.ignore_findings("card-dtype"):
            return attention(x)

    (finding,) = findings(layers, np.float64)
    assert finding.message == "on an A2 card, Gelu's x must be float16, bfloat16 or float32, not float64"
    assert finding.places[0].endswith(", and 2 more from that line")


def test_the_command(capsys):
    path = str(graph_of(attention, [np.ones((1, 2, 4), np.float32)]).save("g.pbtxt"))
    assert main(["check", path, "--nproc", "2", "--strict"]) == 0
    capsys.readouterr()
    assert main(["check", path, "--target", "a2", "--json"]) == 0
    assert [own["code"] for own in json.loads(capsys.readouterr().out)] == ["card-dtype"]
    assert main(["check", path, "--nproc", "2", "--target", "A2", "--strict"]) == 1
    assert main(["check", "train.py", "--nproc", "2", "--target", "a2"]) == 1
    assert "not a script" in capsys.readouterr().err
    with pytest.raises(gs.ConfigError, match="there is no target 'a9'; use 'a2'"):
        gs.check(gs.load(path), 1, target="a9")
