"""What the launcher's helper imports once, so that the ranks that it forks need not."""

import os

import numpy as np
import torch

import graphsdk.runtime.engines.rank  # noqa: F401


def _reseed() -> None:
    """Ranks that were started one by one would not draw the same random numbers either."""
    np.random.seed()
    torch.default_generator.seed()


os.register_at_fork(after_in_child=_reseed)
