"""What tests in several files need."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import onnxruntime

import graphsdk as gs
from graphsdk import ops

ROOT = Path(__file__).parents[1]
DATA = ROOT / "tests" / "data"
# Ranks that are started by hand meet by their table's path, so each process of pytest has a copy of its own.
_OWN_FOLDER = tempfile.TemporaryDirectory(prefix="graphsdk-tests-")
TABLE_2P = Path(shutil.copy(ROOT / "rank_tables" / "a2" / "rank_table_2p.json", _OWN_FOLDER.name))
WORLD = "hccl_world_group"
GRAPHSDK = [sys.executable, "-m", "graphsdk"]
# The ways in which ranks communicate. With gloo, the native engine leaves that to torch.
BACKENDS_BY_NAME = {
    "gloo": {"transport": "gloo", "engine": "torch"},
    "shm": {"transport": "shm", "engine": "torch"},
    "native": {"transport": "shm", "engine": "native"},
}

TRIANGLE = np.triu(np.ones((2048, 2048), bool), 1)
bfloat16 = ml_dtypes.bfloat16
FLOATS = [np.float32, np.float16, bfloat16, np.float64]
SIGNED = [np.int8, np.int16, np.int32, np.int64]
UNSIGNED = [np.uint8, np.uint16, np.uint32, np.uint64]
TOLERANCE = {"float64": 1e-11, "float32": 2e-5, "float16": 2e-3, "bfloat16": 1.6e-2}

PRELUDE = """\
import functools, os, signal, sys, time
import numpy as np
import graphsdk as gs
from graphsdk import DataType, ops
WORLD = "hccl_world_group"
RANK = int(os.environ.get("RANK_ID", 0))
BACKEND = {"transport": os.environ.get("TEST_TRANSPORT", "gloo"), "engine": os.environ.get("TEST_ENGINE", "torch")}
gs.Session = functools.partial(gs.Session, **BACKEND)

def all_reduce_graph():
    b = gs.GraphBuilder()
    return b.build_and_reset([ops.HcomAllReduce(b.create_input(0, name="x"), "sum", WORLD)])

"""


def random_array(rng, shape, dtype=np.float32):
    if dtype is bool:
        return np.asarray(rng.random(shape) < 0.5)
    if np.issubdtype(dtype, np.integer):
        return np.asarray(rng.integers(1 if dtype in UNSIGNED else -9, 10, shape)).astype(dtype)
    return np.asarray(rng.standard_normal(shape)).astype(dtype)


def widened(array):
    return array.astype(np.float64) if array.dtype.name in TOLERANCE else array


def assert_close(got, want, scale=1):
    assert got.shape == np.shape(want)
    if got.dtype.name in TOLERANCE:
        tolerance = TOLERANCE[got.dtype.name] * scale
        np.testing.assert_allclose(widened(got), want, rtol=tolerance, atol=tolerance)
    else:
        np.testing.assert_array_equal(got, want)


def stock_session(graph, opset=21):
    """The exported graph in onnxruntime, with its default options."""
    path = str(gs.export_onnx(graph, "model.onnx", opset=opset))
    onnx.checker.check_model(path, full_check=True)
    model = onnx.load(path, load_external_data=False)
    assert {node.domain for node in model.graph.node} == {""}
    assert [(entry.domain, entry.version) for entry in model.opset_import] == [("", opset)]
    return onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])


def in_stock_onnxruntime(graph, feeds, opset=21):
    return stock_session(graph, opset).run(None, feeds)


def through_fp32(function, arrays):
    """numpy cannot hand bfloat16 to onnxruntime, so it is cast at the graph's edge."""

    def cast(x, is_needed, dtype):
        return ops.Cast(x, dst_type=dtype) if is_needed else x

    def wrapped(*inputs):
        results = function(
            *(cast(x, a.dtype == bfloat16, gs.DataType.DT_BF16) for x, a in zip(inputs, arrays, strict=True))
        )
        results = results if isinstance(results, list | tuple) else [results]
        return [cast(y, y.data_type is gs.DataType.DT_BF16, gs.DataType.DT_FLOAT) for y in results]

    return wrapped, [np.float32(a) if a.dtype == bfloat16 else a for a in arrays]


ENGINES = ["torch", "onnxruntime", "native"]
TARGETS = [*ENGINES, "export"]


@contextlib.contextmanager
def compiled_for(target, function, arrays, shape_of=lambda index, array: array.shape):
    """A function of arrays like these, which runs on an engine or as an exported model."""
    graph = graph_of(function, arrays, shape_of)
    if target != "export":
        with gs.Session(engine=target) as session:
            yield lambda *fed: session.run(graph, feed_of(fed))
        return
    exported = stock_session(graph_of(*through_fp32(function, arrays), shape_of))

    def run(*fed):
        results = exported.run(None, feed_of(np.array(a, np.float32 if a.dtype == bfloat16 else None) for a in fed))
        pairs = zip(results, graph.outputs, strict=True)
        return [y.astype(bfloat16) if value.type.dtype is gs.DataType.DT_BF16 else y for y, value in pairs]

    yield run


def compute_on(target, function, *arrays):
    arrays = [np.asarray(array) for array in arrays]
    with compiled_for(target, function, arrays) as run:
        return run(*arrays)


def assert_same_bits(got, want):
    assert [(a.dtype, a.shape, a.tobytes()) for a in got] == [(a.dtype, a.shape, a.tobytes()) for a in want]


def feed_of(arrays):
    return {f"x{index}": array for index, array in enumerate(arrays)}


def graph_of(function, arrays, shape_of=lambda index, array: array.shape):
    """The graph of a function of tensors, with inputs x0, x1, ... that fit the arrays."""
    b = gs.GraphBuilder()
    inputs = [b.create_input(i, name=f"x{i}", data_type=a.dtype, shape=shape_of(i, a)) for i, a in enumerate(arrays)]
    return b.build_and_reset(function(*inputs))


def compute(function, *arrays, **options):
    arrays = [np.asarray(array) for array in arrays]
    return gs.simulate(graph_of(function, arrays), feed_of(arrays), **options)[0]


def loss_of(function):
    """A scalar in which every element of every float output has a slope of its own."""

    def loss(*inputs):
        results = function(*inputs)
        floats = [y for y in (results if isinstance(results, tuple | list) else [results]) if is_float(y)]
        return sum(ops.ReduceSum(ops.Sin(y + at), [], noop_with_empty_axes=False) for at, y in enumerate(floats))

    return loss


def is_float(tensor):
    return tensor.data_type.numpy.name in TOLERANCE


def gradients_of(function):
    return lambda *inputs: gs.grad(loss_of(function)(*inputs), list(filter(is_float, inputs)))


def slope_along(function, arrays, step=1e-6):
    """The slope of `loss_of(function)` in a random direction: by its gradients, and by finite differences."""
    rng = np.random.default_rng(0)
    moves = [rng.standard_normal(x.shape) if x.dtype == np.float64 else None for x in arrays]
    grads = [dx for dx in compute(gradients_of(function), *arrays) if dx.dtype == np.float64]
    ahead, back = (
        compute(loss_of(function), *(x if d is None else x + by * d for x, d in zip(arrays, moves, strict=True)))[0]
        for by in (step, -step)
    )
    exact = sum((dx * d).sum() for dx, d in zip(grads, [d for d in moves if d is not None], strict=True))
    return exact, (ahead - back) / (2 * step)


def write_script(body, name="script.py"):
    Path(name).write_text(PRELUDE + textwrap.dedent(body))
    return name


def write_table(servers, name="table.json"):
    """`servers` maps each server's id to its device ids. An id that is an address is its host_ip too."""
    ranks = iter(range(10**6))
    server_list = [
        {"server_id": server, "device": [{"device_id": str(d), "rank_id": str(next(ranks))} for d in devices]}
        | ({"host_ip": server} if server[0].isdigit() else {})
        for server, devices in servers.items()
    ]
    table = {"version": "1.0", "status": "completed", "server_count": str(len(servers)), "server_list": server_list}
    Path(name).write_text(json.dumps(table))
    return str(Path(name).absolute())


def _hear_ctrl_c():
    """A shell starts background jobs with SIGINT ignored, and their children inherit that."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


@contextlib.contextmanager
def started(*command, **variables):
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(
        list(map(str, command)), env=environment, text=True, preexec_fn=_hear_ctrl_c, **pipes
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def finish(process, seconds=420):
    out, err = process.communicate(timeout=seconds)
    return subprocess.CompletedProcess(process.args, process.returncode, out, err)


def run(*command, **variables):
    with started(*command, **variables) as process:
        return finish(process)


def by_hand(script, ranks, table=TABLE_2P, **variables):
    """Start one process for each rank, as a shell would, and wait for all."""
    with contextlib.ExitStack() as stack:
        processes = [
            stack.enter_context(started(sys.executable, script, RANK_ID=rank, RANK_TABLE_FILE=table, **variables))
            for rank in ranks
        ]
        return [finish(process) for process in processes]


def is_alive(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True, timeout=10).stdout
    return bool(state.strip()) and not state.strip().startswith("Z")


def eventually(condition, seconds=5):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()
