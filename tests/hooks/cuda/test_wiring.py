"""Wiring mistakes are named on the device too, and looking for them never waits for it."""

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from sidecar.hooks import watch
from sidecar.readers import open_run
from tests.hooks.oracle import no_waiting
from tests.readers.wirings import LENGTHS, B, D, Gated, H, padded

pytestmark = pytest.mark.cuda


def test_each_measure_is_taken_with_no_wait(tmp_path, device):
    torch.manual_seed(0)
    model = nn.ModuleDict({name: nn.GRU(D, H) for name in ("swapped", "padded", "unpacked")})
    model.update({"both": nn.GRU(D, H, bidirectional=True), "cell": Gated()})
    model.update({"leaky": nn.GRUCell(D, H)})
    model.to(device)
    x, full, zeros = (
        each.to(device) for each in (padded(), torch.randn(9, B, D), torch.zeros(B, H))
    )
    packed = pack_padded_sequence(x, LENGTHS.sort(descending=True).values)
    with watch(model, out=tmp_path, loops=False), no_waiting(device):
        h = zeros
        for row in full:
            h = 0.9 * h + 0.1 * model.leaky(row, h)
        outputs = [
            model.swapped(full)[0][:, -1],
            model.padded(x)[1],
            pad_packed_sequence(model.unpacked(packed)[0])[0][-1],
            model.both(full)[0][-1],
            *(model.cell(row) for row in full),
            h,
        ]
        sum(output.square().sum() for output in outputs).backward()
    diagnosis = open_run(tmp_path).diagnose()
    assert {(each.site, each.code) for each in diagnosis.findings if each.level != "note"} == {
        ("swapped.l0", "axes_swapped"),
        ("padded.l0", "padding"),
        ("unpacked.l0", "padding"),
        ("both.l0_reverse", "reverse_unused"),
        ("cell", "state_not_passed"),
    }
    assert "does not carry" in next(site.reason for site in diagnosis.sites if site.site == "leaky")
