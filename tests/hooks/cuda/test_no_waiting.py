"""A recorded step never waits for the device, however far behind the device is."""

from contextlib import nullcontext

import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.checkpoint import checkpoint

from sidecar.hooks import clamp, clip_norm, steer, watch
from sidecar.readers import open_run
from tests.hooks.cuda.twins import FORMS, Oracle, loss_of, make
from tests.hooks.oracle import close, no_waiting
from tests.mock_cuda import controls, loading

pytestmark = pytest.mark.cuda


def test_no_form_of_step_waits(tmp_path, device):
    """One sidecar serves them all. The first step of each is included, with its setting up."""
    made = [make(form, device, torch.float32) for form in FORMS]
    models, x = torch.nn.ModuleList(model for model, _, _ in made), made[0][2]
    packed = pack_padded_sequence(x.detach(), [2, 6, 4], enforce_sorted=False)
    forwards = [
        lambda model: model(x)[0],
        lambda model: model(x)[0] if model.is_cell else model.rnn(packed)[0].data,
        lambda model: checkpoint(model, x, use_reentrant=False)[0],
        lambda model: checkpoint(model, x, use_reentrant=True)[0],
    ]
    scaler, paths = torch.amp.GradScaler(init_scale=8.0), ["[01].rnn", "*.cell"]
    rules = clamp(paths, "state", 0.01), clip_norm(paths, "gates", 0.01)
    behind = nullcontext() if loading.native is None else controls.lagging()
    with watch(models, out=tmp_path, every=1, signals="all", tensors=True), behind:
        for steered in (False, True):
            with steer(models, *rules) if steered else nullcontext(), no_waiting(device):
                for forward in forwards:
                    with torch.autocast("cuda"):
                        loss = sum(loss_of(forward(model)) for model in models)
                    scaler.scale(loss).backward()
    steps = open_run(tmp_path).steps()
    assert steps.status.tolist() == ["stored"] * 8 and set(steps.loss_scale) == {8}


@pytest.mark.mock_cuda
def test_records_are_right_when_their_copies_finish_steps_later(tmp_path, device):
    model, _, x = make("LSTM", device)
    expected = Oracle(model).backward(x).states()["rnn.l0", "c"]
    with controls.lagging(), watch(model, out=tmp_path, every=1, tensors=True), no_waiting(device):
        for step in range(5):
            ((step + 1) * loss_of(model(x)[0])).backward()
            if step == 2:
                controls.catch_up()
    run = open_run(tmp_path)
    for step in range(5):
        stored = torch.tensor(run.tensor("rnn.l0", "c", step=step, rank=0))
        close(stored, (step + 1) * expected)
