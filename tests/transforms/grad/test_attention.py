"""Gradients of attention, with its masks and dropout."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import TRIANGLE, assert_close, compute, feed_of, gradients_of, graph_of, slope_along

import graphsdk as gs
from graphsdk import ops
from graphsdk.runtime.engines.kernels import attention_blocks
from graphsdk.transforms.decompose import decompose


def in_layout(x, layout):
    x = x if layout == "BNSD" else x.swapaxes(1, 2)
    return x.reshape(*x.shape[:2], -1) if layout == "BSH" else x


class Problem:
    """A random use of attention, for graphsdk and for torch."""

    def __init__(self, seed):
        rng = np.random.default_rng(seed)

        def pick(*choices):
            return choices[rng.integers(len(choices))]

        batch, (heads, kv_heads), queries, keys = pick(1, 2), pick((2, 2), (4, 2), (3, 1)), pick(1, 5, 7), pick(4, 7)
        self.layout, mode, self.p = pick("BSH", "BSND", "BNSD", "BNSD_BSND"), pick(None, 0, 1, 2, 3, 4), pick(0, 0, 0.3)
        self.whole = [rng.standard_normal((batch, *sizes, 4)) for sizes in [(heads, queries), *[(kv_heads, keys)] * 2]]
        self.scores, self.extras = (batch, heads, queries, keys), {}
        if not self.p and pick(True, False, False):
            self.whole.append(rng.standard_normal((pick(1, batch), heads, queries + 1, keys + 2)))
        lengths = np.array([[queries, keys]] * batch)
        if not self.p and pick(True, False, False):
            lengths = rng.integers(0, lengths + 1)
            self.extras = {"actual_seq_lengths": lengths[:, 0], "actual_seq_lengths_kv": lengths[:, 1]}
        i, j, (own, own_keys) = np.arange(queries)[:, None], np.arange(keys), lengths.T.reshape(2, -1, 1, 1, 1)
        self.visible, distance = (i < own) & (j < own_keys), j - i - (own_keys - own) * ((mode or 0) >= 3)
        self.extras |= {"num_heads": heads, "num_key_value_heads": kv_heads, "input_layout": self.layout}
        if mode is not None:
            mask = TRIANGLE if mode >= 2 else rng.random((*pick((), (batch,), (1, 1)), queries + 1, keys)) < 0.4
            self.visible &= [abs(distance + 1) <= 2, True, distance <= 0, distance <= 0][mode % 4]
            if mode < 2:
                self.visible &= ~mask.reshape(-1, 1, queries + 1, keys)[:, :, :queries]
                mask = mask.astype(pick(bool, np.uint8, np.float16))
            self.extras |= {"atten_mask": mask, "sparse_mode": mode, "pre_tokens": 3, "next_tokens": 1}
        self.arrays = [np.ascontiguousarray(in_layout(x, self.layout[:4])) for x in self.whole[:3]] + self.whole[3:]

    def __call__(self, *inputs):
        if self.p:
            return ops.DropoutAttention(*inputs, 7, p=self.p, stream=0, scale_value=0.6, **self.extras)
        return ops.PromptFlashAttention(*inputs, scale_value=0.6, **self.extras)

    def by_torch(self):
        q, k, v, *shift = inputs = [torch.tensor(x, requires_grad=True) for x in self.whole]
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        scores = q @ k.mT * 0.6 + sum(x[:, :, : q.shape[2], : k.shape[2]] for x in shift)
        visible = torch.tensor(self.visible)
        factors = compute(lambda x: ops.Dropout(x, 7, p=self.p), np.ones(self.scores))[0]
        weights = scores.masked_fill(~visible, -1e9).softmax(-1) * visible * torch.tensor(factors)
        out = weights @ v
        grads = [dx.numpy() for dx in torch.autograd.grad(out.sin().sum(), inputs)]
        return [
            in_layout(out.detach().numpy(), self.layout[-4:]),
            *(in_layout(dx, self.layout[:4]) for dx in grads[:3]),
            *grads[3:],
        ]


@pytest.mark.slow
@settings(max_examples=120)
@given(st.integers(0, 2**32), st.booleans())
def test_matches_autograd_in_every_combination(seed, is_named):
    problem = Problem(seed)
    graph = graph_of(
        lambda *xs: [problem(*xs), *gradients_of(problem)(*xs)],
        problem.arrays,
        lambda i, a: [f"n{a.shape[0]}", f"m{a.shape[1]}", *a.shape[2:]] if is_named else a.shape,
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(attention_blocks, "_BLOCK_ROWS", 3)
        patch.setattr(attention_blocks, "_BLOCK_ELEMENTS", 50)
        for form in (graph, decompose(graph, lambda node: True)):
            for got, want in zip(gs.simulate(form, feed_of(problem.arrays))[0], problem.by_torch(), strict=True):
                assert_close(got, want, 100)


@pytest.mark.parametrize("seed", range(12))
def test_first_and_second_order_match_finite_differences(seed):
    problem = Problem(seed)
    for function in (problem, gradients_of(problem)):
        exact, estimate = slope_along(function, problem.arrays)
        assert exact == pytest.approx(estimate, rel=1e-5, abs=1e-6)


@pytest.mark.parametrize("seed", range(12))
def test_sharded_by_heads_or_batch(seed):
    problem = Problem(seed)
    graph, feeds = graph_of(gradients_of(problem), problem.arrays), feed_of(problem.arrays)
    by_heads = [1 if problem.layout.startswith("BNSD") else 2] * (problem.extras["num_key_value_heads"] > 1)
    for dim in by_heads + [0] * (problem.scores[0] > 1):
        for results in gs.simulate(gs.shard(graph, nproc=3, hints={"x0": dim}), feeds):
            for got, want in zip(results, problem.by_torch()[1:], strict=True):
                assert_close(got, want, 100)


@pytest.mark.parametrize("lengths", [[6], [5, 3]], ids=["one cache", "a cache for each"])
def test_incremental_attention(lengths):
    rng = np.random.default_rng(0)
    caches = [rng.standard_normal((2 // len(lengths), n, 6)) for n in lengths * 2]
    mask = np.array([[0, 1, 0, 0, 0, 0], [1, 0, 0, 0, 0, 0]], bool)

    def attend(q, shift, *kv):
        keys, values = kv[: len(lengths)], kv[len(lengths) :]
        return ops.IncreFlashAttention(q, keys, values, shift, mask, [4, 3], num_heads=4, num_key_value_heads=2)

    exact, estimate = slope_along(attend, [rng.standard_normal((2, 1, 12)), rng.standard_normal((1, 4, 1, 6)), *caches])
    assert exact == pytest.approx(estimate, rel=1e-6)


def test_one_tensor_as_query_key_and_value_in_half_precision():
    x = np.random.default_rng(0).standard_normal((2, 5, 8)).astype(np.float16)
    for extras in ({}, {"actual_seq_lengths": [5]}):
        function = gradients_of(lambda x, extras=extras: ops.PromptFlashAttention(x, x, x, num_heads=2, **extras))
        assert_close(compute(function, x)[0], compute(function, np.float64(x))[0], 5)
