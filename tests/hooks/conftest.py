import warnings

import pytest
import torch

from sidecar.hooks._base import private_compiler as dynamo
from sidecar.hooks._intercept.process import TRACER
from tests.client.in_process import serve_in_threads


@pytest.fixture(autouse=True)
def strict():
    """Recording swallows its own failures and warns, so here an unexpected warning must fail."""
    # Without a GPU, `torch.manual_seed` formats a stack trace for the day that one is found.
    (torch if torch.cuda.is_available() else torch.default_generator).manual_seed(0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    left = list(TRACER.listeners)
    for listener in left:
        listener.close()
    assert not left, "the test left a handle open"
    messages = [str(warning.message) for warning in caught]
    assert not [text for text in messages if "grad-sidecar" in text or "contiguous chunk" in text]


@pytest.fixture
def fresh_compiler():
    """Dynamo as in a new process, without the patches that outlast an earlier test's handles."""
    dynamo.SEEN_COMPILING.clear()
    for place in (dynamo.step_method(), dynamo.backend_method()) if dynamo.is_loaded() else ():
        if (method := getattr(*place)).__module__.startswith("sidecar."):
            setattr(*place, method.__wrapped__)
    yield
    torch.compiler.reset()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    tf32, torch.backends.cudnn.allow_tf32 = torch.backends.cudnn.allow_tf32, False
    yield torch.device(request.param)
    torch.backends.cudnn.allow_tf32 = tf32


@pytest.fixture(autouse=True)
def sidecar_in_process(request, monkeypatch):
    """A test of faults uses the `rig`, and gets real processes."""
    if "rig" not in request.fixturenames:
        serve_in_threads(monkeypatch)
