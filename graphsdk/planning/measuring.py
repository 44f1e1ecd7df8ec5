"""Measuring this machine as if each rank's share of it were a card, and writing that as a hardware file."""

import math
import os
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

from graphsdk.errors import ConfigError
from graphsdk.ir import Graph
from graphsdk.planning import probes
from graphsdk.planning.hardware import GIB, PRODUCT_TYPES
from graphsdk.planning.operations import NodeCost
from graphsdk.planning.sections import RankWork
from graphsdk.runtime.executor import Executor
from graphsdk.transforms.shard.schemes.sample import FoldedStage

_ROUNDS = 6
_MEASURED_TYPES = ("fp32", "bf16", "fp16")
_LEAST_SHARE = 0.1  # What is left of a probe's time for its own kind of work, however noisy the other probes were.
_LARGE_ELEMENTS = 1 << 19

_FILE = """\
# Measured by `graphsdk hardware measure`, with {nproc} ranks at work at once, on the torch engine and {transport}.
# A card is one rank's share of the machine. The rates are what graphsdk reaches, so most efficiencies are 1.
name = "this machine"

[card]
memory_gib = {memory_gib:.1f}
memory_gb_per_s = {memory_gb_per_s:.4g}
operator_us = {operator_us:.4g}
fuses_operators = false

[card.tflops]
{tflops}

[server]
cards = {nproc}

[links.inside]
gb_per_s = {link_gb_per_s:.4g}
latency_us = {latency_us:.4g}

[efficiency]
products = 1
attention = {attention:.3g}
memory = 1
links = 1
"""


class _Timing(NamedTuple):
    seconds: float
    operations: list[NodeCost]

    def without(self, other_seconds: float) -> float:
        return max(self.seconds - other_seconds, _LEAST_SHARE * self.seconds)


def measure(nproc: int, transport: str, progress: Callable[[str], None], rounds: int = _ROUNDS) -> str:
    """Return the text of a hardware file for `nproc` ranks here."""
    if nproc < 2:
        raise ConfigError("measuring the links between ranks takes at least 2 of them; give a larger --nproc")
    graphs = {
        "nothing": probes.all_reduces(1, 1),
        "tiny": probes.tiny_operators(),
        "others": probes.other_operators(),
        "attention": probes.attention(),
        "small": probes.all_reduces(40, 1),
        "large": probes.all_reduces(8, _LARGE_ELEMENTS),
        **{name: probes.products(PRODUCT_TYPES[name]) for name in _MEASURED_TYPES},
    }
    with Executor(nproc=nproc, transport=transport) as executor:
        timings = _time_all(executor, graphs, rounds, progress)
    tiny, others, small, large = (timings[name] for name in ("tiny", "others", "small", "large"))
    operator_seconds = tiny.seconds / len(tiny.operations)
    moved_bytes = sum(own.moved_bytes for own in others.operations)
    bandwidth = moved_bytes / others.without(operator_seconds * len(others.operations))

    def flops_per_second(timing: _Timing) -> float:
        flops = sum(own.flops * (own.work.visible_share or 1) for own in timing.operations)
        other_bytes = sum(own.moved_bytes for own in timing.operations if not own.flops)
        return flops / timing.without(other_bytes / bandwidth + operator_seconds * len(timing.operations))

    rates = {name: flops_per_second(timings[name]) for name in _MEASURED_TYPES}
    latency = small.seconds / _ring_steps(small, nproc)
    link_bytes = sum(own.message.bytes_on_a_link(nproc) for own in large.operations if own.message)
    return _FILE.format(
        nproc=nproc,
        transport=transport,
        memory_gib=os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / nproc / GIB,
        memory_gb_per_s=bandwidth / 1e9,
        operator_us=operator_seconds * 1e6,
        tflops="\n".join(f"{name} = {rate / 1e12:.4g}" for name, rate in rates.items()),
        attention=min(max(flops_per_second(timings["attention"]) / rates["fp32"], 0.001), 1),
        link_gb_per_s=link_bytes / large.without(latency * _ring_steps(large, nproc)) / 1e9,
        latency_us=latency * 1e6,
    )


def _ring_steps(timing: _Timing, nproc: int) -> int:
    return sum(own.message.rounds(nproc) for own in timing.operations if own.message)


def _time_all(
    executor: Executor, graphs: Mapping[str, Graph], rounds: int, progress: Callable[[str], None]
) -> dict[str, _Timing]:
    """The graphs take turns and the fastest run of each counts, so that a passing load on the machine does not."""
    fastest = dict.fromkeys(graphs, math.inf)
    for number in range(1, rounds + 1):
        progress(f"timing round {number} of {rounds}")
        for name, graph in graphs.items():
            for _ in range(2):  # The first run compiles the graph, or brings its weights back into the cache.
                start = time.perf_counter()
                executor.run(graph, {})
                fastest[name] = min(fastest[name], time.perf_counter() - start)
    timings = {}
    for name, graph in graphs.items():
        (section,) = RankWork(FoldedStage.of_whole(graph), {}).repeats
        with_overhead = _Timing(fastest[name], section.operations)
        timings[name] = with_overhead._replace(seconds=with_overhead.without(fastest["nothing"]))
    return timings
