"""Records made with numpy alone, and a rank that sends them through the real link.

    python -m tests.client.fakes '{"out": "runs/a"}' [ORDER...]

The rank carries out its orders, such as "steps 0 10", then those on its standard input, and
answers each with a line of JSON. So a test decides exactly what has happened before a fault.
"""

import json
import math
import os
import select
import sys
import time

import numpy as np
from msgspec.structs import replace

from sidecar.client import open_link
from sidecar.protocol.launch import VARIABLE, Destination, RecordConfig
from sidecar.protocol.record import COLUMNS, Block, Record, Values
from sidecar.protocol.ring import ring_path, stream_name

INCIDENT_EVERY = 25


def measure(values):
    """The statistics of some elements, the slow and obvious way."""
    values = np.asarray(values, np.longdouble).ravel()
    finite = values[np.isfinite(values)]
    found = {"count": values.size, "nonfinite": values.size - finite.size}
    found |= {"zeros": int((values == 0).sum()), "l2": math.hypot(*finite)}
    if not finite.size:
        return found | dict.fromkeys(("mean", "std", "abs_max"), math.nan)
    std = math.hypot(*(finite - finite.mean())) / math.sqrt(finite.size)
    return found | {"mean": float(finite.mean()), "std": std, "abs_max": float(abs(finite).max())}


def make_record(step, signals, *, tensors=False, masks=None, model="Net", scale=None, first=0):
    """A header and payload from {signal: [T, B, ...]}, or [T, ...] for a parameter share."""
    payload, blocks = bytearray(np.float64(scale or math.nan).tobytes()), []

    def put(array):
        offset = len(payload)
        payload.extend(array.tobytes() + bytes(-array.nbytes % 8))
        return offset

    for signal, grads in signals.items():
        share = signal.startswith("param")
        mask = None if share else (masks or {}).get(signal, np.ones(grads.shape[:2], bool))
        rows = np.full((len(grads), len(COLUMNS)), math.nan)
        for t, grad in enumerate(grads):
            row = measure(grad if share else grad[mask[t]])
            row |= {"samples": 4 if share else mask[t].sum(), "clipped": 0}
            row |= {} if share else {"entering": 1, "worst_sample": 0}
            rows[t] = [row.get(name, math.nan) for name in COLUMNS]
        values, wire = None, grads.dtype.name
        if tensors:
            mask_offset = None if share else put(mask.astype(np.uint8))
            values = Values(wire, wire, grads.shape, put(grads), mask_offset)
        length = first + len(grads)
        blocks.append(Block("rnn.l0", signal, 0, length, first, len(grads), put(rows), values))
    header = (model, step, 1.7e9 + step, step, 0, len(payload), tuple(blocks), scale is not None)
    return Record(*header), bytes(payload)


def gradients(rank, step):
    random = np.random.default_rng([rank, step])
    return {
        "h": random.standard_normal((3, 2, 4), np.float32),
        "param.weight_hh": random.standard_normal((3, 4, 4), np.float32),
    }


def send(link, step, *, pad=0, model="Net", commit=True):
    """Sends the usual record, `pad` bytes longer. Returns its slot, or None if it was dropped."""
    record, payload = make_record(step, gradients(link.rank, step), tensors=True, model=model)
    if pad:  # before the payload's end comes one more tensor, to show that the bytes arrive
        filler = np.arange(step, step + pad // 4, dtype=np.float32)
        values = Values("float32", "float32", (1, 1, len(filler)), record.size + 8, record.size)
        stats = np.ones(len(COLUMNS)).tobytes()
        payload += b"\1" * 8 + filler.tobytes() + stats
        block = Block("pad", "output", 0, 1, 0, 1, len(payload) - len(stats), values)
        record = Record(model, step, record.time, step, 0, len(payload), (*record.blocks, block))
    if slot := link.reserve(record):
        slot.payload[:] = payload
        if commit:
            slot.commit()
    return slot


def send_everything(link, step):
    """A step with a row in every table: health, metrics and, at some, an incident and its file."""
    record, payload = with_health(*make_record(step, gradients(link.rank, step), tensors=True))
    link.metrics("Net", step, step, 0, step / 2, link.rank + step / 4)
    if step % INCIDENT_EVERY == 0:
        file = saved_bytes(link.rank, step)
        link.incident("Net", step, step, 0, "spike", 12.5, "full", None, {"t": step}, file)
    if slot := link.reserve(record):
        slot.payload[:] = payload
        slot.commit()
    return slot


def with_health(record, payload):
    """The record with two lags of `reach`, one `dead` and a dataset index, which tell its step."""
    step = record.step
    rows = np.array([[2, step], [2, step + 0.5], [2, -step], [1, step]], np.float64)
    blocks = (
        Block("rnn.l0", "reach", 0, 3, 0, 2, len(payload), None, "health_by_lag"),
        Block("rnn.l0", "dead", 0, 3, 0, 1, len(payload) + 32, None, "health_of_site"),
        Block("", "", 0, 1, 0, 1, len(payload) + 48, None, "batch"),
    )
    payload += rows.tobytes()
    return replace(record, blocks=record.blocks + blocks, size=len(payload)), payload


def saved_bytes(rank, step):
    """A file's contents. At step 25 it is too large for the ring."""
    size = 3_500_000 if step == INCIDENT_EVERY else 5000
    return np.random.default_rng([rank, step]).bytes(size)


def wait_until_acknowledged(link):
    deadline = time.monotonic() + 120
    while not link._stream.is_acknowledged():
        assert time.monotonic() < deadline, "nothing was acknowledged"
        time.sleep(0.005)


def carry_out(link, order, *numbers):
    if order == "steps":  # FIRST END [PAD [MILLISECONDS BETWEEN]]
        first, end, pad, pause = (*numbers, 0, 0)[:4]
        dropped = []
        for step in range(first, end):
            if send(link, step, pad=pad) is None:
                dropped.append(step)
            time.sleep(pause / 1000)
        return dropped
    if order == "everything":  # FIRST END [MILLISECONDS BETWEEN]
        first, end, pause = (*numbers, 0)[:3]
        dropped = []
        for step in range(first, end):
            if send_everything(link, step) is None:
                dropped.append(step)
            time.sleep(pause / 1000)
        return dropped
    if order == "train":  # FIRST MILLISECONDS; until the next order comes
        step, changes = numbers[0], {}
        while not select.select([sys.stdin], [], [], 0)[0]:
            settings = link.settings.at("Net", step)
            changes.setdefault(settings, step)
            link.metrics("Net", step, step, 0, 1.0, 1.0)
            if step % settings.every == 0 and not settings.paused:
                send(link, step)
            step += 1
            time.sleep(numbers[1] / 1000)
        return [[first, *settings] for settings, first in changes.items()]
    if order == "metrics":  # FIRST END
        for step in range(*numbers):
            link.metrics("Net", step, step, 0, step / 2, None)
        return None
    if order == "models":  # COUNT STEP
        return sum(send(link, numbers[1], model=f"M{n}") is None for n in range(numbers[0]))
    if order == "reserve":
        return send(link, numbers[0], commit=False) is not None
    if order == "ring":
        return {
            "path": str(ring_path(stream_name(link._ring_writer.secret))),
            "size": len(link.ring),
        }
    if order == "fork":  # as a DataLoader does; the child outlives this process
        pid = os.fork()
        if not pid:
            time.sleep(120)
            os._exit(0)
        return pid
    if order == "exit":
        sys.exit(numbers[0])
    orders = {"close": link.close, "acked": lambda: wait_until_acknowledged(link)}
    return orders[order]()


def main(destination, *orders):
    where = json.loads(destination) or json.loads(os.environ[VARIABLE])["destination"]
    link = open_link(Destination(**where), RecordConfig(every=1))
    print(json.dumps(os.getpid()), flush=True)
    for source in (orders, sys.stdin):
        for line in source:
            order, *numbers = line.split()
            print(json.dumps(carry_out(link, order, *map(int, numbers))), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
