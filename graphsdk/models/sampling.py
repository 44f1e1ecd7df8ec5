"""Choosing the next token."""

import dataclasses
import math
import numbers
from collections.abc import Sequence

import numpy as np

from graphsdk.errors import ConfigError, RunError
from graphsdk.ir.dtypes import Array


@dataclasses.dataclass(frozen=True)
class TokenRules:
    """The rules that a model's files set for every choice of a token, greedy or sampled. The defaults set none."""

    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    banned_sequences: Sequence[list[int]] = ()
    banned_at_start: Sequence[int] = ()  # tokens that may not be the first new one
    min_length: int = 0  # how many tokens, including the prompt, must come before an end token
    min_new_tokens: int = 0  # how many new tokens must come before an end token

    def apply(self, logits: Array, tokens: list[int], prompt_length: int, end_tokens: Sequence[int]) -> Array:
        """Return the logits with penalties and bans applied. `tokens` are the prompt and all new tokens so far."""
        banned = self._banned_tokens(tokens, len(tokens) - prompt_length, end_tokens)
        if self.repetition_penalty == 1 and not banned:
            return logits
        logits = logits.copy()
        seen = logits[tokens]
        logits[tokens] = np.where(seen < 0, seen * self.repetition_penalty, seen / self.repetition_penalty)
        logits[[token for token in banned if 0 <= token < len(logits)]] = -np.inf
        if np.isneginf(logits).all():
            raise RunError("the model's generation settings forbid every token; check its generation_config.json")
        return logits

    def _banned_tokens(self, tokens: list[int], new_count: int, end_tokens: Sequence[int]) -> list[int]:
        sequences = list(self.banned_sequences)
        size = self.no_repeat_ngram_size
        if size:
            sequences += [tokens[start : start + size] for start in range(len(tokens) - size + 1)]
        # A token is banned if it would complete a banned sequence.
        banned = [last for *before, last in sequences if not before or tokens[-len(before) :] == before]
        if new_count == 0:
            banned += self.banned_at_start
        if len(tokens) < self.min_length or new_count < self.min_new_tokens:
            banned += end_tokens
        return banned


@dataclasses.dataclass(frozen=True)
class Sampling:
    """How the user wants tokens to be drawn. With a temperature of 0, the likeliest one is always taken."""

    temperature: float = 0.0
    top_k: int | None = None
    top_p: float | None = None

    @classmethod
    def from_options(cls, temperature: float | None, top_k: int | None, top_p: float | None) -> "Sampling":
        """Check a user's options. Without a temperature, sampling is greedy unless top-k or top-p is given."""
        if temperature is None:
            temperature = 0.0 if top_k is None and top_p is None else 1.0
        if not isinstance(temperature, numbers.Real) or not 0 <= float(temperature) < math.inf:
            raise ConfigError(f"the temperature must be a finite number, 0 or more; got {temperature!r:.60}")
        if top_p is not None and not (isinstance(top_p, numbers.Real) and 0 < float(top_p) <= 1):
            raise ConfigError(f"top-p must be above 0 and at most 1; got {top_p!r:.60}")
        return cls(
            temperature=float(temperature),
            top_k=None if top_k is None else check_count("top_k", top_k),
            top_p=None if top_p is None else float(top_p),
        )

    def choose(self, logits: Array, rng: np.random.Generator) -> int:
        """Return the next token. Sampling draws exactly one random number."""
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
            # argpartition's order can change with the rounding of any other logit, and the drawn token with it.
            tokens = tokens[np.argsort(-weights[tokens], kind="stable")]
        if self.top_p is not None:
            tokens = tokens[np.argsort(-weights[tokens])]
            totals = weights[tokens].cumsum()
            tokens = tokens[: np.searchsorted(totals, self.top_p * totals[-1]) + 1]
        totals = weights[tokens].cumsum()
        return int(tokens[np.searchsorted(totals, rng.random() * totals[-1], side="right")])


def check_count(name: str, value: object) -> int:
    """Return the option `name` as an int, which must be above 0."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < 1:
        raise ConfigError(f"{name} must be a whole number above 0; got {value!r:.60}")
    return int(value)
