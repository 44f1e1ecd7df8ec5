"""The model of samples/nanogpt.py in eager torch: the benchmark's peer, and the tests' reference."""

import torch
import torch.nn.functional as F


class TorchGPT(torch.nn.Module):
    def __init__(self, shape, weights, dropout=0.0):
        super().__init__()
        self.shape, self.dropout = shape, dropout
        self.w = {name: torch.nn.Parameter(torch.tensor(array)) for name, array in weights.items()}
        self.registered = torch.nn.ParameterList(self.w.values())

    def logits(self, tokens, mask=None):
        w, shape, p = self.w, self.shape, self.dropout
        size = shape.width // shape.heads
        angles = torch.outer(torch.arange(tokens.shape[1]), 10000 ** -torch.arange(0, 1, 2 / size)).repeat(1, 2)
        cos, sin = angles.cos(), angles.sin()

        def norm(x, name):
            return F.rms_norm(x, x.shape[-1:], w[name], 1e-6)

        def rotated(x):
            a, b = x.chunk(2, -1)
            return x * cos + torch.cat([-b, a], -1) * sin

        x = F.dropout(F.embedding(tokens, w["embedding"]), p)
        for at in range(shape.layers):
            h = norm(x, f"{at}.attention_norm")
            q, k, v = ((h @ w[f"{at}.{n}"]).unflatten(2, (-1, size)).transpose(1, 2) for n in ("query", "key", "value"))
            heads = F.scaled_dot_product_attention(rotated(q), rotated(k), v, mask, p, is_causal=mask is None)
            x = x + F.dropout(heads.transpose(1, 2).flatten(2) @ w[f"{at}.out"], p)
            hidden = F.gelu(norm(x, f"{at}.mlp_norm") @ w[f"{at}.up"], approximate="tanh")
            x = x + F.dropout(hidden @ w[f"{at}.down"], p)
        return F.linear(norm(x, "norm"), w["embedding"])

    def forward(self, window):
        return F.cross_entropy(self.logits(window[:, :-1]).flatten(0, 1), window[:, 1:].flatten())


def stepper(model, **options):
    """A function that takes one step, with the sample's settings, and gives the loss."""
    groups = [
        {"params": [p for p in model.parameters() if p.dim() == rank], "weight_decay": decay}
        for rank, decay in ((2, 0.1), (1, 0))
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99), **options)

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
