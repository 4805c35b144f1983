"""`influence` against plain autograd and the closed form, on modules that take a whole sequence."""

import functools
import gc

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from sidecar.hooks import capture, clamp, steer
from tests.hooks import scans
from tests.hooks.oracle import close, no_waiting
from tests.hooks.scans import between_linears

B, T = 6, 12


def data(*shape):
    return torch.randn(*(shape or (B, T, 5)), dtype=torch.float64)


def oracle(core, x, grad, time=1, batch=0):
    """Each sample's last non-zero row of `grad`, carried back through `core` by autograd."""
    x = x.detach().requires_grad_()
    y, seed = core(x), torch.zeros_like(grad)
    rows, seeds = (each.movedim((time, batch), (0, 1)) for each in (grad, seed))
    origins = [
        max([t for t, row in enumerate(rows[:, b]) if row.any()], default=-1)
        for b in range(rows.shape[1])
    ]
    for b, origin in enumerate(origins):
        seeds[origin, b] = rows[origin, b]
    carried = torch.autograd.grad(y, x, seed)[0].movedim((time, batch), (0, 1))
    expected = torch.zeros_like(carried)
    for b, origin in enumerate(origins):
        expected[: origin + 1, b] = carried[: origin + 1, b].flip(0)
    return expected


def expected_of(model, index, x, loss_of):
    entering = model[:index](x)
    leaving = model[index](entering)
    (grad,) = torch.autograd.grad(loss_of(model[index + 1 :](leaving.clone())), leaving)
    return oracle(model[index], entering, grad)


def gradients(model):
    return [parameter.grad.tolist() for parameter in model.parameters()]


def squared(y):
    return y.square().mean()


def scripted():
    return torch.jit.script(scans.Stepped())


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize(
    "core", [scans.Doubling, scans.Fourier, scans.LogSpace, scans.Kernel, scans.Block, scripted]
)
def test_found_unaided_and_exact_with_training_unchanged(core):
    model, twin = (between_linears(core()).double() for _ in range(2))
    twin.load_state_dict(model.state_dict())
    with capture(model, signals="influence") as grads:
        for _ in range(4):  # TorchScript changes its graph after two calls
            x = data()
            for each in (twin, model):
                squared(each(x)).backward()
            assert grads.keys() == [("1", "influence")]
            close(grads["1", "influence"], expected_of(twin, 1, x, squared), 1e-12)
    assert gradients(model) == gradients(twin)


@pytest.mark.parametrize("core", [scans.Doubling, scans.Kernel])
def test_the_closed_form_on_raw_data(device, core):
    model, x = core().to(device), torch.randn(2, 200, 16).to(device)
    with capture(model, signals="influence") as grads:
        model(x).sum().backward()
    closed_form = (0.8 ** torch.arange(200.0).double())[:, None, None].expand(200, 2, 16)
    assert torch.allclose(grads["model", "influence"].cpu().double(), closed_form, 1e-5, 0)
    assert not x.requires_grad


def test_each_sample_starts_at_its_own_origin():
    model, x = between_linears(scans.Doubling()).double(), data()
    lengths = torch.tensor([12, 3, 0, 7, 1, 12])

    def loss_of(y):
        return (y.square() * (torch.arange(T) < lengths[:, None])[..., None]).sum()

    with capture(model, signals="influence", loss_scale=1024) as grads:
        (1024 * loss_of(model(x))).backward()
    close(grads["1", "influence"], expected_of(model, 1, x, loss_of), 1e-12)
    assert torch.equal(grads.mask("1"), torch.arange(T)[:, None] < lengths)


@pytest.mark.parametrize(
    ("make", "shape", "time"),
    [
        (lambda: scans.Permuted((1, 0, 2)), (16, 16, 16), 0),
        (lambda: scans.Permuted((0, 2, 1)), (16, 16, 16), 2),
        (lambda: nn.Conv1d(16, 16, 7, padding=3), (6, 16, 20), 2),
        (lambda: nn.Sequential(*[nn.Conv1d(9, 9, 3, padding=1) for _ in range(3)]), (6, 9, 20), 2),
        (lambda: nn.GRU(16, 7, 2), (9, 6, 16), 0),
    ],
)
def test_the_time_axis_is_found(make, shape, time):
    def output(x):
        return model(x)[0] if isinstance(model, nn.GRU) else model(x)

    model, x = make().double(), data(*shape)
    with capture(model, signals="influence") as grads:
        y = output(x)
        y.backward(grad := torch.randn_like(y))
    assert grads.keys() == [("model", "influence")]
    close(grads["model", "influence"], oracle(output, x, grad, time, int(time == 0)), 1e-12)


class Pointwise(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.heads = nn.Linear(16, 16), nn.LayerNorm(8)

    def forward(self, x):
        return self.heads(self.linear(x).unflatten(-1, (2, 8))).flatten(-2)


def test_the_innermost_modules_that_mix_time_are_the_sites():
    attention = nn.TransformerEncoderLayer(16, 2, 16, batch_first=True)
    model = between_linears(Pointwise(), nn.Sequential(scans.Block(), scans.Fourier()), attention)
    with capture(model, signals="influence") as grads:
        squared(model(torch.randn(B, T, 5))).backward()
    assert [site for site, _ in grads] == ["2.0", "2.1", "3.self_attn"]
    with capture(model, signals="influence", sites="2.*") as grads:
        squared(model(torch.randn(B, T, 5))).backward()
    assert [site for site, _ in grads] == ["2.0", "2.1"]


def test_with_no_site_the_error_says_what_was_looked_for():
    model = between_linears(Pointwise())
    for signals, hint in (("state", "signals='influence'"), ("influence", "time_dim")):
        with capture(model, signals=signals) as grads:
            squared(model(torch.randn(B, T, 5))).backward()
        with pytest.raises(KeyError, match=hint):
            grads["1", "influence"]


def test_time_dim_names_a_site_that_a_search_would_leave_out():
    model, x = between_linears(scans.Doubling()).double(), data(B, 3, 5)
    with capture(model, signals="state,influence", sites="1", time_dim={"1": -2}) as grads:
        squared(model(x)).backward()
    close(grads["1", "influence", 0], expected_of(model, 1, x, squared), 1e-12)
    assert grads["1", "output", 0].shape == (3, B, 16) and grads.sequences("1") == 1


@pytest.mark.parametrize("signals", ["all", "*"])
def test_it_must_be_asked_for_by_name(signals):
    model = between_linears(scans.Fourier())
    with capture(model, signals=signals) as grads:
        squared(model(torch.randn(B, T, 5))).backward()
    assert not grads.keys()


def test_several_inputs_and_several_calls():
    class Gated(scans.Doubling):
        def forward(self, x, lengths, gate):
            return {"last": x[:, -1, 0], "y": super().forward(x * gate)}

    model, (x, gate) = Gated().double(), data(2, B, T, 16)
    with capture(model, signals="influence") as grads:
        calls = [model(k * x.requires_grad_(), None, gate=gate.requires_grad_()) for k in (1, 2)]
        sum(call["y"].sum() for call in calls).backward()
    decay = model.a.detach()[0] ** torch.arange(T)[:, None, None]
    close(grads["model", "influence.0", 1], decay * gate.transpose(0, 1).flip(0), 1e-12)
    close(grads["model", "influence.1", 1], decay * 2 * x.transpose(0, 1).flip(0), 1e-12)


def test_an_output_that_is_a_view_and_is_changed_in_place():
    model, x = between_linears(scans.Fourier(), nn.ReLU(inplace=True)).double(), data()
    with capture(model, signals="influence") as grads:
        squared(model(x)).backward()
    assert grads.keys() == [("1", "influence")]
    close(grads["1", "influence"], expected_of(model, 1, x, squared), 1e-12)


def test_the_users_hooks_fire_once_and_random_numbers_stay():
    class Hooked(scans.Kernel):
        def forward(self, x):
            inner = self.inner(x)
            inner.register_hook(lambda grad: fired.append("tensor"))
            return super().forward(nn.functional.dropout(inner))

    core, fired = Hooked(), []
    core.inner = nn.Linear(16, 16)
    core.inner.register_full_backward_hook(lambda *_: fired.append("module"))
    core.a.register_hook(lambda grad: fired.append("weight"))
    model, x, states = between_linears(core), torch.randn(B, T, 5), []
    for signals in ("state", "influence"):
        torch.manual_seed(1)
        with capture(model, signals=signals) as grads:
            squared(model(x)).backward()
        states.append(torch.get_rng_state())
    assert sorted(fired) == sorted(2 * ["tensor", "module", "weight"])
    assert torch.equal(*states) and grads.keys() == [("1", "influence")]


class Careless(scans.Doubling):
    """Does with its raw input what could not be done with a gradient."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(()))
        self.kept = [torch.zeros(16)]

    def forward(self, x):
        self.largest = x.numpy().max()
        x *= 2
        self.mean.mul_(0.9).add_(x.square().mean())
        y = super().forward(x + x // 1 + self.mean + self.kept[0])
        self.kept[0] = x.tanh()[0, -1]
        return y, x.exp()


def test_code_that_was_written_for_raw_data_runs_as_it_did():
    model, twin = Careless(), Careless()
    mean = model.mean
    with capture(model, signals="influence") as grads:
        for _ in range(3):
            theirs = (ours := torch.randn(B, T, 16)).clone()
            y, other = model(ours)
            y.sum().backward()
            twin(theirs)[0].sum().backward()
            assert torch.equal(ours, theirs) and grads.keys() == [("model", "influence")]
            assert not any(each.requires_grad for each in (other, model.mean, *model.kept))
    assert gradients(model) == gradients(twin) and model.mean is mean and mean == twin.mean


def test_raw_data_whose_gradient_would_need_an_overwritten_tensor_is_named():
    class Overwrites(scans.Doubling):
        def forward(self, x):
            return super().forward(x.exp().add_(1))

    model = Overwrites()
    with capture(model, signals="influence") as grads, pytest.warns(match="changed in place"):
        model(torch.randn(B, T, 16)).sum().backward()
    assert not grads.keys() and model.a.grad is not None


class Checkpointed(nn.Module):
    def __init__(self, is_reentrant):
        super().__init__()
        self.core = nn.Sequential(Pointwise(), scans.Doubling())
        self.run = functools.partial(checkpoint, use_reentrant=is_reentrant)

    def forward(self, x):
        return self.run(self.core, x)


def test_under_a_reentrant_checkpoint():
    model, x = between_linears(Checkpointed(True)).double(), data()
    with capture(model, signals="influence") as grads:
        squared(model(x)).backward()
    plain = nn.Sequential(model[0], *model[1].core, model[2])
    close(grads["1.core.1", "influence"], expected_of(plain, 2, x, squared), 1e-12)


@pytest.mark.parametrize(
    ("core", "site", "reason"),
    [
        (lambda: Checkpointed(False), "1.core", "under a checkpoint"),
        (lambda: torch.compile(scans.Stepped(), backend="aot_eager"), "1", "torch.compile"),
    ],
)
def test_what_cannot_be_run_twice_is_named(fresh_compiler, core, site, reason):
    model, x = between_linears(core()), torch.randn(2, 5, 5)
    squared(model(x)).backward()
    plain = gradients(model)
    model.zero_grad()
    with capture(model, signals="influence") as grads, pytest.warns() as caught:
        squared(model(x)).backward()
    [message] = [str(each.message) for each in caught if "grad-sidecar" in str(each.message)]
    assert f"site {site!r}" in message and reason in message
    assert gradients(model) == plain and not grads.keys()


def test_nothing_waits_for_the_garbage_collector():
    def tensors():
        return sum(type(each) is torch.Tensor for each in gc.get_objects())

    model, counts = scans.Doubling(), []
    gc.disable()
    try:
        with capture(model, signals="influence"):
            for _ in range(3):
                model(torch.randn(B, T, 16)).sum().backward()
                counts.append(tensors())
    finally:
        gc.enable()
    assert counts[1] == counts[2]


def test_a_gate_that_starts_at_zero_is_found_later():
    model, x = between_linears(scans.Block()), torch.randn(B, T, 5)
    nn.init.zeros_(model[1].conv.weight)
    with capture(model, signals="influence") as grads:
        for step in range(5):
            if step == 3:
                assert not grads.keys()
                nn.init.ones_(model[1].conv.weight)
            squared(model(x)).backward()
    assert grads.keys() == [("1", "influence")]


def test_beside_the_state_of_an_lstm_whose_backward_writes_to_its_workspace():
    model, x, found = nn.LSTM(5, 32, 2), torch.randn(T, B, 5), []
    for signals in ("state", "state,influence"):
        model.zero_grad()
        with capture(model, signals=signals) as grads:
            model(x)[0].sum().backward()
        found.append((gradients(model), grads["model.l0", "c"]))
    assert found[0][0] == found[1][0]
    close(found[0][1], found[1][1], 1e-5)
    expected = oracle(lambda x: model(x)[0], x, torch.ones(T, B, 32), 0, 1)
    close(grads["model", "influence"], expected, 1e-5)


def test_under_autocast_and_a_grad_scaler(device):
    model, x = between_linears(scans.Doubling()).to(device), torch.randn(B, T, 5).to(device)
    with capture(model, signals="influence") as grads:
        with torch.autocast(device.type, torch.bfloat16):
            loss = squared(model(x).float())
        torch.amp.GradScaler(device.type).scale(loss).backward()
    close(grads["1", "influence"], expected_of(model, 1, x, squared), 0.05)


def test_a_pass_that_leaves_out_the_input_is_named():
    model = between_linears(scans.Doubling())
    with capture(model, signals="influence") as grads, pytest.warns(match="does not compute"):
        torch.autograd.grad(squared(model(torch.randn(B, T, 5))), model[1].a)
    assert not grads.keys()


@pytest.mark.mock_cuda
def test_only_a_search_waits_for_the_device():
    device = torch.device("cuda")
    model, x = between_linears(scans.Doubling()).to(device), torch.randn(B, T, 5).to(device)
    with capture(model, signals="influence") as grads:
        for _ in range(2):
            squared(model(x)).backward()
        with no_waiting(device):
            squared(model(x)).backward()
    close(grads["1", "influence"], expected_of(model, 1, x, squared), 1e-5)


def test_rules_inside_the_site_are_ignored():
    model, x = nn.RNN(5, 4).double(), data(T, B, 5)
    with steer(model, clamp("model", "h", 1e-3)), capture(model, signals="influence") as grads:
        model(x)[0].sum().backward()
    expected = oracle(lambda x: model(x)[0], x, torch.ones(T, B, 4).double(), 0, 1)
    close(grads["model", "influence"], expected, 1e-12)
