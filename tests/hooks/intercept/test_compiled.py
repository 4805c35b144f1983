"""TorchScript and torch.compile keep working, and what they hide is named."""

import pytest
import torch
from torch import nn

from sidecar.hooks import capture, clamp, steer, watch
from sidecar.readers import open_run
from tests.hooks.models import Tagger
from tests.hooks.oracle import Net, close

X = torch.randn(4, 3, 2, generator=torch.Generator().manual_seed(0))


pytestmark = pytest.mark.usefixtures("fresh_compiler")


def plain_capture(model):
    with capture(model) as grads:
        model(X).sum().backward()
    return grads[model.site, model.signal]


@pytest.mark.parametrize("compile_first", [False, True])
@pytest.mark.parametrize("whole_step", [False, True])
def test_a_fused_module_in_a_compiled_model_is_recorded(compile_first, whole_step):
    model = Tagger("lstm").eval()
    expected, compiled = plain_capture(model), torch.compile(model, backend="aot_eager")

    def step():
        (model if whole_step else compiled)(X).sum().backward()

    step = torch.compile(step, backend="aot_eager") if whole_step else step
    if compile_first:
        step()
    with capture(compiled) as grads:
        for _ in range(2):
            step()
            close(grads["rnn.l0", "h"], expected, 1e-6)
    with steer(compiled, clamp("rnn", "h", 0)):
        model.zero_grad()
        step()
    assert not model.rnn.weight_hh_l0.grad.any()


@pytest.mark.parametrize("kind", ["cell", "custom"])
@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_cell_inside_a_compiled_graph_is_named(kind, fullgraph):
    model, graphs = Tagger(kind), []
    compiled = torch.compile(model, backend=lambda g, _: graphs.append(g) or g, fullgraph=fullgraph)
    with pytest.warns(match="'rnn' is not captured: .*torch.compile"), capture(compiled) as grads:
        compiled(X).sum().backward()
    assert len(graphs) == 1 and model.fc.weight.grad is not None
    with pytest.raises(KeyError, match=r"torch\.compile"):
        grads["rnn", model.signal]
    with steer(model, clamp("rnn", "state", 1)), pytest.raises(RuntimeError, match="cannot act"):
        compiled(X).sum().backward()


def test_a_cell_that_is_compiled_alone_is_recorded():
    model = Tagger("custom")
    expected = plain_capture(model)
    model.rnn = torch.compile(model.rnn, backend="aot_eager")
    close(plain_capture(model), expected, 1e-6)


class Scriptable(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.cell = nn.LSTM(2, 3), nn.GRUCell(3, 3)

    def forward(self, x):
        return self.cell(self.rnn(x)[0][-1])


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("how", [torch.jit.script, lambda model: torch.jit.trace(model, X)])
def test_a_model_can_be_scripted_while_it_is_recorded(how):
    model = Scriptable()
    with capture(model) as grads:
        scripted = how(model)
        model(X).sum().backward()
    assert len(grads) == 3 and torch.allclose(scripted(X), model(X))


def test_a_scripted_module_is_named():
    net = Net(script=torch.jit.script(Scriptable()), rnn=nn.GRU(2, 3))
    with pytest.warns(match="'script' is not captured: TorchScript"), capture(net) as grads:
        (net.script(X).sum() + net.rnn(X)[0].sum()).backward()
    assert grads.keys() == [("rnn.l0", "h")]
    with pytest.raises(ValueError, match="TorchScript"):
        steer(net, clamp("script.rnn", "state", 1))


def test_function_transforms_and_export_pass_through():
    model = Tagger("custom")
    expected = torch.func.grad(lambda x: model(x).sum())(X)
    with capture(model), steer(model, clamp("rnn", "all", 0)), pytest.warns(match="torch.func"):
        assert torch.equal(torch.func.grad(lambda x: model(x).sum())(X), expected)
        assert torch.equal(torch.export.export(model, (X,)).module()(X), model(X))


def test_a_model_that_is_compiled_after_its_first_step():
    model = Tagger("cell")
    with steer(model, clamp("rnn", "h", 1)), capture(model):
        model(X).sum().backward()
        with pytest.warns(match=r"torch\.compile"), pytest.raises(RuntimeError, match="cannot act"):
            torch.compile(model, backend="eager")(X).sum().backward()


def test_the_updates_of_a_compiled_optimizer_are_counted(tmp_path):
    model, graphs = Tagger(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    step = torch.compile(optimizer.step, backend=lambda graph, _: graphs.append(graph) or graph)
    with watch(model, out=tmp_path, every=1):
        for _ in range(3):
            model(X).sum().backward()
            step()
    assert graphs and open_run(tmp_path).steps()["update"].tolist() == [0, 1, 2]
