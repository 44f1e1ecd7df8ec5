"""With the extra `models`: a tiny folder and its GGUF files, a chat template, and a download from Hugging Face."""

import json
import os
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import safetensors.numpy
import tokenizers
from common import assert_extras, command

import graphsdk as gs
from graphsdk.ir.weights import blocks

WIDTH, SPECIAL_TOKENS = 64, ["<end>", "<user>", "<bot>"]
TEMPLATE = "{% for m in messages %}<user>{{ m.content }}{{ eos_token }}{% break %}{% endfor %}<bot>"
# Sandboxes before jinja2 3.1.6 let the attr filter hand out str.format, which reads any attribute.
ESCAPING_TEMPLATE = '{{ ("{0.__class__.__name__.upper}" | attr("format"))(messages) }}'


def write_tiny_llama(folder):
    folder.mkdir()
    alphabet = [*SPECIAL_TOKENS, *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "th"]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({t: at for at, t in enumerate(alphabet)}, [("t", "h")]))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.save(str(folder / "tokenizer.json"))
    write_template(folder, TEMPLATE)

    config = {"model_type": "llama", "vocab_size": len(alphabet), "hidden_size": WIDTH, "intermediate_size": WIDTH}
    config |= {"num_hidden_layers": 1, "num_attention_heads": 4, "max_position_embeddings": 64, "eos_token_id": 0}
    (folder / "config.json").write_text(json.dumps(config))

    shapes = dict.fromkeys(["model.embed_tokens", "lm_head"], (len(alphabet), WIDTH)) | {"model.norm": (WIDTH,)}
    shapes |= {f"model.layers.0.{name}_layernorm": (WIDTH,) for name in ("input", "post_attention")}
    shapes |= {f"model.layers.0.self_attn.{name}_proj": (WIDTH, WIDTH) for name in "qkvo"}
    shapes |= {f"model.layers.0.mlp.{name}_proj": (WIDTH, WIDTH) for name in ("gate", "up", "down")}
    rng = np.random.default_rng(0)
    weights = {f"{name}.weight": 0.3 * rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    safetensors.numpy.save_file(weights, folder / "model.safetensors")


def write_template(folder, template):
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<end>", "chat_template": template}))


def generated(model, *flags):
    return json.loads(command("generate", model, "--max-new-tokens", 6, "--json", *flags))["token_ids"]


def logits_of(model):
    return gs.simulate(gs.models.build_graph(model), {"tokens": [[5, 80, 200]], "position": 0})[0][0]


def quantize():
    exact = logits_of("tiny")
    for name, tolerance in (("f32", 1e-5), ("q8_0", 0.05), ("q4_0", 0.5)):
        command("quantize", "tiny", f"{name}.gguf", name)
        assert name.upper() in {tensor.tensor_type.name for tensor in gguf.GGUFReader(f"{name}.gguf").tensors}
        error = np.linalg.norm(logits_of(f"{name}.gguf") - exact) / np.linalg.norm(exact)
        assert error < tolerance, f"{name} is off by {error:.1%}"


def decode_the_types_of_stock_files():
    for name in ("Q2_K", "Q4_K", "Q6_K", "IQ4_XS", "TQ2_0", "MXFP4", "NVFP4"):
        assert blocks.can_decode(name), f"gguf cannot decode {name}"


def chat():
    """The template and the tokenizer that went through GGUF, on two ranks, against the folder and a typed prompt."""
    typed = generated("tiny", "--prompt", "<user>the thing<end><bot>")
    assert len(typed) == 6
    assert generated("f32.gguf", "--prompt", "the thing", "--chat", "--nproc", 2) == typed


def keep_a_template_in_its_sandbox():
    write_template(Path("tiny"), ESCAPING_TEMPLATE)
    assert "unsafe" in command("generate", "tiny", "--prompt", "x", "--chat", status=1)


def download():
    texts = ["A cat sits on the mat.", "A kitten is on the rug.", "Interest rates rose again."]
    embed = [sys.executable, "-m", "graphsdk", "embed", "sentence-transformers/all-MiniLM-L6-v2", *texts, "--json"]
    outputs = [
        subprocess.check_output(embed, env=os.environ | {"HF_HUB_CACHE": "hub", "HF_HUB_OFFLINE": offline}, timeout=600)
        for offline in ("0", "1")
    ]
    assert outputs[0] == outputs[1]
    cat, kitten, rates = np.array(json.loads(outputs[0])["embeddings"])
    assert cat @ kitten > 0.5 > 0.2 > cat @ rates


assert_extras("models")
write_tiny_llama(Path("tiny"))
quantize()
decode_the_types_of_stock_files()
chat()
keep_a_template_in_its_sandbox()
download()
