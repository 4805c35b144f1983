"""Recording leaves compiled training as it was, and says when its copy is not exact."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional

from sidecar.hooks import capture
from tests.hooks.compiled.models import WIDTH, Bare, Elman, Mixed, Stepped, batch, train, whole


def counting(graphs, backend="aot_eager"):
    def count(graph, inputs):
        graphs.append(graph.code)
        return torch._dynamo.lookup_backend(backend)(graph, inputs)

    return count


def assert_same_training(model, batches, backend="aot_eager"):
    """Returns the records."""
    ends, graphs = [], ([], [])
    for options, seen in zip(({}, {"signals": ("state", "reach")}), graphs, strict=True):
        torch.compiler.reset()
        twin = copy.deepcopy(model)
        records, end = train(twin, whole(twin, counting(seen, backend)), batches, **options)
        ends.append(end)
    assert all(map(torch.equal, *ends)) and graphs[0] == graphs[1] and all(records)
    return records


def test_weights_buffers_generator_and_graphs_are_the_same():
    class Noisy(Mixed):
        def forward(self, x):
            return super().forward(functional.dropout(x, 0.25) + torch.randn_like(x))

    assert_same_training(Noisy(has_break=True), [batch(3), batch(3)], "eager")


def test_outputs_that_share_memory_still_do():
    class Aliased(Bare):
        @torch.compile(backend="aot_eager")
        def scan(self, x):
            states = torch.stack([h := super().forward(x), h * 2])
            return states, states[0], states.view(-1), x[0], h

        def forward(self, x):
            states, first, flat, given, h = self.scan(x)
            assert first._base is states and given._base is x
            states.mul_(3)
            return first.sum() + flat.square().sum() + h.sum()

    model, x = Aliased(), batch(3)
    (expected,) = torch.autograd.grad(model(x), model.weight)
    torch.compiler.reset()
    with capture(model) as grads:
        (found,) = torch.autograd.grad(model(x), model.weight)
    h = Bare.forward(model, x)
    assert torch.equal(found, expected)
    torch.testing.assert_close(grads["model.loop0", "state.h"][-1], 4 + 90 * h)


def test_inductors_own_dropout_masks_and_noise_are_drawn_again():
    class Masked(Bare):
        def forward(self, x):
            h, masks = x.new_zeros(x.shape[1:]), []
            for x_t in x:
                masks.append(functional.dropout(torch.rand_like(h) + torch.randn_like(h), 0.5))
                h = torch.tanh(x_t + masks[-1] * h * self.weight[0])
            return h, torch.stack(masks)

    model, x = Masked(), batch(3)
    with capture(model) as grads:
        h, masks = whole(model, "inductor")(x)
        h.sum().backward()
    states = [torch.zeros(3, WIDTH)]
    for x_t, mask in zip(x, masks, strict=True):
        states.append(torch.tanh(x_t + mask * states[-1] * model.weight[0]))
    expected = torch.stack(torch.autograd.grad(states[-1].sum(), states[1:]))
    torch.testing.assert_close(grads["model.loop0", "state.h"], expected)
    assert not grads.approximate


def test_a_record_is_approximate_if_the_outputs_differ(capsys):
    def inexact(graph, _):
        return lambda *args: [each * 1.01 for each in graph(*args)]

    model = Stepped(Elman())
    with capture(model) as grads:
        for _ in range(2):
            whole(model, inexact)(batch()).sum().backward()
            assert grads.approximate and len(grads) == 1
    assert capsys.readouterr().err.count("marked approximate") == 1


def test_no_python_of_the_users_runs_twice():
    calls = []

    @torch.library.custom_op("sidecar_tests::counted", mutates_args=())
    def counted(x: torch.Tensor) -> torch.Tensor:
        calls.append(1)
        return x.clone()

    counted.register_fake(torch.empty_like)
    model = Stepped(nn.GRUCell(WIDTH, WIDTH))
    run = torch.compile(lambda x: model(counted(x)), backend="eager")
    with (
        pytest.warns(match="'cell' is not .* calls counted.* @torch.compiler.disable") as caught,
        capture(model),
    ):
        run(batch()).sum().backward()
    assert len(calls) == 1 and len(caught) == 1


def test_a_copy_whose_backward_would_raise_is_not_joined():
    class Overwrites(Bare):
        def forward(self, x):
            return super().forward(x).mul_(2)

    def functional_backend(graph, _):
        for node in graph.graph.find_nodes(op="call_method", target="mul_"):
            node.target = "mul"
        graph.recompile()
        return graph

    model = Overwrites()
    with pytest.warns(match="fails without the compiler"), capture(model):
        whole(model, functional_backend)(batch()).sum().backward()
    assert model.weight.grad.any()


def test_a_loop_over_layers_is_not_copied():
    class Layers(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList(Elman() for _ in range(4))

        def forward(self, x):
            for layer in self.layers:
                x = layer(x, x)
            return x

    model = whole(Layers(), "eager")
    with capture(model):
        output = model(torch.zeros(1, WIDTH).expand(1 << 19, -1))
        assert output.grad_fn.name() == "TanhBackward0"


def test_the_copy_dies_with_the_graph_and_the_model_with_its_user():
    model = Stepped(Elman())
    with capture(model):
        output = torch.compile(model, backend="eager")(batch())
        mark = output.grad_fn.next_functions[0][0].metadata["mark"] = torch.zeros(1)
        mark, gone = weakref.ref(mark), weakref.ref(model)
        output.sum().backward()
        del output
        assert mark() is None
    del model
    torch.compiler.reset()
    gc.collect()
    assert gone() is None
