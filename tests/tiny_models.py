"""Models with random weights, saved by transformers, with a tokenizer of one token for each byte."""

import functools
import json

import pytest
import tokenizers
import torch
import transformers

import graphsdk as gs
from graphsdk.formats import wire
from graphsdk.models.catalog import build_from, open_checkpoint
from graphsdk.models.decode_loop import generate_on_rank

SMOL, DISTIL = "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"
MINI = "sentence-transformers/all-MiniLM-L6-v2"
BACKENDS = {"torch": "gloo", "onnxruntime": "shm", "native": "shm"}  # the transport for each engine

LLAMA = {
    "vocab_size": 259,
    "hidden_size": 48,
    "intermediate_size": 70,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
}
LLAMA |= {"num_key_value_heads": 3, "max_position_embeddings": 64, "initializer_range": 0.2, "eos_token_id": 0}
GPT2 = {"vocab_size": 259, "n_embd": 32, "n_head": 4, "n_layer": 2, "n_positions": 64, "initializer_range": 0.2}
GPT2 |= {"bos_token_id": 0, "eos_token_id": 0}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 32, "rope_theta": 500.0}

CONFIGS = {
    "llama": lambda: transformers.LlamaConfig(**LLAMA, tie_word_embeddings=True),
    "llama3": lambda: transformers.LlamaConfig(
        **LLAMA, rope_parameters=dict(LLAMA3), head_dim=16, attention_bias=True, mlp_bias=True
    ),
    "qwen2": lambda: transformers.Qwen2Config(
        **LLAMA, rope_parameters={"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}
    ),
    "gpt2": lambda: transformers.GPT2Config(**GPT2, scale_attn_by_inverse_layer_idx=True),
}

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16, "rope_theta": 100.0}
WINDOW = {"use_sliding_window": True, "sliding_window": 4}
# transformers multiplies by experts only in widths that 4 divides.
EXPERTS = LLAMA | {"intermediate_size": 60, "moe_intermediate_size": 24, "num_experts_per_tok": 3}
DEEPSEEK = EXPERTS | {"num_key_value_heads": 6, "kv_lora_rank": 14, "qk_nope_head_dim": 10, "qk_rope_head_dim": 6}
DEEPSEEK |= {"n_routed_experts": 12, "n_group": 4, "topk_group": 2, "rms_norm_eps": 0.01}
FAMILY_CONFIGS = {
    "mistral": lambda: transformers.MistralConfig(**LLAMA, sliding_window=4, head_dim=16),
    "qwen2 with windows": lambda: transformers.Qwen2Config(**LLAMA, **WINDOW, max_window_layers=1),
    "qwen3": lambda: transformers.Qwen3Config(
        **LLAMA,
        **WINDOW,
        layer_types=["sliding_attention", "full_attention"],
        rope_parameters=dict(YARN),
        head_dim=16,
        attention_bias=True,
        tie_word_embeddings=True,
    ),
    "mixtral": lambda: transformers.MixtralConfig(
        **LLAMA | {"intermediate_size": 60}, head_dim=8, sliding_window=5, num_local_experts=4
    ),
    "qwen3_moe": lambda: transformers.Qwen3MoeConfig(
        **EXPERTS | {"num_hidden_layers": 4}, num_experts=5, decoder_sparse_step=2, mlp_only_layers=[3]
    ),
    "stacked qwen3_moe": lambda: transformers.Qwen3MoeConfig(**EXPERTS, **WINDOW, num_experts=6, norm_topk_prob=True),
    "deepseek_v3": lambda: transformers.DeepseekV3Config(
        **DEEPSEEK,
        q_lora_rank=20,
        v_head_dim=8,
        first_k_dense_replace=1,
        n_shared_experts=2,
        attention_bias=True,
        rope_parameters=YARN | {"mscale": 0.7, "mscale_all_dim": 1.3},
    ),
    "stacked deepseek_v3": lambda: transformers.DeepseekV3Config(
        **DEEPSEEK,
        q_lora_rank=None,
        v_head_dim=16,
        first_k_dense_replace=0,
        rope_interleave=False,
        norm_topk_prob=False,
    ),
}


@functools.cache
def tiny_model(name, root):
    torch.manual_seed(0)
    model, folder = transformers.AutoModelForCausalLM.from_config((CONFIGS | FAMILY_CONFIGS)[name]()), root / name
    for parameter in model.parameters():  # Biases and norms start as zeros and ones, which hide mistakes.
        parameter.data += torch.randn_like(parameter) * 0.1
    for buffer_name, buffer in model.named_buffers():
        if buffer_name.endswith("e_score_correction_bias"):
            buffer.normal_(-0.5, 0.3)  # Some of the corrected scores are below 0, so a mask of zeros would show.
    if name in ("qwen2", "mixtral"):
        model.to(torch.bfloat16).save_pretrained(folder, max_shard_size="30KB")
    else:
        model.save_pretrained(folder, save_original_format=not name.startswith("stacked"))
    alphabet = ["<end>", "<user>", "<bot>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({token: at for at, token in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = (
        tokenizers.pre_tokenizers.ByteLevel(False),
        tokenizers.decoders.ByteLevel(),
    )
    tokenizer.add_special_tokens(alphabet[:3])
    template = (
        "{% for m in messages %}\n<user>{{ m.content }}{{ eos_token }}{% endfor %}\n<bot>" if name == "llama" else None
    )
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<end>", chat_template=template
    ).save_pretrained(folder)
    return folder


WIDE = LLAMA | {"vocab_size": 420, "hidden_size": 128, "intermediate_size": 96, "num_attention_heads": 4}
WIDE |= {"num_key_value_heads": 2, "initializer_range": 0.1, "bos_token_id": 1}
BERT = {key: WIDE[key] for key in ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads")}
BERT |= {"intermediate_size": 70, "max_position_embeddings": 40, "initializer_range": 0.1}
FOR_GGUF = {
    "llama": lambda: transformers.LlamaConfig(**WIDE, tie_word_embeddings=True),
    "llama3": lambda: transformers.LlamaConfig(
        **WIDE, rope_parameters=dict(LLAMA3), head_dim=16, attention_bias=True, mlp_bias=True
    ),
    "qwen2": lambda: transformers.Qwen2Config(
        **WIDE, rope_parameters={"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}
    ),
    "bert": lambda: transformers.BertConfig(**BERT),
    "cased bert": lambda: transformers.BertConfig(**BERT),
}
CORPUS = ["The quick brown fox, in 2026, jumps over 1234 lazy dogs. It's naïve!\n\nSo  it goes; the dogs sleep on."] * 9


def trained_tokenizer(name):
    """Each kind that llama.cpp has for these models, as transformers makes it."""
    ends = {"eos_token": "<end>", "bos_token": "<start>"}
    if "bert" in name:
        return transformers.BertTokenizer(do_lower_case=name == "bert").train_new_from_iterator(CORPUS, 200)
    if name == "llama":  # SentencePiece's BPE
        tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
        tokenizer.train_from_iterator(CORPUS, tokenizers.trainers.BpeTrainer(vocab_size=90))
        learned = json.loads(tokenizer.to_str())["model"]
        tokens = [*ends.values(), "<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), *learned["vocab"]]
        model = tokenizers.models.BPE(
            dict(map(reversed, enumerate(tokens))),
            list(map(tuple, learned["merges"])),
            unk_token="<unk>",
            byte_fallback=True,
        )
        tokenizer, steps, undo = tokenizers.Tokenizer(model), tokenizers.normalizers, tokenizers.decoders
        tokenizer.normalizer = steps.Sequence([steps.Prepend("▁"), steps.Replace(" ", "▁")])
        tokenizer.decoder = undo.Sequence(
            [undo.Replace("▁", " "), undo.ByteFallback(), undo.Fuse(), undo.Strip(" ", 1)]
        )
        tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
            "<start> $A", special_tokens=[("<start>", 1)]
        )
        return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **ends)
    kind = transformers.Qwen2Tokenizer if name == "qwen2" else transformers.GPT2Tokenizer
    return kind(unk_token=None, pad_token=None, **ends).train_new_from_iterator(CORPUS, 330)


@functools.cache
def model_for_gguf(name, root):
    """Wide enough for blocks, and with a vocabulary that llama.cpp takes."""
    torch.manual_seed(0)
    kind = (
        transformers.AutoModelForMaskedLM
        if name == "cased bert"
        else transformers.AutoModel
        if name == "bert"
        else transformers.AutoModelForCausalLM
    )
    model, folder = kind.from_config(FOR_GGUF[name]()), root / f"wide {name}"
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) * 0.05
    model.save_pretrained(folder)
    trained_tokenizer(name).save_pretrained(folder)
    return folder


def edit_json(path, /, *absent, **changes):
    """Remove and set keys of a JSON file, which need not exist yet."""
    values = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps({key: value for key, value in values.items() if key not in absent} | changes))


def downloaded(name):
    try:
        gs.models.build_graph(name)
    except gs.ModelError as error:
        if "cannot get" not in str(error):
            raise
        pytest.skip(str(error))
    return name


def reference(model):
    return transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).eval()


@torch.no_grad()
def greedy(model, prompt, count):
    """transformers' new tokens, and its logits at every position before the last."""
    tokens = model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=count, pad_token_id=0)
    return tokens[0, len(prompt) :].tolist(), model(tokens[:, :-1]).logits.numpy()


def generate_in(session, folder, prompts, max_new_tokens):
    """What a rank of `generate` does, in this process."""
    task = {"prompts": prompts, "max_new_tokens": max_new_tokens, "context_limit": 64, "end_tokens": []}
    task |= {"weight_type": "f32", "sampling": {}, "rules": {}}
    graph = build_from(open_checkpoint(folder), 64, last_only=True, batch_size=len(prompts))
    options = {"commit": None, "seed": 0, "reporting_rank": 0, "stream": False}
    generate_on_rank(session, lambda item: None, task_fields=task, encoded_graph=wire.encode(graph), **options)
