"""SmolLM2-135M from GGUF files: `graphsdk generate` against llama.cpp on the same files. Needs the extra `bench`.

The arguments name the parts to run: speed, context, batch, start and memory. The default is all of them.
"""

import compileall
import functools
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import llama_cpp
import numpy as np
from common import megabytes, race, report, write_q4_k_m
from decode import (
    MODEL,
    NEW_TOKENS,
    generate,
    graphsdk,
    memory_bandwidth,
    model,
    prompt,
    report_rounds,
    story_tokens,
    take_turns,
    timed_loop,
    tokenizer,
)

import graphsdk as gs
from graphsdk.topology.place import core_count

KINDS = ("q8_0", "q4_0", "f32", "Q4_K_M")
ROUNDS = 7
LONG_CONTEXT = 2048
BATCH = 8
FOLDER = tempfile.TemporaryDirectory()


@functools.cache
def file_of(kind):
    path = f"{FOLDER.name}/{kind}.gguf"
    if kind == "Q4_K_M":
        write_q4_k_m(file_of("f32"), path)
    else:
        command = [sys.executable, "-m", "graphsdk", "quantize", MODEL, path, kind]
        subprocess.run(command, check=True, capture_output=True)
    return path


def with_llama_cpp(path, tokens, *, flash_attention):
    """pip builds it for this processor. It stays loaded and warm from round to round, which graphsdk does not."""
    threads = {"n_threads": core_count(), "n_threads_batch": core_count()}
    llama = llama_cpp.Llama(path, n_ctx=len(tokens) + NEW_TOKENS, flash_attn=flash_attention, verbose=False, **threads)
    # Only the prefill of the usual prompt is timed, so most of a longer one is computed once.
    llama.eval(tokens)
    kept_count = len(tokens) - len(prompt)

    def last_logits(new_tokens):
        llama.eval(new_tokens)
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(llama.ctx, -1), (llama.n_vocab(),))

    def run():
        llama.n_tokens = kept_count
        return timed_loop(last_logits, NEW_TOKENS, tokens[kept_count:])

    return run


def contenders_for(path, tokens):
    return {
        "graphsdk, 2 ranks": generate(model=path, prompts=[tokens]),
        "graphsdk, 1 rank": generate(model=path, prompts=[tokens], nproc=1),
        "llama.cpp": with_llama_cpp(path, tokens, flash_attention=False),
        "llama.cpp, flash attention": with_llama_cpp(path, tokens, flash_attention=True),
    }


def speed():
    for kind in KINDS:
        path = file_of(kind)
        print(f"{kind}, {os.path.getsize(path) / 1e6:.0f} MB")
        contenders = contenders_for(path, prompt)
        speeds = report_rounds(take_turns(contenders, ROUNDS), contenders)
        bandwidth = memory_bandwidth()
        share = speeds["graphsdk, 2 ranks"] * os.path.getsize(path) / bandwidth
        print(f"2 ranks read the file at {share:.0%} of the {bandwidth / 1e9:.0f} GB/s with which torch sums memory\n")


def context():
    for kind in ("q8_0", "q4_0"):
        print(f"{kind} after {LONG_CONTEXT} tokens")
        contenders = contenders_for(file_of(kind), story_tokens(LONG_CONTEXT))
        report_rounds(take_turns(contenders, 3), contenders, with_prefill=False)


def batch():
    prompts = [story_tokens(len(prompt) + shift)[shift:] for shift in range(BATCH)]
    path = file_of("q8_0")
    rounds = take_turns({"one": generate(model=path), "batch": generate(model=path, prompts=prompts)}, ROUNDS)
    one = statistics.median(results["one"]["decode_tokens_per_second"] for results in rounds)
    together = statistics.median(sum(own["decode_tokens_per_second"] for own in results["batch"]) for results in rounds)
    print(f"q8_0: {one:.0f} tokens/s for one prompt, {together:.0f} for {BATCH}: {together / one:.2f} times")


def start():
    # pip has compiled torch's source. It does not compile a checkout, and under PYTHONDONTWRITEBYTECODE nothing does.
    compileall.compile_dir(Path(gs.__file__).parent, quiet=1)
    command = ["generate", file_of("q8_0"), "--prompt", "Once upon a time", "--max-new-tokens", "2", "--json"]
    contenders = {
        "graphsdk, 2 ranks": lambda: graphsdk(*command, "--nproc", "2"),
        "graphsdk, 1 rank": lambda: graphsdk(*command),
        "import torch": lambda: subprocess.run([sys.executable, "-c", "import torch"], check=True),
    }
    report("from the command to its end, with two tokens", race(contenders, 1, ROUNDS))


def children_of(pid):
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    return [int(child) for own in lists for child in own.read_text().split()]


def memory():
    """The ranks are forked from a supervisor that has done their imports, so its memory is their base."""
    config = model.config
    floats_per_token = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    cache = (len(prompt) + NEW_TOKENS) * floats_per_token * 4 / 1e6

    for kind in KINDS:
        size = os.path.getsize(file_of(kind)) / 1e6
        for nproc in (2, 1):
            text = tokenizer.decode(prompt)
            pieces = gs.models.generate(file_of(kind), text, nproc=nproc, max_new_tokens=NEW_TOKENS, stream=True)
            next(pieces)
            (supervisor,) = filter(children_of, children_of(os.getpid()))
            ranks = children_of(supervisor)
            used = sum(megabytes("RssAnon", rank) - megabytes("RssAnon", supervisor) for rank in ranks)
            used += megabytes("RssShmem", ranks[0])  # The ranks share these pages.
            assert len(ranks) == nproc and not any(".gguf" in Path(f"/proc/{rank}/maps").read_text() for rank in ranks)
            pieces.close()
            ratio = (used - cache) / size
            print(f"{kind}, --nproc {nproc}: {used:.0f} MB = {ratio:.2f} times the file, plus {cache:.0f} MB of cache")


PARTS = {part.__name__: part for part in (speed, context, batch, start, memory)}
if unknown := set(sys.argv[1:]) - set(PARTS):
    sys.exit(f"there is no part {min(unknown)!r}; choose among {', '.join(PARTS)}")
for name in sys.argv[1:] or PARTS:
    PARTS[name]()
