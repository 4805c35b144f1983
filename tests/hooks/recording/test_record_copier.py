"""The ring writer on a simulated device, with and without each of its safeguards."""

import mmap
import os
from types import SimpleNamespace

import pytest
import torch

from sidecar.hooks._base import devices
from sidecar.hooks._recording.copy_queue import CopyQueue
from sidecar.hooks._recording.record_copier import RecordCopier
from tests.hooks.simulated import Simulated

pytestmark = pytest.mark.simulated_cuda
SIZE = 16


class NotingLink:
    """Gives out slots of a ring, and notes what each held when it was settled."""

    def __init__(self):
        self.ring, self.settled = mmap.mmap(-1, mmap.PAGESIZE), []

    def abandon_interrupted(self):
        pass

    def reserve(self, record):
        payload = memoryview(self.ring)[record * SIZE : (record + 1) * SIZE]
        return SimpleNamespace(
            payload=payload,
            in_ring=True,
            commit=lambda: self.settled.append(list(payload)),
            abandon=self.settled.append,
        )


@pytest.fixture
def gpu(monkeypatch):
    gpu = Simulated()
    monkeypatch.setitem(devices.DEVICES, "cpu", lambda place: gpu)
    return gpu


def send(gpu, writer, number):
    """Sends a tensor that the device has yet to compute, and keeps no hold on it."""
    tensor = torch.full((SIZE,), number + 1, dtype=torch.uint8)
    gpu.computing(tensor)
    writer.send(number, [(0, tensor)])


def deliver_two(gpu):
    link = NotingLink()
    writer = RecordCopier(link)
    send(gpu, writer, 0)
    send(gpu, writer, 1)
    gpu.pass_time()
    assert not writer.copy_queue.poll() and gpu.waits == 0
    return link.settled


def test_records_arrive_whole_and_in_order(gpu):
    assert deliver_two(gpu) == [[1] * SIZE, [2] * SIZE]


@pytest.mark.parametrize("safeguard", ["_wait_for_producer", "_hold_source", "_is_done"])
def test_each_safeguard_is_needed(gpu, monkeypatch, safeguard):
    monkeypatch.setattr(
        CopyQueue if safeguard == "_is_done" else RecordCopier, safeguard, lambda *_: True
    )
    first, _ = deliver_two(gpu)
    assert first != [1] * SIZE


def test_only_finish_waits_for_the_device(gpu):
    link = NotingLink()
    writer = RecordCopier(link)
    send(gpu, writer, 0)
    assert writer.copy_queue.poll() and not link.settled and gpu.waits == 0
    writer.copy_queue.finish()
    assert link.settled == [[1] * SIZE] and gpu.waits == 1


def test_a_failed_copy_drops_its_own_step_only(gpu, monkeypatch):
    def fail(host, source):
        raise torch.OutOfMemoryError

    link = NotingLink()
    writer = RecordCopier(link)
    with monkeypatch.context() as patch, pytest.warns(match="a step is dropped"):
        patch.setattr(gpu, "copy", fail)
        with gpu.using(gpu.main):  # the simulation does not restore its stream after an error
            send(gpu, writer, 0)
    send(gpu, writer, 1)
    writer.copy_queue.finish()
    assert link.settled == ["the copy failed with OutOfMemoryError", [2] * SIZE]


def test_a_forked_child_neither_asks_the_device_nor_frees_what_is_on_its_way(gpu, monkeypatch):
    link = NotingLink()
    writer = RecordCopier(link)
    send(gpu, writer, 0)
    monkeypatch.setattr(os, "getpid", lambda: -1)
    writer.copy_queue.finish()
    assert not writer.copy_queue.poll() and not gpu.threads and not gpu.waits
    monkeypatch.undo()
    writer.copy_queue.finish()
    assert link.settled == [[1] * SIZE]
