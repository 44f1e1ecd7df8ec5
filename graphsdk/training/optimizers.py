"""The optimisers, which add the nodes that turn gradients into the variables' next values."""

import abc
import dataclasses
import functools
import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from graphsdk import ops
from graphsdk.builder import TensorHolder, draft_of, node_of, type_of
from graphsdk.errors import ConfigError
from graphsdk.ir import ArrayWeight, MissingWeight, Weight, dtypes
from graphsdk.ops.rules.tensors import as_dtype
from graphsdk.training.master_weights import MASTER_SLOT, widened

Tensor = TensorHolder
SLOTS = ("m", "v", "momentum", MASTER_SLOT)  # The state for a variable is named "<variable>/<slot>".


def check_range(name: str, value: Any, low: float, high: float = np.inf, *, exclude_low: bool = False) -> None:
    """Raise a ConfigError unless the value is a number from `low` up to, but not including, `high`."""
    is_in_range = isinstance(value, numbers.Real) and low <= float(value) < high
    if not is_in_range or (exclude_low and value == low):
        bounds = f"above {low}" if exclude_low else f"at least {low}"
        if high < np.inf:
            bounds += f" and below {high}"
        raise ConfigError(f"{name} must be a number {bounds}; got {value!r:.60}")


class TrainedVariable(NamedTuple):
    variable: Tensor
    grad: Tensor  # in at least fp32
    is_decayed: bool
    is_frozen: bool  # No gradient reaches it. It and its state stay as they are, as torch leaves one with no grad.


class UpdateContext:
    """Makes an optimiser's state and settings. In a step that is skipped, `is_taken` is false and gradients are 0."""

    def __init__(self, variables: Sequence[Tensor], is_taken: Tensor | None, optimizer_name: str) -> None:
        self._draft = draft_of(variables[0])
        self._dtype = functools.reduce(dtypes.promote, (variable.data_type for variable in variables), dtypes.FP32)
        self._is_taken = is_taken
        self._optimizer_name = optimizer_name

    def constant(self, value: float) -> Tensor:
        """Add a number in the widest dtype of the variables."""
        return self._draft.constant(value, dtype=self._dtype)

    def unless_skipped(self, value: Tensor | float, otherwise: Tensor | float) -> Tensor:
        """Return `value` in a step that is taken, and `otherwise` in one that is skipped."""
        tensor = value if isinstance(value, Tensor) else self.constant(value)
        return tensor if self._is_taken is None else ops.SelectV2(self._is_taken, tensor, otherwise)

    def scalar_state(self, name: str, first_value: float) -> Tensor:
        """Add a variable that holds one number for the whole optimiser."""
        full_name = f"{self._optimizer_name}/{name}"
        return self._draft.variable(first_value, name=full_name, dtype=self._dtype, replicated=True)

    def slot(self, variable: Tensor, name: str) -> Tensor:
        """Add state for one variable, such as its momentum. It starts at zero, and is in at least fp32."""
        node = node_of(variable)
        dtype = dtypes.promote(variable.data_type, dtypes.FP32)
        zeros: Weight
        if node.has_missing_weight:  # The graph cannot run, and saving it must not write a model's size in zeros.
            zeros = MissingWeight(dtype, node.type.sizes)
        else:
            zeros = ArrayWeight(np.broadcast_to(np.zeros((), dtype.numpy), node.type.sizes))
        return self._state_for(variable, name, zeros)

    def master(self, variable: Tensor) -> Tensor:
        """Return what the optimiser updates: a new fp32 copy of a variable in half precision, or else the variable."""
        if variable.data_type not in dtypes.HALVES:
            return variable
        return self._state_for(variable, MASTER_SLOT, widened(node_of(variable).attrs["value"]))

    def _state_for(self, variable: Tensor, name: str, first_value: Weight) -> Tensor:
        """Add a variable that is named after this one, and is placed as it is."""
        node = node_of(variable)
        shared_name = node.attrs["shared_name"]
        return self._draft.variable(
            first_value,
            name=f"{shared_name}/{name}" if shared_name else None,
            replicated=node.attrs["replicated_in"] or node.attrs["replicated"],
            placement=node.placement,
        )


def _follow_master(variable: Tensor, new_master: Tensor) -> None:
    """Round the master's next value into a variable in half precision. Any other variable is its own master."""
    if variable.data_type in dtypes.HALVES:
        ops.Assign(variable, as_dtype(new_master, variable.data_type))


@dataclasses.dataclass(frozen=True)
class Optimizer(abc.ABC):
    """The settings of an optimiser. Its state lives in variables of the graph that `minimize` adds it to."""

    lr: float | Tensor

    def __post_init__(self) -> None:
        if not isinstance(self.lr, Tensor):
            check_range("lr, unless it is a tensor,", self.lr, 0)
        elif self.lr.data_type not in dtypes.FLOATS or self.lr.shape not in (None, (), (1,)):
            raise ConfigError(f"lr must be one float, but it is {type_of(self.lr)}")

    def _learning_rate(self, update: UpdateContext) -> Tensor:
        """Return lr as a scalar, which is 0 in a step that is skipped."""
        lr = self.lr
        if isinstance(lr, Tensor) and lr.shape != ():
            lr = ops.Reshape(lr, [])
        return update.unless_skipped(lr, 0)

    @abc.abstractmethod
    def _add_updates(self, update: UpdateContext, trained: Sequence[TrainedVariable]) -> None:
        """Add the nodes that assign the variables."""


def add_updates(optimizer: Optimizer, update: UpdateContext, trained: Sequence[TrainedVariable]) -> None:
    """Add the nodes with which an optimiser assigns the variables."""
    optimizer._add_updates(update, trained)


@dataclasses.dataclass(frozen=True)
class SGD(Optimizer):
    """Stochastic gradient descent, as torch.optim.SGD does it.

    Args:
        lr: The learning rate: a number, or a tensor with one float, such as an input.
        momentum: The share of the last step's velocity that is kept, from 0 to below 1.
        weight_decay: The multiple of each variable that is added to its gradient.

    Raises:
        ConfigError: A setting is outside its range.
    """

    _: dataclasses.KW_ONLY
    momentum: float = 0.0
    weight_decay: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("momentum", self.momentum, 0, 1)
        check_range("weight_decay", self.weight_decay, 0)

    def _add_updates(self, update: UpdateContext, trained: Sequence[TrainedVariable]) -> None:
        lr = self._learning_rate(update)
        for variable, grad, is_decayed, is_frozen in trained:
            master = update.master(variable)
            if self.weight_decay and is_decayed and not is_frozen:
                grad = grad + master * self.weight_decay
            if self.momentum:
                velocity = update.slot(variable, "momentum")
                momentum = 1.0 if is_frozen else self.momentum
                grad = ops.Assign(velocity, update.unless_skipped(velocity * momentum + grad, velocity))
            rate = 0.0 if is_frozen else lr
            new_master = ops.Assign(master, as_dtype(master - grad * rate, master.data_type))
            _follow_master(variable, new_master)


class _AdamSettings(NamedTuple):
    """The scalar inputs that ApplyAdam and ApplyAdamW share, under the names of their ports."""

    beta1_power: Tensor
    beta2_power: Tensor
    lr: Tensor
    beta1: Tensor
    beta2: Tensor
    epsilon: Tensor


@dataclasses.dataclass(frozen=True)
class Adam(Optimizer):
    """Adam as TensorFlow and GE do it, which adds epsilon before the bias is corrected.

    For torch's Adam, use AdamW with `weight_decay=0`.

    Args:
        lr: The learning rate: a number, or a tensor with one float, such as an input.
        betas: The decay rates of the running means of the gradient and of its square, each from 0 to below 1.
        epsilon: A small positive number that is added to the denominator.

    Raises:
        ConfigError: A setting is outside its range.
    """

    _: dataclasses.KW_ONLY
    betas: tuple[float, float] = (0.9, 0.999)
    epsilon: float = 1e-8

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.betas, list | tuple) or len(self.betas) != 2:
            raise ConfigError(f"betas must be two numbers, such as (0.9, 0.999); got {self.betas!r:.60}")
        for beta in self.betas:
            check_range("each of betas", beta, 0, 1)
        check_range("epsilon", self.epsilon, 0, exclude_low=True)

    def _settings(self, update: UpdateContext, first_powers: Sequence[float]) -> _AdamSettings:
        """Add the powers of the betas as state, and return the settings. In a skipped step they change nothing."""
        beta1, beta2 = (update.unless_skipped(beta, 1) for beta in self.betas)
        power1 = update.scalar_state("beta1_power", first_powers[0])
        power2 = update.scalar_state("beta2_power", first_powers[1])
        ops.Assign(power1, power1 * beta1)
        ops.Assign(power2, power2 * beta2)
        return _AdamSettings(
            epsilon=update.constant(self.epsilon),
            beta1_power=update.unless_skipped(power1, 0),
            beta2_power=update.unless_skipped(power2, 0),
            lr=self._learning_rate(update),
            beta1=beta1,
            beta2=beta2,
        )

    def _frozen_settings(self, update: UpdateContext) -> _AdamSettings:
        """Return settings with which a step changes neither a variable nor its moments."""
        return _AdamSettings(
            beta1_power=update.constant(0),
            beta2_power=update.constant(0),
            lr=update.constant(0),
            beta1=update.constant(1),
            beta2=update.constant(1),
            epsilon=update.constant(self.epsilon),
        )

    def _add_updates(self, update: UpdateContext, trained: Sequence[TrainedVariable]) -> None:
        shared_settings = self._settings(update, first_powers=self.betas)
        for variable, grad, _, is_frozen in trained:
            settings = self._frozen_settings(update) if is_frozen else shared_settings
            moments = update.slot(variable, "m"), update.slot(variable, "v")
            new_master = ops.ApplyAdam(update.master(variable), *moments, grad=grad, **settings._asdict())
            _follow_master(variable, new_master)


@dataclasses.dataclass(frozen=True)
class AdamW(Adam):
    """Adam with decoupled weight decay, as torch.optim.AdamW does it.

    Args:
        lr: The learning rate: a number, or a tensor with one float, such as an input.
        betas: The decay rates of the running means of the gradient and of its square, each from 0 to below 1.
        epsilon: A small positive number that is added to the denominator.
        weight_decay: In each step, a variable shrinks by this share times the learning rate.

    Raises:
        ConfigError: A setting is outside its range.
    """

    _: dataclasses.KW_ONLY
    weight_decay: float = 0.01

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("weight_decay", self.weight_decay, 0)

    def _add_updates(self, update: UpdateContext, trained: Sequence[TrainedVariable]) -> None:
        shared_settings = self._settings(update, first_powers=(1, 1))
        no_decay = update.constant(0)
        decay = update.constant(self.weight_decay)
        for variable, grad, is_decayed, is_frozen in trained:
            settings = self._frozen_settings(update) if is_frozen else shared_settings
            moments = update.slot(variable, "m"), update.slot(variable, "v")
            own_decay = decay if is_decayed else no_decay
            master = update.master(variable)
            results = ops.ApplyAdamW(master, *moments, weight_decay=own_decay, grad=grad, **settings._asdict())
            _follow_master(variable, results.ref_var)
