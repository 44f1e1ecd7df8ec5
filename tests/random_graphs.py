"""Seeded single-device graphs, in float64 so that any difference beyond 1e-9 is a bug."""

import numpy as np

import graphsdk as gs
from graphsdk import DataType, ops


class RandomGraph:
    def __init__(self, seed, dtype=np.float64, with_gradients=False):
        self.rng, self.dtype, self.b = np.random.default_rng(seed), dtype, gs.GraphBuilder(f"random_{seed}")
        shape = [12, self.pick(2, 3, 5), self.pick(4, 6, 7, 12)]
        self.feeds = {"x": self.array(*shape)}
        x = self.b.create_input(0, name="x", data_type=np.dtype(dtype), shape=[self.pick(12, "batch"), *shape[1:]])
        self.values, self.weights = [x], []
        for index in range(self.rng.integers(2, 9)):
            step = self.pick(*STEPS, linear, linear, mlp)
            self.values.append(step(self, self.pick(self.values[-1], self.values[-1], self.pick(*self.values))))
            self.values[-1] = ops.Identity(self.values[-1]).named(f"v{index}")
        outputs = [self.values[-1], self.pick(*self.values)]
        outputs += gs.grad(ops.Sin(outputs[0]), [x, *self.weights]) if with_gradients else []
        self.graph = self.b.build_and_reset(outputs)

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def array(self, *shape):
        return (self.rng.standard_normal(shape) / (shape[0] if len(shape) == 2 else 2) ** 0.5).astype(self.dtype)

    def weight(self, *shape):
        create = self.pick(self.b.create_const, self.b.create_const, self.b.create_variable)
        self.weights.append(create(self.array(*shape)))
        return self.weights[-1]


# Each step takes and gives a tensor [batch, rows, width].


def linear(g, x, width=None):
    width, inner = width or g.pick(1, 4, 6, 7, 12), x.shape[-1]
    match g.pick("bias", "add", "transposed", "flat"):
        case "bias":
            return ops.BatchMatMulV2(x, g.weight(inner, width), g.weight(width))
        case "add":
            return x @ g.weight(inner, width) + g.weight(width)
        case "transposed":
            return g.pick(lambda w: x @ ops.Transpose(w, [1, 0]), lambda w: ops.BatchMatMul(x, w, adj_x2=True))(
                g.weight(width, inner)
            )
    flat = ops.MatMul(ops.Reshape(x, [-1, inner]), g.weight(inner, width))
    return ops.Reshape(flat, [-1, x.shape[1], width])


def activation(g, x):
    squared_relu = lambda x: (r := ops.Relu(x)) * r  # noqa: E731
    return g.pick(
        ops.Relu,
        ops.Gelu,
        ops.GeluV2,
        ops.Tanh,
        ops.Swish,
        squared_relu,
        lambda x: ops.Select(ops.Less(x, 0), x * 0.1, x),
    )(x)


def mlp(g, x):
    hidden = g.pick(5, 8, 13)
    h = activation(g, linear(g, x, hidden))
    return x + linear(g, g.pick(h, h * linear(g, x, hidden)), x.shape[-1])


def norm(g, x):
    gamma, axes = g.weight(x.shape[-1]), {"begin_norm_axis": -1, "begin_params_axis": -1, "epsilon": 0.1}
    return g.pick(
        lambda: ops.RmsNorm(x + ops.Tanh(x), gamma, epsilon=0.1).y,
        lambda: ops.AddRmsNorm(x, ops.Tanh(x), gamma, epsilon=0.1).y,
        lambda: ops.LayerNorm(x, gamma, g.weight(x.shape[-1]), **axes).y,
        lambda: ops.SoftmaxV2(x, axes=[g.pick(0, 1, 2)]),
    )()


def reduce(g, x):
    return x - g.pick(ops.ReduceSum, ops.ReduceMean, ops.ReduceMax, ops.ReduceMin)(
        x, g.pick([2], [1], [0], [0, 2]), keep_dims=True
    )


def attention(g, x):
    (heads, kv_heads), size = g.pick((2, 2), (3, 3), (6, 2), (4, 1), (9, 3)), 2
    widths = [heads * size, kv_heads * size, kv_heads * size]
    parts = g.pick(
        lambda: ops.SplitV(linear(g, x, sum(widths)), widths, -1, 3, num_split=3),
        lambda: [linear(g, x, w) for w in widths],
    )()
    shift = g.pick(None, g.array(1, heads, x.shape[1], x.shape[1]))
    return linear(g, ops.PromptFlashAttention(*parts, shift, num_heads=heads, num_key_value_heads=kv_heads))


def attention_by_hand(g, x):
    heads = g.pick(1, 3, 4)
    fused = ops.Transpose(ops.Reshape(linear(g, x, 3 * heads * 2), [-1, x.shape[1], 3, heads, 2]), [2, 0, 3, 1, 4])
    attended = ops.SoftmaxV2(ops.BatchMatMul(fused[0], fused[1], adj_x2=True)) @ fused[2]
    return linear(g, ops.Reshape(ops.Transpose(attended, [0, 2, 1, 3]), [x.shape[0], x.shape[1], -1]))


def lookup(g, x):
    return ops.GatherV2(
        g.weight(x.shape[-1] + 20, g.pick(4, 6)), ops.ArgMax(x + g.array(x.shape[-1]), -1) + g.pick(0, 9, 20), 0
    )


def rearrange(g, x):
    return g.pick(
        lambda: ops.Transpose(x, [0, 2, 1]),
        lambda: ops.ConcatV2([x, ops.Exp(-ops.Abs(x))], g.pick(1, 2)),
        lambda: x[:, ::-1, : g.pick(1, 3, None)],
        lambda: ops.Slice(x, [0, 0, 0], [-1, 1, -1]),
        lambda: ops.TopKV2(x, 1).values,
        lambda: ops.Squeeze(ops.Unsqueeze(x, axes=[1]), axis=[1]) + ops.Fill(ops.Shape(x), g.dtype(0.5)),
        lambda: ops.BroadcastTo(x[:, :1], ops.Shape(x)),
        lambda: ops.BatchMatMul(x, x, adj_x2=True),
        lambda: ops.Cast(ops.Cast(x, dst_type=DataType.DT_DOUBLE), dst_type=x.data_type) * ops.Tanh(x) + ops.Tanh(x),
        lambda: ops.Cast(ops.Cast(ops.Greater(x, 0.3), dst_type=DataType.DT_INT32), dst_type=x.data_type) + x,
    )()


STEPS = [linear, activation, mlp, norm, reduce, attention, attention_by_hand, lookup, rearrange, rearrange]


def transformer(heads=4, kv_heads=4, vocabulary=64, layers=2, is_fused=False, size=4):
    rng, width, b = np.random.default_rng(0), heads * size, gs.GraphBuilder()

    def weight(name, *shape):
        return b.create_const(rng.standard_normal(shape) / shape[0] ** 0.5, name=name)

    def linear(x, name, outputs):
        return ops.BatchMatMulV2(x, weight(name, x.shape[-1], outputs), weight(f"{name}.bias", outputs))

    def norm(x):
        return ops.RmsNorm(x, weight(None, width)).y

    table = weight("table", vocabulary, width)
    x = ops.GatherV2(table, b.create_input(0, name="tokens", data_type=DataType.DT_INT64, shape=["batch", 5]), 0)
    widths = [width, kv_heads * size, kv_heads * size]
    for layer in range(layers):
        h = norm(x)
        if is_fused:
            qkv = ops.SplitV(linear(h, f"qkv{layer}", sum(widths)), widths, -1, 3, num_split=3)
        else:
            qkv = [linear(h, f"{name}{layer}", own) for name, own in zip("qkv", widths, strict=True)]
        x = x + linear(
            ops.PromptFlashAttention(*qkv, num_heads=heads, num_key_value_heads=kv_heads), f"o{layer}", width
        )
        x = x + linear(ops.Gelu(linear(norm(x), f"up{layer}", 3 * width)), f"down{layer}", width)
    tokens = rng.integers(0, vocabulary, (4, 5))
    tokens[0, :2] = 0, vocabulary - 1
    return b.build_and_reset([ops.BatchMatMul(norm(x), table, adj_x2=True)]), {"tokens": tokens}
