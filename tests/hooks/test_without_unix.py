"""`capture` and `steer` work where Python has none of the modules that only Unix has."""

import subprocess
import sys

SCRIPT = """
import ctypes, os, sys
import torch

rnn = torch.nn.LSTM(2, 3)
for name in ("fcntl", "resource", "termios", "tty", "pty", "pwd", "grp", "syslog", "posix"):
    sys.modules[name] = None  # importing it now raises
del os.fork, os.register_at_fork, os.getuid
platform, sys.platform, ctypes.CDLL = sys.platform, "win32", None
from sidecar import capture, clamp, steer
sys.platform = platform

with steer(rnn, clamp("model", "h", 0.25)), capture(rnn) as grads:
    rnn(torch.ones(4, 1, 2))[0].sum().backward()
h = grads["model.l0", "h"]
print(list(h.shape), h.abs().max().item(), "sidecar.client" in sys.modules)
"""


def test_capture_and_steer_need_nothing_that_only_unix_has():
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert (done.stdout, done.returncode) == ("[4, 1, 3] 0.25 False\n", 0), done.stderr
