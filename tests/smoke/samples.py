"""With the extra `samples`: nanoGPT trains, writes and plots its loss."""

import importlib.resources
import subprocess
import sys
from pathlib import Path

import matplotlib.image
from common import assert_extras

assert_extras("samples")
Path("text.txt").write_text("the quick brown fox jumps over the lazy dog. " * 20)
sample = importlib.resources.files("graphsdk") / "samples" / "nanogpt.py"
command = [sys.executable, sample, "text.txt", "--steps", "5", "--batch", "2", "--generate", "5"]
result = subprocess.run(command, capture_output=True, text=True, timeout=600)
assert "[Success]" in result.stdout, result.stderr
assert "5/5" in result.stderr, "there was no progress bar"

red, _, blue, _ = matplotlib.image.imread("nanogpt_loss.png").T
assert (blue > red + 0.3).sum() > 100, "the plot has no blue curve"
