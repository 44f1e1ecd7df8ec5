"""Choosing the reader for a model's files, and the graph builder for its architecture."""

from graphsdk.errors import ConfigError, ModelError
from graphsdk.ir.graph import Graph
from graphsdk.models import bert, gpt2
from graphsdk.models.checkpoint import Checkpoint
from graphsdk.models.decoder import DecoderOptions
from graphsdk.models.folder.checkpoint import FolderCheckpoint
from graphsdk.models.gguf.checkpoint import GgufCheckpoint
from graphsdk.models.llama import stack
from graphsdk.models.llama.windows import WINDOWED_FAMILIES
from graphsdk.support.files import PathLike, as_path

_DECODERS = dict.fromkeys(stack.FAMILIES, stack.build) | {"gpt2": gpt2.build}
_DEFAULT_CAPACITY = 1024


def open_checkpoint(model: PathLike, *, revision: str | None = None) -> Checkpoint:
    """Open a GGUF file, a folder or a model on Hugging Face. For the last, `revision` is a branch, tag or commit."""
    path = as_path(model).expanduser()
    if revision is not None and path.exists():
        raise ConfigError(f"{model} is a local path, which has no revisions; give a Hugging Face name, or no revision")
    return GgufCheckpoint(model) if path.is_file() else FolderCheckpoint(model, revision)


def is_encoder(checkpoint: Checkpoint) -> bool:
    """Return whether the model gives embeddings, and not logits."""
    return checkpoint.config.get("model_type") == "bert"


def context_length(checkpoint: Checkpoint) -> int:
    """Return the most tokens that the model takes. This also refuses an architecture that is not supported."""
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
    """Refuse a KV cache that is longer than the model's context limit, or than a window that is not applied."""
    limit = context_length(checkpoint)
    if not (isinstance(capacity, int) and 0 < capacity <= limit):
        raise ConfigError(
            f"capacity must be from 1 to {limit}, the most that {checkpoint.name} takes; got {capacity!r}"
        )
    if checkpoint.config["model_type"] in WINDOWED_FAMILIES:
        return
    window = checkpoint.setting("sliding_window", int, None)
    if window is not None and window < capacity:
        supported = f"only full attention, which is the same for up to {window} tokens, but {capacity} were asked for"
        raise checkpoint.unsupported("sliding_window", window, supported)


def build_graph(
    model: PathLike,
    *,
    capacity: int | None = None,
    last_only: bool = False,
    kv_cache: bool = True,
    revision: str | None = None,
) -> Graph:
    """Build the graph of a pretrained model. It computes in fp32, and a rank reads weights only when it needs them.

    A language model takes `tokens`, int64 [1, length], and `position`, the number of tokens before them. Position 0
    starts a new text. It gives `logits`, [1, length, vocabulary], and keeps its KV cache in variables.

    BERT takes `tokens` and `mask`, both int64 [batch, length], with 0 in the mask for padding. It gives
    `embeddings`, [batch, outputs], pooled as the model's files say, and `hidden`, [batch, length, width].

    Args:
        model: A Hugging Face name, a folder or a GGUF file.
        capacity: How many tokens a language model's KV cache holds. The default is 1024, or the model's context
            limit if that is smaller.
        last_only: Whether a language model gives only the logits of the last token, as [1, 1, vocabulary].
        kv_cache: With False, a language model has no cache and no `position`, which suits training. It takes `tokens`
            as [batch, length], with a length of at most `capacity`, and each row is a text from its start.
        revision: A branch, tag or commit of a model on Hugging Face.

    Returns:
        A graph for one device, which `graphsdk.shard` can split.

    Raises:
        ModelError: The model cannot be found, is damaged, or is not supported.
        ConfigError: `capacity` is beyond the model's limit, or a local model was given a `revision`.
    """
    return build_from(open_checkpoint(model, revision=revision), capacity, last_only=last_only, kv_cache=kv_cache)


def build_from(
    checkpoint: Checkpoint,
    capacity: int | None = None,
    last_only: bool = False,
    *,
    batch_size: int = 1,
    kv_cache: bool = True,
) -> Graph:
    """Do what `build_graph` does, for a checkpoint that is open. `Decoder` describes the inputs for a batch."""
    limit = context_length(checkpoint)
    if is_encoder(checkpoint):
        if capacity is not None or last_only:
            raise ModelError(f"{checkpoint.name} is an encoder, which has no KV cache and no logits; embed with it")
        graph = bert.build(checkpoint)
    else:
        if capacity is None:
            capacity = min(limit, _DEFAULT_CAPACITY)
        check_capacity(checkpoint, capacity)
        build_decoder = _DECODERS[checkpoint.config["model_type"]]
        graph = build_decoder(checkpoint, DecoderOptions(capacity, last_only, batch_size, kv_cache))
    checkpoint.check_all_used()
    return graph
