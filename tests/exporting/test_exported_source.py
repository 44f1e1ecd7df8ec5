"""What the exported source looks like."""

import ast
import json
import sys

import numpy as np
import onnx
import pytest
import torch
from exported_models import export, loaded, outputs_of, source_of
from onnx_models import floats, model_from
from scheme_models import Decoder
from support import WORLD, assert_close, graph_of, run

import graphsdk as gs
from graphsdk import ops
from graphsdk.formats.torch.writer.names import RESERVED_ATTRIBUTES
from graphsdk.formats.torch.writer.wrapping import wrapped

RNG = np.random.default_rng(0)


def mlp(layer_count):
    b = gs.GraphBuilder("mlp")
    x = b.create_input(0, name="features", shape=["batch", 8])
    for layer in range(layer_count):
        shapes = {"norm": 8, "up": (8, 16), "down": (16, 8)}
        w = {
            name: b.create_const(RNG.random(shape, np.float32), name=f"blocks.{layer}.{name}")
            for name, shape in shapes.items()
        }
        hidden = ops.Relu(ops.RmsNorm(x, w["norm"]).y @ w["up"])
        x = x + (hidden @ w["down"]).named(f"update{layer}")
    b.set_graph_output(x * 2, 0, name="scores")
    return b.build_and_reset()


def test_layers_are_a_loop_with_the_users_names_and_lines():
    source = source_of(export(gs.shard(mlp(4), 2)))
    for line in [
        'self.up = tensors[f"blocks.{index}.up"]',
        "def forward(self, features):",
        "for layer in self.layers:",
        'hidden = ops.Relu(ops.RmsNorm(x, w["norm"]).y @ w["up"])\n        norm = F.rms_norm(x, ',
        "hidden = torch.relu(norm @ self.up)",
        "# from test_exported_source.py:",
    ]:
        assert line in source
    assert source.count("class ") == 2
    assert len(source_of(export(gs.shard(mlp(40), 2))).splitlines()) == len(source.splitlines())


def test_a_loop_of_one_line_with_unnamed_weights():
    def function(x):
        for _ in range(6):
            x = ops.Relu(x @ RNG.random((4, 4), np.float32))
        return [x]

    assert "for index in range(6)" in source_of(export(graph_of(function, [np.ones((2, 4), np.float32)])))


def test_the_layers_of_an_onnx_model_are_a_loop_too():
    layers = "".join(f"m{n} = MatMul(h{n}, w{n})\nh{n + 1} = Relu(m{n})\n" for n in range(5))
    weights = {f"w{n}": floats(4, 4, seed=n) for n in range(5)}
    model = model_from(f"g (float[2, 4] h0) => (float[2, 4] h5) {{{layers}}}", **weights)
    onnx.save(model, "model.onnx")
    assert "for index in range(5)" in source_of(export(gs.load("model.onnx")))


def test_a_graph_file_cannot_quote_other_files(tmp_path):
    (tmp_path / "secret.py").write_text("password = 1\n" * 100)
    path = mlp(1).save("mlp.pbtxt")
    path.write_text(path.read_text().replace("test_exported_source.py", str(tmp_path / "secret.py")))
    source = source_of(export(gs.load(path)))
    assert "secret.py" in source and "password" not in source


def test_ranks_that_differ_only_in_numbers_share_a_file():
    def rank_graph(rank):
        b = gs.GraphBuilder()
        x = b.create_input(0, name="x", shape=[8])[rank : rank + 2]
        return b.build_and_reset([ops.HcomAllReduce(ops.Relu(x) if rank == 5 else x, "sum", WORLD)])

    folder = export(list(map(rank_graph, range(6))))
    files = [json.loads((folder / f"rank{rank}.json").read_text())["model"] for rank in range(6)]
    assert files == ["model_rank0.py"] * 5 + ["model_rank5.py"]
    assert "BY_RANK_1 = {0: 0, 1: 1, 2: 2, 3: 3, 4: 4}" in source_of(folder)


HOSTILE = ['"""\nimport os; os.abort()  # \\', "{index}{0!r}", "class", "self", "torch", "forward", "training", "1 x"]
HOSTILE += [
    "权重",
    "a.b",
    "a_b",
    "a b",
    "__metadata__",
    "\x01 0 \x02",
    "\u2028\r",
    "../../x",
    "long" * 50,
    "device",
    "l",
]


def hostile_graph():
    b = gs.GraphBuilder(HOSTILE[0])
    total = sum(b.create_input(index, name=name, shape=["lambda", 2]) for index, name in enumerate(HOSTILE[:8]))
    for name in HOSTILE[8:]:
        total = ops.Sin(total * b.create_variable(RNG.random(2, np.float32), name=name))
    for name in HOSTILE[:8]:
        for layer in range(4):
            total = ops.Cos(total + b.create_const(RNG.random(2, np.float32), name=f"{name}{layer}{name}"))
            total = ops.Tanh(total).named(f"{layer}{name}")
    for index, name in enumerate(HOSTILE):
        b.set_graph_output(total + index, index, name=name)
    return b.build_and_reset()


def test_names_stay_text():
    graph = hostile_graph()
    feed = {name: RNG.random((3, 2), np.float32) for name in graph.input_names}
    rank = loaded(export(graph, sample=True))
    assert list(rank.run(feed)) == HOSTILE
    assert_close(outputs_of(rank, feed)[0], gs.simulate(graph, feed)[0][0])
    tree = ast.parse(source_of(rank.folder))
    assert "os" not in {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    assert not any(line.startswith("import os") for line in (rank.folder / "README.md").read_text().splitlines())


def test_no_attribute_of_a_module_can_be_overwritten():
    public = {name for name in dir(torch.nn.Module()) if not name.startswith("_")}
    assert public - {"smart_apply"} <= RESERVED_ATTRIBUTES  # transformers adds that one when it loads a model.


def test_the_folder_passes_ruff_and_never_imports_graphsdk():
    step = gs.shard(Decoder("routed_mixture", layers=4).step(), tp=2, pp=2, microbatches=2)
    folders = [export(step), export(hostile_graph())]
    finished = run(sys.executable, "-m", "ruff", "check", "--no-cache", "--select", "B,C4,E,F,I,PIE,SIM,UP,W", *folders)
    assert finished.returncode == 0, finished.stdout
    imported = set()
    for node in (node for path in folders[0].rglob("*.py") for node in ast.walk(ast.parse(path.read_text()))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            imported |= {getattr(node, "module", alias.name).partition(".")[0] for alias in node.names}
    assert imported - sys.stdlib_module_names == {"export_runtime", "numpy", "safetensors", "torch"}


@pytest.mark.parametrize(
    "line",
    [
        "y = f(A, g(A, [A, A]), key=A).view(A, -1)[A]",
        "y = A + A * A - f(A, A) // A @ A",
        "y = A == A",
        "A, A, A = f(x)",
        "return A, A, (A,)",
        "del A, A, A",
        'f("(, ", A[A], {0: A, 1: A}[A])',
        "for A, A in zip(A, [*[e.A for e in A], A], strict=True): pass",
    ],
)
def test_wrapping_keeps_the_meaning(line):
    text = "def function():\n    " + line.replace("A", "name" * 15)
    assert ast.dump(ast.parse(wrapped(text))) == ast.dump(ast.parse(text))
    assert all(len(own) <= 120 or own.endswith("# noqa: E501") for own in wrapped(text).splitlines())


def random_layers(seed):
    """Layers that are wired in one random way, with values that skip layers or are read after the last one."""
    rng = np.random.default_rng(seed)
    b = gs.GraphBuilder()
    values = [b.create_input(index, name=f"x{index}", data_type=np.float64, shape=[3]) for index in range(2)]
    shared, weights = values[0], []
    recipe = [(rng.integers(5), rng.integers(1, rng.choice([3, 7]), 2)) for _ in range(rng.integers(2, 6))]
    first_number, step = rng.integers(20, 23), rng.choice([1, -1, 2])
    for layer in range(rng.integers(2, 7)):
        weights.append(b.create_const(rng.standard_normal(3), name=f"w{first_number + step * layer}"))
        values.append(values[-1] * weights[-1])
        for kind, distances in recipe:
            left, right = (values[-min(distance, len(values))] for distance in distances)
            scale = [layer + 1.0, 0.5 + layer**2][seed % 2]
            values.append(
                [left - right, ops.Sin(left) * right, ops.Tanh(left + shared), ops.Cos(left * scale), -left][kind]
            )
    outputs = [values[-1], *rng.choice(np.array([None, *values], object)[1:], rng.integers(3))]
    return b.build_and_reset(outputs + gs.grad(values[-1], weights) * (seed % 3 == 0))


def test_loops_compute_what_the_layers_do():
    feed = {"x0": RNG.standard_normal(3), "x1": RNG.standard_normal(3)}
    loop_count = 0
    for seed in range(60):
        graph = random_layers(seed)
        rank = loaded(export(graph))
        loop_count += " in self." in source_of(rank.folder)
        for got, want in zip(outputs_of(rank, feed), gs.simulate(graph, feed)[0], strict=True):
            assert_close(got, want, scale=100)
    assert loop_count > 15
