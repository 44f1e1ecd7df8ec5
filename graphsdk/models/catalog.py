"""Which reader serves which files, and which builder which architecture."""

from graphsdk.errors import ConfigError, ModelError
from graphsdk.ir.graph import Graph
from graphsdk.models import bert, gpt2, llama
from graphsdk.models.checkpoint import Checkpoint
from graphsdk.models.folder.checkpoint import FolderCheckpoint
from graphsdk.models.gguf.checkpoint import GgufCheckpoint
from graphsdk.support.files import PathLike, as_path

_DECODERS = {"llama": llama.build, "qwen2": llama.build, "gpt2": gpt2.build}
_DEFAULT_CAPACITY = 1024


def open_checkpoint(model: PathLike, *, revision: str | None = None) -> Checkpoint:
    """`revision` is a branch, a tag or a commit of a model on the hub."""
    path = as_path(model).expanduser()
    if revision is not None and path.exists():
        raise ConfigError(f"{model} is a local path, which has no revisions; give a Hugging Face name, or no revision")
    return GgufCheckpoint(model) if path.is_file() else FolderCheckpoint(model, revision)


def is_encoder(checkpoint: Checkpoint) -> bool:
    return checkpoint.config.get("model_type") == "bert"


def context_length(checkpoint: Checkpoint) -> int:
    """The most tokens that the model takes. This is also where a model that cannot be built is refused."""
    family = checkpoint.config.get("model_type")
    if not isinstance(family, str) or family not in (*_DECODERS, "bert"):
        raise checkpoint.unsupported("model_type", family, f"{', '.join(_DECODERS)}, bert")
    classes = [] if is_encoder(checkpoint) else checkpoint.setting("architectures", list, [])
    if any(not str(name).endswith(("ForCausalLM", "LMHeadModel", "GPT2Model")) for name in classes):
        raise checkpoint.unsupported("architectures", classes, "only causal language models")
    checkpoint.refuse(
        attention_chunk_size=None,
        is_causal=not is_encoder(checkpoint),
        is_encoder_decoder=False,
        kv_sharing_modes=None,
        per_layer_config=None,
        quantization_config=None,
    )
    return int(checkpoint.setting("n_positions" if family == "gpt2" else "max_position_embeddings", int))


def check_capacity(checkpoint: Checkpoint, capacity: int) -> None:
    """Refuse a KV cache that a language model cannot fill, or not with the right results."""
    limit = context_length(checkpoint)
    if not (isinstance(capacity, int) and 0 < capacity <= limit):
        raise ConfigError(
            f"capacity must be from 1 to {limit}, the most that {checkpoint.name} takes; got {capacity!r}"
        )
    # A qwen2 model has a window only with use_sliding_window, which is refused.
    window = None if checkpoint.config["model_type"] == "qwen2" else checkpoint.setting("sliding_window", int, None)
    if window is not None and window < capacity:
        supported = f"only full attention, which is the same for up to {window} tokens, but {capacity} were asked for"
        raise checkpoint.unsupported("sliding_window", window, supported)


def build_graph(
    model: PathLike, *, capacity: int | None = None, last_only: bool = False, revision: str | None = None
) -> Graph:
    """A model that computes in fp32, and whose weights are read only when a rank needs them.

    A language model takes `tokens`, int64 [1, length], and `position`, the number of tokens before them. It gives
    `logits`, [1, length, vocabulary], or with `last_only` those of the last token alone. The KV cache holds
    `capacity` tokens, by default 1024 or the model's limit; feeding position 0 starts a new text.

    BERT takes `tokens` and `mask`, both int64 [batch, length], with 0 in the mask for padding. It gives
    `embeddings`, [batch, outputs], pooled as the model's files say, and `hidden`, [batch, length, width].

    `revision` pins a model on Hugging Face to a branch, a tag or a commit.
    """
    return build_from(open_checkpoint(model, revision=revision), capacity, last_only)


def build_from(checkpoint: Checkpoint, capacity: int | None = None, last_only: bool = False) -> Graph:
    limit = context_length(checkpoint)
    if is_encoder(checkpoint):
        if capacity is not None or last_only:
            raise ModelError(f"{checkpoint.name} is an encoder, which has no KV cache and no logits; embed with it")
        graph = bert.build(checkpoint)
    else:
        if capacity is None:
            capacity = min(limit, _DEFAULT_CAPACITY)
        check_capacity(checkpoint, capacity)
        graph = _DECODERS[checkpoint.config["model_type"]](checkpoint, capacity, last_only)
    checkpoint.check_all_used()
    return graph
