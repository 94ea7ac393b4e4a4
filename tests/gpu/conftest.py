import pytest
import torch
from pretend_cuda import PretendCuda
from real_cuda import RealCuda


@pytest.fixture
def cuda(request):
    """A real GPU if there is one, and else the pretend one. Both count what is done on them."""
    if not torch.cuda.is_available() and request.config.getoption("--require-gpu"):
        pytest.fail("there is no GPU")
    with RealCuda() if torch.cuda.is_available() else PretendCuda() as device:
        yield device
        assert not device.fault
