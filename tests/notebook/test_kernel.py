"""`sidecar.examine` in a real Jupyter kernel, as cells are run, run again and interrupted."""

import json
import os
import sys
import tempfile
from pathlib import Path

import pytest
from jupyter_client import KernelManager
from jupyter_client.kernelspec import KernelSpecManager

from tests.client.rig import wait_for

SETUP = """
import sidecar, torch
model = torch.nn.RNN(2, 3, bias=False)
model.weight_hh_l0.data = 0.5 * torch.eye(3)
def step():
    model(torch.zeros(20, 4, 2))[0][-1].sum().backward()
"""
ONE_PASS = """
with sidecar.examine(model) as result:
    step()
result
"""
ENDLESS = """
with sidecar.examine(model) as result:
    step()
    print("training", flush=True)
    while True:
        step()
"""


class Notebook:
    def __init__(self, manager):
        self.manager, self.client = manager, manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(timeout=120)

    def run(self, cell):
        """The cell's outputs by kind. It is interrupted when it says that it is training."""
        outputs = {}

        def keep(message):
            outputs[message["msg_type"]] = message["content"]
            if message["content"].get("text", "").startswith("training"):
                self.manager.interrupt_kernel()

        self.client.execute_interactive(cell, output_hook=keep, timeout=120, stop_on_error=False)
        return outputs

    def children(self):
        pid = self.manager.provisioner.pid
        lists = Path(f"/proc/{pid}/task").glob("*/children")
        return [child for each in lists for child in each.read_text().split()]


@pytest.fixture
def notebook(tmp_path):
    """A kernel of this Python, on Unix sockets, with temporary files in tmp_path/tmp."""
    for folder in ("kernels/ours", "tmp"):
        (tmp_path / folder).mkdir(parents=True)
    argv = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    (tmp_path / "kernels/ours/kernel.json").write_text(json.dumps({"argv": argv}))
    folders = {"TMPDIR": tmp_path / "tmp", "IPYTHONDIR": tmp_path / "ipython"}
    with tempfile.TemporaryDirectory() as short:  # a socket's path holds 107 bytes
        manager = KernelManager(
            kernel_name="ours",
            kernel_spec_manager=KernelSpecManager(kernel_dirs=[str(tmp_path / "kernels")]),
            transport="ipc",
            ip=f"{short}/kernel",
            connection_file=f"{short}/kernel.json",
        )
        manager.start_kernel(cwd=tmp_path, env=os.environ | {k: str(v) for k, v in folders.items()})
        try:
            notebook = Notebook(manager)
            yield notebook
            notebook.client.stop_channels()
        finally:
            if manager.has_kernel:
                manager.shutdown_kernel(now=True)


def test_a_cell_is_run_interrupted_and_run_again(notebook, tmp_path):
    assert "error" not in notebook.run(SETUP)
    first = notebook.run(ONE_PASS)
    shown = first["execute_result"]["data"]
    assert "forgets after 7" in shown["text/html"] and "<svg" in shown["text/html"]
    assert "forgets after 7" in shown["text/plain"]
    assert "stream" not in first and notebook.children() == []

    assert notebook.run(ENDLESS)["error"]["ename"] == "KeyboardInterrupt"
    assert notebook.children() == []
    assert "forgets after 7" in notebook.run("result")["execute_result"]["data"]["text/html"]

    assert notebook.run(ONE_PASS)["execute_result"]["data"] == shown
    assert notebook.children() == []
    notebook.manager.shutdown_kernel()
    wait_for(lambda: not list((tmp_path / "tmp").glob("grad-sidecar-examine-*")))
