"""Small GGUF files as other tools write them, made with the gguf package alone."""

import gguf
import numpy as np
import tokenizers

import graphsdk as gs
from graphsdk.models.catalog import open_checkpoint

BYTES = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
PROMPT = "ab, then 12 more"


def byte_level(special=("<start>", "<stop>"), merges=("a b",), pre="gpt-2"):
    """The keys of a vocabulary: the special tokens, the bytes, and what the merges make."""
    tokens = [*special, *BYTES, *(merge.replace(" ", "") for merge in merges)]
    types = [3] * len(special) + [1] * (len(tokens) - len(special))
    keys = {"model": "gpt2", "pre": pre, "tokens": tokens, "token_type": types, "merges": list(merges)}
    return vocabulary_keys(keys | {"bos_token_id": 0, "eos_token_id": 1})


def vocabulary_keys(keys):
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def random_tensor(*shape, seed=0):
    noise = np.random.default_rng(seed).standard_normal(shape) / np.sqrt(shape[-1])
    return (noise + (len(shape) == 1)).astype(np.float32)


def write_llama(path="m.gguf", keys=None, tensors=None, *, width=32, family="llama", vocabulary=None):
    """One layer and an untied head. `keys` and `tensors` are added to the usual ones; None removes one."""
    vocabulary = vocabulary or byte_level()
    count = len(vocabulary["tokenizer.ggml.tokens"])
    sizes = {"context_length": 256, "embedding_length": width, "feed_forward_length": width, "block_count": 1}
    sizes |= {"attention.head_count": 2, "attention.layer_norm_rms_epsilon": 1e-5}
    shapes = {"token_embd": (count, width), "blk.0.attn_norm": (width,), "blk.0.ffn_norm": (width,)}
    for matrix in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
        shapes[f"blk.0.{matrix}"] = (width, width)
    shapes |= {"output_norm": (width,), "output": (count, width)}
    usual = {f"{name}.weight": random_tensor(*shape, seed=seed) for seed, (name, shape) in enumerate(shapes.items())}
    fields = {f"{family}.{key}": value for key, value in sizes.items()} | vocabulary
    return write(path, family, fields | (keys or {}), usual | (tensors or {}))


def write(path, family, keys, tensors):
    """A tensor is an array of floats, or a pair of its stored array and its ggml type."""
    writer = gguf.GGUFWriter(path, family)
    for key, value in keys.items():
        if type(value) is int and value >= 0:
            writer.add_key_value(key, value, gguf.GGUFValueType.UINT32 if value < 2**32 else gguf.GGUFValueType.UINT64)
        elif value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        if isinstance(tensor, tuple):
            writer.add_tensor(name, tensor[0], raw_dtype=tensor[1])
        elif tensor is not None:
            writer.add_tensor(name, tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def changed_copy(source, path, keys=None, tensors=None):
    """A copy of a file, with keys and tensors added, or removed by None."""
    reader = gguf.GGUFReader(source)
    fields = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    family = fields.pop("general.architecture")
    old_tensors = {tensor.name: (np.array(tensor.data), tensor.tensor_type) for tensor in reader.tensors}
    return write(path, family, fields | (keys or {}), old_tensors | (tensors or {}))


def stored_keys(path):
    return {key: field.contents() for key, field in gguf.GGUFReader(path).fields.items()}


def feeds(path):
    return {"tokens": [open_checkpoint(path).tokenizer().encode(PROMPT).ids], "position": 0}


def last_logits(path):
    """After PROMPT."""
    return gs.simulate(gs.models.build_graph(path), feeds(path))[0][0][0, -1]


def relative_error(got, want):
    return np.linalg.norm(got - want) / np.linalg.norm(want)
