"""Models with random weights, saved by transformers, with a tokenizer of one token for each byte."""

import functools

import tokenizers
import torch
import transformers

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


@functools.cache
def tiny_model(name, root):
    torch.manual_seed(0)
    model, folder = transformers.AutoModelForCausalLM.from_config(CONFIGS[name]()), root / name
    for parameter in model.parameters():  # Biases and norms start as zeros and ones, which hide mistakes.
        parameter.data += torch.randn_like(parameter) * 0.1
    if name == "qwen2":
        model.to(torch.bfloat16).save_pretrained(folder, max_shard_size="30KB")
    else:
        model.save_pretrained(folder)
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


def reference(model):
    return transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).eval()


@torch.no_grad()
def greedy(model, prompt, count):
    """transformers' new tokens, and its logits at every position before the last."""
    tokens = model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=count, pad_token_id=0)
    return tokens[0, len(prompt) :].tolist(), model(tokens[:, :-1]).logits.numpy()
