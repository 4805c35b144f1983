"""Runs written straight through the store, with no process in between."""

import contextlib

from sidecar.store.entries import Item, Sealed, Stored
from sidecar.store.writer import Writer
from tests.client.fakes import gradients, make_record


def stored(rank, world_size, record, payload):
    return Item(Stored(0, rank, world_size, record), payload)


def usual(rank, world_size, step):
    return stored(rank, world_size, *make_record(step, gradients(rank, step), tensors=True))


def build_usual_run(path, ranks, steps, per_file=10_000):
    """What fake ranks leave when nothing goes wrong."""
    with contextlib.closing(Writer(path)) as writer:
        for first in range(0, steps, per_file):
            some = range(first, min(steps, first + per_file))
            items = [usual(rank, ranks, step) for step in some for rank in range(ranks)]
            writer.append([*items, Item(Sealed(0, "Net", some[-1]))])
            writer.checkpoint()
        writer.checkpoint(finished=True)
    return path
