"""decode.py's work with q8_0 and q4_0 weights, against transformers in fp32 and llama.cpp on the same files."""

import subprocess
import sys
import tempfile

import llama_cpp
import numpy as np
from decode import MODEL, NEW_TOKENS, generate, report_rounds, take_turns, timed_loop, with_transformers

from graphsdk.topology.place import core_count


def with_llama_cpp(path):
    """pip builds it for this processor."""
    model = llama_cpp.Llama(path, n_ctx=256, n_threads=core_count(), n_threads_batch=core_count(), verbose=False)

    def last_logits(tokens):
        model.eval(tokens)
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(model.ctx, -1), (model.n_vocab(),))

    def run():
        model.reset()
        return timed_loop(last_logits, NEW_TOKENS)

    run()
    return run


for kind in ("q8_0", "q4_0"):
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/model.gguf"
        subprocess.run(
            [sys.executable, "-m", "graphsdk", "quantize", MODEL, path, kind], check=True, capture_output=True
        )
        contenders = {
            f"graphsdk, {kind}": generate("onnxruntime", "shm", path),
            "transformers, fp32": lambda: with_transformers(NEW_TOKENS),
            f"llama.cpp, {kind}": with_llama_cpp(path),
        }
        report_rounds(take_turns(contenders, 5), contenders)
