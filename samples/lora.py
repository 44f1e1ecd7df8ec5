"""Fine-tune distilgpt2 with LoRA on two ranks, each of which takes half of the batch.

LoRA leaves a weight W frozen and trains two thin matrices A and B, so that the model reads W + A B.
"""

import argparse
import sys

import numpy as np

import graphsdk as gs
from graphsdk import DataType, ops, training

MODEL = "distilbert/distilgpt2"
ADAPTED = [f"transformer.h.{layer}.attn.c_attn.weight" for layer in range(6)]  # each layer's fused Q, K and V
WIDTH = 768
LORA_RANK = 4
LEARNING_RATE = 2e-3
RANKS = 2
TEXTS = [
    "A tensor-parallel graph gives each rank a part of every large weight in the model.",
    "An all-reduce adds up what the ranks have computed and gives each of them the sum.",
    "A rank table lists the servers of a job and the devices that each server holds.",
    "The checker finds a deadlock between two ranks before any process has been started.",
]


def first_factors():
    """Return the first values of A and B by name. B is zero, so that training starts from the pretrained model."""
    rng = np.random.default_rng(0)
    factors = {}
    for name in ADAPTED:
        factors[f"{name}.lora_A"] = rng.standard_normal((WIDTH, LORA_RANK), np.float32) / WIDTH**0.5
        factors[f"{name}.lora_B"] = np.zeros((LORA_RANK, 3 * WIDTH), np.float32)
    return factors


def tokenized_texts():
    """Return the texts' tokens as one array, cut to the length of the shortest."""
    import huggingface_hub
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_file(huggingface_hub.hf_hub_download(MODEL, "tokenizer.json"))
    rows = [tokenizer.encode(text).ids for text in TEXTS]
    length = min(map(len, rows))
    return np.array([row[:length] for row in rows])


def training_step(model):
    """Return a graph that gives the loss over both ranks' texts, and updates the factors."""
    b = gs.GraphBuilder("lora")
    tokens = b.create_input(0, name="tokens", data_type=DataType.DT_INT64, shape=["batch", "length"])
    targets = b.create_input(1, name="targets", data_type=DataType.DT_INT64, shape=["batch", "length"])
    # Both ranks hold the same factors, so their gradients are summed over the ranks.
    factors = {name: b.create_variable(first, name=name, replicated=True) for name, first in first_factors().items()}

    def adapter(name):
        return lambda weight: weight + factors[f"{name}.lora_A"] @ factors[f"{name}.lora_B"]

    (logits,) = b.inline(model, [tokens], replace={name: adapter(name) for name in ADAPTED})
    own_loss = ops.ReduceMean(ops.SparseSoftmaxCrossEntropyWithLogits(logits, targets).loss, [0, 1])
    loss = ops.HcomAllReduce(own_loss, "sum", "hccl_world_group") / RANKS
    training.minimize(loss, training.AdamW(LEARNING_RATE, weight_decay=0.0))
    return b.build_and_reset([loss])


def fine_tune(tokens, steps, checkpoint=None):
    """Train on these tokens, and return the loss before each step."""
    graph = training_step(gs.models.build_graph(MODEL, kv_cache=False))
    feeds = [{"tokens": rows[:, :-1], "targets": rows[:, 1:]} for rows in np.split(tokens, RANKS)]
    losses = []
    with gs.Executor(nproc=RANKS) as executor:
        for step in range(steps):
            (loss,) = executor.run(graph, feeds)[0]
            losses.append(float(loss))
            print(f"step {step}: loss {loss:.4f}", flush=True)
        if checkpoint:
            print(f"wrote {training.save_checkpoint(executor, graph, checkpoint)}")
    return losses


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10, help="the number of training steps, at least 2")
    parser.add_argument("--out", default="lora.safetensors", help="the checkpoint, with the factors and AdamW's state")
    arguments = parser.parse_args()
    if arguments.steps < 2:
        parser.error("--steps must be at least 2, so that the loss can be seen to fall")
    losses = fine_tune(tokenized_texts(), arguments.steps, arguments.out)
    if not losses[-1] < losses[0]:
        sys.exit("the loss did not fall")
    print(f"[Success] the loss fell from {losses[0]:.2f} to {losses[-1]:.2f}")


if __name__ == "__main__":
    try:
        main()
    except gs.GraphSDKError as error:
        sys.exit(f"error: {error}")
