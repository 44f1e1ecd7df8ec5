"""A model builds from config.json alone, and its graph is that of the model with weights."""

import json
import math
import tracemalloc
from pathlib import Path

import pytest
import torch
import transformers
from gguf_files import write_llama
from tiny_models import CONFIGS, FAMILY_CONFIGS, FOR_GGUF

import graphsdk as gs
from graphsdk.ir import dtypes
from graphsdk.models.catalog import build_from, open_checkpoint, stored_dtype

SMALL = {"model_type": "llama", "vocab_size": 96, "hidden_size": 64, "intermediate_size": 80}
SMALL |= {"num_hidden_layers": 2, "num_attention_heads": 4}
LLAMA_70B = {
    "architectures": ["LlamaForCausalLM"],
    "attention_bias": False,
    "attention_dropout": 0.0,
    "bos_token_id": 128000,
    "eos_token_id": [128001, 128008, 128009],
    "hidden_act": "silu",
    "hidden_size": 8192,
    "initializer_range": 0.02,
    "intermediate_size": 28672,
    "max_position_embeddings": 131072,
    "mlp_bias": False,
    "model_type": "llama",
    "num_attention_heads": 64,
    "num_hidden_layers": 80,
    "num_key_value_heads": 8,
    "pretraining_tp": 1,
    "rms_norm_eps": 1e-05,
    "rope_scaling": {
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
        "rope_type": "llama3",
    },
    "rope_theta": 500000.0,
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
    "transformers_version": "4.42.3",
    "use_cache": True,
    "vocab_size": 128256,
}
LLAMA_405B = LLAMA_70B | {"hidden_size": 16384, "intermediate_size": 53248}
LLAMA_405B |= {"num_attention_heads": 128, "num_hidden_layers": 126}
FP8 = {"activation_scheme": "dynamic", "fmt": "e4m3", "quant_method": "fp8", "weight_block_size": [128, 128]}
REAL_SIZES = {
    "llama 70B": lambda: transformers.LlamaConfig(**json.loads(json.dumps(LLAMA_70B))),
    "llama 405B": lambda: transformers.LlamaConfig(**json.loads(json.dumps(LLAMA_405B))),
    "mixtral 8x7B": transformers.MixtralConfig,
    "deepseek 671B": transformers.DeepseekV3Config,
    "qwen3_moe at its defaults": transformers.Qwen3MoeConfig,
    "gpt2 124M": transformers.GPT2Config,
}
TINY_SIZES = CONFIGS | FAMILY_CONFIGS


def config_file(values, name="settings.json"):
    Path(name).write_text(json.dumps(values))
    return name


def weightless(values, **options):
    return gs.models.build_graph(config_file(values), weights=False, **options)


def types_of(graph):
    return [(node.op.name, [(type.dtype, type.shape) for type in node.types]) for node in graph.nodes]


@pytest.mark.parametrize("name", [*TINY_SIZES, *(pytest.param(name, marks=pytest.mark.slow) for name in REAL_SIZES)])
def test_the_parameters_are_as_many_as_in_transformers(name):
    config = (TINY_SIZES | REAL_SIZES)[name]()
    config.save_pretrained("model")
    graph = build_from(open_checkpoint("model", weights=False), kv_cache=False, dtype="bf16", training=True)
    with torch.device("meta"):
        want = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    assert sum(math.prod(node.type.sizes) for node in graph.nodes if node.is_variable) == want


def test_bert_has_as_many_parameters_as_in_transformers():
    config = FOR_GGUF["bert"]()
    config.save_pretrained("model")
    graph = gs.models.build_graph("model", weights=False, dtype="fp16")
    with torch.device("meta"):
        want = transformers.BertModel(config, add_pooling_layer=False).num_parameters()
    assert sum(math.prod(node.type.sizes) for node in graph.missing_weights) == want
    assert [value.type.dtype for value in graph.outputs] == [dtypes.FP16] * 2


@pytest.mark.parametrize(
    ("name", "dtype"), [("llama", None), ("llama3", "fp16"), ("gpt2", "q4_0"), ("deepseek_v3", "bf16")]
)
def test_the_graph_is_that_of_the_model_with_weights(tiny, name, dtype):
    want = gs.models.build_graph(tiny(name), dtype=dtype)
    assert types_of(gs.models.build_graph(tiny(name), weights=False, dtype=dtype)) == types_of(want)


def test_a_gguf_file_gives_its_types_and_no_values():
    path = write_llama()
    graph = gs.models.build_graph(path, weights=False)
    assert types_of(graph) == types_of(gs.models.build_graph(path))
    matrices = [node for node in graph.nodes if node.is_constant and len(node.type.sizes) == 2]
    assert all(node.has_missing_weight for node in matrices)


def test_neither_the_memory_nor_the_saved_file_holds_anything_big():
    checkpoint = open_checkpoint(config_file(LLAMA_405B | {"num_hidden_layers": 1}), weights=False)
    tracemalloc.start()
    graph = build_from(checkpoint, capacity=131072, dtype="bf16")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 20e6
    program = gs.shard(graph, tp=2)
    assert not gs.check(program)
    program.graphs[0].save("saved/rank.pbtxt")
    assert sum(path.stat().st_size for path in Path("saved").iterdir()) < 200e3
    assert types_of(gs.load("saved/rank.pbtxt")) == types_of(program.graphs[0])


def test_a_quantized_model_shards_saves_and_loads():
    program = gs.shard(weightless(SMALL | {"intermediate_size": 128}, dtype="q4_0"), tp=2)
    loaded = [gs.load(path) for path in program.save("ranks")]
    assert not gs.check(loaded)
    for got, want in zip(loaded, program.graphs, strict=True):
        assert types_of(got) == types_of(want)
        quantized = [node for node in got.nodes if node.is_constant and node.type.dtype in dtypes.BLOCKS]
        assert all(node.has_missing_weight for node in quantized)
        assert {(64, 32), (64, 64)} <= {node.type.shape for node in quantized}  # halves of the output projections


def test_it_cannot_run():
    with pytest.raises(gs.GraphError, match="has no values.*weights=False"):
        gs.simulate(weightless(SMALL), {"tokens": [[1]], "position": 0})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_size": None}, "hidden_size in settings.json must be a whole number .* it is missing"),
        ({"vocab_size": "96"}, "vocab_size in settings.json must be a whole number .* it is '96'"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers in settings.json must be at most 4096"),
        ({"num_key_value_heads": 3}, "must be a divisor of num_attention_heads"),
        ({"model_type": None}, "model_type"),
        ({"model_type": ["llama"]}, "model_type"),
    ],
)
def test_a_wrong_setting_is_named(changes, message):
    with pytest.raises(gs.ModelError, match=message):
        weightless(SMALL | changes)


def test_a_misspelled_setting_is_warned_of():
    with pytest.warns(UserWarning, match="does not follow num_kv_heads"):
        weightless(SMALL | {"num_kv_heads": 2})


def test_a_dtype_takes_the_place_of_the_stored_quantization():
    weightless(SMALL | {"quantization_config": FP8}, dtype="bf16")
    with pytest.warns(UserWarning, match="does not follow quantization_config"):
        weightless(SMALL | {"quantization_config": FP8})
    with pytest.raises(gs.ModelError, match="quantization_config"):
        gs.models.build_graph(
            Path(config_file(SMALL | {"quantization_config": FP8}, "config.json")).parent, dtype="bf16"
        )


def test_a_config_file_must_exist_and_gives_no_weights():
    with pytest.raises(gs.ModelError, match="there is no file absent"):
        gs.models.build_graph("absent.json", weights=False)
    with pytest.raises(gs.ModelError, match="weights=False"):
        gs.models.build_graph(config_file(SMALL))


def test_a_config_file_may_have_any_name():
    assert gs.models.build_graph(config_file(SMALL, "llama-small.cfg"), weights=False).missing_weights


@pytest.mark.parametrize(
    ("keys", "want"),
    [
        ({}, None),
        ({"torch_dtype": "bfloat16"}, dtypes.BF16),
        ({"torch_dtype": "float32", "dtype": "float16"}, dtypes.FP16),
        ({"dtype": "auto"}, None),
    ],
)
def test_the_stored_dtype(keys, want):
    assert stored_dtype(open_checkpoint(config_file(SMALL | keys), weights=False)) is want
