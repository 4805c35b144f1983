"""What the hooks rely on in Dynamo. tests/hooks/compiled pins how its variables are read."""

import pytest
import torch
from torch import nn

from sidecar.hooks import capture
from sidecar.hooks._base import private_compiler as dynamo
from sidecar.hooks._base.self_test import compiler_failure
from tests.hooks.compiled.models import Bare, batch

pytestmark = pytest.mark.usefixtures("fresh_compiler")


def test_dynamo_marks_the_modules_that_it_has_met():
    seen, other = nn.Linear(2, 2), nn.Linear(2, 2)
    torch.compile(lambda x: seen(x), backend="eager")(torch.ones(2))
    assert dynamo.is_loaded() and compiler_failure() is None
    assert dynamo.was_traced(seen) and not dynamo.was_traced(other)


def test_on_a_changed_compiler_one_line_is_said_and_training_goes_on(monkeypatch, capsys):
    model = Bare()
    model.compile(backend="eager")
    monkeypatch.delattr(torch._dynamo.variables, "CellVariable")
    with capture(model), capture(model):
        pass
    monkeypatch.undo()
    (line,) = capsys.readouterr().err.splitlines()
    assert "CellVariable is gone" in line and line.endswith("Training goes on")
    model(batch()).sum().backward()


def test_an_edge_can_be_hidden_from_python_but_not_from_the_engine():
    class Sum(torch.autograd.Function):
        forward = staticmethod(lambda ctx, a, b: a + b)
        backward = staticmethod(lambda ctx, grad: (grad, grad))

    dynamo.hide_last_edge(Sum)
    a, b = (torch.ones((), requires_grad=True) for _ in range(2))
    total = Sum.apply(a, b)
    total.backward()
    assert total.grad_fn.next_functions[1] == (None, 0) and a.grad == b.grad == 1


@pytest.mark.parametrize("name", ["rand", "randn", "rand_like", "randn_like", "multinomial"])
def test_random_operations_have_an_overload_with_a_generator(name):
    assert "generator" in str(dynamo.with_generator(getattr(torch.ops.aten, name).default)._schema)
