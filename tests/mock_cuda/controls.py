"""What a test can ask of the test device, and not of a card. Mark such a test `mock_cuda`."""

import ctypes
from collections import Counter
from contextlib import contextmanager
from types import SimpleNamespace

from tests.mock_cuda import loading

dropout = SimpleNamespace(state=None, is_repeatable=True, masks=[])
"""cuDNN's dropout. `masks` are those of the latest backward pass that had any, scaled."""


def variable(name):
    """One of the integers that runtime.h shares."""
    return ctypes.c_int64.in_dll(loading.native, f"mock_{name}")


@contextmanager
def _switched_on(name):
    switch = variable(name)
    before, switch.value = switch.value, 1
    try:
        yield
    finally:
        switch.value = before


def catch_up():
    """Finishes the copies and events that are queued. It does not count as a wait."""
    loading.native.mock_catch_up()


@contextmanager
def lagging():
    """In here, copies to the host and events stay unfinished until `catch_up`, or a wait."""
    with _switched_on("lagging"):
        try:
            yield
        finally:
            catch_up()


def without_float64():
    """In here, making a float64 tensor on the device raises, as it does on MPS."""
    return _switched_on("lacks_float64")


@contextmanager
def masks_that_depend_on_weights():
    """cuDNN does not promise that its masks depend on its state alone. In here they do not."""
    dropout.is_repeatable = False
    try:
        yield
    finally:
        dropout.is_repeatable = True


@contextmanager
def counting():
    """Gives a Counter that, after the block, has the kernels and copies that ran, by name.

    It covers every thread. Views and allocations launch nothing, so they are left out.
    """
    counts, before = Counter(), _operations()
    try:
        yield counts
    finally:
        counts.update(_operations() - before)


def _operations():
    loading.native.mock_operations.restype = ctypes.c_char_p
    lines = loading.native.mock_operations().decode().splitlines()
    return Counter({name.removeprefix("aten::"): int(n) for name, n in map(str.split, lines)})
