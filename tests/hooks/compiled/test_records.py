"""A compiled model gives the records that it gives eagerly, under the same names."""

import pytest
import torch
from torch import nn

from sidecar.hooks import capture
from tests.hooks import loop_models
from tests.hooks.compiled.models import (
    WIDTH,
    Bare,
    Elman,
    Mixed,
    Stepped,
    Tapped,
    batch,
    compare,
    whole,
)

EVERYTHING = ("all", "reach", "values")


def as_function(model):
    return torch.compile(lambda x: model(x) * 1, backend="aot_eager", fullgraph=True)


def cell_alone(model):
    model.cell = torch.compile(model.cell, backend="aot_eager")
    return model


def test_the_gradients_are_those_of_plain_autograd():
    model, x = Bare(), batch()
    with capture(model) as grads:
        whole(model, fullgraph=True)(x).sum().backward()
    states = [torch.zeros(3, WIDTH)]
    for x_t in x:
        states.append(torch.tanh(x_t + states[-1] @ model.weight))
    expected = torch.stack(torch.autograd.grad(states[-1].sum(), states[1:]))
    torch.testing.assert_close(grads["model.loop0", "state.h"], expected)


def test_a_built_in_cell_with_dropout_in_a_compiled_function():
    keys = compare(Stepped(nn.LSTMCell(WIDTH, WIDTH), 0.5), as_function, signals=EVERYTHING)
    assert {("cell", name) for name in ("c", "reach.h", "gate.f", "value.gate.f")} <= keys


def test_a_module_of_the_users_with_changing_batch_and_length():
    batches = [batch(3, 3), batch(3, 2), batch(3, 5), batch(4, 2)]
    keys = compare(Stepped(Elman()), lambda m: whole(m, "eager"), batches, signals=EVERYTHING)
    assert {("cell", "output"), ("cell", "reach.output"), ("cell", "param.mix.weight")} <= keys


def test_several_loops_and_layers_with_a_graph_break():
    keys = compare(Mixed(has_break=True), lambda model: whole(model, "eager"))
    names = {("model.loop0", f"state.{name}") for name in ("trace", "state.fast", "state.slow")}
    assert {("lower", "reach.h"), ("upper", "reach.output"), *names} <= keys


@pytest.mark.parametrize("cell", [lambda: nn.LSTMCell(WIDTH, WIDTH), Elman])
def test_a_cell_that_is_compiled_by_itself(cell):
    keys = compare(Stepped(cell()), cell_alone, signals=EVERYTHING)
    assert keys & {("cell", "reach.h"), ("cell", "reach.output")}


@pytest.mark.parametrize("name", ["Buffer", "Generator", "Accumulate", "InSubmodule", "Dataclass"])
def test_other_ways_to_write_a_loop(monkeypatch, name):
    monkeypatch.setattr(loop_models, "T", 3)
    model, x = loop_models.RECURRENT[name](), torch.randn(3, loop_models.B, loop_models.D)
    assert compare(model, lambda model: whole(model, "eager"), [x])


def test_a_later_capture_is_recorded_too():
    model = whole(Stepped(Elman()), "eager")
    for _ in range(2):
        with capture(model) as grads:
            model(batch(3)).sum().backward()
        assert grads.keys() == [("cell", "output")]
        model(batch(3))


def test_a_tap():
    assert ("z", "output") in compare(Tapped(), lambda model: whole(model, "eager"))


def test_autocast():
    class Cast(Stepped):
        def forward(self, x):
            with torch.autocast("cpu", torch.bfloat16):
                return super().forward(x)

    assert compare(Cast(Elman()), whole, [batch()], tolerance=0.02)


def test_one_graph_serves_each_model_of_a_class():
    first, second, graphs = Stepped(Elman()), Stepped(Elman()), []
    run = torch.compile(lambda m, x: m(x), backend=lambda graph, _: graphs.append(graph) or graph)
    with capture({"a": first, "b": second}) as grads:
        for name, model in (("a", first), ("b", second)):
            run(model, batch()).sum().backward()
            assert grads.keys() == [(f"{name}.cell", "output")]
    assert len(graphs) == 1
