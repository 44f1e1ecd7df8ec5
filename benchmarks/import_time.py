"""The time of gs.from_torch against that of torch.export alone, for a small Llama of more and more layers."""

import torch
import transformers
from common import race

import graphsdk as gs

LAYER_COUNTS = (2, 8, 32)
SIZES = {"vocab_size": 128, "hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}


def times_for(layer_count, is_dynamic):
    config = transformers.LlamaConfig(num_hidden_layers=layer_count, num_key_value_heads=2, **SIZES)
    model = transformers.LlamaForCausalLM(config).eval()
    kwargs = {"input_ids": torch.randint(128, (2, 12)), "attention_mask": torch.ones(2, 12).long(), "use_cache": False}
    sizes = [torch.export.Dim.DYNAMIC] * 2
    dynamic_shapes = {"input_ids": sizes, "attention_mask": sizes, "use_cache": None} if is_dynamic else None
    contenders = {
        "from_torch": lambda: gs.from_torch(model, (), kwargs, dynamic_shapes),
        "export": lambda: torch.export.export(model, (), kwargs, dynamic_shapes=dynamic_shapes, strict=False),
    }
    return race(contenders, calls=1, rounds=3)


def main():
    print("sizes    layers  from_torch  torch.export  ratio  from_torch for each layer")
    for is_dynamic in (False, True):
        for layer_count in LAYER_COUNTS:
            times = times_for(layer_count, is_dynamic)
            ours, theirs = times["from_torch"], times["export"]
            print(
                f"{'named' if is_dynamic else 'fixed':<9}{layer_count:>6}{ours:>10.2f} s{theirs:>12.2f} s"
                f"{ours / theirs:>7.2f}{ours / layer_count * 1e3:>24.0f} ms",
                flush=True,
            )


if __name__ == "__main__":
    main()
