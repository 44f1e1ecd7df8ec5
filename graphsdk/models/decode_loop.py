"""The part of `generate` that runs inside each rank: loading its weights, and the decode loop.

All ranks hold the same logits and the same seed, so they choose the same tokens without communicating. The loop
runs here because a round trip to the launcher for each token would take a core away from the ranks.
"""

import contextlib
import dataclasses
import threading
import time
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import numpy as np

from graphsdk import ops
from graphsdk.builder import GraphBuilder
from graphsdk.errors import ConfigError
from graphsdk.formats import wire
from graphsdk.ir import FileWeight
from graphsdk.ir.dtypes import Array
from graphsdk.ir.graph import Graph
from graphsdk.ir.node import WORLD_GROUP
from graphsdk.ir.weights.derived import origin
from graphsdk.ir.weights.stacked import Stacked
from graphsdk.models.sampling import Sampling, TokenRules
from graphsdk.runtime.session import Session
from graphsdk.runtime.worker import Emit
from graphsdk.support.garbage import collector_paused
from graphsdk.transforms.shard.schemes.settings import Scheme

FinishReason = Literal["end_token", "max_new_tokens", "context_limit"]

_NO_COMMIT = -1  # The model is not from the hub.
_REPORT_SECONDS = 0.1  # Each report wakes the launcher, which takes a core from a rank that the others wait for.


@dataclasses.dataclass(frozen=True)
class DecodeTask:
    """What to generate. The launcher has checked all of it, and every server must have the same."""

    prompts: list[list[int]]
    max_new_tokens: int
    context_limit: int  # the most tokens that the model takes, with the prompt
    end_tokens: list[int]
    sampling: Sampling
    rules: TokenRules
    weight_type: str  # such as "f32" or "q4_0"
    one_at_a_time: bool = False  # whether the prompts run one after another, and not as a batch
    scheme: Scheme = dataclasses.field(default_factory=Scheme)

    @property
    def capacity(self) -> int:
        """The number of tokens that the KV cache must hold for each prompt."""
        return min(max(map(len, self.prompts)) + self.max_new_tokens, self.context_limit)

    @property
    def row_count(self) -> int:
        """The size of the graph's batch. Each rank that holds experts needs a row, if only of padding."""
        return max(1 if self.one_at_a_time else len(self.prompts), self.scheme.ep)

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "DecodeTask":
        """Undo `dataclasses.asdict`."""
        nested = {"sampling": Sampling, "rules": TokenRules, "scheme": Scheme}
        return cls(**fields | {name: kind(**fields[name]) for name, kind in nested.items() if name in fields})


def generate_on_rank(
    session: Session,
    emit: Emit,
    *,
    task_fields: dict[str, Any],
    encoded_graph: dict[str, Any],
    commit: str | None,
    seed: int | None,
    reporting_rank: int,
    stream: bool,
) -> None:
    """Load this rank's part of the model, and continue all prompts. Only `reporting_rank` emits anything.

    It first emits `{"loaded_bytes", "total_bytes"}` while the weights load, and then `{"updates"}`, a list of what
    `_Sequence.take_update` returns. Without `stream`, the updates come only at the end.
    """
    task = DecodeTask.from_dict(task_fields)
    report: Emit = emit if session.rank == reporting_rank else lambda _: None
    generators = _random_generators(session, task, commit, seed)
    sequences = [_Sequence(task, index, generator) for index, generator in enumerate(generators)]
    batches = [[sequence] for sequence in sequences] if task.one_at_a_time else [sequences]

    with collector_paused():
        graph = wire.decode(encoded_graph)
        encoded_graph.clear()  # The caller would keep it for as long as this runs.
        with _reporting_load_progress(graph, report):
            prefill_feed = _next_feed(batches[0], task.row_count)
            session.prepare(graph, prefill_feed)
            session.prepare(graph, prefill_feed | {"tokens": prefill_feed["tokens"][:, :1]})
    for batch in batches:  # A later batch overwrites the KV cache from its start.
        _decode(session, graph, batch, task.row_count, report, stream)


class _Sequence:
    """One prompt and the tokens that have been chosen for it so far."""

    def __init__(self, task: DecodeTask, index: int, generator: np.random.Generator) -> None:
        self.index = index  # among the prompts
        self.tokens = list(task.prompts[index])
        self.cached_count = 0  # how many of the tokens are in the KV cache
        self.finish_reason: FinishReason | None = None
        self._task = task
        self._generator = generator
        self._prompt_length = len(self.tokens)
        self._reported_count = len(self.tokens)
        self._token_times: list[float] = []  # for each new token, in seconds since the prefill began

    @property
    def has_update(self) -> bool:
        return self._reported_count < len(self.tokens)

    def extend(self, logits: Array, start_time: float) -> None:
        """Choose the next token from the logits that follow all tokens so far, and see whether it is the last."""
        task = self._task
        allowed = task.rules.apply(logits, self.tokens, self._prompt_length, task.end_tokens)
        token = task.sampling.choose(allowed, self._generator)
        self.cached_count = len(self.tokens)
        self.tokens.append(token)
        self._token_times.append(time.perf_counter() - start_time)
        if token in task.end_tokens:
            self.finish_reason = "end_token"
        elif len(self.tokens) == self._prompt_length + task.max_new_tokens:
            self.finish_reason = "max_new_tokens"
        elif len(self.tokens) == task.context_limit:
            self.finish_reason = "context_limit"

    def take_update(self) -> dict[str, Any]:
        """Return the tokens that are not yet reported. The last update also has a summary."""
        update = {"index": self.index, "token_ids": self.tokens[self._reported_count :], "summary": None}
        self._reported_count = len(self.tokens)
        if self.finish_reason is not None:
            first_time, last_time = self._token_times[0], self._token_times[-1]
            decode_steps = len(self._token_times) - 1
            update["summary"] = {
                "finish_reason": self.finish_reason,
                "prefill_seconds": first_time,
                "decode_tokens_per_second": decode_steps / (last_time - first_time) if decode_steps else 0.0,
            }
        return update


def _decode(
    session: Session, graph: Graph, sequences: Sequence[_Sequence], row_count: int, report: Emit, stream: bool
) -> None:
    """Run the graph once for each step, on all sequences together, until each has finished."""
    start_time = time.perf_counter()
    next_report_time = start_time
    unfinished = list(sequences)
    while unfinished:
        is_prefill = sequences[0].cached_count == 0
        (logits,) = session.run(graph, _next_feed(sequences, row_count))
        if is_prefill:  # Its temporaries grow with the prompt, and no later step needs that much.
            session._return_free_memory()
        for row, sequence in enumerate(sequences):
            if sequence.finish_reason is None:
                sequence.extend(logits[row, -1], start_time)
        unfinished = [sequence for sequence in unfinished if sequence.finish_reason is None]
        if not unfinished or (stream and time.perf_counter() >= next_report_time):
            report({"updates": [sequence.take_update() for sequence in sequences if sequence.has_update]})
            next_report_time = time.perf_counter() + _REPORT_SECONDS


def _next_feed(sequences: Sequence[_Sequence], row_count: int) -> dict[str, Array]:
    """Return the feed that gives the model each sequence's tokens that are not yet in the KV cache."""
    if row_count == 1:
        position = sequences[0].cached_count
        return {"tokens": np.array([sequences[0].tokens[position:]]), "position": np.array(position)}
    # Short rows are padded at the end. Causal attention hides the padding from the real tokens, and later tokens
    # overwrite it in the cache. A finished row is all padding, at position 0, where attention costs least.
    unfinished = [sequence for sequence in sequences if sequence.finish_reason is None]
    length = max(len(sequence.tokens) - sequence.cached_count for sequence in unfinished)
    tokens = np.zeros((row_count, length), np.int64)
    positions = np.zeros(row_count, np.int64)
    last_indices = np.zeros(row_count, np.int64)
    for sequence in unfinished:
        new_tokens = sequence.tokens[sequence.cached_count :]
        tokens[sequence.index, : len(new_tokens)] = new_tokens
        positions[sequence.index] = sequence.cached_count
        last_indices[sequence.index] = len(new_tokens) - 1
    return {"tokens": tokens, "position": positions, "last_index": last_indices}


def _random_generators(
    session: Session, task: DecodeTask, commit: str | None, seed: int | None
) -> list[np.random.Generator]:
    """Return a generator for each prompt. All ranks get the same, because rank 0's seed counts."""
    own_seed = int(np.random.default_rng().integers(2**63)) if seed is None else seed
    shared_seed, is_from_user = _agree_across_servers(session, task, commit, [own_seed, int(seed is not None)])
    if is_from_user:  # Each prompt draws the numbers that it would draw alone.
        return [np.random.default_rng(shared_seed) for _ in task.prompts]
    return [np.random.default_rng([shared_seed, index]) for index in range(len(task.prompts))]


def _agree_across_servers(session: Session, task: DecodeTask, commit: str | None, numbers: list[int]) -> list[int]:
    """Check that all servers, which each make their own call, have the same task and model. Return rank 0's numbers."""
    task_checksum = zlib.crc32(repr(task).encode())
    commit_checksum = zlib.crc32(commit.encode()) if commit else _NO_COMMIT
    builder = GraphBuilder("agree")
    own_row = builder.create_const([[task_checksum, commit_checksum, *numbers]])
    (rows,) = session.run(builder.build_and_reset([ops.HcomAllGather(own_row, session.world_size, WORLD_GROUP)]))
    if (rows[:, 0] != task_checksum).any():
        raise ConfigError("the servers were given different prompts or options; run the same command on each")
    if len(set(rows[:, 1].tolist()) - {_NO_COMMIT}) > 1:
        raise ConfigError("the servers got different commits of the model; give each the same --revision")
    return [int(number) for number in rows[0, 2:]]


@contextlib.contextmanager
def _reporting_load_progress(graph: Graph, report: Emit) -> Iterator[None]:
    """While the block runs, report from a thread how many bytes of the graph's weights have been read."""
    sources = [origin(node.attrs["value"]) for node in graph.nodes if node.is_constant]
    weights = [
        origin(own) for source in sources for own in (source.entries if isinstance(source, Stacked) else [source])
    ]
    total_bytes = sum(weight.nbytes for weight in weights if isinstance(weight, FileWeight))
    read_before = FileWeight.bytes_read
    is_done = threading.Event()

    def report_until_done() -> None:
        while not is_done.wait(_REPORT_SECONDS):
            # Only the last report may reach the total, because that tells the reader that loading is over.
            loaded_bytes = min(FileWeight.bytes_read - read_before, total_bytes - 1)
            report({"loaded_bytes": loaded_bytes, "total_bytes": total_bytes})

    thread = threading.Thread(target=report_until_done, daemon=True)
    thread.start()
    try:
        yield
    finally:
        is_done.set()
        thread.join()
    report({"loaded_bytes": total_bytes, "total_bytes": total_bytes})
