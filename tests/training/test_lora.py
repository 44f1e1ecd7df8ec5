"""Fine-tuning pretrained models through GraphBuilder.inline, against transformers."""

import lora
import numpy as np
import pytest
import safetensors.numpy
import torch

import graphsdk as gs
from graphsdk import DataType, ops


def torch_lora_losses(tokens, steps):
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(lora.MODEL).eval().requires_grad_(False)
    factors = {name: torch.tensor(first, requires_grad=True) for name, first in lora.first_factors().items()}
    optimizer = torch.optim.AdamW(factors.values(), lora.LEARNING_RATE, weight_decay=0)
    losses = []
    for _ in range(steps):
        adapted = {
            name: model.get_parameter(name) + factors[f"{name}.lora_A"] @ factors[f"{name}.lora_B"]
            for name in lora.ADAPTED
        }
        logits = torch.func.functional_call(model, adapted, (tokens[:, :-1],)).logits
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


@pytest.mark.slow
def test_the_lora_sample_follows_torchs_loss():
    tokens = lora.tokenized_texts()
    losses = lora.fine_tune(tokens, steps=5, checkpoint="lora.safetensors")
    wanted = torch_lora_losses(torch.tensor(tokens), steps=5)
    print("largest difference:", np.abs(np.subtract(losses, wanted)).max())
    np.testing.assert_allclose(losses, wanted, rtol=0, atol=1e-4)
    assert losses[-1] < losses[0] - 0.1
    assert lora.first_factors().keys() <= safetensors.numpy.load_file("lora.safetensors").keys()


@pytest.mark.slow
def test_a_llama_trains_exactly_its_parameters_with_torchs_gradients():
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=50, num_hidden_layers=2, **sizes))
    model.save_pretrained("llama")
    tokens = torch.randint(50, (3, 7))
    wanted = model(tokens).logits
    (wanted**2).sum().backward()

    b = gs.GraphBuilder()
    ids = b.create_input(0, name="ids", data_type=DataType.DT_INT64, shape=["texts", "tokens"])
    (logits,) = b.inline(gs.models.build_graph("llama", kv_cache=False), [ids], trainable=True)
    parameters = dict(model.named_parameters())
    assert logits.shape == ("texts", "tokens", 50) and b.variables.keys() == parameters.keys()
    gradients = gs.grad(logits * logits, [b.variables[name] for name in parameters])
    (cached,) = b.inline(
        gs.models.build_graph("llama", capacity=8), {"tokens": ops.Reshape(ids[0], [1, -1]), "position": 0}
    )
    got, got_cached, *got_gradients = gs.simulate(b.build_and_reset([logits, cached, *gradients]), {"ids": tokens})[0]
    np.testing.assert_allclose(got, wanted.detach(), atol=1e-5)
    np.testing.assert_allclose(got_cached, wanted.detach()[:1], atol=1e-5)
    for gradient, parameter in zip(got_gradients, parameters.values(), strict=True):
        np.testing.assert_allclose(gradient, parameter.grad, rtol=1e-3, atol=1e-4)
