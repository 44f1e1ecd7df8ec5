"""A decoder layer and its head, split by hand as people do it, with a switch for each mistake that they make.

A comment `# <name>` marks the line that a report about that mistake must name.
"""

import re
from pathlib import Path

import numpy as np
from support import WORLD

import graphsdk as gs
from graphsdk import DataType, ops

BATCH, LENGTH, HEADS, KV_HEADS, SIZE, HIDDEN, VOCABULARY = 2, 8, 8, 4, 4, 24, 40
WIDTH = HEADS * SIZE
_SHAPES = {"table": (VOCABULARY, WIDTH), "q": (WIDTH, WIDTH), "k": (WIDTH, KV_HEADS * SIZE), "o": (WIDTH, WIDTH)}
_SHAPES |= {"v": (WIDTH, KV_HEADS * SIZE), "gate_up": (WIDTH, 2 * HIDDEN), "down": (HIDDEN, WIDTH)}
_SHAPES |= {"head": (WIDTH, VOCABULARY), "bias": (WIDTH,), "gamma": (WIDTH,), "q_gamma": (WIDTH,)}
_rng = np.random.default_rng(0)
WEIGHTS = {name: np.float32(_rng.standard_normal(shape) / shape[0] ** 0.5) for name, shape in _SHAPES.items()}
WEIGHTS |= {name: WEIGHTS[name] + 1 for name in ("gamma", "q_gamma")}
FEEDS = {"x": np.float32(_rng.standard_normal((BATCH, LENGTH, WIDTH)))}
FEEDS["tokens"] = _rng.integers(0, VOCABULARY, (BATCH, LENGTH))


def place_of(mark):
    """How reports name the line that ends in this mark."""
    lines = Path(__file__).read_text().splitlines()
    (number,) = [number for number, line in enumerate(lines, 1) if re.search(rf"  # (.+, )?{mark}(, .+)?$", line)]
    return f"hand_written.py:{number})"


class Layer:
    """One rank's graph. With one rank it is the reference. No input or weight is declared replicated or split."""

    def __init__(self, rank=0, ranks=1, fault="", sequence_parallel=False):
        self.b, self.rank, self.ranks, self.fault = gs.GraphBuilder(), rank, ranks, fault
        self.sequence_parallel = sequence_parallel and ranks > 1
        x = self.b.create_input(0, name="x", shape=[BATCH, LENGTH, WIDTH])
        tokens = self.b.create_input(1, name="tokens", data_type=DataType.DT_INT64, shape=[BATCH, LENGTH])
        if self.sequence_parallel:
            x = x[:, self.own(LENGTH)]
        x = x + self.embedding(tokens)  # no embedding sum
        x = self.mlp(self.attention(x))
        self.graph = self.b.build_and_reset([self.head(x)])

    def own(self, size, rank=None):
        rank = self.rank if rank is None else rank
        return slice(rank * size // self.ranks, (rank + 1) * size // self.ranks)

    def weight(self, name, dim=None, rank=None):
        array = WEIGHTS[name]
        index = () if dim is None else (*[slice(None)] * dim, self.own(array.shape[dim], rank))
        return self.b.create_const(array[index], name=name)

    def total(self, x, reduction="sum"):
        return ops.HcomAllReduce(x, reduction, WORLD) if self.ranks > 1 else x  # double, max for sum, sum for gather

    def early_sum(self, x):
        return ops.HcomAllReduce(x, "sum", WORLD)  # early sum

    def gathered(self, x, dim):
        if self.ranks == 1:
            return x
        order = [dim, *range(1, dim), 0, *range(dim + 1, len(x.shape))]
        return ops.Transpose(ops.HcomAllGather(ops.Transpose(x, order), self.ranks, WORLD), order)

    def reshaped_gather(self, x, dim):
        shape = [size * self.ranks if own == dim else size for own, size in enumerate(x.shape)]
        return ops.Reshape(ops.HcomAllGather(x, self.ranks, WORLD), shape)  # gather rows, gather tokens

    def enter(self, x):
        x = ops.RmsNorm(x, WEIGHTS["gamma"]).y
        if not self.sequence_parallel:
            return x
        return self.reshaped_gather(x, 1) if self.fault == "gather tokens" else self.gathered(x, 1)

    def leave(self, partial):
        if not self.sequence_parallel:
            return self.total(partial)
        if self.fault == "slice for scatter":
            return partial[:, self.own(LENGTH)]  # slice for scatter
        if self.fault == "scatter batch":
            block = ops.HcomReduceScatter(ops.Reshape(partial, [-1, WIDTH]), "sum", WORLD, self.ranks)
            return ops.Reshape(block, [BATCH, -1, WIDTH])  # scatter batch
        block = ops.HcomReduceScatter(ops.Transpose(partial, [1, 0, 2]), "sum", WORLD, self.ranks)
        return ops.Transpose(block, [1, 0, 2])

    def embedding(self, tokens):
        own = self.own(VOCABULARY)
        is_own = ops.LogicalAnd(tokens >= own.start, tokens < own.stop)
        rows = ops.GatherV2(self.weight("table", 0), ops.SelectV2(is_own, tokens - own.start, 0), 0)
        rows = rows * ops.Cast(is_own, dst_type=DataType.DT_FLOAT)[..., None]
        return rows if self.fault == "no embedding sum" else self.leave(rows)

    def query_norm(self, q):
        if self.fault == "local norm":
            return ops.RmsNorm(q, self.weight("q_gamma", 0)).y  # local norm
        squares = ops.ReduceMean(q * q, [-1], keep_dims=True)  # local mean
        if self.fault != "local mean":
            squares = self.total(squares) / self.ranks
        return q * ops.Rsqrt(squares + 1e-6) * self.weight("q_gamma", 0)

    def attention(self, x):
        h = self.enter(x)
        heads, kv_heads = HEADS // self.ranks, KV_HEADS // self.ranks
        kv_rank = {"wrong kv head": self.ranks - 1 - self.rank, "first kv head": 0}.get(self.fault)
        k, v = (h @ self.weight(name, 1, kv_rank) for name in "kv")
        scale = (SIZE * (heads if self.fault == "other scale" else 1)) ** -0.5
        settings = {"num_heads": heads, "num_key_value_heads": kv_heads, "scale_value": scale}
        q = self.query_norm(h @ self.weight("q", 1))
        attended = ops.PromptFlashAttention(q, k, v, **settings)  # wrong kv head, first kv head, other scale
        if self.fault == "early sum":
            return x + self.early_sum(attended) @ self.weight("o", 0)
        partial = attended @ self.weight("o", 0)
        if self.fault == "early residual":
            return self.total(x + partial)  # early residual
        if self.fault == "double":
            return x + self.total(self.total(partial))
        if self.fault == "max for sum":
            return x + self.total(partial, "max")
        if self.fault == "unused sum":
            self.total(partial)
        return x + (partial if self.fault in ("no sum", "unused sum") else self.leave(partial))  # no sum, unused sum

    def mlp(self, x):
        halves = [half[:, self.own(HIDDEN)] for half in np.split(WEIGHTS["gate_up"], 2, 1)]
        fused = self.weight("gate_up", 1) if self.fault == "fused cut" else np.concatenate(halves, 1)
        gate, up = ops.Split(-1, self.enter(x) @ fused, 2, num_split=2)  # fused cut
        partial = (ops.Swish(gate) * up) @ self.weight("down", 0)
        if self.fault == "early bias":
            return x + ops.Tanh(self.total(partial + self.weight("bias")))  # early bias
        if self.fault == "early activation":
            return x + self.total(ops.Tanh(partial))  # early activation
        return x + ops.Tanh(self.leave(partial) + self.weight("bias"))

    def head(self, x):
        logits = self.enter(x) @ self.weight("head", 1)
        if self.fault == "local softmax":
            return self.gathered(ops.SoftmaxV2(logits), 2)  # local softmax
        if self.fault == "gather rows":
            return ops.SoftmaxV2(self.reshaped_gather(logits, 2))
        if self.fault == "sum for gather":
            return ops.SoftmaxV2(self.total(logits))
        if self.ranks == 1:
            return ops.SoftmaxV2(logits)
        largest = ops.ReduceMax(logits, [-1], keep_dims=True)  # local max
        weights = ops.Exp(logits - (largest if self.fault == "local max" else self.total(largest, "max")))
        return self.gathered(weights / self.total(ops.ReduceSum(weights, [-1], keep_dims=True)), 2)


def ranks_of(count=2, fault="", **settings):
    return [Layer(rank, count, fault, **settings).graph for rank in range(count)]


# For each mistake, the code that `check` gives, or None if the graphs alone cannot show it, and that of `compare`.
MISTAKES = {
    "no embedding sum": ("partial-plus-whole",) * 2,
    "no sum": ("partial-plus-whole",) * 2,
    "unused sum": ("partial-plus-whole",) * 2,
    "double": ("already-reduced",) * 2,
    "max for sum": ("partial-nonlinear",) * 2,
    "early residual": ("counted-n-times",) * 2,
    "early bias": ("counted-n-times",) * 2,
    "early activation": ("partial-nonlinear",) * 2,
    "local norm": ("split-dimension",) * 2,
    "local mean": ("split-dimension",) * 2,
    "local softmax": ("split-dimension",) * 2,
    "local max": ("split-dimension",) * 2,
    "early sum": ("split-summed",) * 2,
    "sum for gather": ("split-summed",) * 2,
    "gather rows": ("wrong-dimension",) * 2,
    "gather tokens": ("wrong-dimension",) * 2,
    "scatter batch": ("wrong-dimension",) * 2,
    "slice for scatter": ("partial-sliced",) * 2,
    "fused cut": (None, "fused-weight"),
    "wrong kv head": (None, "wrong-kv-head"),
    "first kv head": (None, "wrong-kv-head"),
    "other scale": (None, "different-attribute"),
}


def with_mistake(fault, count=2):
    return ranks_of(count, fault, sequence_parallel=fault in ("gather tokens", "scatter batch", "slice for scatter"))
