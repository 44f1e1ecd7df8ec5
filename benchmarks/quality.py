"""Size against quality for each type, and the memory that `graphsdk quantize` takes. Needs the extra `bench`."""

import contextlib
import io
import math
import os
import subprocess
import sys
import tempfile
from pydoc_data.topics import topics

import numpy as np
from common import megabytes, reset_peak, write_q4_k_m

import graphsdk as gs
from graphsdk.cli import main
from graphsdk.models.catalog import open_checkpoint

MINI, SMOL = "sentence-transformers/all-MiniLM-L6-v2", "HuggingFaceTB/SmolLM2-135M-Instruct"
TYPES, WINDOWS, LENGTH = ("f32", "f16", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0"), 16, 512
TEXT = "\n".join(topics[name] for name in sorted(topics))  # the language reference that comes with Python
SENTENCES = [line for line in (" ".join(part.split()) for part in TEXT.split(". ")) if 40 < len(line) < 200][:200]


def convert(model, path, kind):
    """In a process of its own. Prints its peak above what it held after its imports."""
    import gguf, huggingface_hub.file_download, tokenizers, tqdm  # noqa: E401, F401, I001

    base = reset_peak()
    with contextlib.redirect_stdout(io.StringIO()):
        assert main(["quantize", model, path, kind]) == 0
    print(megabytes("VmHWM") - base)


def converted(model, path, kind):
    """The file's size, and the peak as a share of that size plus three times the largest tensor in fp32."""
    peak = float(subprocess.check_output([sys.executable, __file__, model, path, kind], timeout=600))
    largest = max(math.prod(node.type.sizes) for node in gs.models.build_graph(path).nodes if node.op.name == "Const")
    size = os.path.getsize(path)
    return f"{size / 2**20:.1f} MiB, peak {peak:.0f} MB = {peak * 1e6 / (size + 12 * largest):.2f} of the limit"


def perplexity(path, logits_of):
    tokens = open_checkpoint(path).tokenizer().encode(TEXT).ids
    losses = []
    for window in np.reshape(tokens[: WINDOWS * LENGTH], (WINDOWS, LENGTH)):
        logits = logits_of(window)[:-1]
        losses.append(np.log(np.exp(logits, dtype=float).sum(-1)) - logits[range(LENGTH - 1), window[1:]])
    return np.exp(np.mean(losses))


def perplexities(path):
    """On the native engine, and in llama.cpp."""
    import llama_cpp

    def with_llama_cpp(window):
        llama.reset()
        llama.eval(window.tolist())
        return llama.scores[:LENGTH]

    graph = gs.models.build_graph(path)
    with gs.Session(engine="native") as session:
        own = perplexity(path, lambda window: session.run(graph, {"tokens": [window], "position": 0})[0][0])
    llama = llama_cpp.Llama(path, n_ctx=LENGTH, logits_all=True, n_threads_batch=os.cpu_count(), verbose=False)
    peer = perplexity(path, with_llama_cpp)
    return f"perplexity {own:.2f}, in llama.cpp {peer:.2f}: {own / peer - 1:+.2%}"


if sys.argv[1:]:
    sys.exit(convert(*sys.argv[1:]))
with tempfile.TemporaryDirectory() as folder, gs.Session(engine="native") as session:
    exact = gs.models.embed(MINI, SENTENCES, session)
    for kind in TYPES:
        memory = converted(MINI, path := f"{folder}/mini.gguf", kind)
        cosines = (gs.models.embed(path, SENTENCES, session) * exact).sum(1)
        print(f"MiniLM  {kind:<4}  cosine: lowest {cosines.min():.4f}, mean {cosines.mean():.4f}; {memory}", flush=True)
    for kind in TYPES:
        memory = converted(SMOL, path := f"{folder}/{kind}.gguf", kind)
        print(f"SmolLM2 {kind:<4}  {perplexities(path)}; {memory}", flush=True)
    write_q4_k_m(f"{folder}/f32.gguf", path := f"{folder}/Q4_K_M.gguf")
    print(f"SmolLM2 Q4_K_M  {perplexities(path)}")
