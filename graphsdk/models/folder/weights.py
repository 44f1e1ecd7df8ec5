"""Finding a folder's safetensors files and their tensors, as transformers does."""

import re

from graphsdk.errors import ModelError
from graphsdk.formats import load_safetensors
from graphsdk.ir import Weight
from graphsdk.models.decoder import is_tied
from graphsdk.models.folder.files import ModelFiles, is_within_folder
from graphsdk.models.llama import stack
from graphsdk.models.settings import Settings

SINGLE_FILE = "model.safetensors"
_INDEX = "model.safetensors.index.json"

# For each family: the prefix that a model with a head gives its tensors, the embedding, and the head tied to it.
_TIED_PAIRS = {
    **dict.fromkeys(stack.FAMILIES, ("model.", "embed_tokens.weight", "lm_head.weight")),
    "gpt2": ("transformer.", "wte.weight", "lm_head.weight"),
    "bert": ("bert.", "embeddings.word_embeddings.weight", "cls.predictions.decoder.weight"),
}
_RECOMPUTED_BUFFERS = r".*(rotary_emb\.inv_freq|\.attn\.(masked_)?bias|embeddings\.(position|token_type)_ids)"
_HEADS_OF_BERT = r"((bert\.)?pooler|cls|classifier|qa_outputs)\..*"


def is_harmless(tensor: str) -> bool:
    """Return whether a stored tensor can be ignored, because it affects neither logits nor hidden states."""
    return bool(re.fullmatch(_RECOMPUTED_BUFFERS, tensor) or re.fullmatch(_HEADS_OF_BERT, tensor))


def read_tensors(files: ModelFiles, config: Settings) -> dict[str, Weight]:
    """Return all of a model's tensors by name. A tied embedding that is stored only as the head is renamed."""
    tensors = load_files(files, _weight_files(files, config))
    prefix, embedding, head = _TIED_PAIRS[config.get("model_type", str)]
    has_embedding = embedding in tensors or prefix + embedding in tensors
    if is_tied(config) and head in tensors and not has_embedding:
        has_prefix = any(name.startswith(prefix) for name in tensors)
        tensors[prefix + embedding if has_prefix else embedding] = tensors.pop(head)
    return tensors


def load_files(files: ModelFiles, names: list[str]) -> dict[str, Weight]:
    """Return the tensors of these safetensors files, downloading the files if needed."""
    files.fetch(*names)
    for name in names:
        if not files.has(name):
            raise ModelError(
                f"{files.model} has no {files.place(name)}; "
                "graphsdk reads weights from safetensors files, never from pickles"
            )
    return {key: weight for name in names for key, weight in load_safetensors(files.path(name)).items()}


def _weight_files(files: ModelFiles, config: Settings) -> list[str]:
    """Return the names of the files that hold the weights."""
    name = config.get("transformers_weights", str, None)
    if name is None:
        # Saving a model as one file over a sharded one leaves the old index behind, so the single file is preferred.
        files.fetch(SINGLE_FILE)
        name = _INDEX if files.has(_INDEX) and not files.has(SINGLE_FILE) else SINGLE_FILE
    elif not is_within_folder(name) or not name.endswith((".safetensors", ".safetensors.index.json")):
        raise config.invalid("transformers_weights", "a safetensors file or index in the model's own folder")
    if not name.endswith(".index.json"):
        return [name]
    files.fetch(name)
    index = files.settings(name, required=True)
    shards = index.get("weight_map", dict).values()
    if not shards or not all(shard and is_within_folder(shard) for shard in shards):
        raise index.invalid("weight_map", "a map from tensors to files in the model's own folder")
    return sorted(set(shards))
