"""Tiny decoders with their training steps."""

import collections

import numpy as np

import graphsdk as gs
from graphsdk import DataType, ops, training
from graphsdk.runtime.simulation import Simulator

BATCH, LENGTH, WIDTH, HEADS, VOCABULARY, INNER, EXPERTS, CHOICES = 16, 4, 16, 4, 32, 32, 4, 2


class Decoder:
    """A pre-norm decoder with dropout, a tied embedding and padded targets. `mlp` is a method's name."""

    def __init__(self, mlp="dense", layers=2, shape=("batch", "length"), prefix="", dropout=0.1, is_tied=True):
        self.rng, self.b, self.prefix = np.random.default_rng(0), gs.GraphBuilder(mlp), prefix
        tokens, self.targets = (
            self.b.create_input(index, name=name, data_type=DataType.DT_INT64, shape=list(shape))
            for index, name in enumerate(["tokens", "targets"])
        )
        self.seed = self.b.create_input(2, name="seed", data_type=DataType.DT_INT64, shape=[])
        table = self.weight("table", VOCABULARY, WIDTH)
        x = ops.GatherV2(table, tokens, 0)
        for layer in range(layers):
            x = x + ops.Dropout(self.attention(self.norm(x, f"{layer}.norm1"), layer), self.seed, p=dropout)
            x = (x + getattr(self, mlp)(self.norm(x, f"{layer}.norm2"), layer)).named(f"layer{layer}")
        head = table if is_tied else self.weight("head", VOCABULARY, WIDTH)
        self.logits = ops.BatchMatMul(self.norm(x, "norm"), head, adj_x2=True)
        self.loss = ops.CrossEntropyLoss(self.logits, self.targets)

    def weight(self, name, *shape):
        values = self.rng.standard_normal(shape, np.float32) / np.float32(WIDTH**0.5)
        return self.b.create_variable(values + (len(shape) == 1), name=self.prefix + name)

    def norm(self, x, name):
        return ops.RmsNorm(x, self.weight(name, WIDTH)).y

    def attention(self, x, layer):
        query, key, value = (x @ self.weight(f"{layer}.{name}", WIDTH, WIDTH) for name in "qkv")
        attended = ops.PromptFlashAttention(query, key, value, num_heads=HEADS)
        return attended @ self.weight(f"{layer}.o", WIDTH, WIDTH)

    def dense(self, x, layer):
        gate, up = ops.Split(-1, x @ self.weight(f"{layer}.gate_up", WIDTH, 2 * INNER), 2, num_split=2)
        down, bias = self.weight(f"{layer}.down", INNER, WIDTH), self.weight(f"{layer}.bias", WIDTH)
        return ops.BatchMatMulV2(ops.Swish(gate) * up, down, bias)

    def experts(self, rows, layer, **grouping):
        def product(x, name, *shape):
            weight = self.weight(f"{layer}.experts.{name}", EXPERTS, *shape)
            return ops.GroupedMatmul([x], [weight], split_item=3, group_type=0, **grouping)[0]

        hidden = ops.Swish(product(rows, "gate", WIDTH, INNER)) * product(rows, "up", WIDTH, INNER)
        return product(hidden, "down", INNER, WIDTH)

    def sorted_mixture(self, x, layer):
        """The rows are sorted, and their weighted results are added into their tokens' rows."""
        tokens = ops.Reshape(x, [-1, WIDTH])
        weights, chosen = ops.TopKV2(ops.SoftmaxV2(tokens @ self.weight(f"{layer}.router", WIDTH, EXPERTS)), CHOICES)
        experts, order = ops.Sort(ops.Reshape(chosen, [-1]))
        counts = ops.UnsortedSegmentSum(experts * 0 + 1, experts, EXPERTS)
        token_of_row = ops.FloorDiv(order, CHOICES)
        y = self.experts(ops.GatherV2(tokens, token_of_row, 0), layer, group_list=counts, group_list_type=1)
        weighted = y * ops.GatherV2(ops.Reshape(weights, [-1, 1]), order, 0)
        return ops.Reshape(ops.UnsortedSegmentSum(weighted, token_of_row, ops.Shape(tokens)[0]), ops.Shape(x))

    def routed_mixture(self, x, layer):
        """GE's operators route the rows, and number them by choice first."""
        tokens = ops.Reshape(x, [-1, WIDTH])
        scores = tokens @ self.weight(f"{layer}.router", WIDTH, EXPERTS)
        weights, chosen, numbers = ops.MoeGatingTopKSoftmax(scores, k=CHOICES)
        rows, places, experts = ops.MoeInitRouting(tokens, numbers, chosen, active_num=0)
        is_chosen = ops.Cast(ops.Equal(experts[:, None], np.arange(EXPERTS)), dst_type=DataType.DT_INT64)
        y = self.experts(rows, layer, group_list=ops.Cumsum(ops.ReduceSum(is_chosen, [0]), 0))
        by_choice = ops.Reshape(ops.GatherV2(y, places, 0), [CHOICES, -1, WIDTH])
        mixed = ops.ReduceSum(by_choice * ops.Transpose(weights, [1, 0])[:, :, None], [0])
        return ops.Reshape(mixed, ops.Shape(x))

    def inference(self):
        return self.b.build_and_reset([self.loss, self.logits])

    def step(self, optimizer=None, **options):
        optimizer = optimizer or training.AdamW(1e-2, epsilon=1e-5)
        step = training.minimize(self.loss, optimizer, clip_norm=0.5, name=f"{self.prefix}optimizer", **options)
        return self.b.build_and_reset([self.loss, step.grad_norm])


class HalfDecoder(Decoder):
    def __init__(self, dtype, *arguments, **settings):
        self.dtype = dtype
        super().__init__(*arguments, **settings)

    def weight(self, name, *shape):
        values = self.rng.standard_normal(shape) / WIDTH**0.5 + (len(shape) == 1)
        return self.b.create_variable(values.astype(self.dtype.numpy), name=name)


def batch(step, rows=BATCH, length=LENGTH):
    """Each row has its own number of padded targets, so that a mean of the parts' means would be wrong."""
    rng = np.random.default_rng(step)
    targets = rng.integers(0, VOCABULARY, (rows, length))
    targets[np.arange(length) > rng.integers(0, length, (rows, 1))] = -100
    return {"tokens": rng.integers(0, VOCABULARY, (rows, length)), "targets": targets, "seed": step}


def trained(program, steps=5, **sizes):
    """Return the outputs of each step on each rank, as [step, rank, output]."""
    ranks = Simulator(len(program.graphs) if isinstance(program, gs.Program) else 1)
    return np.array([ranks.run(program, batch(step, **sizes)) for step in range(steps)])


def saved_and_loaded(program):
    return gs.Program([gs.load(path) for path in program.save("program")])


def assert_same_outputs(program, graph, feeds, tolerance=1e-5):
    (want,) = gs.simulate(graph, feeds)
    for outputs in gs.simulate(program, feeds):
        for got, wanted in zip(outputs, want, strict=True):
            np.testing.assert_allclose(got, wanted, rtol=tolerance, atol=tolerance)


def collectives(graph):
    """Count a graph's collectives by their operators' names, without the prefix."""
    return collections.Counter(node.op.name.removeprefix("Hcom") for node in graph.nodes if node.traits.collective)


def peak_bytes(graph):
    """Return the most memory that computed floats and masks take at once, if each is freed at its last use."""
    last_use = {value: position for position, node in enumerate(graph.nodes) for value in node.operands}
    changes = np.zeros(len(graph.nodes) + 1, np.int64)
    for position, node in enumerate(graph.nodes):
        if node.is_input or node.is_variable or node.is_constant or node.is_assign or node.traits.optimizer_step:
            continue
        for value in node.outputs:
            if value.type.dtype not in (DataType.DT_INT64, DataType.DT_INT32):
                changes[position] += value.type.nbytes
                changes[last_use.get(value, position) + 1] -= value.type.nbytes
    return changes.cumsum().max()
