"""The time of gs.check for a Llama with no weights on 8 ranks, against that of gs.shard, at more and more layers."""

import time

import torch
import transformers

import graphsdk as gs

LAYER_COUNTS = (8, 32, 126)
# Those of Llama 3.1 405B, which has 126 layers.
SIZES = {"hidden_size": 16384, "intermediate_size": 53248, "num_attention_heads": 128, "num_key_value_heads": 8}


def weightless_llama(layer_count):
    config = transformers.LlamaConfig(num_hidden_layers=layer_count, vocab_size=128256, **SIZES)
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config).eval()
        kwargs = {"input_ids": torch.zeros(2, 16, dtype=torch.int64), "use_cache": False}
    return gs.from_torch(model, (), kwargs, {"input_ids": ["batch", "seq"]})


def timed(function, *args):
    start = time.perf_counter()
    result = function(*args)
    return result, time.perf_counter() - start


def main():
    print("layers  nodes a rank     shard     check  ratio  check for each layer")
    for layer_count in LAYER_COUNTS:
        program, sharding = timed(gs.shard, weightless_llama(layer_count), 8)
        findings, checking = timed(gs.check, program.graphs)
        assert findings == [], findings
        print(
            f"{layer_count:>6}{len(program.graphs[0].nodes):>14}{sharding:>8.2f} s{checking:>8.2f} s"
            f"{checking / sharding:>7.2f}{checking / layer_count * 1e3:>19.0f} ms",
            flush=True,
        )


if __name__ == "__main__":
    main()
