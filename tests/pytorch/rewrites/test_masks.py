"""A mask is dropped only if it is causal, whatever its sizes."""

import math

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.fx.experimental.proxy_tensor import make_fx

from acsolve.pytorch.explain import report
from acsolve.pytorch.rewrites import masks
from tests.pytorch.helpers import peak_of, planned

LENGTH = 40


def ones():
    return torch.ones(LENGTH, LENGTH, dtype=torch.bool)


def packed(query, key, starts):
    documents = (torch.diff(starts, prepend=starts[:1] - 1) != 1).cumsum(0)
    return (key <= query) & (documents[query] == documents[key])


# Each takes the queries' and the keys' places, and a mask of the keys that are not padding.
CAUSAL = {
    "comparison": lambda q, k, real: k <= q,
    "shifted": lambda q, k, real: q + 1 > k,
    "triangle": lambda q, k, real: ones().tril(),
    "additive": lambda q, k, real: torch.full((LENGTH, LENGTH), -math.inf).triu(1),
    "hiding": lambda q, k, real: torch.where(k > q, -math.inf, 0.0),
    "padded": lambda q, k, real: (k <= q) & real,
    "long window": lambda q, k, real: (k <= q) & (k > q - LENGTH),
    "one document": lambda q, k, real: packed(q, k, torch.arange(LENGTH)),
}
OTHERS = {
    "strict": lambda q, k, real: k < q,
    "one ahead": lambda q, k, real: ones().tril(1),
    "reversed": lambda q, k, real: k >= q,
    "transposed": lambda q, k, real: (k <= q).T,
    "either": lambda q, k, real: (k <= q) | real,
    "padding alone": lambda q, k, real: real.expand(2, 1, LENGTH, LENGTH),
    "padded queries": lambda q, k, real: (k <= q) & real.mT,
    "short window": lambda q, k, real: (k <= q) & (k > q - LENGTH + 1),
    "two documents": lambda q, k, real: packed(q, k, torch.arange(LENGTH) % 25),
    "every other place": lambda q, k, real: packed(q, k, torch.arange(0, 2 * LENGTH, 2)),
    "finite": lambda q, k, real: torch.where(k <= q, 0.0, -2.0),
}


@pytest.mark.parametrize("name", [*CAUSAL, *OTHERS])
def test_only_a_causal_mask_is_dropped_and_the_gradients_stay(name):
    def step(x, real):
        places = torch.arange(LENGTH)
        mask = (CAUSAL | OTHERS)[name](places[:, None], places[None], real)
        loss = F.scaled_dot_product_attention(x, x.sin(), x.cos(), mask).square().sum()
        return loss, *torch.autograd.grad(loss, x)

    torch.manual_seed(0)
    x = torch.randn(2, 2, LENGTH, 8, requires_grad=True)
    places = torch.arange(LENGTH)
    # With padding on the left, the first queries see no key at all.
    real = torch.stack([places < 30, places > 6]).view(2, 1, 1, LENGTH)
    traced = make_fx(step, tracing_mode="fake")(x, real)
    assert masks.accepts(traced.graph, None) == (name in CAUSAL)
    if name in CAUSAL:
        graph = masks.apply(traced.graph, None).graph
        shapes = (getattr(node.meta.get("val"), "shape", ()) for node in graph.nodes)
        assert all(shape[-2:] != (LENGTH, LENGTH) for shape in shapes)
        torch.testing.assert_close(torch.fx.GraphModule(traced, graph)(x, real), step(x, real))


@pytest.mark.parametrize(("padded", "dynamic"), [(False, True), (True, False)])
def test_a_hugging_face_model_trains_in_less_memory_than_its_mask(padded, dynamic):
    sizes = {"vocab_size": 32, "hidden_size": 8, "intermediate_size": 8}
    config = transformers.LlamaConfig(
        **sizes, num_hidden_layers=1, num_attention_heads=1, use_cache=False
    )
    model, tokens = transformers.LlamaForCausalLM(config), torch.randint(32, (1, 1500))
    real = (torch.arange(1500) < 1400)[None] if padded else None

    def loss(tokens):
        return model(input_ids=tokens, attention_mask=real, labels=tokens).loss

    step, weights = planned(loss, peak=4 * 2**20, dynamic=dynamic), list(model.parameters())
    torch.testing.assert_close(*(torch.autograd.grad(f(tokens), weights) for f in (step, loss)))
    assert report(step).plans[0].variant.unmasked and not report(step).plans[0].variant.is_split
    assert peak_of(step, model, tokens) <= 4 * 2**20 < 1500 * 1500 * 4


def test_a_causal_mask_is_dropped_even_where_memory_is_ample():
    def loss(x):
        return F.scaled_dot_product_attention(x, x.sin(), x.cos(), ones().tril()).square().sum()

    step, x = planned(loss, peak="1GB"), torch.randn(2, 2, LENGTH, 8, requires_grad=True)
    torch.testing.assert_close(*(torch.autograd.grad(f(x), x) for f in (step, loss)))
    assert report(step).plans[0].variant.unmasked and report(step).extra_cost == 0
