"""A compiled loop on a GPU."""

import pytest
import torch

from sidecar.hooks import capture
from tests.hooks.compiled.models import Elman, Stepped, batch, whole

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("fresh_compiler")]


@pytest.mark.parametrize("dropout", [0.0, pytest.param(0.5, marks=pytest.mark.card("generators"))])
def test_a_compiled_loop_gives_the_eager_gradients(device, dropout):
    model, x, found = Stepped(Elman(), dropout).to(device), batch(3).to(device), []
    with capture(model) as grads:
        for _ in ("eager", "compiled"):
            torch.manual_seed(1)
            model(x).sum().backward()
            found.append((grads["cell", "output"], torch.rand(1, device=device)))
            whole(model, "eager")
    torch.testing.assert_close(*found)
    assert not grads.approximate
