"""Every key of config.json and every stored tensor is followed, harmless, or named."""

import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch
import transformers
from tiny_models import LLAMA3, edit_json, model_for_gguf, reference

import graphsdk as gs
from graphsdk.cli import main

TOKENS = [[5, 258, 17, 100, 3, 44, 9, 200]]


def assert_follows_transformers(folder):
    ((logits,),) = gs.simulate(gs.models.build_graph(folder), {"tokens": TOKENS, "position": 0})
    np.testing.assert_allclose(logits, reference(folder)(torch.tensor(TOKENS)).logits.detach(), atol=1e-4)


def edit_tensors(folder, change):
    path = folder / "model.safetensors"
    safetensors.numpy.save_file(change(safetensors.numpy.load_file(path)), path, {"format": "pt"})


def without(values, key):
    return {own: value for own, value in values.items() if own != key}


@pytest.mark.parametrize(
    ("name", "absent", "changes"),
    [
        ("llama3", [], {"original_max_position_embeddings": 8}),
        ("llama3", [], {"rope_parameters": without(LLAMA3, "original_max_position_embeddings")}),
        ("llama3", [], {"rope_parameters": LLAMA3 | {"high_freq_factor": 1.0}}),
        ("llama3", [], {"rope_parameters": LLAMA3 | {"high_freq_factor": 0.5}}),
        ("llama3", [], {"rope_scaling": LLAMA3, "rope_theta": 77}),
        ("llama", ["rope_parameters"], {"rope_scaling": {"type": "linear", "factor": 3.0}, "rope_theta": 77}),
        ("llama", ["max_position_embeddings"], {"rope_scaling": None, "is_causal": True, "sliding_window": 2048}),
        ("llama", [], {"add_cross_attention": False, "is_decoder": False, "pruned_heads": {}, "torchscript": False}),
        ("qwen2", [], {"sliding_window": 2, "use_sliding_window": False}),
        ("gpt2", [], {"num_attention_heads": 2}),
        ("gpt2", ["n_embd"], {"hidden_size": 32, "scale_attn_weights": False, "reorder_and_upcast_attn": True}),
    ],
)
def test_settings_are_followed(copy_of, name, absent, changes):
    folder = copy_of(name)
    edit_json(folder / "config.json", *absent, **changes)
    assert_follows_transformers(folder)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"logits_scaling": 8.0, "unset": None}, "follow logits_scaling in config.json"),
        ({"rope_parameters": {"factor": 4.0}}, "follow factor in rope_parameters of config.json"),
        ({"rope_scaling": {"type": "linear", "factor": 2.0}}, "follow rope_parameters in config.json"),
        ({"num_hidden_layers": 1}, "does not use the stored model.layers.1"),
        ({"attention_bias": False}, "does not use the stored .*q_proj.bias"),
    ],
)
def test_what_transformers_passes_over_is_warned_of(copy_of, changes, named):
    folder = copy_of("llama3")
    edit_json(folder / "config.json", **changes)
    with pytest.warns(UserWarning, match=named):
        assert_follows_transformers(folder)


@pytest.mark.parametrize("name", ["llama", "qwen2", "gpt2", "bert"])
def test_every_key_that_transformers_writes_is_known(copy_of, name):
    folder = copy_of(name)
    transformers.AutoConfig.from_pretrained(folder).to_json_file(folder / "config.json", use_diff=False)
    assert gs.models.build_graph(folder).name == name


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("llama", "partial_rotary_factor", 0),
        ("llama", "is_causal", False),
        ("llama", "sliding_window", 4),
        ("llama", "attention_chunk_size", 4),
        ("llama", "per_layer_config", {"0": {"rms_norm_eps": 1.0}}),
        ("llama", "rope_parameters", {"full_attention": {"rope_type": "linear", "factor": 2.0}}),
        ("llama", "rope_parameters", {"partial_rotary_factor": 0.5}),
        ("llama", "configuration_files", ["config.4.0.0.json"]),
        ("llama", "num_key_value_heads", 4),
        ("llama", "head_dim", 7),
        ("llama", "head_dim", 2**30),
        ("llama", "transformers_weights", "../model.safetensors"),
        ("qwen2", "layer_types", ["full_attention", "sliding_attention"]),
        ("gpt2", "n_head", 5),
        ("gpt2", "is_causal", False),
        ("bert", "position_embedding_type", ""),
        ("bert", "is_causal", True),
        ("bert", "num_attention_heads", 3),
    ],
)
def test_settings_that_change_the_numbers_are_refused_by_name(copy_of, name, key, value):
    folder = copy_of(name)
    edit_json(folder / "config.json", **{key: value})
    with pytest.raises(gs.ModelError, match=key):
        gs.models.build_graph(folder)


@pytest.mark.parametrize("name", ["llama3", "gpt2", "bert"])
def test_absurd_sizes_and_wrong_types_are_refused(copy_of, name):
    path = copy_of(name) / "config.json"
    config = json.loads(path.read_text())
    for_training = ("initializer_range", "pretraining_tp", "dropout", "prob", "pdrop", "token_id")
    numbers = [key for key, value in config.items() if type(value) in (int, float) and not key.endswith(for_training)]
    rope = config.get("rope_parameters", {})
    assert len(numbers) >= 6
    for value in (0, -1, 10**31, 10**400, math.inf, math.nan, "8", [8], {"a": 8}, True):
        edits = [{key: value} for key in numbers] + [{"rope_parameters": rope | {key: value}} for key in rope]
        for edit in edits:
            path.write_text(json.dumps(config | edit))
            with pytest.raises(gs.ModelError, match=next(iter(edit))):
                gs.models.build_graph("model")


@pytest.mark.parametrize("key", ["layer_types", "architectures", "rope_scaling", "hidden_act", "model_type"])
def test_a_number_in_place_of_a_name_or_a_list_is_refused(copy_of, key):
    edit_json(copy_of("llama") / "config.json", **{key: 1})
    with pytest.raises(gs.ModelError, match=key):
        gs.models.build_graph("model")


def test_an_adapter_is_refused(copy_of):
    folder = copy_of("llama")
    edit_json(folder / "adapter_config.json", peft_type="LORA")
    for _ in ("beside its base model", "alone"):
        with pytest.raises(gs.ModelError, match=r"adapter_config.json.*merge"):
            gs.models.build_graph(folder)
        (folder / "config.json").unlink(missing_ok=True)


def test_one_file_goes_before_a_stale_index_and_its_shards(copy_of):
    folder = copy_of("qwen2")
    negated = {name: -tensor for name, tensor in reference(folder).state_dict().items()}
    safetensors.torch.save_file(negated, folder / "model.safetensors", {"format": "pt"})
    assert (folder / "model.safetensors.index.json").exists()
    assert_follows_transformers(folder)


def test_the_config_may_name_the_weight_file(copy_of):
    folder = copy_of("llama")
    (folder / "other.safetensors").write_bytes((folder / "model.safetensors").read_bytes())
    edit_tensors(folder, lambda tensors: {name: -tensor for name, tensor in tensors.items()})
    edit_json(folder / "config.json", transformers_weights="other.safetensors")
    assert_follows_transformers(folder)


@pytest.mark.parametrize("weight_map", [{}, [], {"a": 1}, {"a": ""}, {"a": "../model.safetensors"}, {"a": "b\0"}])
def test_a_damaged_index_is_named(copy_of, weight_map):
    edit_json(copy_of("qwen2") / "model.safetensors.index.json", weight_map=weight_map)
    with pytest.raises(gs.ModelError, match=r"weight_map in model.safetensors.index.json"):
        gs.models.build_graph("model")


@pytest.mark.parametrize("head", ["alone", "different"])
@pytest.mark.parametrize(
    ("name", "embedding"), [("llama", "model.embed_tokens.weight"), ("gpt2", "transformer.wte.weight")]
)
def test_a_tied_head_stored_alone_or_with_other_values(copy_of, name, embedding, head):
    def change(tensors):
        others = without(tensors, embedding) if head == "alone" else tensors
        return others | {"lm_head.weight": -tensors[embedding]}

    folder = copy_of(name)
    edit_tensors(folder, change)
    assert_follows_transformers(folder)


def test_a_tied_head_stored_alone_is_quantized_as_the_embedding(tmp_path_factory):
    original = model_for_gguf("llama", tmp_path_factory.getbasetemp())
    embedding = "model.embed_tokens.weight"
    assert main(["quantize", str(shutil.copytree(original, "model")), "usual.gguf", "q8_0"]) == 0
    edit_tensors(Path("model"), lambda tensors: without(tensors, embedding) | {"lm_head.weight": tensors[embedding]})
    assert main(["quantize", "model", "head.gguf", "q8_0"]) == 0
    assert Path("head.gguf").read_bytes() == Path("usual.gguf").read_bytes()


@pytest.mark.parametrize(
    ("name", "prefix", "buffer"),
    [("llama", "model.", "layers.0.self_attn.rotary_emb.inv_freq"), ("gpt2", "transformer.", "h.0.attn.masked_bias")],
)
def test_names_without_their_prefix_and_stored_buffers(copy_of, name, prefix, buffer):
    def change(tensors):
        return {key.removeprefix(prefix): tensor for key, tensor in tensors.items()} | {buffer: np.ones(4, np.float32)}

    folder = copy_of(name)
    edit_tensors(folder, change)
    assert_follows_transformers(folder)
