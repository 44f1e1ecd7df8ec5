"""The settings of windows, YaRN, latent attention and experts are followed as in transformers, or refused by name."""

import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch
import transformers
from tiny_models import FAMILY_CONFIGS, YARN, edit_json, reference

import graphsdk as gs
from graphsdk.cli import main

TOKENS = np.random.default_rng(0).integers(3, 259, (1, 12))
FULL, SLIDING = "full_attention", "sliding_attention"
LONG_YARN = YARN | {"original_max_position_embeddings": 300}  # The blend begins and ends within a head.
# These are in the config.json that DeepSeek publishes, and transformers reads none of them.
OF_DEEPSEEKS_CODE = {"ep_size": 1, "moe_layer_freq": 1, "scoring_func": "sigmoid", "topk_method": "noaux_tc"}


def assert_follows_transformers(folder):
    ((logits,),) = gs.simulate(gs.models.build_graph(folder, kv_cache=False), {"tokens": TOKENS})
    np.testing.assert_allclose(logits, reference(folder)(torch.tensor(TOKENS)).logits.detach(), atol=1e-4)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"beta_fast": 8, "beta_slow": 2.5},
        {"beta_fast": 0, "beta_slow": None, "mscale": 0, "mscale_all_dim": 2},
        {"beta_fast": 4, "beta_slow": 4, "truncate": False},
        {"beta_fast": 1, "beta_slow": 16},
        {"truncate": False},
        {"truncate": None},
        {"attention_factor": 0.8, "mscale": 2, "mscale_all_dim": 1},
        {"mscale": 2.0},
        {"mscale": 2.0, "mscale_all_dim": 0.5},
        {"factor": 0.5},
        {"factor": None, "original_max_position_embeddings": 20},
        {"original_max_position_embeddings": 4},
    ],
    ids=str,
)
def test_each_parameter_of_yarn_is_followed(copy_of, changes):
    edit_json(copy_of("llama3") / "config.json", rope_parameters=LONG_YARN | changes)
    assert_follows_transformers("model")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen2", *FAMILY_CONFIGS])
def test_every_family_takes_yarn_under_the_older_keys(copy_of, name):
    scaling = {"type": "yarn", "factor": 3, "mscale": 1.0, "mscale_all_dim": 1.0}
    edit_json(copy_of(name) / "config.json", "rope_parameters", rope_scaling=scaling)
    assert_follows_transformers("model")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "absent", "changes"),
    [
        ("llama", [], {"rope_parameters": LONG_YARN, "original_max_position_embeddings": 40}),
        ("mistral", [], {"sliding_window": None}),
        ("mistral", [], {"sliding_window": 1}),
        ("mistral", ["sliding_window", "max_position_embeddings"], {"attention_bias": False, "mlp_bias": False}),
        ("mistral", [], {"layer_types": [FULL, SLIDING]}),
        ("mixtral", ["sliding_window", "rms_norm_eps", "rope_parameters", "num_experts_per_tok"], {}),
        ("mixtral", ["num_local_experts"], {"num_experts": 4, "router_jitter_noise": 0.5, "num_experts_per_tok": 1}),
        ("mixtral", [], {"num_experts_per_tok": 4, "hidden_act": "gelu"}),
        ("qwen2 with windows", ["layer_types"], {}),
        ("qwen2 with windows", ["layer_types"], {"sliding_window": None}),
        ("qwen2 with windows", ["layer_types", "max_window_layers"], {}),
        ("qwen3", ["layer_types"], {"max_window_layers": 0}),
        ("qwen3", ["layer_types"], {"max_window_layers": 0, "use_sliding_window": False}),
        ("qwen3_moe", ["num_local_experts", "norm_topk_prob"], {"num_experts": 5, "max_window_layers": 4}),
        ("deepseek_v3", [], OF_DEEPSEEKS_CODE),
        ("deepseek_v3", ["rope_interleave", "norm_topk_prob", "routed_scaling_factor", "head_dim", "qk_head_dim"], {}),
        ("deepseek_v3", [], {"rope_interleave": None, "norm_topk_prob": None, "routed_scaling_factor": 0.5}),
        ("deepseek_v3", [], {"n_group": 1, "topk_group": 1}),
        ("deepseek_v3", [], {"n_group": 3, "topk_group": 1, "num_experts_per_tok": 4}),
        ("deepseek_v3", [], {"rope_parameters": {"rope_type": "linear", "factor": 3.0, "mscale_all_dim": 1.0}}),
    ],
)
def test_settings_are_followed(copy_of, name, absent, changes):
    edit_json(copy_of(name) / "config.json", *absent, **changes)
    assert_follows_transformers("model")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Initializing zero-element tensors")
@pytest.mark.parametrize(("name", "key"), [("deepseek_v3", "n_shared_experts"), ("qwen3_moe", "num_experts")])
def test_a_count_of_experts_may_be_0(name, key):
    config = FAMILY_CONFIGS[name]()
    setattr(config, key, 0)
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained("model")
    assert_follows_transformers("model")


@pytest.mark.parametrize("name", FAMILY_CONFIGS)
def test_every_key_that_transformers_writes_is_known(copy_of, name):
    folder = copy_of(name)
    transformers.AutoConfig.from_pretrained(folder).to_json_file(folder / "config.json", use_diff=False)
    assert gs.models.build_graph(folder).name in name


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("mistral", "attention_bias", True),
        ("mistral", "layer_types", [SLIDING]),
        ("mistral", "rope_parameters", YARN | {"rope_theta": 1}),
        ("mistral", "rope_parameters", YARN | {"beta_fast": -1}),
        ("mistral", "rope_parameters", YARN | {"mscale": False}),
        ("mistral", "rope_parameters", YARN | {"truncate": "no"}),
        ("mistral", "rope_parameters", YARN | {"rope_type": "longrope"}),
        ("mixtral", "layer_types", [FULL, SLIDING]),
        ("mixtral", "norm_topk_prob", False),
        ("mixtral", "num_experts_per_tok", 5),
        ("qwen3", "layer_types", [FULL, "chunked_attention"]),
        ("qwen3", "mlp_bias", True),
        ("qwen3_moe", "mlp_only_layers", ["3"]),
        ("deepseek_v3", "scoring_func", "softmax"),
        ("deepseek_v3", "topk_method", "greedy"),
        ("deepseek_v3", "moe_layer_freq", 2),
        ("deepseek_v3", "n_group", 5),
        ("deepseek_v3", "n_group", 12),
        ("deepseek_v3", "topk_group", 5),
        ("deepseek_v3", "num_experts_per_tok", 7),
        ("deepseek_v3", "num_key_value_heads", 3),
        ("deepseek_v3", "head_dim", 16),
        ("deepseek_v3", "qk_rope_head_dim", 5),
        ("deepseek_v3", "sliding_window", 4),
        ("deepseek_v3", "quantization_config", {"quant_method": "fp8"}),
    ],
)
def test_what_cannot_be_followed_is_refused_by_name(copy_of, name, key, value):
    edit_json(copy_of(name) / "config.json", **{key: value})
    with pytest.raises(gs.ModelError, match=key):
        gs.models.build_graph("model")


@pytest.mark.parametrize("name", ["mixtral", "stacked qwen3_moe", "deepseek_v3"])
def test_absurd_numbers_are_refused_by_name(copy_of, name):
    path = copy_of(name) / "config.json"
    config = json.loads(path.read_text())
    harmless = ("initializer_range", "pretraining_tp", "dropout", "token_id", "coef", "noise", "predict_layers")
    keys = [key for key, value in config.items() if type(value) in (int, float) and not key.endswith(harmless)]
    rope = config["rope_parameters"]
    for value in (-1, 10**400, math.nan, "8", [8], True):
        for edit in [{key: value} for key in keys] + [{"rope_parameters": rope | {key: value}} for key in rope]:
            path.write_text(json.dumps(config | edit))
            with pytest.raises(gs.ModelError, match=next(iter(edit))):
                gs.models.build_graph("model")


def test_a_setting_that_transformers_passes_over_is_warned_of(copy_of):
    edit_json(copy_of("stacked qwen3_moe") / "config.json", max_window_layers=1)
    with pytest.warns(UserWarning, match="follow max_window_layers"):
        assert_follows_transformers("model")


def test_a_prediction_layer_is_passed_over_but_an_ordinary_one_is_warned_of(copy_of):
    path = copy_of("deepseek_v3") / "model.safetensors"
    tensors = safetensors.numpy.load_file(path)
    tensors |= {name.replace("layers.1.", "layers.2."): tensor for name, tensor in tensors.items()}
    safetensors.numpy.save_file(tensors, path, {"format": "pt"})
    with pytest.warns(UserWarning, match="does not use the stored model.layers.2"):
        gs.models.build_graph("model")
    tensors["model.layers.2.eh_proj.weight"] = np.ones((48, 96), np.float32)
    safetensors.numpy.save_file(tensors, path, {"format": "pt"})
    assert_follows_transformers("model")


@pytest.mark.parametrize("name", ["mistral", "mixtral", "qwen3", "qwen3_moe", "deepseek_v3"])
def test_gguf_refuses_the_families_that_it_cannot_hold(tiny, capsys, name):
    assert main(["quantize", str(tiny(name)), "m.gguf", "q8_0"]) == 1
    assert f"has the architecture '{name}'" in capsys.readouterr().err
    assert not Path("m.gguf").exists()


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("llama", {"rope_parameters": YARN}, "rope_type = 'yarn'"),
        ("qwen2 with windows", {}, "use_sliding_window = True"),
    ],
)
def test_gguf_refuses_yarn_and_windows(copy_of, capsys, name, changes, message):
    edit_json(copy_of(name) / "config.json", **changes)
    assert main(["quantize", "model", "m.gguf", "f32"]) == 1
    assert message in capsys.readouterr().err
    assert not Path("m.gguf").exists()


@pytest.mark.parametrize("name", ["mixtral", "stacked qwen3_moe", "deepseek_v3"])
def test_a_mixture_is_not_quantized_while_it_loads(tiny, name):
    with pytest.raises(gs.ModelError, match="mixture of experts.*without quantize"):
        gs.models.generate(tiny(name), "a", quantize="q8_0")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mistral", "qwen3"])
def test_a_dense_model_is_quantized_while_it_loads(shared_ranks, tiny, name):
    config = FAMILY_CONFIGS[name]()
    config.hidden_size, config.intermediate_size = 96, 64  # wide enough for blocks
    shutil.copytree(tiny(name), "model")  # for its tokenizer
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained("model")
    options = {"max_new_tokens": 8, "nproc": 2, "engine": "onnxruntime"}
    plain, rounded, coarse = (
        gs.models.generate("model", "héllo", quantize=kind, **options).token_ids for kind in (None, "f16", "q4_0")
    )
    assert rounded == plain != coarse
    graph = gs.models.build_graph("model", kv_cache=False)
    exact, close = (gs.simulate(own, {"tokens": TOKENS})[0][0] for own in (graph, gs.quantize(graph, "q8_0")))
    assert 0 < np.linalg.norm(close - exact) < 0.1 * np.linalg.norm(exact)
