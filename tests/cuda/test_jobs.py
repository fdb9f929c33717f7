"""`enable(model)`, with no arguments, trains on a card that checkpointing nearly fills."""

import pytest

from experiments import jobs


@pytest.mark.parametrize("name", ["adam", "contrastive", "distillation", "neighbour"])
def test_it_trains_where_checkpointing_does_and_recomputes_less_with_more_room(name):
    _, tight, roomy = jobs.compare(name)
    assert roomy.extra < tight.extra <= tight.checkpointing_extra
    assert roomy.failures == 0
