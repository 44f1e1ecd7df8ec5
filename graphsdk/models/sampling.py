"""Choosing the next token."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from graphsdk.errors import ConfigError, RunError
from graphsdk.ir.dtypes import Array


@dataclasses.dataclass(frozen=True)
class TokenRules:
    """What a model's files demand of every choice, greedy or sampled. The defaults demand nothing."""

    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    banned_sequences: Sequence[list[int]] = ()
    banned_at_start: Sequence[int] = ()  # as the first new token
    min_length: int = 0  # before an end token, with the prompt
    min_new_tokens: int = 0  # before an end token

    def apply(self, logits: Array, tokens: list[int], prompt_length: int, end_tokens: Sequence[int]) -> Array:
        """The logits for the token after `tokens`, which are the prompt and all new tokens so far."""
        banned = self._banned(tokens, len(tokens) - prompt_length, end_tokens)
        if self.repetition_penalty == 1 and not banned:
            return logits
        logits = logits.copy()
        seen = logits[tokens]
        logits[tokens] = np.where(seen < 0, seen * self.repetition_penalty, seen / self.repetition_penalty)
        logits[[token for token in banned if 0 <= token < len(logits)]] = -np.inf
        if np.isneginf(logits).all():
            raise RunError("the model's generation settings forbid every token; check its generation_config.json")
        return logits

    def _banned(self, tokens: list[int], new_count: int, end_tokens: Sequence[int]) -> list[int]:
        sequences = list(self.banned_sequences)
        if size := self.no_repeat_ngram_size:
            sequences += [tokens[start : start + size] for start in range(len(tokens) - size + 1)]
        banned = [last for *before, last in sequences if not before or tokens[-len(before) :] == before]
        if new_count == 0:
            banned += self.banned_at_start
        if len(tokens) < self.min_length or new_count < self.min_new_tokens:
            banned += end_tokens
        return banned


@dataclasses.dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0  # 0 is greedy
    top_k: int | None = None
    top_p: float | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < np.inf:
            raise ConfigError(f"the temperature must be 0 or more; got {self.temperature}")
        if self.top_p is not None and not 0 < self.top_p <= 1:
            raise ConfigError(f"top-p must be above 0 and at most 1; got {self.top_p}")

    def choose(self, logits: Array, rng: np.random.Generator) -> int:
        best = int(logits.argmax())
        if not np.isfinite(logits[best]):
            raise RunError("the model's logits hold inf or NaN; its weights may be damaged")
        if not self.temperature:
            return best
        with np.errstate(over="ignore"):
            weights = np.exp((logits.astype(np.float64) - logits[best]) / self.temperature)
        tokens = np.arange(len(weights))
        if self.top_k is not None and self.top_k < len(tokens):
            tokens = np.argpartition(-weights, self.top_k)[: self.top_k]
        if self.top_p is not None:
            tokens = tokens[np.argsort(-weights[tokens])]
            totals = weights[tokens].cumsum()
            tokens = tokens[: np.searchsorted(totals, self.top_p * totals[-1]) + 1]
        totals = weights[tokens].cumsum()
        return int(tokens[np.searchsorted(totals, rng.random() * totals[-1], side="right")])
