"""The small layers of which attention and the feed-forward blocks are made."""

from collections.abc import Callable

from graphsdk import ops
from graphsdk.models.checkpoint import Checkpoint
from graphsdk.models.decoder import Decoder, Tensor
from graphsdk.models.llama.rotary import Rotation, rotary_tables


def norm_epsilon(checkpoint: Checkpoint) -> float:
    """Return the epsilon of the model's RMS norms."""
    default = 1e-5 if checkpoint.config["model_type"] == "mixtral" else 1e-6
    return float(checkpoint.setting("rms_norm_eps", float, default))


def width_of(x: Tensor) -> int:
    """Return the size of the last dimension."""
    assert x.shape
    return int(x.shape[-1])


class Layers:
    """Adds layers to a decoder. A layer's `name` is what the names of its tensors start with in the checkpoint."""

    def __init__(
        self, model: Decoder, rotation: Rotation, epsilon: float, activate: Callable[[Tensor], Tensor]
    ) -> None:
        self.model = model
        self.activate = activate
        self.attention_dropout = model.dropout_rate("attention_dropout", 0.0)
        self._epsilon = epsilon
        self._cos, self._sin = rotary_tables(model, rotation)

    def linear(self, x: Tensor, name: str, outputs: int, *, has_bias: bool = False) -> Tensor:
        bias = self.model.weight(f"{name}.bias", outputs) if has_bias else None
        return ops.BatchMatMulV2(x, self.model.weight(f"{name}.weight", outputs, width_of(x)), bias, adj_x2=True)

    def norm(self, x: Tensor, name: str, *, epsilon: float | None = None) -> Tensor:
        """Apply an RMS norm to the last dimension, by default with the model's epsilon."""
        gamma = self.model.weight(f"{name}.weight", width_of(x))
        return ops.RmsNorm(x, gamma, epsilon=self._epsilon if epsilon is None else epsilon).y

    def gated_mlp(self, x: Tensor, name: str, inner_width: int, *, has_bias: bool = False) -> Tensor:
        gate = self.linear(x, f"{name}.gate_proj", inner_width, has_bias=has_bias)
        up = self.linear(x, f"{name}.up_proj", inner_width, has_bias=has_bias)
        return self.linear(self.activate(gate) * up, f"{name}.down_proj", width_of(x), has_bias=has_bias)

    def rotate(self, x: Tensor) -> Tensor:
        """Apply the tokens' positions to [batch, heads, length, size]."""
        return ops.RotaryMul(x, self._cos, self._sin)
