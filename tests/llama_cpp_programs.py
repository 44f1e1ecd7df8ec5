"""llama.cpp as the independent reader of GGUF files.

Most of its programs print their results through a logger with a thread of its own, and exit without waiting for that
thread, so the end of their output can be lost. Nothing here reads that logger: llama-debug writes files, and
llama-simple and llama-tokenize print from their main thread.
"""

import json
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest


def run(program, *arguments):
    if not shutil.which(program):
        pytest.skip(f"{program} is not on PATH; .ci/run installs llama.cpp from conda-forge, with micromamba")
    command = [program, *map(str, arguments)]
    result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", timeout=300)
    assert result.returncode == 0, result.stderr[-2000:]
    return result


def _saved_floats(path, text, *flags):
    with tempfile.TemporaryDirectory() as folder:
        options = ["--no-escape", "--no-warmup", "--threads", 1, "--save-logits", "--logits-output-dir", folder]
        run("llama-debug", "-m", path, "-p", text, *options, *flags)
        (floats,) = (file for file in Path(folder).glob("*.bin") if not file.name.endswith("-tokens.bin"))
        return np.fromfile(floats, np.float32)


def last_logits(path, text):
    return _saved_floats(path, text)


def embeddings(path, texts, *flags):
    """Each of length 1."""
    return np.array([_saved_floats(path, text, "--embedding", "--embd-normalize", 2, *flags) for text in texts])


def token_ids(path, text):
    return json.loads(run("llama-tokenize", "-m", path, "-p", text, "--ids", "--no-escape", "--log-disable").stdout)


def continued(path, prompt, count):
    """The prompt with its greedy continuation."""
    return run("llama-simple", "-m", path, "-n", count, prompt).stdout


def end_tokens(path):
    loading = run("llama-simple", "-m", path, "-n", 1, "a").stderr
    return sorted(map(int, re.findall(r"EOG token\s+= (\d+)", loading)))
