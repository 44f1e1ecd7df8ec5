"""A tensor-parallel attention block: each rank has 8 of the heads, and their rows of the output projection.

`python tp_block.py` builds and dumps the graph; `graphsdk sample` runs it too.
"""

import os
import sys

import numpy as np

import graphsdk as gs
from graphsdk import DataType, ops

BATCH, LENGTH, HEADS, HEAD_SIZE, HIDDEN = 2, 128, 8, 64, 512
TOLERANCE = 2e-2  # a few steps of fp16 at the largest values, which are near 6

CAUSAL_MASK = np.triu(np.ones((LENGTH, LENGTH), np.float32), 1)  # 1 hides a key
GAMMA = np.linspace(0.5, 1.5, HIDDEN, dtype=np.float32)


def build_graph() -> gs.Graph:
    b = gs.GraphBuilder("tp_block")
    heads_shape = [BATCH, LENGTH, HEADS, HEAD_SIZE]
    query = b.create_input(0, name="query", shape=heads_shape)
    key = b.create_input(1, name="key", shape=heads_shape)
    value = b.create_input(2, name="value", shape=heads_shape)
    weight = b.create_input(3, name="weight", shape=[BATCH, HEADS * HEAD_SIZE, HIDDEN])
    residual = b.create_input(4, name="residual", shape=[BATCH, LENGTH, HIDDEN], replicated=True)
    mask = b.create_const(CAUSAL_MASK, name="mask")
    gamma = b.create_const(GAMMA, name="gamma")

    def half(x: gs.TensorHolder) -> gs.TensorHolder:
        return ops.Cast(x, dst_type=DataType.DT_FLOAT16)

    attention = ops.PromptFlashAttention(
        half(query),
        half(key),
        half(value),
        atten_mask=half(mask),
        num_heads=HEADS,
        scale_value=HEAD_SIZE**-0.5,
        input_layout="BSND",
    )
    partial = ops.BatchMatMul(ops.Reshape(attention, [BATCH, LENGTH, -1]), half(weight))
    projected = ops.HcomAllReduce(partial, "sum", "hccl_world_group")
    norm = ops.AddRmsNorm(projected, half(residual), half(gamma))
    b.set_graph_output(ops.Cast(norm.y, dst_type=DataType.DT_FLOAT), 0, name="normalized")
    b.set_graph_output(ops.Cast(norm.x, dst_type=DataType.DT_FLOAT), 1, name="sum")
    return b.build_and_reset()


def make_feeds(world_size: int) -> list[dict[str, np.ndarray]]:
    rng = np.random.default_rng(0)
    residual = rng.standard_normal((BATCH, LENGTH, HIDDEN), np.float32)
    width = HEADS * HEAD_SIZE
    return [
        {name: rng.standard_normal((BATCH, LENGTH, HEADS, HEAD_SIZE), np.float32) for name in ("query", "key", "value")}
        | {"weight": rng.standard_normal((BATCH, width, HIDDEN), np.float32) / (width * world_size) ** 0.5}
        | {"residual": residual}
        for _ in range(world_size)
    ]


def unsharded(feeds: list[dict[str, np.ndarray]]) -> list[np.ndarray]:
    """Return what the block gives with all the heads on one device, computed in float64."""

    def whole(name: str, axis: int) -> np.ndarray:
        return np.concatenate([feed[name] for feed in feeds], axis, dtype=np.float64)

    query, key, value = (whole(name, 2).transpose(0, 2, 1, 3) for name in ("query", "key", "value"))
    scores = np.where(CAUSAL_MASK, -np.inf, query @ key.swapaxes(-1, -2) * HEAD_SIZE**-0.5)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    attention = (weights / weights.sum(-1, keepdims=True)) @ value
    total = attention.transpose(0, 2, 1, 3).reshape(BATCH, LENGTH, -1) @ whole("weight", 1) + feeds[0]["residual"]
    return [total / np.sqrt((total**2).mean(-1, keepdims=True) + 1e-6) * GAMMA, total]


def write_output(path: str, array: np.ndarray) -> None:
    temporary = f".{path}.{os.getpid()}"
    try:
        with open(temporary, "w") as file:
            file.write(f"tensor shape: {list(array.shape)}\ntensor data:\n")
            np.savetxt(file, array.reshape(-1, array.shape[-1]), "%.9g")
        os.replace(temporary, path)
    finally:
        if os.path.exists(temporary):
            os.remove(temporary)


def build_and_run(rank_table: str | None, **world) -> int:
    graph = build_graph()
    print(f"Dumped the graph to {graph.dump_to_file()}", flush=True)
    with gs.Executor(rank_table, **world) as executor:
        feeds = make_feeds(executor.world_size)
        results = executor.run(graph, feeds)
    expected = unsharded(feeds)
    devices = [executor.device_ids[rank] for rank in executor.ranks]
    wrong = []
    for rank, device in zip(executor.ranks, devices, strict=True):
        # With --local, the cards of different servers can have the same number.
        suffix = f"device{device}" + (f"_rank{rank}" if devices.count(device) > 1 else "")
        for index, array in enumerate(results[rank]):
            write_output(f"output_{index}_{suffix}.data", array)
        error = np.max([np.abs(got - want).max() for got, want in zip(results[rank], expected, strict=True)])
        print(f"rank {rank} on device {device}: largest error {error:.2e}; wrote output_<i>_{suffix}.data")
        if not error <= TOLERANCE:
            wrong.append(rank)
    if wrong:
        print(f"[Failed] ranks {wrong} are more than {TOLERANCE} from the unsharded float64 result", file=sys.stderr)
        return 1
    print(f"[Success] all {len(devices)} ranks are within {TOLERANCE} of the unsharded float64 result")
    return 0


if __name__ == "__main__":
    try:
        print(f"[Success] built the graph; `graphsdk view` shows it: {build_graph().dump_to_file()}")
    except gs.GraphSDKError as error:
        sys.exit(f"[Failed] {error}")
