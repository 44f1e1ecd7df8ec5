"""How much arithmetic a product takes. Every size is a number by the time that these rules are asked."""

import math
from typing import NamedTuple

from graphsdk.ir import TensorType


class Work(NamedTuple):
    """The multiply-adds of one node."""

    multiply_adds: int
    # Only for attention: the share of the pairs of tokens that its mask shows. A kernel can skip the others.
    visible_share: float | None = None


def count_elements(type: TensorType) -> int:
    return math.prod(type.sizes)
