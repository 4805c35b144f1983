import gc
import os
import sys

import pytest
from hypothesis import HealthCheck, settings

from tests import environment
from tests.mock_cuda import build, loading

environment.prepare()
os.environ["OMP_NUM_THREADS"] = "1"  # the suite runs on every core already

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def enable_test_device():
    """Returns why the test device cannot be had, or None once it is enabled."""
    try:
        loading.enable()
    except build.Unavailable as error:
        return str(error)
    return None


# This cannot wait for the options to be parsed: the conftest files below import torch before that.
if "--mock-cuda" in sys.argv:
    enable_test_device()


def pytest_addoption(parser):
    parser.addoption(
        "--mock-cuda",
        action="store_true",
        help="run the tests marked cuda on a device in host memory (see tests/mock_cuda)",
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "card(reason): a cuda test that only a real GPU can run")
    config.addinivalue_line("markers", "mock_cuda: a cuda test that only the test device can run")
    config.no_test_device = enable_test_device() if config.getoption("--mock-cuda") else None
    if config.no_test_device and os.environ.get("CI", "").lower() not in ("", "0", "false"):
        raise pytest.UsageError(f"{config.no_test_device}. CI may not skip its tests")


def pytest_itemcollected(item):
    if item.get_closest_marker("card") or item.get_closest_marker("mock_cuda"):
        item.add_marker("cuda")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """Without the test device, one skip that says why stands for all of its tests."""
    # The tests of faults mostly wait, so they go first, while scripts/test has other work running.
    # Workers share out the last tests, and each would then train the models of the findings again.
    items.sort(key=lambda item: not item.nodeid.startswith("tests/test_findings.py"))
    items.sort(key=lambda item: not item.nodeid.startswith(("tests/faults/", "tests/server/")))
    if config.no_test_device:
        needing = [item for item in items if item.get_closest_marker("cuda")]
        config.hook.pytest_deselected(items=needing[1:])
        items[:] = [item for item in items if item not in needing[1:]]


@pytest.fixture(scope="module", autouse=True)
def small_heap():
    """Imports make a million objects, which each collection and search of the heap would visit."""
    gc.collect()
    gc.freeze()


def pytest_runtest_setup(item):
    if not item.get_closest_marker("cuda"):
        return
    if item.config.no_test_device:
        pytest.skip(f"no cuda test was run: {item.config.no_test_device}")
    import torch

    if not torch.cuda.is_available():
        pytest.skip("needs a GPU, or --mock-cuda")
    if loading.native is None and item.get_closest_marker("mock_cuda"):
        pytest.skip("needs the test device")
    if loading.native is not None and (card := item.get_closest_marker("card")):
        pytest.skip(f"needs a card: {card.args[0]}")
