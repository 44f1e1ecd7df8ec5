"""From gradients to the variables' next values."""

import abc
import dataclasses
import functools
import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from graphsdk import ops
from graphsdk.builder import TensorHolder, draft_of, node_of, value_of
from graphsdk.errors import ConfigError
from graphsdk.ir import ArrayWeight, dtypes
from graphsdk.ops.rules.tensors import as_dtype

Tensor = TensorHolder
SLOTS = ("m", "v", "momentum")  # The state for a variable is named "<variable>/<slot>".


def check_range(name: str, value: Any, low: float, high: float = np.inf, *, above: bool = False) -> None:
    if not isinstance(value, numbers.Real) or not low <= float(value) < high or (above and value == low):
        bounds = f"{'above' if above else 'at least'} {low}" + f" and below {high}" * (high < np.inf)
        raise ConfigError(f"{name} must be a number {bounds}; got {value!r:.60}")


class Trained(NamedTuple):
    variable: Tensor
    grad: Tensor
    is_decayed: bool
    is_frozen: bool  # No gradient reaches it. It and its state stay as they are, as torch leaves one with no grad.


class Update:
    """What an optimiser works with. In a step that is skipped, the gradients are zero and `is_taken` is false."""

    def __init__(self, variables: Sequence[Tensor], is_taken: Tensor | None, name: str) -> None:
        self.draft = draft_of(variables[0])
        self.dtype = functools.reduce(dtypes.promote, (x.data_type for x in variables), dtypes.FP32)
        self._is_taken, self._name = is_taken, name

    def unless_skipped(self, value: Any, otherwise: Any) -> Tensor:
        if not isinstance(value, Tensor):
            value = self.draft.constant(value, dtype=self.dtype)
        return value if self._is_taken is None else ops.SelectV2(self._is_taken, value, otherwise)

    def scalar(self, name: str, first: float) -> Tensor:
        return self.draft.variable(first, name=f"{self._name}/{name}", dtype=self.dtype, replicated=True)

    def slot(self, variable: Tensor, name: str) -> Tensor:
        attrs = node_of(variable).attrs
        zeros = np.broadcast_to(np.zeros((), variable.data_type.numpy), value_of(variable).type.sizes)
        return self.draft.variable(
            ArrayWeight(zeros),
            name=f"{attrs['shared_name']}/{name}" if attrs["shared_name"] else None,
            replicated=attrs["replicated_in"] or attrs["replicated"],
        )


@dataclasses.dataclass(frozen=True)
class Optimizer(abc.ABC):
    lr: float | Tensor

    def __post_init__(self) -> None:
        if not isinstance(self.lr, Tensor):
            check_range("lr, unless it is a tensor,", self.lr, 0)
        elif self.lr.data_type not in dtypes.FLOATS or self.lr.shape not in (None, (), (1,)):
            raise ConfigError(f"lr must be one float, but it is {value_of(self.lr).type}")

    def rate(self, update: Update) -> Tensor:
        lr = self.lr
        return update.unless_skipped(ops.Reshape(lr, []) if isinstance(lr, Tensor) and lr.shape != () else lr, 0)

    @abc.abstractmethod
    def apply(self, update: Update, trained: Sequence[Trained]) -> None:
        """Add the nodes that assign the variables."""


@dataclasses.dataclass(frozen=True)
class SGD(Optimizer):
    """As torch.optim.SGD."""

    _: dataclasses.KW_ONLY
    momentum: float = 0.0
    weight_decay: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("momentum", self.momentum, 0, 1)
        check_range("weight_decay", self.weight_decay, 0)

    def apply(self, update: Update, trained: Sequence[Trained]) -> None:
        lr = self.rate(update)
        for variable, grad, is_decayed, is_frozen in trained:
            if self.weight_decay and is_decayed and not is_frozen:
                grad = grad + variable * self.weight_decay
            if self.momentum:
                velocity = update.slot(variable, "momentum")
                momentum = 1.0 if is_frozen else self.momentum
                grad = ops.Assign(velocity, update.unless_skipped(velocity * momentum + grad, velocity))
            ops.Assign(variable, as_dtype(variable - grad * (0.0 if is_frozen else lr), variable.data_type))


@dataclasses.dataclass(frozen=True)
class Adam(Optimizer):
    """With ApplyAdam, whose epsilon is added before the bias is corrected. For torch's, use AdamW with no decay."""

    _: dataclasses.KW_ONLY
    betas: tuple[float, float] = (0.9, 0.999)
    epsilon: float = 1e-8

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.betas, list | tuple) or len(self.betas) != 2:
            raise ConfigError(f"betas must be two numbers, such as (0.9, 0.999); got {self.betas!r:.60}")
        for beta in self.betas:
            check_range("each of betas", beta, 0, 1)
        check_range("epsilon", self.epsilon, 0, above=True)

    def settings(self, update: Update, first_powers: Sequence[float]) -> list[Tensor]:
        """The two powers, lr, the two betas and epsilon. In a step that is skipped, they are `standing_still`."""
        betas = [update.unless_skipped(beta, 1) for beta in self.betas]
        powers = [update.scalar(f"beta{at}_power", first) for at, first in enumerate(first_powers, 1)]
        for power, beta in zip(powers, betas, strict=True):
            ops.Assign(power, power * beta)
        epsilon = update.draft.constant(self.epsilon, dtype=update.dtype)
        return [*(update.unless_skipped(power, 0) for power in powers), self.rate(update), *betas, epsilon]

    def standing_still(self, update: Update) -> list[Tensor]:
        """Settings with which a step changes nothing: no lr, and betas of 1."""
        return [update.draft.constant(value, dtype=update.dtype) for value in (0, 0, 0, 1, 1, self.epsilon)]

    def apply(self, update: Update, trained: Sequence[Trained]) -> None:
        settings = self.settings(update, self.betas)
        for variable, grad, _, is_frozen in trained:
            power1, power2, lr, beta1, beta2, epsilon = self.standing_still(update) if is_frozen else settings
            m, v = update.slot(variable, "m"), update.slot(variable, "v")
            ops.ApplyAdam(variable, m, v, power1, power2, lr, beta1, beta2, epsilon, grad)


@dataclasses.dataclass(frozen=True)
class AdamW(Adam):
    """As torch.optim.AdamW."""

    _: dataclasses.KW_ONLY
    weight_decay: float = 0.01

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("weight_decay", self.weight_decay, 0)

    def apply(self, update: Update, trained: Sequence[Trained]) -> None:
        settings = self.settings(update, (1, 1))
        none, decay = (update.draft.constant(share, dtype=update.dtype) for share in (0, self.weight_decay))
        for variable, grad, is_decayed, is_frozen in trained:
            power1, power2, lr, beta1, beta2, epsilon = self.standing_still(update) if is_frozen else settings
            m, v = update.slot(variable, "m"), update.slot(variable, "v")
            ops.ApplyAdamW(
                variable, m, v, power1, power2, lr, decay if is_decayed else none, beta1, beta2, epsilon, grad
            )
