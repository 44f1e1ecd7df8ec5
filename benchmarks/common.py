"""Timing contenders against each other in one run."""

import ctypes
import os
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path

# graphsdk does this too, but a benchmark imports its contenders first.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


def race(contenders, calls, rounds=15, between=lambda: None):
    """Median seconds a call. Rounds are interleaved, so that drift in the machine hits all alike."""
    times = {name: [] for name in contenders}
    for _ in range(rounds + 1):
        for name, function in contenders.items():
            count = calls[name] if isinstance(calls, dict) else calls
            between()
            start = time.perf_counter()
            for _ in range(count):
                function()
            times[name].append((time.perf_counter() - start) / count)
    return {name: statistics.median(values[1:]) for name, values in times.items()}  # The first round warms up.


def report(title, times):
    """Each time, and beside each peer how many times faster each of graphsdk's ways is."""
    print(title)
    ours = [seconds for name, seconds in times.items() if name.startswith("graphsdk")]
    for name, seconds in times.items():
        ratios = (
            "" if name.startswith("graphsdk") else "   speed-up " + ", ".join(f"{seconds / own:.2f}" for own in ours)
        )
        print(f"  {name:<38}{seconds * 1e3:12.3f} ms{ratios}", flush=True)


def megabytes(field, pid="self"):
    return int(re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) * 1024 / 1e6


def reset_peak(pid="self"):
    """Make VmHWM start again from what the process holds now, and give that."""
    Path(f"/proc/{pid}/clear_refs").write_text("5")
    return megabytes("VmRSS", pid)


def write_q4_k_m(source, target):
    """Convert a GGUF file with llama.cpp's own quantizer, as stock files are made."""
    import llama_cpp

    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype = llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_K_M
    with llama_cpp.suppress_stdout_stderr(disable=False):
        status = llama_cpp.llama_model_quantize(source.encode(), target.encode(), ctypes.byref(settings))
    assert status == 0


def relaunch_on_ranks(count):
    """Start this script again on `count` ranks, unless this process is one of them."""
    if "RANK_ID" not in os.environ:
        sys.exit(subprocess.call([sys.executable, "-m", "graphsdk", "launch", "--nproc", str(count), *sys.argv]))


def join_torch_distributed():
    """The peers' own gloo group, among the ranks of `relaunch_on_ranks`."""
    import torch.distributed as dist

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    store = os.path.join(os.path.dirname(os.environ["RANK_TABLE_FILE"]), "store")
    dist.init_process_group(
        "gloo", f"file://{store}", rank=int(os.environ["RANK_ID"]), world_size=int(os.environ["RANK_SIZE"])
    )
    return dist
