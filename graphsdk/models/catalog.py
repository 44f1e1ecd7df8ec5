"""Which reader serves which files, and which builder which architecture."""

from graphsdk.errors import ConfigError, ModelError
from graphsdk.files import PathLike, as_path
from graphsdk.graph import Graph
from graphsdk.models import bert, gpt2, llama
from graphsdk.models.checkpoint import Checkpoint
from graphsdk.models.folder import FolderCheckpoint
from graphsdk.models.gguf.checkpoint import GgufCheckpoint

_DECODERS = {"llama": llama.build, "qwen2": llama.build, "gpt2": gpt2.build}
_DEFAULT_CAPACITY = 1024


def open_checkpoint(model: PathLike, *, revision: str | None = None) -> Checkpoint:
    """`revision` is a branch, a tag or a commit of a model on the hub."""
    path = as_path(model).expanduser()
    if revision is not None and path.exists():
        raise ConfigError(f"{model} is a local path, and only a model on Hugging Face has revisions; leave it out")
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
    checkpoint.refuse(quantization_config=None)
    return int(checkpoint.setting("n_positions" if family == "gpt2" else "max_position_embeddings", int))


def build_graph(model: PathLike, *, capacity: int | None = None, last_only: bool = False) -> Graph:
    """A model that computes in fp32, and whose weights are read only when a rank needs them.

    A language model takes `tokens`, int64 [1, length], and `position`, the number of tokens before them. It gives
    `logits`, [1, length, vocabulary], or with `last_only` those of the last token alone. The KV cache holds
    `capacity` tokens, by default 1024 or the model's limit; feeding position 0 starts a new text.

    BERT takes `tokens` and `mask`, both int64 [batch, length], with 0 in the mask for padding. It gives
    `embeddings`, the normalised means [batch, width], and `hidden`, [batch, length, width].
    """
    return build_from(open_checkpoint(model), capacity, last_only)


def build_from(checkpoint: Checkpoint, capacity: int | None = None, last_only: bool = False) -> Graph:
    limit = context_length(checkpoint)
    if is_encoder(checkpoint):
        if capacity is not None or last_only:
            raise ModelError(f"{checkpoint.name} is an encoder, which has no KV cache and no logits; embed with it")
        graph = bert.build(checkpoint)
    else:
        if capacity is not None and not (isinstance(capacity, int) and 0 < capacity <= limit):
            raise ConfigError(
                f"capacity must be from 1 to {limit}, the most that {checkpoint.name} takes; got {capacity!r}"
            )
        build = _DECODERS[checkpoint.config["model_type"]]
        graph = build(checkpoint, capacity or min(limit, _DEFAULT_CAPACITY), last_only)
    checkpoint.check_all_used()
    return graph
