"""`enable(model)`, with no arguments, trains on a card that checkpointing nearly fills."""

import pytest
import torch

import acsolve
from acsolve.core.budget import MIB
from acsolve.pytorch.explain import report
from experiments import card, jobs


@pytest.mark.parametrize("name", ["adam", "contrastive", "distillation", "neighbour"])
def test_it_trains_where_checkpointing_does_and_recomputes_less_with_more_room(name):
    _, tight, roomy = jobs.compare(name)
    assert roomy.extra < tight.extra <= tight.checkpointing_extra + 1e-9
    assert roomy.failures == 0


def test_a_block_that_runs_out_of_memory_makes_room_and_gives_eagers_gradients():
    def gradients(prepare):
        torch.manual_seed(0)
        prepare(model := jobs.llama(layers=6))
        tokens = torch.arange(2048).view(2, -1).cuda()
        for step in range(3):
            wanted[:] = [500 * MIB] * (step == 2)
            model(input_ids=tokens, labels=tokens).loss.backward()
        return [weight.grad.cpu() for weight in model.model.layers[0].mlp.parameters()]

    def crowded(model):
        def take(*_):  # as a kernel's workspace would, which no earlier call has needed
            for size in wanted:
                torch.empty(size, dtype=torch.uint8, device="cuda")

        acsolve.enable(model).model.layers[5].mlp.register_forward_pre_hook(take)

    wanted, before = [], torch.cuda.memory_stats()["num_ooms"]
    with card.only_free(2400 * MIB):
        found = gradients(crowded)
    assert torch.cuda.memory_stats()["num_ooms"] > before
    if not card.IS_NULL:
        torch.testing.assert_close(found, gradients(lambda model: None), rtol=1e-3, atol=1e-5)


def test_a_batch_that_was_refused_leaves_a_smaller_one_all_of_the_card():
    def extra_cost(too_long):
        model = acsolve.enable(jobs.llama(layers=6), backend="eager")
        with card.only_free(2400 * MIB):
            for length in too_long:
                with pytest.raises(torch.OutOfMemoryError):
                    jobs.next_token(model, length)
            for _ in range(4):
                jobs.next_token(model, 1024).backward()
        return report(model).extra_cost

    extra_cost([])  # the first step of a process also makes cuBLAS's workspaces
    assert 0 < extra_cost([32768, 16384]) <= extra_cost([])
