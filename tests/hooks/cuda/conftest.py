import pytest
import torch


@pytest.fixture
def device():
    """The GPU, with cuDNN's TF32 off so that float32 results can be compared with the oracle."""
    tf32, torch.backends.cudnn.allow_tf32 = torch.backends.cudnn.allow_tf32, False
    yield torch.device("cuda", 0)
    torch.backends.cudnn.allow_tf32 = tf32
