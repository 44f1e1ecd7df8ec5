"""The tensor-parallel block in fp32 on two ranks: exported to PyTorch, against the same written by hand."""

import sys
import tempfile

import numpy as np
import torch
import torch.nn.functional as F
from common import join_torch_distributed, race, relaunch_on_ranks, report

import graphsdk as gs
from graphsdk import ops

relaunch_on_ranks(2)
dist = join_torch_distributed()
rng = np.random.default_rng(dist.get_rank())
q, k, v = (torch.from_numpy(rng.standard_normal((2, 128, 512), np.float32)) for _ in range(3))
weight = torch.from_numpy(rng.standard_normal((2, 512, 512), np.float32) / 32)
residual = torch.from_numpy(np.random.default_rng(9).standard_normal((2, 128, 512), np.float32))
gamma, hidden = torch.ones(512), torch.ones(128, 128, dtype=torch.bool).triu(1)


def exported(folder, **masking):
    b = gs.GraphBuilder()
    inputs = [b.create_input(index, name=name, shape=[2, 128, 512]) for index, name in enumerate("qkv")]
    attended = ops.PromptFlashAttention(*inputs, num_heads=8, scale_value=0.125, **masking)
    total = ops.HcomAllReduce(ops.BatchMatMul(attended, weight.numpy()), "sum", "hccl_world_group")
    gs.export_torch(b.build_and_reset([ops.AddRmsNorm(total, residual.numpy(), gamma.numpy()).y]), folder, sample=False)
    sys.path.append(folder)
    from export_runtime.rank import ExportedRank

    model = ExportedRank(folder).model
    return lambda: model(q, k, v)


def by_hand(**masking):
    def step():
        heads = (x.view(2, 128, 8, 64).transpose(1, 2) for x in (q, k, v))
        attended = F.scaled_dot_product_attention(*heads, scale=0.125, **masking)
        total = attended.transpose(1, 2).reshape(2, 128, 512) @ weight
        dist.all_reduce(total)
        return F.rms_norm(total + residual, (512,), gamma, 1e-6)

    return step


TRIANGLE = np.triu(np.ones((2048, 2048), bool), 1)
CASES = {
    "a bool mask": ({"atten_mask": hidden.numpy()}, {"attn_mask": ~hidden}),
    "a float16 mask, as in the sample": ({"atten_mask": hidden.half().numpy()}, {"attn_mask": hidden * -10000.0}),
    "causal": ({"atten_mask": TRIANGLE, "sparse_mode": 2}, {"is_causal": True}),
}

with tempfile.TemporaryDirectory() as root, torch.inference_mode():
    for number, (title, (in_graph, in_torch)) in enumerate(CASES.items()):
        contenders = {"graphsdk, exported": exported(f"{root}/{number}", **in_graph), "by hand": by_hand(**in_torch)}
        torch.testing.assert_close(*(step() for step in contenders.values()))
        times = race(contenders, 30, rounds=25, between=dist.barrier)
        if dist.get_rank() == 0:
            report(f"TP block in fp32 on 2 ranks, {title}", times)
