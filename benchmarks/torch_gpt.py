"""The model of samples/nanogpt.py in eager torch: the benchmark's peer, and the tests' reference."""

import torch
import torch.nn.functional as F


def norm(x, weight):
    return F.rms_norm(x, x.shape[-1:], weight, 1e-6)


def rotations(shape, length):
    """The cosines and sines of the rotary embedding."""
    size = shape.width // shape.heads
    angles = torch.outer(torch.arange(length), 10000 ** -torch.arange(0, 1, 2 / size)).repeat(1, 2)
    return angles.cos(), angles.sin()


def weights_of_layer(weights, at):
    """One layer's weights, by their names within it."""
    return {name.removeprefix(f"{at}."): weight for name, weight in weights.items() if name.startswith(f"{at}.")}


def layer(x, w, cos, sin, p=0.0, mask=None):
    def rotated(x):
        a, b = x.chunk(2, -1)
        return x * cos + torch.cat([-b, a], -1) * sin

    h = norm(x, w["attention_norm"])
    q, k, v = ((h @ w[name]).unflatten(2, (-1, cos.shape[1])).transpose(1, 2) for name in ("query", "key", "value"))
    heads = F.scaled_dot_product_attention(rotated(q), rotated(k), v, mask, p, is_causal=mask is None)
    x = x + F.dropout(heads.transpose(1, 2).flatten(2) @ w["out"], p)
    hidden = F.gelu(norm(x, w["mlp_norm"]) @ w["up"], approximate="tanh")
    return x + F.dropout(hidden @ w["down"], p)


def cross_entropy(logits, targets):
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


class TorchGPT(torch.nn.Module):
    def __init__(self, shape, weights, dropout=0.0):
        super().__init__()
        self.shape, self.dropout = shape, dropout
        self.w = {name: torch.nn.Parameter(torch.tensor(array)) for name, array in weights.items()}
        self.registered = torch.nn.ParameterList(self.w.values())
        self.layers = [weights_of_layer(self.w, at) for at in range(shape.layers)]

    def logits(self, tokens, mask=None):
        cos, sin = rotations(self.shape, tokens.shape[1])
        x = F.dropout(F.embedding(tokens, self.w["embedding"]), self.dropout)
        for own in self.layers:
            x = layer(x, own, cos, sin, self.dropout, mask)
        return F.linear(norm(x, self.w["norm"]), self.w["embedding"])

    def forward(self, window):
        return cross_entropy(self.logits(window[:, :-1]), window[:, 1:])


def adam_w(model, **options):
    """The optimiser, with the sample's settings."""
    groups = [
        {"params": [p for p in model.parameters() if p.dim() == rank], "weight_decay": decay}
        for rank, decay in ((2, 0.1), (1, 0))
    ]
    return torch.optim.AdamW(groups, betas=(0.9, 0.99), **options)


def stepper(model, **options):
    """A function that takes one step, with the sample's settings, and gives the loss."""
    optimizer = adam_w(model, **options)

    def step(window, lr):
        for group in optimizer.param_groups:
            group["lr"] = lr
        loss = model(torch.from_numpy(window))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step
