"""Folders of sentence-transformers, in the older and the current layout, against that library."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import sentence_transformers
import torch
from sentence_transformers.sentence_transformer import modules
from tiny_models import CORPUS, MINI, downloaded, edit_json

import graphsdk as gs

TEXTS = ["The Quick brown fox.", "", "It's naïve [SEP] to sleep"]
MODES = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
WIDTH = 128


def assert_follows_the_library(folder, texts=TEXTS, runner=None):
    theirs = sentence_transformers.SentenceTransformer(
        str(folder), device="cpu", local_files_only=Path(folder).exists()
    )
    np.testing.assert_allclose(gs.models.embed(folder, texts, runner), theirs.encode(texts), atol=5e-5)


def saved_by_the_library(bert, *later, max_seq_length=None, **options):
    transformer = modules.Transformer(str(bert), max_seq_length=max_seq_length)
    model = sentence_transformers.SentenceTransformer(modules=[transformer, *later], device="cpu", **options)
    model.save("saved", create_model_card=False)
    return Path("saved")


def in_older_layout(folder, *later, transformer="", **flags):
    paths = [(transformer, "Transformer"), ("1_Pooling", "Pooling"), *((f"2_{kind}", kind) for kind in later)]
    entries = [
        {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for index, (path, kind) in enumerate(paths)
    ]
    (folder / "modules.json").write_text(json.dumps(entries))
    (folder / "1_Pooling").mkdir()
    edit_json(folder / "1_Pooling" / "config.json", word_embedding_dimension=WIDTH, **flags)
    return folder


@pytest.mark.parametrize("include_prompt", [True, False])
def test_every_pooling_mode_with_a_prompt(copy_of, include_prompt):
    pooling = modules.Pooling(WIDTH, MODES[::-1], include_prompt=include_prompt)
    prompts = {"prompts": {"query": "the dog: ", "other": "no"}, "default_prompt_name": "query"}
    assert_follows_the_library(saved_by_the_library(copy_of("bert"), pooling, **prompts))


@pytest.mark.slow
@pytest.mark.parametrize("backend", [("gloo", "torch"), ("shm", "onnxruntime")], ids="-".join)
def test_dense_layers_and_fewer_dimensions_on_two_ranks(copy_of, world, backend):
    torch.manual_seed(0)
    activations = [torch.nn.Identity(), torch.nn.ReLU(), torch.nn.GELU(), torch.nn.SiLU(), torch.nn.Sigmoid()]
    later = [modules.Pooling(WIDTH, MODES), modules.Dense(6 * WIDTH, 32), modules.Dropout()]
    later += [modules.Dense(32, 32, bias=False, activation_function=function) for function in activations]
    for module in later[3:]:  # The default scale would wash the texts' differences out.
        torch.nn.init.normal_(module.linear.weight, std=0.3)
    folder = saved_by_the_library(copy_of("bert"), *later, modules.Normalize(), truncate_dim=20)
    assert_follows_the_library(folder, runner=world(2, *backend))


@pytest.mark.parametrize(
    ("file", "side"),
    [
        ("tokenizer_config.json", {"truncation_side": "right"}),
        ("tokenizer_config.json", {"truncation_side": "left"}),
        (
            "tokenizer.json",
            {"truncation": {"direction": "Left", "max_length": 5, "strategy": "OnlyFirst", "stride": 0}},
        ),
    ],
)
def test_the_current_layout_keeps_its_limit_in_the_tokenizer(copy_of, file, side):
    folder = saved_by_the_library(copy_of("bert"), modules.Pooling(WIDTH, "cls"), max_seq_length=11)
    edit_json(folder / file, **side)
    with pytest.warns(UserWarning, match="text 2: cut to 11 tokens"):
        assert_follows_the_library(folder, ["fox", CORPUS[0]])


@pytest.mark.parametrize(
    "flags",
    [
        {},
        {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False},
        {f"pooling_mode_{flag}": True for flag in ("lasttoken", "mean_sqrt_len_tokens", "max_tokens", "cls_token")},
        {"pooling_mode_weightedmean_tokens": True, "pooling_mode_mean_tokens": True},
    ],
)
def test_pooling_flags_of_the_older_layout(copy_of, flags):
    assert_follows_the_library(in_older_layout(copy_of("bert"), **flags))


def test_a_transformer_in_a_subfolder_with_lower_case_and_a_limit(copy_of):
    folder = Path("older")
    folder.mkdir()
    shutil.move(copy_of("cased bert"), folder / "0_Transformer")
    in_older_layout(folder, "Normalize", transformer="0_Transformer")
    edit_json(folder / "config.json", __version__="1.2.0")
    edit_json(folder / "0_Transformer" / "sentence_bert_config.json", max_seq_length=20, do_lower_case=True)
    with pytest.warns(UserWarning, match="text 4: cut to 20 tokens"):
        assert_follows_the_library(folder, [*TEXTS, CORPUS[0]])


def test_a_limit_beyond_the_positions_is_cut_to_them(copy_of):
    edit_json(in_older_layout(copy_of("bert")) / "sentence_bert_config.json", max_seq_length=512)
    with pytest.warns(UserWarning, match="cut to 40 tokens"):
        gs.models.embed("model", ["dog " * 99])


def test_a_plain_bert_gives_normalised_means(copy_of):
    folder = copy_of("bert")
    plain = gs.models.embed(folder, TEXTS)
    edit_json(folder / "sentence_bert_config.json", max_seq_length=30)
    with pytest.warns(UserWarning, match=r"but no modules.json"):
        gs.models.build_graph(folder)
    np.testing.assert_array_equal(gs.models.embed(in_older_layout(folder, "Normalize"), TEXTS), plain)
    assert_follows_the_library(folder)


@pytest.mark.parametrize(
    ("file", "key", "value"),
    [
        ("sentence_bert_config.json", "max_seq_length", "256"),
        ("sentence_bert_config.json", "max_seq_length", 2),
        ("sentence_bert_config.json", "do_lower_case", "false"),
        ("sentence_bert_config.json", "transformer_task", "fill-mask"),
        ("sentence_bert_config.json", "tokenizer_args", {"do_lower_case": False}),
        ("sentence_bert_config.json", "processing_kwargs", {"text": {"max_length": 8}}),
        ("tokenizer_config.json", "model_max_length", -1),
        ("tokenizer_config.json", "truncation_side", "middle"),
        ("config_sentence_transformers.json", "default_prompt_name", "absent"),
        ("config_sentence_transformers.json", "prompts", ["query: "]),
        ("config_sentence_transformers.json", "model_type", "SparseEncoder"),
        ("config_sentence_transformers.json", "truncate_dim", 0),
        ("1_Pooling/config.json", "pooling_mode", "median"),
        ("1_Pooling/config.json", "pooling_mode", []),
        ("1_Pooling/config.json", "pooling_mode_cls_token", "false"),
        ("2_Dense/config.json", "activation_function", "torch.nn.modules.activation.Mish"),
        ("2_Dense/config.json", "use_residual", True),
        ("2_Dense/config.json", "module_input_name", "token_embeddings"),
        ("2_Dense/config.json", "in_features", 64),
    ],
)
def test_what_cannot_be_followed_is_refused_by_name(copy_of, file, key, value):
    folder = with_dense_layer(copy_of("bert"))
    edit_json(folder / file, **{key: value})
    with pytest.raises(gs.ModelError, match=key):
        gs.models.embed(folder, TEXTS)


def with_dense_layer(folder):
    (in_older_layout(folder, "Dense") / "2_Dense").mkdir()
    edit_json(folder / "2_Dense" / "config.json", in_features=WIDTH, out_features=4)
    tensors = {"linear.weight": np.ones((4, WIDTH), np.float32), "linear.bias": np.ones(4, np.float32)}
    safetensors.numpy.save_file(tensors, folder / "2_Dense" / "model.safetensors")
    return folder


def test_a_dense_layer_needs_its_own_weights(copy_of):
    folder = with_dense_layer(copy_of("bert"))
    edit_json(folder / "2_Dense" / "config.json", bias=False)
    with pytest.raises(gs.ModelError, match=r"calls for exactly linear.weight \[4, 128\]"):
        gs.models.build_graph(folder)
    (folder / "2_Dense" / "model.safetensors").rename(folder / "2_Dense" / "pytorch_model.bin")
    with pytest.raises(gs.ModelError, match=r"no 2_Dense/model.safetensors"):
        gs.models.build_graph(folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda entries: entries[:1], "no Pooling module"),
        (lambda entries: entries[1:], "module Pooling"),
        (lambda entries: [*entries, entries[2] | {"type": "sentence_transformers.models.LayerNorm"}], "LayerNorm"),
        (lambda entries: [entries[0], entries[1] | {"type": "own.Pooling"}], "own.Pooling"),
        (lambda entries: [*entries, entries[2] | {"type": "sentence_transformers.models.Dense"}], "module Dense"),
        (lambda entries: [entries[0], entries[1] | {"path": "../1_Pooling"}], "path in modules.json"),
        (lambda entries: [entries[0], entries[1] | {"path": "absent"}], "absent/config.json"),
        (lambda entries: entries[0], "must hold a JSON list"),
    ],
)
def test_other_lists_of_modules_are_refused(copy_of, change, message):
    path = in_older_layout(copy_of("bert"), "Normalize") / "modules.json"
    path.write_text(json.dumps(change(json.loads(path.read_text()))))
    with pytest.raises(gs.GraphSDKError, match=message):
        gs.models.embed("model", TEXTS)


@pytest.mark.parametrize(
    "file", ["sentence_bert_config.json", "config_sentence_transformers.json", "1_Pooling/config.json"]
)
def test_an_unknown_key_is_warned_of(copy_of, file):
    edit_json(in_older_layout(copy_of("bert")) / file, whiten=True)
    with pytest.warns(UserWarning, match=f"does not follow whiten in {file}"):
        gs.models.build_graph("model")


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize(("name", "limit"), [(MINI, 256), ("intfloat/e5-small-v2", 512)])
def test_real_models_on_long_texts(name, limit):
    assert_follows_the_library(downloaded(name))
    with pytest.warns(UserWarning, match=f"cut to {limit} tokens"):
        assert_follows_the_library(name, [CORPUS[0] * 7 + "Paris is the capital of France. " * 60])
