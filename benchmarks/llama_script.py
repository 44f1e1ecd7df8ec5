"""A plain torch.distributed script: one forward and backward pass of a Llama, with transformers' model and DTensor."""

import argparse

import torch
import torch.distributed as dist
import transformers
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

SIZES = {
    "70B": {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "vocab_size": 128256},
    "small": {"hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": 8, "vocab_size": 8192},
}
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("size", choices=SIZES)
parser.add_argument("--tokens", type=int, default=2048)
parser.add_argument("--steps", type=int, default=1)
options = parser.parse_args()

dist.init_process_group("gloo")
mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
torch.manual_seed(0)
config = transformers.LlamaConfig(num_attention_heads=64, num_key_value_heads=8, **SIZES[options.size])
model = transformers.LlamaForCausalLM(config)
plan = {
    **dict.fromkeys(["self_attn.[qkv]_proj", "mlp.gate_proj", "mlp.up_proj"], ColwiseParallel()),
    **dict.fromkeys(["self_attn.o_proj", "mlp.down_proj"], RowwiseParallel()),
}
for layer in model.model.layers:
    parallelize_module(layer, mesh, plan, src_data_rank=None)

for _ in range(options.steps):
    tokens = torch.randint(config.vocab_size, (1, options.tokens))
    model(tokens, labels=tokens, use_cache=False).loss.backward()
dist.destroy_process_group()
