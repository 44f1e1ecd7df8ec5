"""`embed`: computing sentence embeddings with a BERT model."""

import math
import warnings
from collections.abc import Iterator, Sequence

import numpy as np

from graphsdk.errors import ConfigError, ModelError, RunError
from graphsdk.ir.dtypes import Array
from graphsdk.ir.graph import Graph
from graphsdk.models.catalog import build_from, context_length, is_encoder, open_checkpoint
from graphsdk.models.text import SentenceTokenizer, check_unicode
from graphsdk.runtime.engines.native import library
from graphsdk.runtime.executor import Executor
from graphsdk.runtime.session import Session
from graphsdk.support.files import PathLike
from graphsdk.transforms.shard import shard

_BATCH_TOKENS = 2048  # the most tokens in one batch, including padding
_LENGTH_STEP = 8  # Each new shape is compiled, so lengths are rounded up to a multiple of this.


def embed(
    model: PathLike, texts: Sequence[str], runner: Session | Executor | None = None, *, revision: str | None = None
) -> Array:
    """Compute an embedding for each text with a BERT model.

    A sentence-transformers model is run as its files say. Any other model gives the mean of its last hidden states,
    scaled to length 1.

    Args:
        model: A Hugging Face name, a folder or a GGUF file.
        texts: A list of strings. One that is longer than the model takes is cut, with a warning.
        runner: A Session or an Executor, over whose ranks the model is split. The default is a new Session, on the
            native engine if that is built.
        revision: A branch, tag or commit of a model on Hugging Face.

    Returns:
        A float32 array with one row for each text.

    Raises:
        ConfigError: An argument is wrong.
        ModelError: The model cannot be found, is not supported, or is not a BERT model.
    """
    if not isinstance(runner, Session | Executor | None):
        raise ConfigError(f"runner must be a Session or an Executor; got {runner!r:.60}")
    task = EmbeddingTask(model, texts, revision)
    for _ in task.run(runner):
        pass
    return task.results


class EmbeddingTask:
    """A model and the texts to embed with it. Making one checks both, before any rank is needed."""

    def __init__(self, model: PathLike, texts: Sequence[str], revision: str | None = None) -> None:
        if not isinstance(texts, list | tuple) or not all(isinstance(text, str) for text in texts):
            raise ConfigError(f"texts must be a list of strings; got {texts!r:.60}")
        for number, text in enumerate(texts, 1):
            check_unicode(text, f"text {number}")
        checkpoint = open_checkpoint(model, revision=revision)
        context_length(checkpoint)  # This refuses an unknown architecture.
        if not is_encoder(checkpoint):
            raise ModelError(f"{model} is a {checkpoint.config['model_type']} model; embeddings need a bert model")
        whole = build_from(checkpoint)
        # Only the first output, the embeddings, is needed.
        self._graph = Graph(whole.name, whole.nodes, whole.outputs[:1], whole.output_names[:1], whole.groups)
        tokenizer = SentenceTokenizer(checkpoint)
        self._max_length = tokenizer.max_length
        encoded = [tokenizer.encode(text) for text in texts]
        self._tokens = [tokens for tokens, _ in encoded]
        cut_numbers = [number for number, (_, was_cut) in enumerate(encoded, 1) if was_cut]
        if cut_numbers:
            others = f" and {len(cut_numbers) - 1} more" if len(cut_numbers) > 1 else ""
            message = f"text {cut_numbers[0]}{others}: cut to {self._max_length} tokens, the most that {model} takes"
            warnings.warn(message, stacklevel=3)
        shape = self._graph.outputs[0].type.shape
        assert shape
        self.results = np.empty((len(texts), int(shape[1])), np.float32)

    def run(self, runner: Session | Executor | None) -> Iterator[int]:
        """Fill `results` batch by batch, and yield the number of texts in each batch when it is done."""
        if runner is None:
            with Session(engine="native" if library.is_available() else "torch") as session:
                yield from self.run(session)
            return
        program = shard(self._graph, runner.world_size)
        for text_indices, length in self._batches():
            feed = self._feed(text_indices, length)
            if isinstance(runner, Executor):
                (embeddings,) = runner.run(program, feed)[runner.ranks[0]]
            else:
                (embeddings,) = runner.run(program, feed)
            if not np.isfinite(embeddings).all():
                raise RunError("the embeddings hold inf or NaN; the model's weights may be damaged")
            self.results[text_indices] = embeddings
            yield len(text_indices)

    def _batches(self) -> Iterator[tuple[list[int], int]]:
        """Yield each batch's text indices and padded length. Texts of similar length go together, the longest first."""
        by_length = sorted(range(len(self._tokens)), key=lambda index: -len(self._tokens[index]))
        start = 0
        while start < len(by_length):
            longest = max(1, len(self._tokens[by_length[start]]))
            length = min(math.ceil(longest / _LENGTH_STEP) * _LENGTH_STEP, self._max_length)
            batch_size = max(1, _BATCH_TOKENS // length)
            yield by_length[start : start + batch_size], length
            start += batch_size

    def _feed(self, text_indices: Sequence[int], length: int) -> dict[str, Array]:
        tokens = np.zeros((len(text_indices), length), np.int64)
        mask = np.zeros_like(tokens)
        for row, index in enumerate(text_indices):
            text_tokens = self._tokens[index]
            tokens[row, : len(text_tokens)] = text_tokens
            mask[row, : len(text_tokens)] = 1
        return {"tokens": tokens, "mask": mask}
