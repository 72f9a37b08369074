import os

import pytest
import torch

USES_GPU = torch.cuda.is_available() or os.environ.get("LOWBIT_REQUIRE_GPU") == "1"


@pytest.fixture
def gpu():
    if not USES_GPU:
        pytest.skip("needs a GPU")
    return torch.device("cuda", 0)


@pytest.fixture(params=["cpu", "cuda"] if USES_GPU else ["cpu"])
def device(request):
    return torch.device(request.param, 0 if request.param == "cuda" else None)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
