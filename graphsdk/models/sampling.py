"""Choosing the next token."""

import dataclasses

import numpy as np

from graphsdk.dtypes import Array
from graphsdk.errors import ConfigError, RunError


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
