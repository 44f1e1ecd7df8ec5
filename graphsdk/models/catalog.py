"""Which builder serves which architecture."""

from graphsdk.errors import ConfigError
from graphsdk.files import PathLike
from graphsdk.graph import Graph
from graphsdk.models import gpt2, llama
from graphsdk.models.checkpoint import Checkpoint

_BUILDERS = {"llama": llama.build, "qwen2": llama.build, "gpt2": gpt2.build}
_DEFAULT_CAPACITY = 1024


def context_length(checkpoint: Checkpoint) -> int:
    """The most tokens that the model takes. This is also where a model that cannot be built is refused."""
    family = checkpoint.config.get("model_type")
    if not isinstance(family, str) or family not in _BUILDERS:
        raise checkpoint.unsupported("model_type", family, ", ".join(_BUILDERS))
    classes = checkpoint.setting("architectures", list, [])
    if any(not str(name).endswith(("ForCausalLM", "LMHeadModel", "GPT2Model")) for name in classes):
        raise checkpoint.unsupported("architectures", classes, "only causal language models")
    checkpoint.refuse(quantization_config=None)
    return int(checkpoint.setting("n_positions" if family == "gpt2" else "max_position_embeddings", int))


def build_graph(model: PathLike, *, capacity: int | None = None, last_only: bool = False) -> Graph:
    """A causal language model in fp32, whose weights are read only when a rank needs them.

    The inputs are `tokens`, int64 [1, length], and `position`, the number of tokens before them. The output is
    `logits`, [1, length, vocabulary], or with `last_only` those of the last token alone. The KV cache holds
    `capacity` tokens, by default 1024 or the model's limit; feeding position 0 starts a new text.
    """
    return build_from(Checkpoint(model), capacity, last_only)


def build_from(checkpoint: Checkpoint, capacity: int | None, last_only: bool) -> Graph:
    limit = context_length(checkpoint)
    if capacity is not None and not (isinstance(capacity, int) and 0 < capacity <= limit):
        raise ConfigError(
            f"capacity must be from 1 to {limit}, the most that {checkpoint.name} takes; got {capacity!r}"
        )
    return _BUILDERS[checkpoint.config["model_type"]](checkpoint, capacity or min(limit, _DEFAULT_CAPACITY), last_only)
