"""`quantize` keeps all that a folder says, or refuses by name what GGUF cannot hold."""

import dataclasses
import json
import shutil
from pathlib import Path

import llama_cpp_programs as llama_cpp
import numpy as np
import pytest
import safetensors.numpy
import sentence_transformers
import transformers
from gguf_files import last_logits, stored_keys
from sentence_transformers.sentence_transformer import modules
from support import DATA
from tiny_models import CORPUS, edit_json, model_for_gguf

import graphsdk as gs
from graphsdk.cli import main
from graphsdk.models.catalog import open_checkpoint
from graphsdk.models.text import Vocabulary

TEXTS = ["The quick brown fox.", "Dogs sleep"]
WIDTH = 128


@pytest.fixture
def folder(tmp_path_factory):
    return lambda name: Path(shutil.copytree(model_for_gguf(name, tmp_path_factory.getbasetemp()), "model"))


def quantized(folder):
    assert main(["quantize", str(folder), "m.gguf", "f32"]) == 0
    return "m.gguf"


def sentence_model(bert, *later, max_seq_length=None, **options):
    """It is saved in the folder `saved`."""
    transformer = modules.Transformer(str(bert), max_seq_length=max_seq_length)
    model = sentence_transformers.SentenceTransformer(modules=[transformer, *later], device="cpu", **options)
    model.save("saved", create_model_card=False)
    return model


@pytest.mark.parametrize(("mode", "pooling_type"), [("mean", 1), ("cls", 2), ("lasttoken", 3)])
def test_pooling_is_written_and_followed(folder, mode, pooling_type):
    want = sentence_model(folder("bert"), modules.Pooling(WIDTH, mode), modules.Normalize()).encode(TEXTS)
    path = quantized("saved")
    assert stored_keys(path)["bert.pooling_type"] == pooling_type
    np.testing.assert_allclose(gs.models.embed(path, TEXTS), want, atol=1e-5)
    np.testing.assert_allclose(llama_cpp.embeddings(path, TEXTS[:1]), want[:1], atol=2e-3)


def test_the_other_sentence_settings_are_kept(folder):
    options = {"prompts": {"query": "the dog: "}, "default_prompt_name": "query", "truncate_dim": 20}
    sentence_model(folder("cased bert"), modules.Pooling(WIDTH, include_prompt=False), max_seq_length=17, **options)
    edit_json(Path("saved/sentence_bert_config.json"), do_lower_case=True)
    edit_json(Path("saved/tokenizer_config.json"), truncation_side="left")
    texts = [*TEXTS, CORPUS[0]]
    want = sentence_transformers.SentenceTransformer("saved", device="cpu", local_files_only=True).encode(texts)
    with pytest.warns(UserWarning, match="cut to 17 tokens"):
        np.testing.assert_allclose(gs.models.embed(quantized("saved"), texts), want, atol=5e-5)
    assert open_checkpoint("m.gguf").sentence_settings() == open_checkpoint("saved").sentence_settings()


@pytest.mark.parametrize(
    ("later", "message"),
    [
        ([modules.Pooling(WIDTH), modules.Dense(WIDTH, 8)], "has the Dense module 2_Dense"),
        ([modules.Pooling(WIDTH, "max")], "has the pooling max"),
        ([modules.Pooling(WIDTH, ["cls", "mean"])], "has the pooling cls and mean"),
    ],
)
def test_what_gguf_cannot_hold_is_refused(folder, capsys, later, message):
    sentence_model(folder("bert"), *later)
    assert main(["quantize", "saved", "m.gguf", "f32"]) == 1
    assert message in capsys.readouterr().err
    assert not Path("m.gguf").exists()


def test_a_tokenizer_that_splits_special_tokens_is_refused(folder, capsys):
    model = folder("llama")
    edit_json(model / "tokenizer_config.json", split_special_tokens=True)
    assert main(["quantize", str(model), "m.gguf", "f32"]) == 1
    assert "split_special_tokens" in capsys.readouterr().err


def test_rules_for_tokens_a_window_and_special_tokens_are_kept(folder):
    model = folder("llama")
    rules = {"repetition_penalty": 1.25, "no_repeat_ngram_size": 3, "min_new_tokens": 2, "begin_suppress_tokens": [9]}
    edit_json(model / "generation_config.json", bad_words_ids=[[4, 5]], suppress_tokens=[6], **rules)
    edit_json(model / "config.json", sliding_window=16)
    edit_json(model / "tokenizer_config.json", cls_token="<start>", chat_template="{{ cls_token }}a")
    original, file = open_checkpoint(model), open_checkpoint(quantized(model))
    assert dataclasses.asdict(file.token_rules()) == dataclasses.asdict(original.token_rules())
    assert Vocabulary(file).encode("x", chat=True) == Vocabulary(original).encode("x", chat=True)
    with pytest.raises(gs.ModelError, match="sliding_window = 16"):
        gs.models.build_graph("m.gguf", capacity=17)


@pytest.mark.parametrize("legacy", [False, True])
def test_a_llama_2_tokenizer_is_kept(folder, legacy):
    model = folder("llama")
    edit_json(model / "tokenizer_config.json", tokenizer_class="LlamaTokenizer", legacy=legacy)
    text = " The<end>fox  jumps"
    want = transformers.AutoTokenizer.from_pretrained(model).encode(text)
    assert open_checkpoint(quantized(model)).tokenizer().encode(text).ids == want
    assert "tokenizer.huggingface.json" not in stored_keys("m.gguf")


@pytest.mark.parametrize(("old", "new"), [("model.embed_tokens.", "lm_head."), ("model.", "")])
def test_other_names_of_a_tied_models_tensors(folder, old, new):
    model = folder("llama")
    want = last_logits(model)
    tensors = safetensors.numpy.load_file(model / "model.safetensors")
    renamed = {name.replace(old, new): tensor for name, tensor in tensors.items()}
    safetensors.numpy.save_file(renamed, model / "model.safetensors")
    np.testing.assert_array_equal(last_logits(quantized(model)), want)


@pytest.mark.filterwarnings("ignore:.*cut to 12 tokens")
def test_files_of_version_2_open_whole():
    """The expected values are those of sentence-transformers and transformers, for the folders of these files."""
    expected = json.loads((DATA / "gguf_2" / "expected.json").read_text())
    embeddings = gs.models.embed(DATA / "gguf_2" / "bert.gguf", expected["texts"])
    np.testing.assert_allclose(embeddings, expected["embeddings"], atol=1e-4)
    llama = open_checkpoint(DATA / "gguf_2" / "llama.gguf")
    np.testing.assert_allclose(last_logits(llama.path)[:16], expected["logits"], atol=1e-4)
    assert llama.end_tokens() == expected["end_tokens"]
    assert dataclasses.asdict(llama.token_rules()) == expected["token_rules"]
    assert llama.special_tokens()["cls_token"] == "<start>"
