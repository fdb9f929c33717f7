"""What must be declined, or must not use the gradients-in-forward form."""

import pytest
import torch
import torch.nn.functional as F
from torch._inductor.exc import InductorError

import acsolve
from acsolve.core.errors import PlanWarning
from acsolve.pytorch.executors import loops
from acsolve.pytorch.rewrites import REWRITES, blocks, contract
from tests.pytorch.rewrites.case import CLASSES, Case, flat_cross_entropy, head
from tests.pytorch.rewrites.losses import CASES
from tests.pytorch.rewrites.steps import assert_like_eager, chunks_of, usage


def chunked(loss, chunks=4, backend="aot_eager"):
    return acsolve.compile(loss, budget=1.0, chunk=chunks, backend=backend)


def returns_logits(t):
    logits = head(t)
    return flat_cross_entropy(logits, t.labels), logits


def drops_logits(t):
    return flat_cross_entropy(F.dropout(head(t), 0.5), t.labels)


def sums_along_both(t):
    return head(t).cumsum(1).cumsum(2).square().mean()


def uses_an_unknown_op(t):
    return torch.fft.rfft(head(t)).abs().mean()


def breaks_before_the_loss(t):
    logits = head(t)
    torch._dynamo.graph_break()
    return flat_cross_entropy(logits, t.labels)


@pytest.mark.parametrize(
    ("loss", "phrases"),
    [
        (returns_logits, ["the graph returns", "Return only the loss"]),
        (drops_logits, ["is random", "test_safety.py"]),
        (sums_along_both, ["aten.cumsum", "mixes the rows"]),
        (uses_an_unknown_op, ["aten._fft_r2c", "has no chunking rule"]),
        (breaks_before_the_loss, ["the graph returns", "are an input of the graph"]),
    ],
)
def test_a_declined_loss_runs_whole_and_explain_says_why(loss, phrases):
    step = chunked(loss)
    assert_like_eager(step, loss, Case(loss).tensors())
    assert set(chunks_of(step)) == {1}
    for phrase in phrases:
        assert phrase in acsolve.explain(step)


STAGES = [*((rewrite.rule, "apply") for rewrite in REWRITES), (REWRITES[0].rule, "accepts")]


@pytest.mark.parametrize(
    "stage",
    [*STAGES, (contract, "_finished")],
    ids=lambda s: f"{s[0].__name__.rpartition('.')[2]}.{s[1]}",
)
def test_a_rewrite_that_fails_is_declined_and_the_step_runs(stage, monkeypatch):
    def loss(t):
        heads, places = (t.x * t.mask[..., None])[:, None], torch.arange(t.x.shape[1])
        mixed = F.scaled_dot_product_attention(heads, heads, heads, places[:, None] >= places)
        hidden = F.linear(mixed[:, 0], t.w2).tanh() @ t.w2
        return flat_cross_entropy(F.linear(hidden @ t.w2[:8], t.w), t.labels)

    monkeypatch.setattr(blocks, "accepts", lambda *_: stage[0] is blocks)  # the input is short
    monkeypatch.setattr(*stage, lambda *_: {}["a made-up fault"])
    step = acsolve.compile(loss, peak="min", backend="aot_eager", effort=0.01)
    assert_like_eager(step, loss, Case(loss).tensors(2, 4))
    assert "the rewrite failed with KeyError: 'a made-up fault'" in acsolve.explain(step)


def test_a_fault_in_compiling_a_body_is_raised_and_is_no_warning(monkeypatch):
    monkeypatch.setattr(loops, "compile_alone", lambda *_: {}["a made-up fault"])
    with pytest.raises(KeyError, match="a made-up fault"):
        loops._compile(torch.fx.symbolic_trace(torch.nn.ReLU()), [])


def test_a_body_that_inductor_cannot_compile_runs_unfused(monkeypatch):
    def fail(*_):
        raise InductorError(RuntimeError("no compiler"), None)

    monkeypatch.setattr(loops, "compile_alone", fail)
    monkeypatch.setattr(loops, "_static", {})
    case = CASES["two_dimensions"]
    step = chunked(case.loss, backend="inductor")
    with pytest.warns(PlanWarning, match="runs unfused"):
        assert_like_eager(step, case.loss, case.tensors())


class ClippedGradient(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return x.clone()

    @staticmethod
    def backward(_, gradient):
        return gradient.clamp(-1e-4, 1e-4)


def clips_gradients(t):
    return flat_cross_entropy(ClippedGradient.apply(head(t)), t.labels)


def test_a_backward_that_is_not_linear_gets_the_real_tangent():
    step, tensors = chunked(clips_gradients), Case(clips_gradients).tensors()
    assert_like_eager(step, clips_gradients, tensors)
    assert chunks_of(step) == [4]


def test_float16_gradients_get_the_loss_scale_before_they_can_underflow():
    def loss(t):
        with torch.autocast("cpu", torch.float16):
            return flat_cross_entropy(head(t), t.labels) / 2**14

    def gradient(function):
        tensors = Case(loss).tensors()
        return torch.autograd.grad(function(tensors) * 2**24, tensors.x)[0]

    wanted = gradient(loss)
    assert (gradient(chunked(loss)) - wanted).norm() < 1e-2 * wanted.norm()


def test_random_ops_around_the_region_draw_what_eager_draws():
    def loss(t):
        logits = F.linear(F.dropout(t.x, 0.3), t.w) + torch.rand(CLASSES)
        each = flat_cross_entropy(logits, t.labels, reduction="none")
        return F.dropout(each, 0.3).mean()

    step = chunked(loss)
    assert_like_eager(step, loss, Case(loss).tensors())
    assert chunks_of(step) == [4]


def test_a_dropped_row_cannot_spoil_the_gradients():
    def loss(t):
        return (head(t)[:, 1:].abs().sqrt() * t.mask[:, 1:, None]).mean()

    tensors = Case(loss).tensors()
    tensors.x.data[:, 0] = 0  # where the root's derivative is infinite
    step = chunked(loss)
    assert_like_eager(step, loss, tensors)
    assert chunks_of(step) == [4]


@pytest.mark.parametrize("name", ["ignore_index", "class_weights"])
def test_with_every_label_ignored_the_gradients_are_zero_as_in_eager(name):
    tensors = CASES[name].tensors()
    tensors.padded.fill_(-100)
    loss = chunked(CASES[name].loss)(tensors)
    loss.backward()
    assert loss.isnan()
    assert not tensors.x.grad.any() and not tensors.w.grad.any()


def test_a_buffer_that_forward_updates_is_read_with_its_old_value():
    def loss(t):
        each = flat_cross_entropy(head(t) + t.class_weights, t.labels, reduction="none")
        t.class_weights.mul_(2)
        return each

    def reference(t):
        return flat_cross_entropy(head(t) + t.class_weights, t.labels, reduction="none")

    def gradient(function):
        tensors = Case(loss).tensors()
        return torch.autograd.grad(function(tensors).square().sum(), tensors.w)[0]

    step = chunked(loss)
    torch.testing.assert_close(gradient(step), gradient(reference), rtol=1e-4, atol=1e-3)
    assert chunks_of(step) == [4]


def test_a_loss_inside_the_users_checkpoint_is_chunked():
    def loss(t):
        return torch.utils.checkpoint.checkpoint(
            lambda x: flat_cross_entropy(F.linear(x, t.w), t.labels), t.x, use_reentrant=False
        )

    step, tensors = chunked(loss, 16), Case(loss).tensors()
    assert_like_eager(step, loss, tensors)
    assert usage(step, tensors).peak_bytes < tensors.given.nbytes


def test_a_norms_backward_gets_dense_statistics_from_an_earlier_loop():
    """That kernel ignores their strides, and these rows are not the slowest dimension."""

    def loss(t):
        scores = t.x @ (t.w.T * t.mask[:, :1, None].exp())
        return (F.layer_norm(scores, (CLASSES,), t.bias) * t.class_weights).sum(-1)

    step = chunked(loss)
    assert_like_eager(step, loss, Case(loss).tensors())
    assert chunks_of(step) == [4]
