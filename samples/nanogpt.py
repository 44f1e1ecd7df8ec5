"""Train a small GPT on the characters of a text, on one rank or several, then let it write."""

import argparse
import codecs
import dataclasses
import io
import math
import sys
from pathlib import Path

import numpy as np

import graphsdk as gs
from graphsdk import DataType, ops, training

TRIANGLE = np.triu(np.ones((2048, 2048), bool), 1)  # GE's causal mask, for any length


@dataclasses.dataclass(frozen=True)
class Shape:
    vocabulary: int
    context: int = 64
    width: int = 96
    heads: int = 4
    layers: int = 3


def first_weights(shape, seed=0):
    rng = np.random.default_rng(seed)
    width = shape.width

    def normal(*sizes, std=0.02):
        return rng.standard_normal(sizes, np.float32) * std

    weights = {"embedding": normal(shape.vocabulary, width), "norm": np.ones(width, np.float32)}
    small = 0.02 / math.sqrt(2 * shape.layers)
    for layer in range(shape.layers):
        weights |= {f"{layer}.{name}": np.ones(width, np.float32) for name in ("attention_norm", "mlp_norm")}
        weights |= {f"{layer}.{name}": normal(width, width) for name in ("query", "key", "value")}
        weights |= {f"{layer}.out": normal(width, width, std=small), f"{layer}.up": normal(width, 4 * width)}
        weights |= {f"{layer}.down": normal(4 * width, width, std=small)}
    return weights


def logits_of(tokens, positions, w, shape, attend, drop=lambda x: x):
    """Add the model, and return its logits. `attend(layer, q, k, v)` works on [batch, positions, heads, size]."""
    size = shape.width // shape.heads
    frequencies = np.tile(10000 ** -np.arange(0, 1, 2 / size, dtype=np.float32), 2)
    angles = ops.Reshape(positions, [-1, 1, 1]) * frequencies
    cos, sin = ops.Cos(angles), ops.Sin(angles)
    x = drop(ops.GatherV2(w["embedding"], tokens, 0))
    for layer in range(shape.layers):
        h = ops.RmsNorm(x, w[f"{layer}.attention_norm"]).y
        q, k, v = (ops.Reshape(h @ w[f"{layer}.{n}"], [shape.heads, size], axis=2) for n in ("query", "key", "value"))
        heads = attend(layer, ops.RotaryMul(q, cos, sin), ops.RotaryMul(k, cos, sin), v)
        x = x + drop(ops.Reshape(heads, [shape.width], axis=2) @ w[f"{layer}.out"])
        h = ops.RmsNorm(x, w[f"{layer}.mlp_norm"]).y
        x = x + drop(ops.Gelu(h @ w[f"{layer}.up"]) @ w[f"{layer}.down"])
    return ops.BatchMatMul(ops.RmsNorm(x, w["norm"]).y, w["embedding"], adj_x2=True)


def attention_settings(shape):
    return {"num_heads": shape.heads, "scale_value": (shape.width // shape.heads) ** -0.5, "input_layout": "BSND"}


def training_graph(shape, weights, dropout=0.0, fp16=False):
    """Return a graph for one device, each run of which is one training step."""
    b = gs.GraphBuilder("nanogpt")
    window = b.create_input(0, name="window", data_type=DataType.DT_INT64, shape=["batch", shape.context + 1])
    lr = b.create_input(1, name="lr", shape=[])
    step = b.create_input(2, name="step", data_type=DataType.DT_INT64, shape=[])  # seeds the dropout
    variables = {name: b.create_variable(array, name=name) for name, array in weights.items()}
    w = {name: ops.Cast(v, dst_type=DataType.DT_FLOAT16) if fp16 else v for name, v in variables.items()}
    mask = b.create_const(TRIANGLE)

    def attend(_, q, k, v):
        return ops.DropoutAttention(q, k, v, step, mask, p=dropout, sparse_mode=2, **attention_settings(shape))

    positions = b.create_const(np.arange(shape.context))
    logits = logits_of(window[:, :-1], positions, w, shape, attend, lambda x: ops.Dropout(x, step, p=dropout))
    loss = ops.ReduceMean(ops.SparseSoftmaxCrossEntropyWithLogits(logits, window[:, 1:]).loss, [0, 1])
    training.minimize(
        loss,
        training.AdamW(lr, betas=(0.9, 0.99), weight_decay=0.1),
        clip_norm=1.0,
        loss_scale=training.LossScale() if fp16 else None,
        no_decay=[variable for variable in variables.values() if len(variable.shape) == 1],
    )
    return b.build_and_reset([loss])


def decoding_graph(shape, weights):
    """Return a graph that takes one token in each run. Its cache is a ring buffer of the newest `context` tokens."""
    b = gs.GraphBuilder("nanogpt_decoding")
    token = b.create_input(0, name="token", data_type=DataType.DT_INT64, shape=[1, 1])
    position = b.create_input(1, name="position", data_type=DataType.DT_INT64, shape=[])
    slot = position - position / shape.context * shape.context  # position modulo context, since `/` truncates
    filled = ops.Minimum(position + 1, shape.context)
    empty = np.zeros((1, shape.context, shape.heads, shape.width // shape.heads), np.float32)

    def cached(name, new):
        cache = b.create_variable(empty, name=name)
        return [ops.Assign(cache, ops.Scatter(cache, slot, new, axis=1))]

    def attend(layer, q, k, v):
        keys, values = cached(f"{layer}.keys", k), cached(f"{layer}.values", v)
        return ops.IncreFlashAttention(q, keys, values, actual_seq_lengths=filled, **attention_settings(shape))

    w = {name: b.create_const(array, name=name) for name, array in weights.items()}
    return b.build_and_reset([logits_of(token, position, w, shape, attend)[0, 0]])


def split(graph, nproc, parallel):
    """Shard the graph. `shard` finds tensor parallelism by itself, and a hint on the batch gives data parallelism."""
    return gs.shard(graph, nproc, hints={"window": 0} if parallel == "dp" else None)


def feeds_of(step, tokens, shape, options):
    """Return a step's feeds. They depend only on its number, so a resumed run goes on as if it had never stopped."""
    starts = np.random.default_rng([options.seed, step]).integers(len(tokens) - shape.context, size=options.batch)
    warm_up = min(1, (step + 1) / 30)
    decay = 0.55 + 0.45 * math.cos(math.pi * step / options.steps)
    window = tokens[starts[:, None] + np.arange(shape.context + 1)]
    return {"window": window, "lr": options.lr * warm_up * decay, "step": step}


def train(tokens, characters, shape, options):
    from tqdm import tqdm

    weights = first_weights(shape, options.seed)
    losses = []
    program = split(training_graph(shape, weights, options.dropout, options.fp16), options.nproc, options.parallel)
    with gs.Executor(nproc=options.nproc, transport="shm" if sys.platform == "linux" else "gloo") as executor:
        if options.resume:
            extra = training.load_checkpoint(executor, program, options.checkpoint)
            if extra.get("characters") != characters:
                sys.exit(f"{options.checkpoint} is from a text with other characters; give the same text")
            losses = extra["losses"]
        steps = tqdm(range(len(losses), options.steps), "training", options.steps, initial=len(losses), unit="step")
        for step in steps:
            losses.append(float(executor.run(program, feeds_of(step, tokens, shape, options))[0][0]))
            steps.set_postfix_str(f"loss {np.mean(losses[-20:]):.3f}", refresh=False)
            if len(losses) % options.save_every == 0 or len(losses) == options.steps:
                extra = {"characters": characters, "losses": losses}
                training.save_checkpoint(executor, program, options.checkpoint, extra=extra)
        trained = training.read_variables(executor, program)
    return {name: trained[name] for name in weights}, losses


def generate(prompt, count, weights, shape, temperature=0.8):
    graph = decoding_graph(shape, weights)
    tokens = list(prompt)
    rng = np.random.default_rng(0)
    with gs.Session() as session:
        for position in range(len(prompt) + count - 1):
            (logits,) = session.run(graph, {"token": [[tokens[position]]], "position": position})
            if position == len(tokens) - 1:
                tokens.append(int(np.argmax(logits / temperature + rng.gumbel(size=len(logits)))))
    return tokens


def plot(losses, path):
    from matplotlib.figure import Figure

    axes = Figure(figsize=(7, 4), layout="constrained").subplots()
    axes.plot(losses, alpha=0.35, label="each step")
    axes.plot([np.mean(losses[max(0, step - 19) : step + 1]) for step in range(len(losses))], "C0", label="mean of 20")
    axes.set(xlabel="step", ylabel="cross-entropy, nats a character", title="nanoGPT's training loss")
    axes.legend()
    axes.figure.savefig(path)


def read_text(path):
    if path is None:
        docs = Path(__file__).resolve().parents[1] / "docs"
        return "\n".join(page.read_text("utf-8") for page in sorted(docs.glob("*.md")))
    data = path.read_bytes()
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        return io.TextIOWrapper(io.BytesIO(data), encoding).read()  # with every kind of line end as \n
    except UnicodeDecodeError:
        sys.exit(f"{path} is not UTF-8 or UTF-16 text; save it as one of those")


def parse_arguments():
    def positive(text):
        if int(text) < 1:
            raise argparse.ArgumentTypeError("must be at least 1")
        return int(text)

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("text", nargs="?", type=Path, help="a text file; with none, graphsdk's docs")
    parser.add_argument("--nproc", type=positive, default=1, help="ranks")
    parser.add_argument("--parallel", choices=["tp", "dp"], default="tp", help="split the weights, or the batch")
    parser.add_argument("--steps", type=positive, default=1000, help="steps in all")
    parser.add_argument("--batch", type=positive, default=12, help="sequences in a step, over all ranks")
    parser.add_argument("--lr", type=float, default=3e-3, help="the learning rate at its peak")
    parser.add_argument("--dropout", type=float, default=0.1, help="the share to drop")
    parser.add_argument("--fp16", action="store_true", help="compute in fp16, with fp32 weights and a loss scale")
    parser.add_argument("--seed", type=positive, default=1, help="for the weights and the batches")
    parser.add_argument("--checkpoint", type=Path, default="nanogpt.safetensors", help="where to save")
    parser.add_argument("--save-every", type=positive, default=250, metavar="STEPS", help="how often to save")
    parser.add_argument("--resume", action="store_true", help="go on from the checkpoint, on any number of ranks")
    parser.add_argument("--prompt", help="how the new text begins; with none, as the given text does")
    parser.add_argument("--generate", type=positive, default=400, metavar="N", help="characters to write")
    options = parser.parse_args()
    if options.parallel == "dp" and options.batch % options.nproc:
        parser.error(f"--batch {options.batch} does not divide among {options.nproc} ranks")
    return options


def main():
    options = parse_arguments()
    sys.stdout.reconfigure(errors="backslashreplace")  # The terminal may lack some of the text's characters.
    text = read_text(options.text)
    characters = "".join(sorted(set(text)))
    shape = Shape(len(characters))
    number_of = {character: number for number, character in enumerate(characters)}
    if len(text) <= shape.context:
        sys.exit(f"the text has {len(text)} characters, and training needs more than {shape.context}")
    prompt = options.prompt or text[:12]
    if unknown := set(prompt) - set(characters):
        sys.exit(f"the prompt has {min(unknown)!r}, which the text does not, so the model cannot read it")
    print(f"{len(text):,} characters of {len(characters)} kinds", flush=True)
    weights, losses = train(np.array([number_of[character] for character in text]), characters, shape, options)
    if not np.isfinite(losses[-1]):
        sys.exit("the loss is no longer finite; lower --lr")
    plot(losses, "nanogpt_loss.png")
    written = generate([number_of[character] for character in prompt], options.generate, weights, shape)
    print("".join(characters[token] for token in written), end="\n\n")
    print(f"[Success] the loss went from {losses[0]:.3f} to {np.mean(losses[-20:]):.3f}; see nanogpt_loss.png")


if __name__ == "__main__":
    try:
        main()
    except (gs.GraphSDKError, OSError) as error:
        sys.exit(f"nanogpt: {error}")
    except KeyboardInterrupt:
        sys.exit("nanogpt: interrupted; --resume goes on from the last checkpoint")
