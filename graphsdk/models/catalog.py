"""Choosing the reader for a model's files, and the graph builder for its architecture."""

from graphsdk.errors import ConfigError, ModelError
from graphsdk.ir.dtypes import DataType
from graphsdk.ir.graph import Graph
from graphsdk.models import bert, gpt2
from graphsdk.models.checkpoint import Checkpoint
from graphsdk.models.decoder import DecoderOptions
from graphsdk.models.folder.checkpoint import FolderCheckpoint
from graphsdk.models.folder.weightless import WeightlessCheckpoint, is_config_file
from graphsdk.models.gguf.checkpoint import GgufCheckpoint
from graphsdk.models.llama import stack
from graphsdk.models.llama.windows import WINDOWED_FAMILIES
from graphsdk.models.precision import FLOATS_BY_NAME, precision_of
from graphsdk.support.files import PathLike, as_path

_DECODERS = dict.fromkeys(stack.FAMILIES, stack.build) | {"gpt2": gpt2.build}
_DEFAULT_CAPACITY = 1024


def open_checkpoint(model: PathLike, revision: str | None = None, weights: bool = True) -> Checkpoint:
    """Open a GGUF file, a folder or a model on Hugging Face. For the last, `revision` is a branch, tag or commit.

    Without `weights`, the tensors are missing weights, and the model may also be a JSON file with its settings.
    """
    path = as_path(model).expanduser()
    if revision is not None and path.exists():
        raise ConfigError(f"{model} is a local path, which has no revisions; give a Hugging Face name, or no revision")
    if is_config_file(path) and not weights:
        if not path.is_file():
            raise ModelError(f"there is no file {model}; give the path of a model's config.json")
        return WeightlessCheckpoint(model)
    if path.is_file():
        if is_config_file(path):
            raise ModelError(
                f"{model} holds no weights; name the model's folder, or build a graph from it with weights=False"
            )
        return GgufCheckpoint(model, weights=weights)
    return FolderCheckpoint(model, revision) if weights else WeightlessCheckpoint(model, revision)


def stored_dtype(checkpoint: Checkpoint) -> DataType | None:
    """Return the float type that the model's settings name, or None if they name none that a graph can have."""
    name = checkpoint.setting("dtype", str, None) or checkpoint.setting("torch_dtype", str, "")
    return FLOATS_BY_NAME.get(name.removeprefix("torch."))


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
    )
    if checkpoint.has_weights:  # It describes only how they are stored.
        checkpoint.refuse(quantization_config=None)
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
    weights: bool = True,
    dtype: str | DataType | None = None,
) -> Graph:
    """Build the graph of a pretrained model. A rank reads weights only when it needs them.

    A language model takes `tokens`, int64 [1, length], and `position`, the number of tokens before them. Position 0
    starts a new text. It gives `logits`, [1, length, vocabulary], and keeps its KV cache in variables.

    BERT takes `tokens` and `mask`, both int64 [batch, length], with 0 in the mask for padding. It gives
    `embeddings`, [batch, outputs], pooled as the model's files say, and `hidden`, [batch, length, width].

    Args:
        model: A Hugging Face name, a folder or a GGUF file. With `weights=False`, it may also be a JSON file that
            holds what config.json does.
        capacity: How many tokens a language model's KV cache holds. The default is 1024, or the model's context
            limit if that is smaller.
        last_only: Whether a language model gives only the logits of the last token, as [1, 1, vocabulary].
        kv_cache: With False, a language model has no cache and no `position`, which suits training. It takes `tokens`
            as [batch, length], with a length of at most `capacity`, and each row is a text from its start.
        revision: A branch, tag or commit of a model on Hugging Face.
        weights: With False, only the model's settings are read, and the weights and the KV cache have no values. Such a
            graph takes no memory for them. It can be split, checked, differentiated and saved, but not run.
        dtype: The type of the weights, the activations and the KV cache: "fp32", "bf16", "fp16" or such a DataType.
            With a block format, such as "q8_0", the matrices are in that format and the rest is fp16. By default the
            graph is fp32, and the matrices that a GGUF file has in a block format stay in it.

    Returns:
        A graph for one device, which `graphsdk.shard` can split.

    Raises:
        ModelError: The model cannot be found, is damaged, or is not supported, as experts in a block format are not.
        ConfigError: `capacity` is beyond the model's limit, there is no such `dtype`, or a local model was given a
            `revision`.
    """
    checkpoint = open_checkpoint(model, revision=revision, weights=weights)
    return build_from(checkpoint, capacity, last_only=last_only, kv_cache=kv_cache, dtype=dtype)


def build_from(
    checkpoint: Checkpoint,
    capacity: int | None = None,
    last_only: bool = False,
    *,
    batch_size: int = 1,
    kv_cache: bool = True,
    dtype: str | DataType | None = None,
    training: bool = False,
    stores_scores: bool = False,
) -> Graph:
    """Do what `build_graph` does, for a checkpoint that is open. `Decoder` describes the inputs for a batch.

    Two options are for a language model with no KV cache. With `training`, its parameters are variables of `dtype`, it
    has the dropout that its settings ask for, and its second input is the int64 scalar `seed`. With `stores_scores`,
    its attention is spelled out, so that a backward pass keeps the scores.
    """
    precision = precision_of(dtype)
    if training:
        if precision.blocks is not None:
            raise ConfigError(f"weights in {precision.blocks} cannot be trained; use the dtype bf16, fp16 or fp32")
        precision = precision._replace(keeps_stored_blocks=False)
    limit = context_length(checkpoint)
    if dtype is not None:
        checkpoint.settings.raw("quantization_config")  # Mark it as read. The dtype takes its place.
    if is_encoder(checkpoint):
        if capacity is not None or last_only:
            raise ModelError(f"{checkpoint.name} is an encoder, which has no KV cache and no logits; embed with it")
        if training or stores_scores:
            raise ModelError(f"{checkpoint.name} is an encoder, and only a language model is built for training")
        graph = bert.build(checkpoint, precision)
    else:
        if kv_cache and (training or stores_scores):
            raise ConfigError("training and stores_scores are for a graph with no KV cache; pass kv_cache=False")
        if capacity is None:
            capacity = min(limit, _DEFAULT_CAPACITY)
        check_capacity(checkpoint, capacity)
        build_decoder = _DECODERS[checkpoint.config["model_type"]]
        options = DecoderOptions(capacity, last_only, batch_size, kv_cache, precision, training, stores_scores)
        graph = build_decoder(checkpoint, options)
    checkpoint.check_all_used()
    return graph
