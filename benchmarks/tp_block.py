"""The tensor-parallel block on two ranks, against the same thing written by hand in torch and gloo."""

import numpy as np
import torch
import torch.nn.functional as F
from common import join_torch_distributed, race, relaunch_on_ranks, report

import graphsdk as gs
from graphsdk import DataType, ops

relaunch_on_ranks(2)
dist = join_torch_distributed()
rng = np.random.default_rng(dist.get_rank())
feeds = {name: rng.standard_normal((2, 128, 512), np.float32) for name in "qkv"}
weight = rng.standard_normal((2, 512, 512), np.float32) / 32
residual = np.random.default_rng(9).standard_normal((2, 128, 512), np.float32)
mask, gamma = np.triu(np.ones((128, 128), np.float32), 1), np.ones(512, np.float32)

b = gs.GraphBuilder()
inputs = [b.create_input(index, name=name, shape=[2, 128, 512]) for index, name in enumerate("qkv")]
constants = map(b.create_const, (mask, weight, residual, gamma))
q, k, v, m, w, r, g = (ops.Cast(x, dst_type=DataType.DT_FLOAT16) for x in (*inputs, *constants))
attended = ops.PromptFlashAttention(q, k, v, atten_mask=m, num_heads=8, scale_value=0.125)
total = ops.HcomAllReduce(ops.BatchMatMul(ops.Reshape(attended, [2, 128, 512]), w), "sum", "hccl_world_group")
graph = b.build_and_reset([ops.Cast(ops.AddRmsNorm(total, r, g).y, dst_type=DataType.DT_FLOAT)])


def by_hand(dtype):
    """Compute in `dtype`, and round to fp16 after each operator. The constants are cast once, beforehand."""

    def rounded(x):
        return x.half().to(dtype)

    bias, w, r, g = (rounded(torch.from_numpy(x)) for x in (mask * -10000, weight, residual, gamma))

    @torch.inference_mode()
    def step():
        q, k, v = (rounded(torch.from_numpy(x)).view(2, 128, 8, 64).transpose(1, 2) for x in feeds.values())
        attended = rounded(F.scaled_dot_product_attention(q, k, v, bias, scale=0.125))
        total = (attended.transpose(1, 2).reshape(2, 128, 512) @ w).half()
        dist.all_reduce(total)
        x = rounded(total.to(dtype) + r).float()
        return (x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * g).half().float().numpy()

    return step


with gs.Session() as gloo, gs.Session(transport="shm") as shm, gs.Session(transport="shm", engine="native") as native:
    contenders = {
        "graphsdk, torch, gloo": lambda: gloo.run(graph, feeds)[0],
        "graphsdk, torch, shm": lambda: shm.run(graph, feeds)[0],
        "graphsdk, native, shm": lambda: native.run(graph, feeds)[0],
        "by hand, fp32 arithmetic": by_hand(torch.float32),
        "by hand, eager fp16": by_hand(torch.float16),
    }
    for step in contenders.values():
        np.testing.assert_allclose(step(), contenders["graphsdk, torch, gloo"](), atol=1e-2)
    times = race(contenders, dict.fromkeys(contenders, 50) | {"by hand, eager fp16": 2}, between=dist.barrier)
    if gloo.rank == 0:
        report("TP block, one step on 2 ranks", times)
