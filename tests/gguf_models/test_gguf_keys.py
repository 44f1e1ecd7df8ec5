"""Each key and tensor of a file is followed, known to be harmless, or named."""

import re
import struct
import tracemalloc
from pathlib import Path

import llama_cpp_programs as llama_cpp
import numpy as np
import pytest
from gguf_files import (
    PROMPT,
    changed_copy,
    last_logits,
    random_tensor,
    relative_error,
    stored_keys,
    write_llama,
)
from support import DATA

import graphsdk as gs
from graphsdk.cli import main
from graphsdk.models.catalog import open_checkpoint
from graphsdk.models.sampling import TokenRules

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
BERT = DATA / "gguf_1" / "bert.gguf"

NARROW_HEADS = {f"blk.0.attn_{name}.weight": random_tensor(16, 32, seed=ord(name)) for name in "qkv"}
NARROW_HEADS["blk.0.attn_output.weight"] = random_tensor(32, 16)
FOLLOWED = {
    "base": {"keys": {"llama.rope.freq_base": 20.0}},
    "linear": {"keys": {"llama.rope.scaling.type": "linear", "llama.rope.scaling.factor": 4.0}},
    "old linear": {"keys": {"llama.rope.scale_linear": 4.0}},
    "factors": {"tensors": {"rope_freqs.weight": np.linspace(2, 9, 8, dtype=np.float32)}},
    "epsilon": {"keys": {"llama.attention.layer_norm_rms_epsilon": 0.1}},
    "head size": {
        "keys": {"llama.attention.key_length": 8, "llama.attention.value_length": 8},
        "tensors": NARROW_HEADS,
    },
    "tied": {"tensors": {"output.weight": None}},
    "one attention bias": {"tensors": {"blk.0.attn_v.bias": random_tensor(32)}},
    "one bias in the MLP": {"tensors": {"blk.0.ffn_down.bias": random_tensor(32)}},
    "qwen2 with no biases": {"family": "qwen2"},
}


@pytest.mark.parametrize("case", FOLLOWED)
def test_what_changes_the_logits_is_followed_as_llama_cpp_does(case):
    path = write_llama(**FOLLOWED[case])
    theirs = llama_cpp.last_logits(path, PROMPT)
    assert relative_error(last_logits(path), theirs) < 3e-3  # llama.cpp's KV cache is fp16.
    assert relative_error(last_logits(write_llama("plain.gguf")), theirs) > 3e-2


def test_harmless_keys_pass_in_silence():
    keys = {
        "general.type": "model",
        "general.tags": ["a", "b"],
        "general.sampling.temp": 0.6,
        "quantize.imatrix.file": "imatrix.dat",
        "llama.vocab_size": 259,
        "llama.expert_count": 0,
        "llama.expert_used_count": 0,
        "llama.attention.causal": True,
        "llama.attention.scale": 0.25,
        "llama.attention.sliding_window": 256,
        "llama.rope.dimension_count": 16,
        "llama.rope.scaling.type": "none",
        "llama.rope.scaling.factor": 4.0,
        "llama.rope.scaling.original_context_length": 64,
        "tokenizer.chat_template.tool_use": "",
        "tokenizer.ggml.add_space_prefix": False,
        "tokenizer.ggml.padding_token_id": 2**32 - 1,
    }
    np.testing.assert_array_equal(last_logits(write_llama(keys=keys)), last_logits(write_llama("plain.gguf")))


@pytest.mark.parametrize("key", ["llama.attention.novelty", "tokenizer.ggml.novelty", "block_count", "vendor.rotated"])
def test_an_unknown_key_is_named(key):
    with pytest.warns(UserWarning, match=f"does not know and does not follow: {key}. If"):
        gs.models.build_graph(write_llama(keys={key: 2}))


NOT_IMPLEMENTED = [
    ("general.type", "adapter"),
    ("llama.attention.causal", False),
    ("llama.attention.scale", 0.5),
    ("llama.attention.value_length", 8),
    ("llama.attention.max_alibi_bias", 8.0),
    ("llama.attention.clamp_kqv", 8.0),
    ("llama.attention.kv_lora_rank", 8),
    ("llama.expert_count", 8),
    ("llama.logit_scale", 0.5),
    ("llama.final_logit_softcapping", 30.0),
    ("llama.rope.dimension_count", 8),
    ("llama.rope.dimension_sections", [2, 3, 3, 0]),
    ("llama.rope.scaling.type", "yarn"),
    ("llama.rope.scaling.type", "longrope"),
    ("llama.rope.scaling.attn_factor", 1.5),
    ("tokenizer.ggml.pre", "deepseek-v3"),
    ("tokenizer.ggml.pre", None),
    ("tokenizer.ggml.model", "rwkv"),
    ("graphsdk.format_version", 3),
    ("graphsdk.novelty", 1),
]
ABSURD = [
    ("llama.block_count", 2**31),
    ("llama.block_count", "1"),
    ("llama.block_count", True),
    ("llama.block_count", None),
    ("llama.context_length", 2**60),
    ("llama.context_length", -1),
    ("llama.embedding_length", 2**30),
    ("llama.attention.head_count", 0),
    ("llama.attention.head_count", 64),
    ("llama.attention.head_count_kv", [2, 1]),
    ("llama.attention.key_length", 2**30),
    ("llama.attention.layer_norm_rms_epsilon", float("nan")),
    ("llama.attention.layer_norm_rms_epsilon", None),
    ("llama.rope.freq_base", float("inf")),
    ("llama.rope.scaling.factor", -2.0),
    ("llama.rope.scaling.factor", [[1.0], [2.0]]),
    ("split.count", "2"),
    ("general.sampling.penalty_repeat", -1.0),
    ("graphsdk.generation.banned_sequences", ["1 x"]),
    ("general.alignment", 0),
    ("tokenizer.chat_template", 5),
    ("tokenizer.ggml.tokens", [1, 2]),
    ("tokenizer.ggml.tokens", None),
    ("tokenizer.ggml.tokens", [["a"], ["b"]]),
    ("tokenizer.ggml.token_type", [1, 1]),
    ("tokenizer.ggml.merges", "a b"),
    ("tokenizer.ggml.eos_token_id", -1),
    ("tokenizer.ggml.eos_token_id", 259),
    ("tokenizer.ggml.bos_token_id", 1.0),
    ("tokenizer.ggml.add_bos_token", "false"),
    ("tokenizer.ggml.pre", ["gpt-2"]),
]


def error_of_generate(capsys, path):
    """Nothing large may be allocated on the way."""
    tracemalloc.start()
    try:
        assert main(["generate", path, "--prompt", "a"]) == 1
        assert tracemalloc.get_traced_memory()[1] < 32 << 20
    finally:
        tracemalloc.stop()
    return capsys.readouterr().err


@pytest.mark.parametrize(("key", "value"), NOT_IMPLEMENTED + ABSURD, ids=str)
def test_a_key_that_cannot_be_followed_is_refused_by_name(capsys, key, value):
    assert key in error_of_generate(capsys, write_llama(keys={key: value}))


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("llama.feed_forward_length", 2**31 - 1, r"blk.0.ffn_gate.weight has the shape \[32, 32\]"),
        ("llama.attention.head_count_kv", 2**20, r"blk.0.attn_k.weight has the shape|num_key_value_heads"),
        ("llama.vocab_size", 2**31 - 1, "token_embd.weight has the shape"),
        ("llama.block_count", 4000, "lacks the tensor blk.1.attn_norm.weight"),
        ("tokenizer.ggml.merges", ["a b c"], "the vocabulary in m.gguf is damaged"),
        ("tokenizer.ggml.merges", ["no such"], "the vocabulary in m.gguf is damaged"),
    ],
)
def test_keys_that_contradict_the_rest_are_refused(capsys, key, value, message):
    assert re.search(message, error_of_generate(capsys, write_llama(keys={key: value})))


def test_a_sliding_window_is_refused_where_it_would_hide_tokens():
    path = write_llama(keys={"llama.attention.sliding_window": 8})
    gs.models.build_graph(path, capacity=8)
    with pytest.raises(gs.ModelError, match="sliding_window = 8"):
        gs.models.build_graph(path, capacity=9)
    with pytest.raises(gs.ModelError, match="qwen2.attention.sliding_window = 8"):
        gs.models.build_graph(write_llama(keys={"qwen2.attention.sliding_window": 8}, family="qwen2"))


def test_a_penalty_and_suppressed_tokens_are_followed():
    def rules(window):
        keys = {"general.sampling.penalty_repeat": 1.5, "general.sampling.penalty_last_n": window}
        return open_checkpoint(write_llama(keys=keys | {"tokenizer.ggml.suppress_tokens": [5, 7]})).token_rules()

    assert rules(None) == rules(-1) == rules(256) == TokenRules(repetition_penalty=1.5, banned_sequences=[[5], [7]])
    assert rules(0).repetition_penalty == 1
    with pytest.raises(gs.ModelError, match="general.sampling.penalty_last_n = 64"):
        rules(64)


@pytest.mark.parametrize(
    ("family", "name", "tensor"),
    [
        ("llama", "output.bias", random_tensor(259)),
        ("llama", "blk.0.attn_q_norm.weight", random_tensor(16)),
        ("llama", "blk.0.attn_norm.bias", random_tensor(32)),
        ("llama", "blk.0.ffn_up.scale", random_tensor(1)),
        ("llama", "blk.0.ffn_up_exps.weight", random_tensor(2, 32, 32)),
        ("llama", "blk.1.attn_norm.weight", random_tensor(32)),
        ("llama", "rope_factors_long.weight", random_tensor(8)),
        ("llama", "rope_freqs.weight", np.zeros(8, np.float32)),
        ("llama", "rope_freqs.weight", random_tensor(4)),
        ("llama", "blk.0.ffn_up.weight", None),
        ("qwen2", "blk.0.attn_output.bias", random_tensor(32)),
    ],
)
def test_a_tensor_that_is_unused_wrong_or_missing_is_refused_by_name(family, name, tensor):
    with pytest.raises(gs.ModelError, match=name):
        gs.models.build_graph(write_llama(tensors={name: tensor}, family=family))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("bert.attention.causal", True),
        ("bert.attention.head_count_kv", 999),
        ("bert.attention.key_length", 3),
        ("bert.pooling_type", 4),
        ("bert.pooling_type", "cls"),
        ("graphsdk.sentence.max_length", 0),
    ],
)
def test_berts_keys_are_refused_by_name(key, value):
    with pytest.raises(gs.ModelError, match=key):
        gs.models.embed(changed_copy(BERT, "m.gguf", {key: value}), ["a"])


def test_what_does_not_change_berts_embeddings_is_only_a_warning():
    want = gs.models.embed(changed_copy(BERT, "plain.gguf"), ["a dog"])
    for change, message in [
        ({"tensors": {"cls.output.bias": random_tensor(1)}}, "has a classifier.*: cls.output.bias"),
        ({"keys": {"bert.pooling_type": 0}}, "bert.pooling_type = 0, for no pooling"),
    ]:
        with pytest.warns(UserWarning, match=message):
            np.testing.assert_array_equal(gs.models.embed(changed_copy(BERT, "m.gguf", **change), ["a dog"]), want)


def test_quantize_replaces_a_mistyped_file_type():
    assert main(["quantize", write_llama(keys={"general.file_type": "f32"}), "out.gguf", "q8_0"]) == 0
    assert stored_keys("out.gguf")["general.file_type"] == 7  # MOSTLY_Q8_0


def header(tensors, keys, *rest, version=3):
    return b"GGUF" + struct.pack("<IQQ", version, tensors, keys) + b"".join(rest)


def text(content):
    return struct.pack("<Q", len(content)) + content


def tensor_entry(name, shape, kind=0, offset=0):
    return text(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, kind, offset)


HEADERS = {
    "the number of tensors is": header(2**60, 0),
    "the number of keys is": header(0, 2**60),
    "the length of a key's name is": header(0, 1, struct.pack("<Q", 2**40)),
    "the length of k is 60000000": header(0, 1, text(b"k"), struct.pack("<IIQ", 9, 0, 60_000_000)),
    "k is an array of arrays": header(0, 1, text(b"k"), struct.pack("<I", 9), struct.pack("<IQ", 9, 1) * 5000),
    "k has the unknown type 99": header(0, 1, text(b"k"), struct.pack("<I", 99)),
    "a text in k is not UTF-8": header(0, 1, text(b"k"), struct.pack("<I", 8), text(b"\xff")),
    "it has the key k twice": header(0, 2, (text(b"k") + struct.pack("<IB", 0, 1)) * 2),
    "it has the tensor t twice": header(2, 0, tensor_entry(b"t", [8]), tensor_entry(b"t", [8], offset=32)),
    "the tensors t and u overlap": header(2, 0, tensor_entry(b"t", [16]), tensor_entry(b"u", [8], offset=32)),
    "t does not start at a multiple of 32": header(1, 0, tensor_entry(b"t", [8], offset=4)),
    "t has 9 dimensions": header(1, 0, tensor_entry(b"t", [1] * 9)),
    "is cut short": header(1, 0, tensor_entry(b"t", [2**32, 2**32])),
    "Q6_K tensor t cannot have the shape": header(1, 0, tensor_entry(b"t", [32], kind=14)),
    "t has the unsupported type number 999": header(1, 0, tensor_entry(b"t", [8], kind=999)),
    "of version 1": header(0, 0, version=1),
    "big-endian": header(0, 0, version=3 << 24),
}


@pytest.mark.parametrize("message", HEADERS)
def test_an_absurd_header_is_refused(capsys, message):
    with Path("m.gguf").open("wb") as file:
        file.write(HEADERS[message])
        file.truncate(64 << 20)  # A file of a real size, so that its end is not what stops the reader.
    assert message in error_of_generate(capsys, "m.gguf")
