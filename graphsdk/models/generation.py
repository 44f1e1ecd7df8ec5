"""The decode loop, which runs inside each rank. All ranks hold the same logits, so they choose alike unasked."""

import contextlib
import threading
import time
import warnings
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from graphsdk import ops
from graphsdk.builder import GraphBuilder
from graphsdk.errors import ConfigError
from graphsdk.ir import FileWeight
from graphsdk.ir.graph import Graph
from graphsdk.ir.node import WORLD_GROUP
from graphsdk.ir.weights.derived import origin
from graphsdk.models.catalog import build_graph
from graphsdk.models.sampling import Sampling, TokenRules
from graphsdk.runtime.session import Session
from graphsdk.runtime.worker import reporting_failures
from graphsdk.support.channel import Channel
from graphsdk.transforms.quantize import quantize
from graphsdk.transforms.shard.entry import shard_for_rank

Tell = Callable[[dict[str, Any]], None]
_NO_COMMIT = -1  # The model is not from the hub.
_TELLING_SECONDS = 0.1  # Each time the launcher wakes, it takes a core from a rank that the others wait for.


def serve(launcher: Channel, settings: dict[str, Any]) -> None:
    """A rank's entry. One rank on each machine tells the launcher of progress and of the tokens."""
    with reporting_failures(launcher):
        order = launcher.receive()
        with Session(**settings) as session:
            figures = _generate(session, order, launcher.send if order["speaks"] else lambda _: None)
        launcher.send(figures)
        launcher.receive()  # Ending before the launcher has read everything would look like a death.


def _generate(session: Session, order: dict[str, Any], tell: Tell) -> dict[str, Any]:
    prompt, count, sampling = order["prompt"], order["count"], Sampling(**order["sampling"])
    rng = np.random.default_rng(_common_seed(session, order))
    rules, history = TokenRules(**order["rules"]), list(prompt)
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # The launcher has shown them.
        model = build_graph(order["model"], capacity=len(prompt) + count, last_only=True)
    graph = shard_for_rank(quantize(model, order["type"]), session.world_size, session.rank)
    with _telling_progress(graph, tell):
        for tokens in (prompt, prompt[:1]):
            session.prepare(graph, {"tokens": [tokens], "position": 0})
    times, position, tokens = [time.perf_counter()], 0, prompt
    untold, last_told = list[int](), -_TELLING_SECONDS
    for _ in range(count):
        (logits,) = session.run(graph, {"tokens": np.array([tokens]), "position": np.array(position)})
        allowed = rules.apply(logits[0, -1], history, len(prompt), order["end_tokens"])
        position, tokens = position + len(tokens), [sampling.choose(allowed, rng)]
        history += tokens
        times.append(time.perf_counter())
        untold += tokens
        if tokens[0] in order["end_tokens"]:
            break
        if times[-1] > last_told + _TELLING_SECONDS:
            tell({"tokens": untold})
            untold, last_told = [], times[-1]
    tell({"tokens": untold})
    speed = (len(times) - 2) / (times[-1] - times[1]) if len(times) > 2 else 0.0
    return {"prefill_seconds": times[1] - times[0], "decode_tokens_per_second": speed}


def _common_seed(session: Session, order: dict[str, Any]) -> int:
    """Rank 0's. Each server has its own command line, so this is also where those are compared."""
    b = GraphBuilder("agree")
    compared = [order[key] for key in ("prompt", "count", "sampling", "rules", "end_tokens", "type")]
    request = zlib.crc32(repr(compared).encode())
    commit = zlib.crc32(order["commit"].encode()) if order["commit"] else _NO_COMMIT
    own = b.create_const([[request, order["seed"], commit]])
    (everybody,) = session.run(b.build_and_reset([ops.HcomAllGather(own, session.world_size, WORLD_GROUP)]))
    if (everybody[:, 0] != request).any():
        raise ConfigError("the servers were given different prompts or options; run the same command on each")
    if len(set(everybody[:, 2].tolist()) - {_NO_COMMIT}) > 1:
        raise ConfigError("the servers got different commits of the model; give each the same --revision")
    return int(everybody[0, 1])


@contextlib.contextmanager
def _telling_progress(graph: Graph, tell: Tell) -> Iterator[None]:
    sources = [origin(node.attrs["value"]) for node in graph.nodes if node.op.name == "Const"]
    total = sum(weight.nbytes for weight in sources if isinstance(weight, FileWeight))
    start, done = FileWeight.bytes_read, threading.Event()

    def watch() -> None:
        while not done.wait(0.1):
            tell({"loaded": min(FileWeight.bytes_read - start, total - 1), "of": total})

    thread = threading.Thread(target=watch, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
    tell({"loaded": total, "of": total})
