"""Sentence embeddings."""

import warnings
from collections.abc import Iterator, Sequence

import numpy as np

from graphsdk.errors import ConfigError, ModelError, RunError
from graphsdk.ir.dtypes import Array
from graphsdk.ir.graph import Graph
from graphsdk.models.catalog import build_from, context_length, is_encoder, open_checkpoint
from graphsdk.models.text import SentenceTokenizer, check_unicode
from graphsdk.runtime.executor import Executor
from graphsdk.runtime.session import Session
from graphsdk.support.files import PathLike
from graphsdk.transforms.shard import shard

_BATCH_TOKENS = 2048  # with padding
_LENGTH_STEP = 8  # Each new shape is compiled, so lengths are rounded up to this.


def embed(
    model: PathLike, texts: Sequence[str], runner: Session | Executor | None = None, *, revision: str | None = None
) -> Array:
    """An embedding for each text, from a BERT model: [texts, outputs].

    A sentence-transformers model is run as its files say; any other gives the mean of its hidden states, scaled to
    length 1. It is split over the ranks of `runner`, by default a new Session. A text that is longer than the model
    takes is cut, with a warning. `revision` pins a model on Hugging Face to a branch, a tag or a commit.
    """
    if not isinstance(runner, Session | Executor | None):
        raise ConfigError(f"runner must be a Session or an Executor; got {runner!r:.60}")
    job = Embedding(model, texts, revision)
    for _ in job.run(runner):
        pass
    return job.results


class Embedding:
    """Making it finds what is wrong with the model or the texts, before any rank is needed."""

    def __init__(self, model: PathLike, texts: Sequence[str], revision: str | None = None) -> None:
        if not isinstance(texts, list | tuple) or not all(isinstance(text, str) for text in texts):
            raise ConfigError(f"texts must be a list of strings; got {texts!r:.60}")
        for number, text in enumerate(texts, 1):
            check_unicode(text, f"text {number}")
        checkpoint = open_checkpoint(model, revision=revision)
        context_length(checkpoint)  # Refuses an unknown architecture.
        if not is_encoder(checkpoint):
            raise ModelError(f"{model} is a {checkpoint.config['model_type']} model; embeddings need a bert model")
        whole, tokenizer = build_from(checkpoint), SentenceTokenizer(checkpoint)
        self._graph = Graph(whole.name, whole.nodes, whole.outputs[:1], whole.output_names[:1], whole.groups)
        self._limit = tokenizer.max_length
        encoded = [tokenizer.encode(text) for text in texts]
        self._tokens = [tokens for tokens, _ in encoded]
        if cut := [number for number, (_, was_cut) in enumerate(encoded, 1) if was_cut]:
            others = f" and {len(cut) - 1} more" if len(cut) > 1 else ""
            warnings.warn(
                f"text {cut[0]}{others}: cut to {self._limit} tokens, the most that {model} takes", stacklevel=3
            )
        shape = self._graph.outputs[0].type.shape
        assert shape
        self.results = np.empty((len(texts), int(shape[1])), np.float32)

    def run(self, runner: Session | Executor | None) -> Iterator[int]:
        """Fill `results`, and give the number of texts in each batch as it is done."""
        if runner is None:
            with Session() as session:
                yield from self.run(session)
            return
        program = shard(self._graph, runner.world_size)
        for batch, length in self._batches():
            tokens, mask = np.zeros((2, len(batch), length), np.int64)
            for row, own in enumerate(self._tokens[at] for at in batch):
                tokens[row, : len(own)], mask[row, : len(own)] = own, 1
            results = runner.run(program, {"tokens": tokens, "mask": mask})
            self.results[batch] = results[runner.ranks[0]][0] if isinstance(runner, Executor) else results[0]
            if not np.isfinite(self.results[batch]).all():
                raise RunError("the embeddings hold inf or NaN; the model's weights may be damaged")
            yield len(batch)

    def _batches(self) -> Iterator[tuple[list[int], int]]:
        """Texts of like length go together, the longest first."""
        order, start = sorted(range(len(self._tokens)), key=lambda at: -len(self._tokens[at])), 0
        while start < len(order):
            longest = max(1, len(self._tokens[order[start]]))
            length = min(longest + -longest % _LENGTH_STEP, self._limit)
            yield (batch := order[start : start + max(1, _BATCH_TOKENS // length)]), length
            start += len(batch)
