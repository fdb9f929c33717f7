"""Models of several kinds, beside what the allocator says of their own checkpointing."""

import pytest

import acsolve
from experiments import card, kinds


@pytest.mark.parametrize("name", ["Mistral", "BERT", "BLOOM", "Llama, float32"])
def test_fit_foresees_a_cards_kernels(name):
    """They differ from the CPU's for masks, dropout, softmax and grouped heads."""
    ways, peaks = kinds.predicted(case := kinds.CASES[name]), kinds.peaks(case)
    for way, peak in zip(ways, peaks, strict=False):
        assert 1 <= way.needed / peak <= 1.1
    _, checkpointing, lowest = peaks
    assert lowest <= 1.02 * checkpointing


@pytest.mark.parametrize("name", ["Gemma 2", "ViT"])
def test_the_one_line_trains_on_the_smallest_card_on_which_checkpointing_does(name):
    """Both need as much as checkpointing in eager blocks, and so must look further."""
    size = kinds.smallest_card(case := kinds.CASES[name])
    with card.only_free(size):
        assert kinds.trained(case, acsolve.enable).extra_cost > 0
