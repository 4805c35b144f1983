"""A user's program, written against the first release. It runs under any release.

train.py out=FOLDER | connect=ADDRESS [resume] [hang]
"""

import sys

import torch

from sidecar.hooks import watch

where = dict(word.split("=") for word in sys.argv[1:] if "=" in word)
torch.manual_seed(0)
model = torch.nn.LSTM(3, 4)
options = {"every": 2, "signals": "all", "tensors": True, "resume": "resume" in sys.argv}
with watch(model, job="test", **where, **options):
    for _ in range(5):
        model(torch.randn(6, 2, 3))[0].square().sum().backward()
    if "hang" in sys.argv:
        sys.stdin.read()
