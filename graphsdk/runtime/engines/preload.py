"""The modules that the supervisor imports once, before it forks the ranks, so that each rank need not."""

import os

import numpy as np
import torch

import graphsdk.runtime.engines.torch_execution
import graphsdk.runtime.transport.gloo_internals  # noqa: F401


def _reseed() -> None:
    """Give a forked rank its own random numbers, as it would have if it had been started separately."""
    np.random.seed()
    torch.default_generator.seed()


os.register_at_fork(after_in_child=_reseed)
