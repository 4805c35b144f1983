"""The whole job on a GPU: an unchanged script under `sidecar run`, and the Parquet it leaves."""

import pandas as pd
import pytest
import torch

from sidecar.readers import open_run
from tests.hooks.cuda.twins import Oracle, gradients, make, same
from tests.hooks.oracle import close
from tests.hooks.processes import launched

pytestmark = pytest.mark.cuda

TRAIN = """
import sys, torch
rnn = torch.nn.LSTM(2, 4, 2).double()
weights, x = torch.load(sys.argv[1])
rnn.load_state_dict(weights)
rnn, x = rnn.cuda(), x.cuda()
for _ in range(3):
    rnn.zero_grad()
    (rnn(x)[0] - 0.5).square().mean().backward()
    with torch.no_grad():
        for weight in rnn.parameters():
            weight -= weight.grad
torch.save(rnn.state_dict(), sys.argv[1])
"""


def test_the_parquet_of_a_launched_job_equals_the_oracle(tmp_path):
    model, _, x = make("LSTM", "cpu")
    out, file = tmp_path / "run", tmp_path / "weights.pt"
    torch.save((model.rnn.state_dict(), x.detach()), file)
    launched(out, "--every 1 --tensors", "-c", TRAIN, file)
    run, stats = open_run(out), pd.read_parquet(out / "stats").sort_values("t")
    assert run.steps().status.tolist() == ["stored"] * 3
    for step in range(3):
        oracle = Oracle(model).backward(x)
        for (site, signal), expected in oracle.states().items():
            site = site.replace("rnn", "model")
            close(torch.tensor(run.tensor(site, signal, step=step, rank=0)), expected)
            rows = stats[(stats.step == step) & (stats.site == site) & (stats.signal == signal)]
            close(torch.tensor(rows.l2.to_numpy()), expected.norm(dim=(1, 2)))
        for weight, grad in zip(model.parameters(), gradients(oracle.rnn), strict=True):
            weight.data -= grad
    same(torch.load(file).values(), model.parameters())
