"""The files of an export, and what one rank makes of them."""

import json
import shutil
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from exported_models import export, loaded, outputs_of, runtime, without_graphsdk
from support import DATA, WORLD, assert_close, graph_of, run, write_table
from tiny_models import tiny_model

import graphsdk as gs
from graphsdk import ops, training
from graphsdk.cli import main
from graphsdk.ir import MissingWeight
from graphsdk.ops.opaque import Opaque

RNG = np.random.default_rng(0)
WEIGHT = RNG.standard_normal((4, 6), np.float32)
FEED = {"x": RNG.standard_normal((3, 4), np.float32)}


def linear(weight=WEIGHT, *, trains=False):
    b = gs.GraphBuilder("linear")
    x = b.create_input(0, name="x", data_type=weight.dtype, shape=["batch", 4])
    y = ops.Tanh(x @ b.create_variable(weight, name="w"))
    if trains:
        b.create_variable(np.float32(3), name="unused")
        training.minimize(ops.ReduceSum(y, [0, 1]), training.AdamW(0.1), master_weights=True)
    b.set_graph_output(y, 0, name="y")
    return b.build_and_reset()


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def verified(folder):
    return runtime(folder, "verification").verify(loaded(folder))


def test_a_new_export_replaces_the_old_one_and_keeps_other_files():
    folder = gs.export_torch(gs.shard(linear(), 3), "out")
    (folder / "notes.txt").write_text("mine")
    gs.export_torch(linear(), folder)
    names = {path.name for path in folder.glob("*.*")}
    assert names == {
        "README.md",
        "export.json",
        "model.py",
        "notes.txt",
        "ruff.toml",
        "run.py",
        "rank0.json",
        "rank0.safetensors",
    }
    assert len(list((folder / "sample").iterdir())) == 2
    assert verified(folder)[0]


@pytest.mark.parametrize(
    ("name", "message"), [("model.py", "undo your changes to model.py"), ("export.json", "not of an export")]
)
def test_an_edited_export_is_not_replaced(name, message):
    folder = export(linear())
    with (folder / name).open("a") as file:
        file.write("# mine\n")
    before = contents(folder)
    with pytest.raises(gs.FileError, match=message):
        gs.export_torch(linear(), folder)
    assert contents(folder) == before


def test_no_file_of_the_users_is_lost():
    Path("out").mkdir()
    Path("out/run.py").write_text("mine")
    with pytest.raises(gs.FileError, match="run.py exists and is not of an earlier export"):
        gs.export_torch(linear(), "out")
    assert contents("out") == {Path("out/run.py"): b"mine"}

    folder = export(linear())
    manifest = json.loads((folder / "export.json").read_text())
    (folder / "export.json").write_text(json.dumps(manifest | {"files": manifest["files"] | {"../out/run.py": None}}))
    gs.export_torch(linear(), folder)
    assert Path("out/run.py").exists()


def test_a_refused_export_leaves_nothing():
    unknown = graph_of(lambda x: Opaque([x], op_type="aten.fft", output_types=["float64[2]"]), [np.ones(2)])
    with pytest.raises(gs.GraphError, match=r"no form for aten.fft at Opaque_0 \(.*test_export_folder.py:\d+\)"):
        gs.export_torch(unknown, "out")
    with pytest.raises(gs.CheckError, match="missing-collective"):
        gs.export_torch([graph_of(lambda x: [ops.HcomAllReduce(x, "sum", WORLD)], [np.ones(2)]), linear()], "out")
    with pytest.raises(gs.FeedError, match="'x' is not fed"):
        gs.export_torch(linear(), "out", feeds={})
    assert not Path("out").exists()


def test_weights_are_written_one_at_a_time():
    safetensors.numpy.save_file({f"w{n}": np.full((512, 512), n, np.float32) for n in range(24)}, "w.safetensors")
    b = gs.GraphBuilder()
    x = b.create_input(0, name="x", shape=[1, 512])
    for name, weight in gs.load_safetensors("w.safetensors").items():
        x = x @ b.create_const(weight, name=name)
    graph = b.build_and_reset([x])
    tracemalloc.start()
    folder = export(graph)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 4 * 512 * 512 * 4
    assert safetensors.numpy.load_file(folder / "rank0.safetensors")["w7"].mean() == 7


def test_a_graph_without_weights_says_what_to_supply():
    half = WEIGHT.astype(np.float16)
    folder = gs.export_torch(linear(MissingWeight(gs.DataType.DT_FLOAT16, (4, 6)), trains=True), "out")
    assert "      w  float16[4, 6]\n\n" in (folder / "README.md").read_text()
    with pytest.raises(Exception, match="without 1 of its tensors.*'w'.*--weights"):
        loaded(folder)
    safetensors.numpy.save_file({"w": half.T.copy()}, "w0.safetensors")
    with pytest.raises(
        Exception, match=r"'w' is float16\[6, 4\] in w0.safetensors, but the model needs float16\[4, 6\]"
    ):
        loaded(folder, weights=["w0.safetensors"])

    safetensors.numpy.save_file({"w": half}, "w0.safetensors")
    rank, whole = loaded(folder, weights=["w{rank}.safetensors"]), loaded(export(linear(half, trains=True)))
    for _ in range(3):
        assert_close(outputs_of(rank, FEED)[0], outputs_of(whole, FEED)[0], scale=0)


def test_a_language_model_without_weights_takes_its_own_files(tmp_path):
    path = tiny_model("llama", tmp_path)
    safetensors.numpy.save_file({"offsets": np.arange(8)}, "offsets.safetensors")
    folder = export(gs.models.build_graph(path, capacity=8, weights=False))
    rank = loaded(folder, weights=[*Path(path).glob("*.safetensors"), "offsets.safetensors"])
    feed = {"tokens": [[1, 2, 3]], "position": 0}
    assert_close(outputs_of(rank, feed)[0], gs.simulate(gs.models.build_graph(path, capacity=8), feed)[0][0])


def test_damaged_weights_are_noticed():
    folder = export(linear())
    data = bytearray((folder / "rank0.safetensors").read_bytes())
    data[-1] ^= 1
    (folder / "rank0.safetensors").write_bytes(data)
    with pytest.raises(Exception, match="does not hold the 'w' that was exported for this rank"):
        loaded(folder)


@pytest.mark.parametrize(
    ("feed", "message"),
    [
        ({"y": 1}, "there is no input 'y'; the input 'x' is not fed"),
        ({"x": np.ones((3, 5))}, r"'x' is float32\[batch, 4\], but its feed has the shape \[3, 5\]"),
        ({"x": np.ones((3, 4), int)}, "another kind of dtype"),
        ({"x": np.full((3, 4), 1e300)}, "does not fit"),
        ({"x": "text"}, "not an array of numbers"),
    ],
)
def test_wrong_feeds(feed, message):
    with pytest.raises(Exception, match=message):
        loaded(export(linear())).run(feed)


def test_verify_notices_a_wrong_result_and_a_wrong_update():
    for old, new, step in [("torch.tanh(", "torch.sin(", "step 1"), ("lr=0.1", "lr=0.11", "step 2")]:
        folder = export(linear(trains=True), sample=True)
        assert verified(folder)[0]
        (folder / "model.py").write_text((folder / "model.py").read_text().replace(old, new))
        agrees, lines = verified(folder)
        assert not agrees and next(line for line in lines if "DIFFERS" in line).startswith(step)


def test_random_feeds_are_tried_until_the_graph_takes_them():
    def function(x, index):
        return [ops.Log(ops.Reshape(x, ["n/3", 3])), ops.GatherV2(np.float32([5]), index, 0)]

    folder = gs.export_torch(graph_of(function, [np.ones(3), np.arange(3)], lambda *_: ["n"]), "out")
    assert verified(folder)[0] and np.isfinite(np.load(folder / "sample/step0.rank0.outputs.npz")["0"]).all()

    picky = graph_of(lambda index: [ops.GatherV2(np.float32([5]), index - 100, 0)], [np.arange(3)])
    with pytest.warns(UserWarning, match="no sample for --verify, because random inputs do not suit.*pass feeds="):
        gs.export_torch(picky, "out")
    assert verified(gs.export_torch(picky, "out", feeds={"x0": [100] * 3}))[0]


@pytest.mark.parametrize("convert", [lambda graph: graph, gs.fixed_point], ids=["floats", "fixed point"])
def test_checkpoints_go_both_ways(convert):
    graph = convert(linear(trains=True))
    rank = loaded(export(graph))
    rank.run(FEED)
    rank.save_checkpoint("there.safetensors", extra={"step": 1})
    with gs.Session() as session:
        assert training.load_checkpoint(session, graph, "there.safetensors") == {"step": 1}
        session.run(graph, FEED)
        training.save_checkpoint(session, graph, "back.safetensors", extra={"step": 2})
        (want,) = session.run(graph, FEED)
    rank.reset()
    assert rank.load_checkpoint("back.safetensors") == {"step": 2}
    assert_close(outputs_of(rank, FEED)[0], want)


def test_a_checkpoint_that_does_not_fit_changes_nothing():
    rank = loaded(export(linear(WEIGHT.astype(np.float16), trains=True)))
    rank.save_checkpoint("good.safetensors")
    data = bytearray(Path("good.safetensors").read_bytes())
    data[-1] ^= 1
    Path("damaged.safetensors").write_bytes(data)
    safetensors.numpy.save_file({"w": np.zeros((4, 6), np.float16)}, "weights.safetensors")
    rank.run(FEED)
    trained = rank.tensors["w/m"].clone()
    for name, message in [
        ("damaged", "is damaged"),
        ("weights", "lacks 5 of the 7 variables.*missing_ok"),
        ("no", "cannot read"),
    ]:
        with pytest.raises(Exception, match=message):
            rank.load_checkpoint(f"{name}.safetensors")
        assert rank.tensors["w/m"].equal(trained)
    rank.load_checkpoint("weights.safetensors", missing_ok=True)
    assert not rank.tensors["w/master"].any()


def test_an_export_of_version_1_can_be_replaced():
    Path("old").mkdir()
    shutil.copy(DATA / "export_1.json", "old/export.json")
    Path("old/rank1.safetensors").touch()
    assert verified(gs.export_torch(linear(), "old"))[0] and not Path("old/rank1.safetensors").exists()


def test_the_command_and_run_py_on_one_rank(capsys):
    np.savez("x.npz", **FEED)
    assert main(["export", str(linear().save("g.pbtxt")), "out", "--format", "torch", "--input", "x.npz"]) == 0
    assert capsys.readouterr().out == "wrote out\nTo try it: torchrun --nproc-per-node 1 out/run.py --verify\n"
    finished = run(
        sys.executable, "out/run.py", "--verify", "--input", "x.npz", "--out", "results", **without_graphsdk()
    )
    assert finished.stdout.endswith("on 1 x cpu\nwrote results/rank0.npz: y float32[3, 6]\n"), finished.stderr
    assert_close(np.load("results/rank0.npz")["y"], np.tanh(FEED["x"] @ WEIGHT))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["g.pbtxt", "out", "--format", "torch", "--opset", "17"], "--opset is only for --format onnx"),
        (["g.pbtxt", "m.onnx", "--nproc", "2"], "--nproc is only for --format torch"),
        (["g.pbtxt", "g.pbtxt", "m.onnx"], "use --format torch"),
        (["g.pbtxt", "g.pbtxt", "--format", "torch"], "is a file; name a folder"),
        (["g.pbtxt", "m.onnx", "--opset", "16"], "from 17 to 21"),
    ],
)
def test_wrong_usage_of_the_command(arguments, message, capsys):
    linear().save("g.pbtxt")
    assert main(["export", *arguments]) == 1
    assert message in capsys.readouterr().err


def test_float64_is_named_at_export(capsys):
    main(["export", str(linear(WEIGHT.astype(np.float64)).save("g.pbtxt")), "out", "--format", "torch"])
    assert "float64" in capsys.readouterr().out and "An NPU has none" in Path("out/README.md").read_text()


@pytest.mark.parametrize(
    ("variables", "options", "message"),
    [
        ({}, {}, "is for 2 ranks, but 1 started.*--nproc-per-node 2"),
        ({"RANK": "2", "WORLD_SIZE": "2"}, {}, "RANK is 2, but there are 2 ranks"),
        ({"RANK_ID": "1"}, {}, "RANK_TABLE_FILE is not"),
        ({"RANK_TABLE_FILE": "one.json"}, {}, "RANK_ID must be set"),
        (
            {"RANK_TABLE_FILE": "one.json", "RANK_ID": "1", "DEVICE_ID": "1"},
            {},
            "DEVICE_ID is 1, but the rank table gives rank 1 5",
        ),
        ({"RANK_TABLE_FILE": "two.json", "RANK_ID": "1"}, {}, "several servers; set MASTER_ADDR"),
        ({"RANK_TABLE_FILE": "none.json", "RANK_ID": "1"}, {}, "cannot read the rank table"),
        ({"RANK": "0", "WORLD_SIZE": "2"}, {"device": "npu"}, "needs torch_npu"),
        ({"RANK": "0", "WORLD_SIZE": "2"}, {"device": "gpu"}, "there is no device 'gpu'"),
        ({"RANK": "0", "WORLD_SIZE": "2"}, {"device": "cpu", "backend": "nccl"}, "does not serve the device cpu"),
    ],
)
def test_a_wrong_launch_is_refused_before_any_connection(variables, options, message, monkeypatch):
    write_table({"a": [4, 5]}, "one.json")
    write_table({"a": [0], "b": [0]}, "two.json")
    folder = export(linear(), nproc=2)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(Exception, match=message):
        loaded(folder, **options)
