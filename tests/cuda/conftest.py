import gc

import pytest
import torch

from experiments import card


def pytest_runtest_setup():
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU, or the null one: make test-cuda")


@pytest.fixture(autouse=True)
def clean_card():
    torch.cuda.init()  # or the first test would find no statistics
    card.prepare()
    gc.collect()
    torch.cuda.empty_cache()


@pytest.fixture
def real_copies():
    """The null GPU skips long copies, unless it is asked for them."""
    with card.copying():
        yield


@pytest.fixture
def quick_inductor():
    with card.without_triton():
        yield
