"""`--signals influence` in front of a script that has no timesteps."""

from sidecar.readers import open_run
from tests.hooks.processes import launched

SCRIPT = """
import torch
from tests.hooks import scans

model = scans.between_linears(scans.Kernel(0.8), scans.Circular(0.9))
optimizer = torch.optim.SGD(model.parameters(), 1e-6)
for _ in range(21):
    optimizer.zero_grad()
    model(torch.randn(2, 40, 5)).square().mean().backward()
    optimizer.step()
"""


def test_a_scan_is_found_and_judged(tmp_path):
    output = launched(tmp_path, "--signals influence", "-c", SCRIPT).stderr
    assert "3 steps stored" in output, output
    assert "sites of Sequential: 1, 2" in output and "not captured" not in output
    diagnosis = open_run(tmp_path).diagnose()
    assert [(site.site, site.horizon) for site in diagnosis.sites] == [("1", 21), ("2", 40)]
    assert [each.site for each in diagnosis.findings if each.code == "reads_future"] == ["2"]
