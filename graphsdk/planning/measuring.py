"""Measuring this machine as if each rank's share of it were a card, and writing that as a hardware file."""

import os
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

from graphsdk.errors import ConfigError
from graphsdk.ir import Graph
from graphsdk.planning import probes
from graphsdk.planning.hardware import GIB, PRODUCT_TYPES
from graphsdk.planning.operations import NodeCost
from graphsdk.planning.sections import RankWork
from graphsdk.runtime.executor import Executor
from graphsdk.transforms.shard.schemes.sample import FoldedStage

_SECONDS_A_PROBE = 1.0
_LEAST_RUNS = 3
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


def measure(nproc: int, transport: str, progress: Callable[[str], None], seconds: float = _SECONDS_A_PROBE) -> str:
    """Return the text of a hardware file for `nproc` ranks here. Each probe runs for about `seconds`."""
    if nproc < 2:
        raise ConfigError("measuring the links between ranks takes at least 2 of them; give a larger --nproc")
    with Executor(nproc=nproc, transport=transport) as executor:
        overhead = _median_seconds(executor, probes.all_reduces(1, 1), seconds)

        def timing(graph: Graph, what: str) -> _Timing:
            progress(f"timing {what}")
            (section,) = RankWork(FoldedStage.of_whole(graph), {}).repeats
            whole = _Timing(_median_seconds(executor, graph, seconds), section.operations)
            return whole._replace(seconds=whole.without(overhead))

        tiny = timing(probes.tiny_operators(), "tiny operators")
        operator_seconds = tiny.seconds / len(tiny.operations)

        others = timing(probes.other_operators(), "operators that are bound by memory")
        moved_bytes = sum(own.moved_bytes for own in others.operations)
        bandwidth = moved_bytes / others.without(operator_seconds * len(others.operations))

        def flops_per_second(graph: Graph, what: str) -> float:
            measured = timing(graph, what)
            flops = sum(own.flops * (own.work.visible_share or 1) for own in measured.operations)
            other_bytes = sum(own.moved_bytes for own in measured.operations if not own.flops)
            return flops / measured.without(other_bytes / bandwidth + operator_seconds * len(measured.operations))

        rates = {
            name: flops_per_second(probes.products(PRODUCT_TYPES[name]), f"products in {name}")
            for name in ("fp32", "bf16", "fp16")
        }
        attention_rate = flops_per_second(probes.attention(), "attention")

        small = timing(probes.all_reduces(40, 1), "small all-reduces")
        large = timing(probes.all_reduces(8, _LARGE_ELEMENTS), "large all-reduces")
    latency = small.seconds / _rounds(small, nproc)
    link_bytes = sum(own.message.bytes_on_a_link(nproc) for own in large.operations if own.message)
    return _FILE.format(
        nproc=nproc,
        transport=transport,
        memory_gib=os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / nproc / GIB,
        memory_gb_per_s=bandwidth / 1e9,
        operator_us=operator_seconds * 1e6,
        tflops="\n".join(f"{name} = {rate / 1e12:.4g}" for name, rate in rates.items()),
        attention=min(max(attention_rate / rates["fp32"], 0.001), 1),
        link_gb_per_s=link_bytes / large.without(latency * _rounds(large, nproc)) / 1e9,
        latency_us=latency * 1e6,
    )


def _rounds(timing: _Timing, nproc: int) -> int:
    return sum(own.message.rounds(nproc) for own in timing.operations if own.message)


def _median_seconds(executor: Executor, graph: Graph, seconds: float) -> float:
    executor.run(graph, {})  # The first run also compiles.
    times: list[float] = []
    while len(times) < _LEAST_RUNS or sum(times) < seconds:
        start = time.perf_counter()
        executor.run(graph, {})
        times.append(time.perf_counter() - start)
    return statistics.median(times)
