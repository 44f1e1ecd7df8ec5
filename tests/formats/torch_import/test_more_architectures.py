"""torch's own layers, and transformers models whose operators the usual ones lack, against eager torch."""

import pytest
import torch
from torch import nn
from torch_calls import Function, assert_runs_as, assert_same, feeds_of, graph_of
from torch_models import ARCHITECTURES, Architecture, dynamic_shapes_for, inputs_for, settings_for, tiny_model

import graphsdk as gs

pytestmark = pytest.mark.slow

ONE_LAYER = {"num_hidden_layers": 1}
TEXT = ARCHITECTURES["bert"].config | ONE_LAYER
EXPERTS = ARCHITECTURES["mixtral"].config | ONE_LAYER
MODELS = {
    # Its rotary positions are complex numbers.
    "llama4": Architecture(
        "Llama4ForCausalLM", "decoder", EXPERTS | {"intermediate_size_mlp": 96, "attention_chunk_size": 4}
    ),
    # Its use_cache goes into **kwargs.
    "granite_moe": Architecture("GraniteMoeForCausalLM", "decoder", EXPERTS),
    # It has ALiBi, and one dimension for the batch and the heads.
    "bloom": Architecture("BloomForCausalLM", "decoder", {"vocab_size": 96, "hidden_size": 48, "n_layer": 1}),
    # It gathers scores by buckets of relative positions.
    "deberta_v2": Architecture(
        "DebertaV2Model",
        "encoder",
        TEXT | {"relative_attention": True, "position_buckets": 8, "pos_att_type": ["p2c", "c2p"]},
    ),
    # It rolls its windows, and builds their mask by writing into slices.
    "swin": Architecture(
        "SwinModel",
        "image",
        {"image_size": 32, "patch_size": 4, "embed_dim": 12, "depths": [2], "num_heads": [2], "window_size": 4},
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_model_matches_torch_at_other_sizes_and_sharded(name):
    architecture = MODELS[name]
    model, settings = tiny_model(architecture), settings_for(architecture)
    example = inputs_for(architecture, batch=2, length=7)
    graph = gs.from_torch(model, (), example | settings, dynamic_shapes_for(example))
    inputs = inputs_for(architecture, batch=3, length=11, seed=1)
    expected = model(**inputs, **settings).to_tuple()
    for graphs in (graph, gs.shard(graph, nproc=2)):
        assert_same(gs.simulate(graphs, feeds_of(inputs))[-1], expected)


def test_a_model_in_bfloat16():
    architecture = ARCHITECTURES["llama"]
    model = tiny_model(architecture, attn_implementation="eager", **ONE_LAYER).bfloat16()
    inputs = inputs_for(architecture, batch=2, length=7)
    (outputs,) = gs.simulate(gs.from_torch(model, (), inputs), feeds_of(inputs))
    assert_same(outputs, model(**inputs, use_cache=False).to_tuple())


def check_layers(forward, example_shape, shape, names, **layers):
    module = Function(forward, **layers).eval()
    graph = graph_of(module, {"x": torch.randn(example_shape)}, {"x": names})
    assert_runs_as(graph, module, {"x": torch.randn(shape)})


def test_recurrent_layers():
    torch.manual_seed(0)
    check_layers(
        lambda self, x: (self.lstm(x), self.gru(x), self.rnn(x), self.cell(x[0])),
        (3, 2, 4),
        (3, 5, 4),
        [None, "batch", None],
        lstm=nn.LSTM(4, 3, bidirectional=True),
        gru=nn.GRU(4, 3, num_layers=2),
        rnn=nn.RNN(4, 3, nonlinearity="relu"),
        cell=nn.LSTMCell(4, 3),
    )


def test_torchs_transformer():
    def forward(self, x):
        is_padding = torch.arange(x.shape[1]) > torch.arange(x.shape[0])[:, None] + 1
        causal = nn.Transformer.generate_square_subsequent_mask(x.shape[1])
        decoded = self.transformer(x, x * 2, tgt_mask=causal, tgt_is_causal=True, src_key_padding_mask=is_padding)
        return decoded, self.attention(x, x, x, key_padding_mask=is_padding)

    torch.manual_seed(0)
    check_layers(
        forward,
        (2, 5, 8),
        (3, 7, 8),
        ["batch", "seq", None],
        transformer=nn.Transformer(8, 2, 1, 1, 16, batch_first=True),
        attention=nn.MultiheadAttention(8, 2, add_bias_kv=True, batch_first=True),
    )


def test_a_unet_takes_images_of_other_sizes():
    def forward(self, x):
        skipped = self.first(x)
        deep = self.up(self.down(skipped))
        deep = nn.functional.interpolate(deep, skipped.shape[2:], mode="bilinear")
        return self.last(torch.cat([skipped, deep], 1))

    torch.manual_seed(0)
    check_layers(
        forward,
        (2, 3, 12, 16),
        (1, 3, 21, 10),
        ["batch", None, "height", "width"],
        first=nn.Sequential(nn.Conv2d(3, 4, 3, padding=1, padding_mode="reflect"), nn.GroupNorm(2, 4), nn.SiLU(True)),
        down=nn.Sequential(nn.MaxPool2d(2), nn.Conv2d(4, 8, 3, padding="same"), nn.Dropout2d(inplace=True), nn.RReLU()),
        up=nn.Sequential(nn.ConvTranspose2d(8, 4, 2, stride=2), nn.Upsample(scale_factor=2)),
        last=nn.utils.parametrizations.weight_norm(nn.Conv2d(8, 2, 1)),
    )
