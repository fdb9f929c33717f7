import pytest
import torch
import torch.nn.functional as F

import acsolve
from acsolve.pytorch.explain import report
from tests.pytorch.rewrites.case import Case, head
from tests.pytorch.rewrites.cross_entropy import CROSS_ENTROPY
from tests.pytorch.rewrites.losses import CASES
from tests.pytorch.rewrites.steps import assert_like_eager, chunks_of, usage

# A body that Inductor fails to compile would run unfused, with only a warning.
pytestmark = pytest.mark.filterwarnings("error::acsolve.core.errors.PlanWarning")

CHUNKS = 16
QUICK_ON_INDUCTOR = ("everything_at_once", "reduction_none")
DYNAMIC = (
    "shifted_logits",
    "reduction_none",
    "three_dimensions",
    "everything_at_once",
    "contrastive",
    "contrastive_by_diagonal",
)


def on_both_backends(names, **quick):
    for backend in ("aot_eager", "inductor"):
        for name in names:
            yield pytest.param(
                name, backend, marks=() if name in quick[backend] else pytest.mark.slow
            )


STATIC_RUNS = list(on_both_backends(CASES, aot_eager=CASES, inductor=QUICK_ON_INDUCTOR))
DYNAMIC_RUNS = list(on_both_backends(DYNAMIC, aot_eager=(*DYNAMIC[:2], DYNAMIC[-1]), inductor=()))


@pytest.mark.parametrize(("name", "backend"), STATIC_RUNS)
def test_a_chunked_loss_matches_eager_in_less_memory_than_its_logits(name, backend):
    case = CASES[name]
    tensors = case.tensors()
    step = acsolve.compile(case.loss, budget=1.0, chunk=CHUNKS, backend=backend, fullgraph=True)
    assert_like_eager(step, case.loss, tensors, case.tolerance)

    seen, eager = usage(step, tensors), usage(case.loss, tensors)
    assert chunks_of(step) == [CHUNKS]
    assert seen.peak_bytes < tensors.given.numel() * case.dtype.itemsize < eager.peak_bytes
    # The test's own tangents take a few bytes more.
    assert seen.peak_bytes <= report(step).peak_bytes + 2048
    assert (seen.flops > eager.flops) == case.recomputes


@pytest.mark.parametrize(("name", "backend"), DYNAMIC_RUNS)
def test_one_compilation_serves_other_shapes(name, backend):
    case = CASES[name]
    step = acsolve.compile(case.loss, budget=1.0, chunk=CHUNKS, backend=backend, dynamic=True)
    assert_like_eager(step, case.loss, case.tensors(5, 67))
    with torch.compiler.set_stance("fail_on_recompile"):
        for batch, length in ((3, 41), (6, 128)):
            tensors = case.tensors(batch, length)
            assert_like_eager(step, case.loss, tensors)
        assert usage(step, tensors).peak_bytes < usage(case.loss, tensors).peak_bytes / 3
    assert_like_eager(step, case.loss, case.tensors(2, 3))  # fewer rows than chunks


def test_the_variants_of_cross_entropy_ignore_a_whole_chunk():
    padded = CROSS_ENTROPY["ignore_index"].tensors().padded
    assert any((chunk == -100).all() for chunk in padded.flatten().tensor_split(CHUNKS))


def gathered(t):
    return F.softplus(0.01 * head(t).log_softmax(-1).gather(-1, t.labels[..., None]).sum(1)).mean()


def scattered(t):
    return head(t)[:, :-1].scatter(-1, t.labels[:, 1:, None], 0.0).logsumexp(-1).mean()


@pytest.mark.parametrize("loss", [gathered, pytest.param(scattered, marks=pytest.mark.slow)])
def test_an_index_whose_length_changes_with_the_scores_is_chunked_at_every_length(loss):
    step = acsolve.compile(loss, peak="1MiB", backend="aot_eager", effort=0.1)
    for length in (300, 211, 280):
        tensors = Case(loss).tensors(4, length)
        assert_like_eager(step, loss, tensors)
    assert usage(step, tensors).peak_bytes <= 2**20 < tensors.given.nbytes


def test_a_length_that_is_padded_to_a_multiple_is_chunked():
    def loss(t):
        x = F.pad(t.x, (0, 0, 0, -t.x.shape[1] % 16)).unflatten(1, (-1, 16))
        return (x @ t.w.T).logsumexp(-1).sum(1).square().mean()

    step = acsolve.compile(loss, budget=1.0, chunk=4, backend="aot_eager", dynamic=True)
    assert_like_eager(step, loss, Case(loss).tensors(3, 70))
    assert chunks_of(step) == [4]
