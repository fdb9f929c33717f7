"""`enable` block by block on a card: whole iterations, from the first, with the cap and 3% free."""

import pytest
import torch
import transformers as hf

import acsolve
from acsolve.core.budget import MIB
from acsolve.pytorch.explain import report
from experiments import card


@pytest.mark.parametrize("cap", [600 * MIB, 900 * MIB])
@pytest.mark.parametrize("backend", ["auto", "aot_eager"])
def test_a_model_trains_block_by_block_with_only_its_cap_free(cap, backend):
    sizes = {"hidden_size": 512, "intermediate_size": 1408, "num_attention_heads": 8}
    with torch.device("cuda"):
        model = hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=16000, num_hidden_layers=8, **sizes))
        tokens = torch.zeros(4, 1024, dtype=torch.long)
    acsolve.enable(model, peak=cap, backend=backend, effort=0.1)
    with card.only_free(int(1.03 * cap)), card.without_triton():
        for _ in range(4):
            model(input_ids=tokens, labels=tokens).loss.backward()
            model.zero_grad()
    assert "block by block" in acsolve.explain(model)
    assert report(model).extra_cost > 0
