"""SmolLM2-135M in fp32 after a prompt of 128 tokens: `graphsdk generate` on 2 ranks, against transformers and DTensor.

All compute in fp32. The model's file has its weights in bf16, and only the native engine keeps them so. With a file
name as its argument it also draws the chart, which needs the extra `bench`.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")  # transformers reads it on import.

import torch
import transformers
from common import join_torch_distributed, race, report

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEW_TOKENS = 48
ROUNDS = 3

transformers.logging.disable_progress_bar()
tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
story = "Once upon a time there was a little robot who lived in a big house, and every day it learned a new word. "
model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).eval()


def story_tokens(count):
    return tokenizer(story * (count // 16))["input_ids"][:count]


prompt = story_tokens(128)


def timed_loop(last_logits, count, prompt=prompt):
    """Decode greedily and time it. `last_logits` takes the tokens that the model has not seen yet."""
    tokens = []
    times = [time.perf_counter()]
    for _ in range(count):
        tokens.append(int(last_logits(tokens[-1:] or prompt).argmax()))
        times.append(time.perf_counter())
    speed = (count - 1) / (times[-1] - times[1])
    return {"token_ids": tokens, "prefill_seconds": times[1] - times[0], "decode_tokens_per_second": speed}


@torch.no_grad()
def with_transformers(count):
    """Decode with transformers in a bare loop, which is faster than model.generate."""
    cache = None

    def last_logits(tokens):
        nonlocal cache
        output = model(torch.tensor([tokens]), cache=cache, logits_to_keep=1)
        cache = output.cache
        return output.logits[0, -1]

    return timed_loop(last_logits, count)


def as_dtensor_rank():
    """Decode as one of two ranks with PyTorch's own tensor parallelism. Rank 0 prints the result."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Replicate
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    dist = join_torch_distributed()
    mesh = init_device_mesh("cpu", (2,))
    for layer in model.model.layers:  # 9 heads do not divide by 2, so Q, K and V are gathered.
        plan = {f"self_attn.{name}_proj": ColwiseParallel(output_layouts=Replicate()) for name in "qkv"}
        plan["self_attn.o_proj"] = RowwiseParallel(input_layouts=Replicate())
        plan |= {
            "mlp.gate_proj": ColwiseParallel(),
            "mlp.up_proj": ColwiseParallel(),
            "mlp.down_proj": RowwiseParallel(),
        }
        parallelize_module(layer, mesh, plan)
    with_transformers(2)
    result = with_transformers(NEW_TOKENS // 3)
    if dist.get_rank() == 0:
        print(json.dumps(result))
    dist.destroy_process_group()


def with_dtensor(tries=3):
    """Run DTensor in two plain processes, without graphsdk's launcher. They crash now and then, so try again."""
    with tempfile.TemporaryDirectory() as folder:
        variables = os.environ | {"RANK_SIZE": "2", "RANK_TABLE_FILE": f"{folder}/none", "OMP_NUM_THREADS": "1"}
        ranks = [
            subprocess.Popen([sys.executable, __file__], env=variables | {"RANK_ID": rank}, stdout=subprocess.PIPE)
            for rank in "01"
        ]
        output, _ = (rank.communicate(timeout=600)[0] for rank in ranks)
    if output:
        return json.loads(output)
    print(f"DTensor ended with {[rank.returncode for rank in ranks]}", file=sys.stderr)
    if tries == 1:
        sys.exit(1)
    return with_dtensor(tries - 1)


def graphsdk(*arguments):
    """Run a graphsdk command, and return the JSON that it prints."""
    done = subprocess.run([sys.executable, "-m", "graphsdk", *arguments], capture_output=True, text=True)
    if done.returncode != 0:
        sys.exit(done.stderr)
    return json.loads(done.stdout)


def generate(engine="native", transport="shm", *, model=MODEL, prompts=(prompt,), nproc=2):
    """Return a function that runs `graphsdk generate` once."""
    flags = ["--nproc", str(nproc), "--engine", engine, "--transport", transport, "--max-new-tokens", str(NEW_TOKENS)]
    for tokens in prompts:
        flags += ["--prompt", tokenizer.decode(tokens)]
    return lambda: graphsdk("generate", model, "--json", *flags)


def memory_bandwidth():
    """Return the bytes a second at which torch, on all cores, sums as much memory as the model has in fp32."""
    weights = torch.ones(model.num_parameters())
    return weights.nbytes / race({"read": weights.sum}, 3, rounds=9)["read"]


def draw(speeds, bound, path):
    from matplotlib.figure import Figure

    figure = Figure((7, 2.8), layout="constrained")
    axes = figure.subplots()
    names = sorted(speeds, key=speeds.get)
    colors = ["#1f6fb2" if name.startswith("graphsdk") else "#999999" for name in names]
    axes.bar_label(axes.barh(names, [speeds[name] for name in names], color=colors), fmt="%.1f", padding=3)
    axes.axvline(bound, color="black", linestyle=":")
    axes.text(bound, 0, "  fp32 bandwidth bound", ha="left", va="center")
    axes.set_xlabel("SmolLM2-135M on 2 cores: decoded tokens a second")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def take_turns(contenders, count=ROUNDS):
    """Run every contender once in each round, so that a change in the machine's load affects all alike."""
    return [{name: function() for name, function in contenders.items()} for _ in range(count)]


def report_rounds(rounds, names, with_prefill=True):
    """Print the median times, and return the median decode speeds."""

    def medians(key):
        return {name: statistics.median(results[name][key] for results in rounds) for name in names}

    speeds = medians("decode_tokens_per_second")
    report("decode, one token", {name: 1 / speed for name, speed in speeds.items()})
    if with_prefill:
        report("prefill of 128 tokens", medians("prefill_seconds"))
    return speeds


def main():
    contenders = {
        "graphsdk, native (bf16 weights), shm": generate("native", "shm"),
        "graphsdk, onnxruntime, shm": generate("onnxruntime", "shm"),
        "graphsdk, torch, shm": generate("torch", "shm"),
        "graphsdk, torch, gloo": generate("torch", "gloo"),
        "transformers, all cores": lambda: with_transformers(NEW_TOKENS),
        "DTensor, gloo": with_dtensor,
    }
    expected = with_transformers(NEW_TOKENS)["token_ids"]
    rounds = take_turns(contenders)
    for name, result in (pair for results in rounds for pair in results.items()):
        assert result["token_ids"] == expected[: len(result["token_ids"])], f"{name} chose other tokens"

    speeds = report_rounds(rounds, contenders)
    bandwidth = memory_bandwidth()
    bound = bandwidth / (4 * model.num_parameters())
    print(f"{bandwidth / 1e9:.0f} GB/s of bandwidth allows {bound:.0f} tokens/s in fp32, and twice that in bf16")
    for name, speed in speeds.items():
        if name.startswith("graphsdk"):
            print(f"  {name}: {speed / (2 * bound if 'bf16' in name else bound):.0%} of its bound")
    if sys.argv[1:]:
        draw(speeds, bound, sys.argv[1])


if __name__ == "__main__":
    if "RANK_ID" in os.environ:
        as_dtensor_rank()
    else:
        main()
