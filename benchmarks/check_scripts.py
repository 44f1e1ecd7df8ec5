"""The time of `graphsdk check` on scripts, against running them under torchrun, and a 70B Llama with shapes only."""

import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

from common import report

BENCHMARKS = Path(__file__).parent
MEGATRON, PIPELINE = (BENCHMARKS.parent / "samples" / f"{name}_script.py" for name in ("megatron", "pipeline"))
LLAMA = BENCHMARKS / "llama_script.py"
# The script, the number of ranks, and the script's arguments.
CASES = [
    (MEGATRON, 4, ""),
    (MEGATRON, 8, "--layers 12"),
    (MEGATRON, 2, "--width 512 --layers 8 --steps 20"),
    (MEGATRON, 4, "--width 512 --layers 4 --steps 20"),
    (MEGATRON, 4, "--steps 250"),
    (PIPELINE, 4, "--steps 200"),
    (LLAMA, 2, "small --tokens 256 --steps 5"),
]
ROUNDS = 3


def start(*words):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, "-m", *map(str, words)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True, env=environment)


def seconds_of(*words, expected=""):
    began = time.perf_counter()
    process = start(*words)
    output = process.communicate()[0]
    assert process.returncode == 0 and expected in output, output
    return time.perf_counter() - began


def compare_with_torchrun(script, ranks, arguments):
    check = ["graphsdk", "check", script, "--nproc", ranks, "--strict", "--", *arguments.split()]
    torchrun = ["torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", ranks]
    rounds = [
        (seconds_of(*check, expected="ran to its end"), seconds_of(*torchrun, script, *arguments.split()))
        for _ in range(ROUNDS)
    ]
    medians = map(statistics.median, zip(*rounds, strict=True))
    report(f"{script.name} {arguments} on {ranks} ranks", dict(zip(["graphsdk", "torchrun"], medians, strict=True)))


def gigabytes_of_tree(pid):
    """The memory of a process and its descendants, with each page that they share counted once."""
    try:
        lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    except OSError:  # It has ended.
        return 0
    own = sum(int(line.split()[1]) for line in lines if line.startswith("Pss:"))
    return own * 1024 / 1e9 + sum(map(gigabytes_of_tree, children))


def check_with_shapes_only():
    began, peak = time.perf_counter(), 0
    process = start("graphsdk", "check", LLAMA, "--nproc", 8, "--shapes-only", "--strict", "--", "70B")
    while process.poll() is None:
        peak = max(peak, gigabytes_of_tree(process.pid))
        time.sleep(3)  # Reading the figures takes time from the ranks.
    print(process.stdout.read(), end="")
    print(f"a 70B Llama on 8 ranks, with shapes only: {time.perf_counter() - began:.0f} s, at most {peak:.1f} GB")


if __name__ == "__main__":
    if sys.argv[1:] != ["--shapes-only"]:
        for case in CASES:
            compare_with_torchrun(*case)
    check_with_shapes_only()
