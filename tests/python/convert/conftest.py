"""These tests need PyTorch, so test_convert.py runs them in an environment with it."""

import importlib.util
import itertools

import pytest

HAS_TORCH = importlib.util.find_spec("torch") is not None
collect_ignore_glob = [] if HAS_TORCH else ["test_*.py"]


@pytest.fixture(autouse=True)
def _repeatable():
    import torch

    torch.manual_seed(0)
    torch.set_num_threads(1)  # Tiny networks only wait for further threads.


@pytest.fixture
def upload(client, request):
    """upload(file) serves it under a new name, and returns that."""
    numbers = itertools.count()

    def upload(file):
        name = f"{request.node.originalname[:60]}.{id(request.node)}.{next(numbers)}"
        client.models.upload(name, file)
        return name

    return upload
