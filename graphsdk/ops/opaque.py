"""A node that stands for an operator which graphsdk does not know."""

import re
from collections.abc import Sequence

from graphsdk.errors import RuleError, require
from graphsdk.ir import TensorType, dtypes
from graphsdk.ops.define import Auxiliary, Tensor, emit_all, operator

_TYPE = re.compile(r"(\w+)\[((?:\d{1,18}(?:, \d{1,18})*)?)\]")


def _opaque_type(output_types: Sequence[str] | None) -> list[TensorType]:
    require(output_types, "it needs the type of at least one output")
    return list(map(_parsed, output_types or ()))


def _parsed(text: str) -> TensorType:
    match = _TYPE.fullmatch(text)
    if match is None or match[1] not in dtypes.BY_NAME:
        raise RuleError(f"an output's type must be written as in 'float32[2, 3]'; got {text!r:.60}")
    return TensorType(dtypes.BY_NAME[match[1]], tuple(int(size) for size in match[2].split(",") if size))


@operator(_opaque_type, internal=True, opaque=True, no_gradient="graphsdk does not know what it computes")
def Opaque(x: Sequence[Auxiliary], *, op_type: str, output_types: Sequence[str] | None = None) -> list[Tensor]:
    """Stands for the operator `op_type` of a captured program. A graph with it cannot run."""
    return emit_all(Opaque, locals())
