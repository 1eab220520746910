import pytest


@pytest.fixture(autouse=True)
def _inference():
    from models import torch

    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture
def x():
    from models import IC, torch

    return torch.randn(2, 5, IC)


@pytest.fixture
def ids():
    from models import torch

    return torch.randint(3, 96, (2, 7))
