"""The C extension on its own. tests/hooks/recording/test_statistics.py checks its numbers."""

import os
import shutil
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from sidecar import native
from sidecar.cli.main import main
from sidecar.protocol.record import COLUMNS

needs_c = pytest.mark.skipif(native.STATISTICS is None, reason="the C extension is not built")


def summarize(**changes):
    arrays = {"rows": np.empty((2, len(COLUMNS))), "values": np.ones((2, 3, 4), np.float32)}
    arrays |= {"mask": None, "changed": None, "state": None, **changes}
    native.STATISTICS.summarize(*arrays.values(), 3, 1.0, False)
    return arrays["rows"]


@pytest.mark.skipif(not os.environ.get("CI") or not shutil.which("cc"), reason="it is optional")
def test_ci_does_not_skip_the_extension():
    assert native.STATISTICS is not None


def test_the_version_says_which_statistics_are_in_use():
    printed = CliRunner().invoke(main, ["--version"]).output
    assert printed.endswith(f"\nstatistics: {native.statistics_in_use()}\n")


def test_which_statistics_are_in_use(monkeypatch):
    if native.STATISTICS is not None and sys.platform == "linux":
        has_avx2 = {"avx2", "fma"} <= set(Path("/proc/cpuinfo").read_text().split())
        assert native.statistics_in_use() == ("C (AVX2)" if has_avx2 else "C (baseline)")
    monkeypatch.setattr(native, "STATISTICS", None)
    assert native.statistics_in_use().startswith("torch ops")


@needs_c
@pytest.mark.parametrize(
    ("name", "array"),
    [
        ("rows", np.empty((2, len(COLUMNS) - 1))),
        ("rows", np.empty((2, len(COLUMNS)), np.float32)),
        ("values", None),
        ("values", np.ones((1, 3, 4))),
        ("values", np.ones((2, 3))),
        ("values", np.ones((2, 3, 4), np.float16)),
        ("values", np.ones((2, 3, 4), ">f4")),
        ("mask", np.ones((2, 2), bool)),
        ("mask", np.ones((2, 3))),
        ("changed", np.ones((1, 3, 4), bool)),
        ("state", np.ones((2, 3, 4), bool)),
    ],
)
def test_a_wrong_array_is_refused_and_let_go(name, array):
    references = sys.getrefcount(array)
    with pytest.raises(ValueError, match=f"{name} must"):
        summarize(**{name: array})
    assert array is None or sys.getrefcount(array) == references


@needs_c
def test_negative_strides():
    values = np.random.default_rng(0).normal(size=(2, 3, 40)).astype(np.float32)[::-1, ::-1, ::-1]
    np.testing.assert_array_equal(summarize(values=values), summarize(values=values.copy()))


@needs_c
def test_another_thread_runs_during_a_large_block():
    rows = np.full((200, len(COLUMNS)), -1.0)
    values = np.broadcast_to(np.arange(2048, dtype=np.float32), (200, 2000, 2048))
    worker = threading.Thread(target=summarize, kwargs={"rows": rows, "values": values})
    worker.start()
    seen_half_done = False
    while worker.is_alive() and not seen_half_done:
        seen_half_done = rows[0, 0] != -1 and rows[-1, 0] == -1
        worker.join(0.001)
    worker.join()
    assert seen_half_done
