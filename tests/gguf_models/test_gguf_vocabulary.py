"""Vocabularies and end tokens, read as llama.cpp reads them and written as its converter does."""

import json
import shutil
from pathlib import Path

import llama_cpp_programs as llama_cpp
import pytest
import tokenizers
import transformers
from gguf_files import BYTES, byte_level, stored_keys, vocabulary_keys, write_llama
from tiny_models import model_for_gguf

from graphsdk.cli import main
from graphsdk.models.catalog import open_checkpoint
from graphsdk.models.gguf.splitters import MAIN_NAMES, SPLITTERS
from graphsdk.models.gguf.vocabulary import tokenizer_of
from graphsdk.models.text import Vocabulary

# Each splitter cuts TEXT differently with these merges. "xyz" is a token that no merge makes.
MERGES = ("1 2", "12 3", "123 4", "( a", "l C", "' S", "; Ċ", ";Ċ /")
TEXT = "xyz\n1234567(a camelCase IT'S;\n/ <stop>  end"
# The llama.cpp on conda-forge lacks these names, or has them for another splitter, though its later sources agree.
NEWER_NAMES = {"mellum", "mellum2", "domyn-edge", "pixtral"}


def splitter_vocabulary(name):
    vocabulary = byte_level(merges=MERGES, pre=name)
    vocabulary["tokenizer.ggml.tokens"].append("xyz")
    vocabulary["tokenizer.ggml.token_type"].append(1)
    return vocabulary


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in MAIN_NAMES else pytest.mark.slow)
        for name in SPLITTERS
        if name not in NEWER_NAMES
    ],
)
def test_each_splitter_cuts_as_in_llama_cpp(name):
    path = write_llama(vocabulary=splitter_vocabulary(name))
    assert open_checkpoint(path).tokenizer().encode(TEXT).ids == llama_cpp.token_ids(path, TEXT)


def sentencepiece():
    pieces = ["▁", "a", "b", "▁a", "ab", "▁b"]
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    types = [2, 3, 3] + [6] * 256 + [1] * len(pieces)
    scores = [-float(at) for at in range(len(tokens))]
    return vocabulary_keys({"model": "llama", "tokens": tokens, "token_type": types, "scores": scores})


@pytest.mark.parametrize(
    ("vocabulary", "keys"),
    [
        (sentencepiece(), {}),
        (sentencepiece(), {"add_space_prefix": False}),
        (sentencepiece(), {"add_bos_token": False}),
        (sentencepiece(), {"add_eos_token": True, "eos_token_id": 1, "bos_token_id": 2}),
        (byte_level(), {"add_bos_token": True, "add_eos_token": True}),
        (byte_level(pre="llama3"), {"add_bos_token": False}),
        (byte_level(("<start>", "<stop>", "<|im_end|>")), {"token_type": [1] * 260}),
    ],
)
def test_flags_and_default_ids_are_followed_as_in_llama_cpp(vocabulary, keys):
    path, text = write_llama(vocabulary=vocabulary, keys=vocabulary_keys(keys)), "ab b</s>a é<|im_end|>"
    assert open_checkpoint(path).tokenizer().encode(text).ids == llama_cpp.token_ids(path, text)


@pytest.mark.parametrize(
    ("keys", "pieces"),
    [
        ({"metaspace.prepend_scheme": "first"}, ["▁a", "</s>", "b"]),
        ({"metaspace.prepend_scheme": "always"}, ["▁a", "</s>", "▁b"]),
        ({"metaspace.prepend_scheme": "never"}, ["a", "</s>", "b"]),
    ],
)
def test_where_a_space_is_put_first(keys, pieces):
    tokenizer = tokenizer_of("m", sentencepiece() | vocabulary_keys(keys))
    assert tokenizer.encode("a</s>b", add_special_tokens=False).tokens == pieces


@pytest.mark.parametrize(
    ("keys", "word"),
    [
        ({}, "▁ecole"),
        ({"normalizer.lowercase": False}, "▁École"),
        ({"normalizer.lowercase": False, "normalizer.strip_accents": True}, "▁Ecole"),
        ({"normalizer.strip_accents": False}, "▁école"),
    ],
)
def test_wordpiece_keeps_case_and_accents_as_the_file_says(keys, word):
    tokens = ["<unk>", "<s>", "</s>", "▁ecole", "▁École", "▁Ecole", "▁école"]
    usual = {"model": "bert", "tokens": tokens, "token_type": [3, 3, 3, 1, 1, 1, 1]}
    usual |= {"unknown_token_id": 0, "cls_token_id": 1, "seperator_token_id": 2}
    ids = tokenizer_of("m", vocabulary_keys(usual | keys)).encode("École </s>").ids
    assert [tokens[at] for at in ids] == ["<s>", word, "</s>", "</s>"]


def test_a_setting_of_another_kind_of_vocabulary_is_named():
    with pytest.warns(UserWarning, match="sets tokenizer.ggml.add_space_prefix, which graphsdk does not apply"):
        tokenizer_of("m", byte_level() | vocabulary_keys({"add_space_prefix": True}))


@pytest.mark.parametrize(
    ("special", "keys"),
    [
        (["<|eot_id|>", "<|eom_id|>", "<|im_start|>", "<|im_end|>", "<|endoftext|>", "<|end_of_text|>"], {}),
        (["<end_of_turn>", "<|end|>", "<EOT>", "</s>", "<\uff5cend▁of▁sentence\uff5c>"], {}),
        (["<|fim_prefix|>", "<|fim_pad|>", "<|repo_name|>", "<|file_sep|>"], {}),
        (["<one>", "<two>", "<three>", "<|fim_pad|>"], {"eot_token_id": 2, "eom_token_id": 3, "fim_pad_token_id": 4}),
        (["<|end|>", "<|return|>", "<|call|>"], {}),
    ],
)
def test_generation_ends_where_llama_cpp_ends_it(special, keys):
    path = write_llama(vocabulary=byte_level(["<start>", "<stop>", *special]), keys=vocabulary_keys(keys))
    assert open_checkpoint(path).end_tokens() == llama_cpp.end_tokens(path)


def chat_model(special, eos, ends, change=lambda tokenizer: None):
    """A folder, m, whose embedding has two rows more than its tokenizer has tokens."""
    tokens = [*special, *BYTES, "ab"]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({text: at for at, text in enumerate(tokens)}, [("a", "b")]))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(special)
    change(tokenizer)
    template = "{{ messages[0].content + eos_token }}"
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=eos, chat_template=template)
    wrapped.save_pretrained("m")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=len(tokens) + 2, eos_token_id=ends, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained("m")


@pytest.mark.filterwarnings("error::UserWarning")
def test_quantize_writes_the_tokenizers_eos_and_keeps_every_end_token():
    chat_model(["<|end_of_text|>", "<|eom_id|>", "<|eot_id|>", "<one>", "<two>"], "<|eot_id|>", [4, 0, 1, 2, 3])
    assert main(["quantize", "m", "m.gguf", "f32"]) == 0
    folder, file = open_checkpoint("m"), open_checkpoint("m.gguf")
    assert stored_keys("m.gguf")["tokenizer.ggml.eos_token_id"] == 2
    assert Vocabulary(file).encode("x", chat=True) == Vocabulary(folder).encode("x", chat=True)
    assert file.end_tokens() == [4, 0, 1, 2, 3]
    assert llama_cpp.end_tokens("m.gguf") == [0, 1, 2, 3, 4]
    assert file.tokenizer().decode([261, 262, 263]) == folder.tokenizer().decode([261, 262, 263]) == "ab"


def test_more_end_tokens_than_llama_cpp_has_keys_for(capsys):
    chat_model(["<a>", "<b>", "<c>", "<d>", "<e>"], "<c>", [0, 1, 2, 3, 4])
    assert main(["quantize", "m", "m.gguf", "f32"]) == 0
    assert "other tools will not stop at the tokens [3, 4]" in capsys.readouterr().err
    assert open_checkpoint("m.gguf").end_tokens() == [0, 1, 2, 3, 4]


UNDESCRIBED = {
    "NFKC": lambda tokenizer: setattr(tokenizer, "normalizer", tokenizers.normalizers.NFKC()),
    "stripping token": lambda tokenizer: tokenizer.add_special_tokens([tokenizers.AddedToken("<b>", lstrip=True)]),
    "whole words": lambda tokenizer: setattr(tokenizer.model, "ignore_merges", True),
}


@pytest.mark.parametrize("case", UNDESCRIBED)
def test_a_tokenizer_that_the_keys_cannot_describe_is_kept_whole(capsys, case):
    chat_model(["<a>", "<b>"], "<a>", 0, UNDESCRIBED[case])
    assert main(["quantize", "m", "m.gguf", "f32"]) == 0
    assert "other tools may tokenize some texts differently" in capsys.readouterr().err
    text = "\ufb01ne <b> ab"
    want = transformers.AutoTokenizer.from_pretrained("m").encode(text)
    assert open_checkpoint("m.gguf").tokenizer().encode(text).ids == want


@pytest.mark.parametrize(("lowercase", "strip_accents"), [(False, None), (False, True), (True, False), (True, None)])
def test_quantize_writes_berts_case_and_accents(tmp_path_factory, lowercase, strip_accents):
    shutil.copytree(model_for_gguf("cased bert", tmp_path_factory.getbasetemp()), "m")
    tokenizer = transformers.AutoTokenizer.from_pretrained("m", do_lower_case=lowercase, strip_accents=strip_accents)
    tokenizer.save_pretrained("m")
    assert json.loads(Path("m/tokenizer.json").read_text())["normalizer"]["lowercase"] == lowercase
    assert main(["quantize", "m", "m.gguf", "f32"]) == 0
    keys, text = stored_keys("m.gguf"), "The naïve dogs"
    assert keys["tokenizer.ggml.normalizer.lowercase"] == lowercase
    assert keys["tokenizer.ggml.normalizer.strip_accents"] == (lowercase if strip_accents is None else strip_accents)
    assert "tokenizer.huggingface.json" not in keys
    assert open_checkpoint("m.gguf").tokenizer().encode(text).ids == tokenizer.encode(text)
