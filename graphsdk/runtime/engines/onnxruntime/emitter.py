"""The emitter that the engine's own rules get."""

from collections.abc import Callable, Mapping

from graphsdk.formats.onnx.emitter import Emitter, Outputs
from graphsdk.ir import Node, OpDef, Value

CONTRIB_DOMAIN = "com.microsoft"  # It holds onnxruntime's own operators, which are not standard ONNX.

EngineRule = Callable[["EngineEmitter", Node], Outputs]


class EngineEmitter(Emitter):
    """Collects the nodes of one onnxruntime session.

    Attributes:
        joined_heads: For a tensor that was split into heads, the tensor from before the split.
    """

    def __init__(self, rules: Mapping[OpDef, EngineRule], is_used: Callable[[Value], bool]) -> None:
        super().__init__(rules, is_used)
        self.joined_heads: dict[str, str] = {}
