"""The mixture of experts that the benchmarks of the schemes train."""

import numpy as np

import graphsdk as gs
from graphsdk import ops, training
from graphsdk.models.llama.experts import ExpertChoice, ExpertMatrices, routed_experts


def mixture(width, expert_count=8, layers=2):
    """A training step of layers that send each token to two experts, and the numbers of experts' and other weights."""
    rng = np.random.default_rng(0)
    b = gs.GraphBuilder("mixture")

    def weight(name, *sizes):
        return b.create_variable(rng.standard_normal(sizes, np.float32) * 0.02, name=name)

    def add_layer(x, at):
        def route(tokens):
            scores, experts = ops.TopKV2(tokens @ weight(f"{at}.router", width, expert_count), 2)
            return ExpertChoice(experts, ops.SoftmaxV2(scores))

        matrices = [weight(f"{at}.{name}", expert_count, width, width) for name in ExpertMatrices._fields]
        return x + routed_experts(x, route, ExpertMatrices(*matrices), ops.Gelu)

    x = b.create_input(0, name="x", shape=["batch", 16, width])
    for at in range(layers):
        x = add_layer(x, at)
    loss = ops.ReduceMean(x * x, [0, 1, 2])
    training.minimize(loss, training.AdamW(1e-3))
    in_routers = layers * width * expert_count
    return b.build_and_reset([loss]), in_routers * len(ExpertMatrices._fields) * width, in_routers
