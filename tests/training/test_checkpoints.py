import contextlib
import json
import os
import signal
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from support import DATA, GRAPHSDK, assert_same_bits, bfloat16, eventually, run, started, write_script

import graphsdk as gs
from graphsdk import ops, training


def holding(**arrays):
    b = gs.GraphBuilder()
    return b.build_and_reset([b.create_variable(array, name=name) for name, array in arrays.items()])


def zeros_like(arrays):
    return holding(**{name: np.zeros_like(array) for name, array in arrays.items()})


EVERY_KIND = {
    "w": np.arange(6, dtype=np.float32).reshape(2, 3),
    'a "name"\n排': np.array([1.5, -2], bfloat16),
    "flags": np.array([True, False]),
    "step": np.array(2**40),
    "empty": np.zeros((0, 2)),
}
EXTRA = {"step": 7, "note": "é"}


@pytest.mark.parametrize("path", ["new.safetensors", DATA / "checkpoint_1" / "state.safetensors"])
def test_a_new_file_and_one_of_version_1_open_whole(path):
    with gs.Session() as session:
        training.save_checkpoint(session, holding(**EVERY_KIND), "new.safetensors", extra=EXTRA)
    with gs.Session() as session:
        assert training.load_checkpoint(session, zeros_like(EVERY_KIND), path) == EXTRA
        assert_same_bits(session.run(zeros_like(EVERY_KIND)), EVERY_KIND.values())
    with safetensors.safe_open(path, "np") as file:
        assert_same_bits(map(file.get_tensor, EVERY_KIND), EVERY_KIND.values())


def test_parts_that_were_split_by_hand(world, own_name):
    name, whole = own_name("w"), np.arange(12.0).reshape(2, 6)

    def graphs(parts):
        return [holding(**{name: part, f"{name}/m": -part}) for part in parts]

    with pytest.raises(gs.ConfigError, match="ranks hold different values .* split="):
        training.save_checkpoint(world(2), graphs(np.split(whole, 2, 1)), "c.safetensors")
    training.save_checkpoint(world(2), graphs(np.split(whole, 2, 1)), "c.safetensors", split={name: -1})
    uneven = np.split(whole, [1, 3], 1)
    training.load_checkpoint(world(3), graphs(part * 0 for part in uneven), "c.safetensors", split={name: 1})
    for results, part in zip(world(3).run(graphs(part * 0 for part in uneven)), uneven, strict=True):
        assert_same_bits(results, [part, -part])


def test_parts_within_a_group(world, own_name):
    def graph(rank):
        b = gs.GraphBuilder()
        b.create_group("tp", [[0, 1], [2, 3]])
        return b.build_and_reset([b.create_variable([rank % 2], name=own_name("w"))])

    got = training.read_variables(world(4), list(map(graph, range(4))), split={own_name("w"): (0, "tp")})
    assert got[own_name("w")].tolist() == [0, 1]


def test_sessions_save_and_load_together_and_fail_together():
    script = """
        from graphsdk import training
        b = gs.GraphBuilder()
        w, flag = b.create_variable(np.arange(6.0), name="w"), b.create_variable([True], name="flag")
        program = gs.shard(b.build_and_reset([ops.Assign(w, w + 1), flag]), nproc=2, hints={"w": 0})
        with gs.Session() as session:
            session.run(program)
            training.save_checkpoint(session, program, "c.safetensors")
            session.run(program)
            training.load_checkpoint(session, program, "c.safetensors")
            try:
                training.save_checkpoint(session, program, "c.safetensors/inside")
            except gs.FileError:
                print("refused", session.run(program)[0].tolist(), training.read_variables(session, program)["flag"])
    """
    result = run(*GRAPHSDK, "launch", "--nproc", 2, write_script(script))
    assert result.stdout.count("refused [2.0, 3.0, 4.0, 5.0, 6.0, 7.0] [ True]") == 2, result.stderr


def test_a_kill_during_a_save_leaves_the_last_checkpoint_whole():
    script = """
        b = gs.GraphBuilder()
        w = b.create_variable(np.zeros(8_000_000, np.float32), name="w")
        ops.Assign(w, w + 1)
        graph, session = b.build_and_reset(), gs.Session()
        for step in range(1, 1000):
            session.run(graph)
            gs.training.save_checkpoint(session, graph, "out/c.safetensors", extra={"step": step})
    """
    with started(sys.executable, write_script(script)) as process:
        assert eventually(Path("out/c.safetensors").exists, 60)
        while True:  # Stop it to look, so that the kill is certain to come within a save.
            process.send_signal(signal.SIGSTOP)
            os.waitpid(process.pid, os.WUNTRACED)
            if len(os.listdir("out")) > 1:
                break
            process.send_signal(signal.SIGCONT)
            time.sleep(0.003)
    with gs.Session() as session:
        graph = holding(w=np.zeros(8_000_000, np.float32))
        step = training.load_checkpoint(session, graph, "out/c.safetensors")["step"]
        assert (session.run(graph)[0] == step).all()


def newer(path):
    safetensors.numpy.save_file(
        {"a": np.ones(2), "b": np.ones(2)}, path, {"graphsdk.checkpoint": json.dumps({"version": 2})}
    )


def with_details(text):
    return lambda path: safetensors.numpy.save_file({"a": np.ones(2)}, path, {"graphsdk.checkpoint": text})


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-3]), "cut short"),
        (lambda path: path.write_bytes(path.read_bytes()[:-1] + b"\x01"), "is damaged"),
        (lambda path: path.write_text("text"), "not a whole safetensors file"),
        (with_details("[" * 100_000), "metadata cannot be read"),
        (with_details('{"version": 1, "crc32": {}, "extra": 7}'), "metadata cannot be read"),
        (Path.unlink, "No such file"),
        (newer, "version 2; upgrade graphsdk"),
        (
            lambda path: safetensors.numpy.save_file({"a": np.ones(2)}, path),
            "lacks 1 of the 2 variables.*'b'.*missing_ok",
        ),
        (lambda path: safetensors.numpy.save_file({"a": np.ones(2), "b": np.ones(3)}, path), r"'b' is float64\[3\]"),
    ],
)
def test_a_bad_file_is_named_and_changes_nothing(spoil, message):
    with gs.Session() as session:
        spoil(training.save_checkpoint(session, holding(a=np.ones(2), b=np.ones(2)), "c.safetensors"))
    with gs.Session() as session:
        graph = holding(a=np.zeros(2), b=np.zeros(2))
        with pytest.raises(gs.FileError, match=message):
            training.load_checkpoint(session, graph, "c.safetensors")
        assert not np.any(session.run(graph))


def test_no_flipped_bit_of_a_checkpoint_changes_what_is_loaded():
    arrays, extra = {"a": np.float32([1, 2]), "b": np.float32([3, 4])}, {"step": 120000}
    graph = zeros_like(arrays)
    with gs.Session() as session:
        path = training.save_checkpoint(session, holding(**arrays), "c.safetensors", extra=extra)
        saved = path.read_bytes()
        for position in range(len(saved)):
            flipped = bytearray(saved)
            flipped[position] ^= 1 << position % 4
            path.write_bytes(flipped)
            os.utime(path, (0, 0))  # A file that was written just now is opened only after a tick of the clock.
            with contextlib.suppress(gs.FileError):
                assert training.load_checkpoint(session, graph, path, missing_ok=True) == extra
                assert_same_bits(session.run(graph), arrays.values())


def test_weights_from_another_tool_load_beside_fresh_state():
    safetensors.numpy.save_file({"a": np.ones(2), "unused": np.ones(1)}, "c.safetensors")
    with gs.Session() as session:
        graph = holding(a=np.zeros(2), b=np.zeros(1))
        assert training.load_checkpoint(session, graph, "c.safetensors", missing_ok=True) == {}
        assert [x.tolist() for x in session.run(graph)] == [[1, 1], [0]]


def test_refusals(world):
    b = gs.GraphBuilder()
    unnamed, named = b.build_and_reset([b.create_variable(1.0)]), holding(w=np.zeros(4))
    for arguments, options, message in [
        ([world(2), unnamed], {}, "has no name"),
        (
            [world(2), gs.shard(named, nproc=2, hints={"w": 0}).graphs[0]],
            {},
            "only a part of 'w'; pass the whole Program",
        ),
        ([world(2), named], {"split": {"v": 0}}, "no such variable"),
        ([world(2), named], {"split": {"w": 1}}, "give one of its dimensions"),
        ([world(2), named], {"extra": {"array": np.ones(2)}}, "JSON"),
        ([named, named], {}, "Session or Executor"),
    ]:
        with pytest.raises(gs.GraphSDKError, match=message):
            training.save_checkpoint(*arguments, "c.safetensors", **options)
    assert not os.listdir()


FUSED_SIZES = [12, 6, 6]


def fused_graph(name, whole, count, rank):
    """A rank's share of each segment of a fused projection, whose result is cut into those segments again."""
    segments = np.split(whole, np.cumsum(FUSED_SIZES[:-1]), 1)
    b = gs.GraphBuilder()
    b.create_group("tp", [list(range(count))])
    weight = b.create_variable(np.hstack([np.split(own, count, 1)[rank] for own in segments]), name=name)
    product = b.create_const(np.eye(2)) @ weight + 0.0
    return b.build_and_reset(ops.SplitV(product, [size // count for size in FUSED_SIZES], 1, 3, num_split=3))


@pytest.mark.filterwarnings("error")
def test_a_fused_weight_that_is_split_by_hand_moves_to_other_ranks(world, own_name):
    name, whole = own_name("qkv"), np.arange(48.0).reshape(2, 24)
    on_two = [fused_graph(name, whole, 2, rank) for rank in range(2)]
    training.save_checkpoint(world(2), on_two, "c.safetensors", split={name: (1, FUSED_SIZES)})
    np.testing.assert_array_equal(gs.load_safetensors("c.safetensors")[name].read(), whole)

    on_three = [fused_graph(name, whole * 0, 3, rank) for rank in range(3)]
    training.load_checkpoint(world(3), on_three, "c.safetensors", split={name: (-1, "tp", FUSED_SIZES)})
    by_segment = zip(*world(3).run(on_three), strict=True)
    np.testing.assert_array_equal(np.hstack([np.hstack(parts) for parts in by_segment]), whole)


@pytest.mark.filterwarnings("error")
def test_a_fused_weight_without_its_segments_is_named(world, own_name):
    name = own_name("qkv")
    graphs = [fused_graph(name, np.arange(48.0).reshape(2, 24), 2, rank) for rank in range(2)]
    with pytest.warns(UserWarning, match="qkv' looks like a fused weight"):
        joined = training.read_variables(world(2), graphs, split={name: 1})
    np.testing.assert_array_equal(
        training.read_variables(world(2), graphs, split={name: (1, [24])})[name], joined[name]
    )


@pytest.mark.parametrize(
    ("entry", "said"),
    [
        ((1, [6, 3, 3]), "add up to 24"),
        ((1, [11, 7, 6]), "cannot hold the same share of each"),
        ((1, [24, 0]), "a list of the segments' sizes"),
        ((1, [12.0, 12]), "a list of the segments' sizes"),
        ((1, "tp", 3), "a list of the segments' sizes"),
        (True, "one of its dimensions"),
    ],
)
def test_segments_that_do_not_fit(world, entry, said):
    graphs = [fused_graph("qkv", np.zeros((2, 24)), 2, rank) for rank in range(2)]
    with pytest.raises(gs.ConfigError, match=said):
        training.read_variables(world(2), graphs, split={"qkv": entry})
