"""`graphsdk plan` against steps that were measured on a real cluster, and its own time and memory for large jobs."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def gpt(width, heads, layers):
    sizes = {"n_embd": width, "n_head": heads, "n_layer": layers}
    return {"model_type": "gpt2", "n_positions": 2048, "vocab_size": 51200, **sizes}


def llama(width, inner, heads, layers):
    sizes = {
        "hidden_size": width,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_hidden_layers": layers,
    }
    rest = {"num_key_value_heads": 8, "vocab_size": 128256, "max_position_embeddings": 131072, "dtype": "bfloat16"}
    return {"model_type": "llama", **sizes, **rest}


MEGATRON = "--train --dtype fp16 --tp 8"
FULL, SELECTIVE = "--recompute full", "--recompute attention --sequence-parallel"
INTERLEAVED = "--pp 8 --chunks 3 --batch 64 --microbatches 64"
# The seconds are from Korthikanti et al., arXiv 2205.05198, table 5.
MEASURED = [
    ("22B, full", gpt(6144, 64, 48), f"{MEGATRON} --batch 4 {FULL}", 1.42),
    ("22B, selective", gpt(6144, 64, 48), f"{MEGATRON} --batch 4 {SELECTIVE}", 1.10),
    ("175B, full", gpt(12288, 96, 96), f"{MEGATRON} {INTERLEAVED} {FULL}", 18.13),
    ("175B, selective", gpt(12288, 96, 96), f"{MEGATRON} {INTERLEAVED} {SELECTIVE}", 13.75),
]
# The seconds are the targets for planning itself.
LARGE = [
    ("Llama 405B, tp=8, pp=2", llama(16384, 53248, 128, 126), "--tp 8 --pp 2", 30),
    (
        "128 layers, 512 ranks",
        gpt(25600, 160, 128),
        f"{MEGATRON} --pp 64 --batch 512 --microbatches 512 {SELECTIVE}",
        60,
    ),
    ("a search for 70B", llama(8192, 28672, 64, 80), "--train --batch 256 --length 4096 --cards 64", 120),
]


def plan(config, flags):
    """Return the command's JSON, its seconds, and its peak memory in MB."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        command = [sys.executable, "-m", "graphsdk", "plan", folder, *flags.split(), "--hardware", "a100-80g", "--json"]
        start = time.perf_counter()
        process = subprocess.Popen(command, stdout=subprocess.PIPE)
        result = json.load(process.stdout)
        _, _, usage = os.wait4(process.pid, 0)
        return result, time.perf_counter() - start, usage.ru_maxrss / 1024


def accuracy():
    print("Steps on A100 cards. Target: within 10% each.")
    for title, config, flags, measured in MEASURED:
        seconds = plan(config, flags)[0]["seconds"]
        print(
            f"  {title:<18}measured {measured:6.2f} s  estimated {seconds:6.2f} s  {seconds / measured - 1:+.1%}",
            flush=True,
        )


def speed():
    print("The time and the memory of planning.")
    for title, config, flags, target in LARGE:
        _, seconds, megabytes = plan(config, flags)
        print(f"  {title:<26}{seconds:5.0f} s, against a target of {target} s; {megabytes:.0f} MB", flush=True)


PARTS = {"accuracy": accuracy, "speed": speed}
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--only", choices=PARTS, help="measure one part")
parser.add_argument("--tiny", action="store_true", help="use a tiny model, only to see that the script works")
options = parser.parse_args()
if options.tiny:
    MEASURED = LARGE = [("tiny", gpt(64, 8, 1), MEGATRON, 1)]

for name, part in PARTS.items():
    if options.only in (None, name):
        part()
