"""What each family declares about torch's modules is true of them."""

import pytest
import torch
from torch import nn

from sidecar.hooks._replay.families import FAMILIES, family_of

each_family = pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.kernel)


def build(family, kind):
    if family.kernel == "rnn_relu":
        return kind(2, 3, nonlinearity="relu")
    return kind(2, 3)


@each_family
def test_a_module_and_its_subclass_belong_to_one_family(family):
    fused, cell = family.modules
    assert issubclass(fused, nn.RNNBase) and issubclass(cell, nn.RNNCellBase)
    assert build(family, fused).mode.lower() == family.kernel
    for kind in (fused, cell, type("Subclass", (cell,), {})):
        module = build(family, kind)
        assert family_of(module) is family
        assert [other for other in FAMILIES if other.covers(module)] == [family]


def test_other_modules_have_no_family():
    assert family_of(nn.Linear(2, 3)) is None


@each_family
def test_whether_a_nonfinite_state_persists(family):
    cell = build(family, family.modules[1])
    nn.init.constant_(cell.weight_hh, -1.0)
    recovered = []
    for k in range(len(family.states)):
        for value in (torch.inf, -torch.inf, torch.nan):
            state = [torch.zeros(1, 3) for _ in family.states]
            state[k][0, 0] = value
            if len(state) == 1:
                after = cell(torch.ones(1, 2), state[0])
            elif k == 0 and abs(value) == torch.inf:
                continue  # an LSTM's own h is bounded, so it can only be NaN
            else:
                after = torch.cat(cell(torch.ones(1, 2), tuple(state)))
            recovered.append(bool(after.isfinite().all()))
    assert family.nonfinite_persists == (not any(recovered))
