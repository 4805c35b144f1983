"""Who and what the sidecar lets in. All traffic goes to this test's own sidecar, on loopback."""

import json
import os
import secrets
from collections import Counter
from pathlib import Path

import msgspec
import pytest
import zmq

from sidecar.client.sender import new_socket
from sidecar.protocol import messages, notes
from sidecar.protocol.address import Endpoint, parse_endpoint, read_key
from sidecar.protocol.ring import ring_path, stream_name
from tests.client.rig import accounts, events, read, wait_for
from tests.store.test_snapshot import command


@pytest.fixture
def peer(rig):
    context = zmq.Context()

    def connect():
        socket = new_socket(context, parse_endpoint(rig.address, rig.key))
        socket.rcvtimeo = 60_000
        socket.connect(rig.address)
        return socket

    yield connect
    context.destroy(linger=0)


def hello(socket, secret):
    socket.send(messages.encode(messages.Hello(secret, 99, 0, True)))
    while getattr(reply := messages.decode_reply(socket.recv()), "serial", 99) != 99:
        pass
    return reply


def refusals(run):
    counts = Counter()
    for event in events(run, "refused"):
        counts[event["reason"]] += event["count"]
    return counts


def test_bad_messages_are_counted_and_the_sidecar_goes_on(rig, peer):
    rig.use_tcp()
    sidecar, rank, socket = rig.serve(), rig.rank(), peer()
    rank.do("steps 0 2")
    huge = peer()
    with huge.get_monitor_socket(zmq.EVENT_DISCONNECTED) as monitor:
        huge.send(bytes(17 << 20))
        assert monitor.poll(60_000)
        huge.disable_monitor()
    huge.close(0)
    for junk in [b"", b"GS\x03\xc1", *[b"GET / HTTP/1.1"] * 500]:
        socket.send(junk)
    socket.send_multipart([b"two", b"frames"])
    socket.send(b"GS\x03" + bytes(2 << 20))
    socket.send(b"GS\x02 from an earlier release")
    assert (
        "different releases, with protocol versions 2 and 3"
        in messages.decode_reply(socket.recv()).reason
    )
    rank.do("steps 2 4")
    assert rank.finish() == 0 and sidecar.stop() == 0
    assert accounts(rig.run) == ([0, 1, 2, 3], {})
    counts = refusals(rig.run)
    assert counts.pop("connection") >= 1
    assert counts == {"malformed": 503, "oversized": 1, "version": 1}
    assert len(events(rig.run, "refused")) < 20


def test_a_record_that_lies_is_a_dropped_step_and_a_repeated_part_is_taken_once(rig, peer):
    sidecar, socket, secret = rig.serve(), peer(), secrets.token_bytes(16)
    slot = bytearray(notes.encode_frame(notes.SlotNote("Net", 0, 1.0, 0, 0, None, 8, 3)))
    slot[notes.STATE_AT] = notes.READY
    frames = [
        (notes.encode_frame(notes.Identity("test", 0, 1, "h", "p", "", "{}")), b""),
        (bytes(slot), bytes(8) + b"lie"),
        (notes.encode_frame(notes.EventNote(1.0, None, "odd", "not JSON")), b""),
        (notes.encode_frame(notes.Close(1)), b""),
    ]
    position = hello(socket, secret).position
    for frame, data in frames:
        for _ in range(2):
            socket.send(messages.encode(messages.Part(secret, position, frame, 0, data)))
        position += len(frame)
    wait_for(lambda: hello(socket, secret).acked == position)
    assert sidecar.stop() == 0
    assert accounts(rig.run) == ([], {0: "malformed"})
    assert refusals(rig.run) == {"malformed": 2} and not events(rig.run, "odd")


def test_rings_and_sockets_are_the_owners_alone(rig):
    rank = rig.rank(out=rig.run)
    rig.run = rig.folder / "served"
    rig.serve()
    rig.run = rig.folder / "run"
    private = Path(f"/tmp/grad-sidecar-{os.getuid()}")
    paths = rank.ring, Path(rig.address.removeprefix("ipc://")), private
    assert [path.stat().st_mode & 0o777 for path in paths] == [0o600, 0o600, 0o700]
    assert rank.finish() == 0


@pytest.mark.parametrize("kind", ["private", "symlink", "readable by others"])
def test_only_a_private_regular_file_is_taken_for_a_ring(rig, peer, kind):
    rig.serve()
    model = rig.rank(connect=rig.address + "-nowhere")
    model.do("steps 0 1")  # so that no other test's sidecar sweeps the copy away
    secret = secrets.token_bytes(16)
    place = ring_path(stream_name(secret))
    copy = rig.folder / "copy" if kind == "symlink" else place
    try:
        copy.write_bytes(model.ring.read_bytes())
        copy.chmod(0o644 if kind == "readable by others" else 0o600)
        if kind == "symlink":
            place.symlink_to(copy)
        assert hello(peer(), secret).mapped == (kind == "private")
    finally:
        place.unlink(missing_ok=True)


def test_only_the_right_key_gets_in(rig):
    rig.use_tcp()
    rig.set(close_wait=0.2)
    right, wrong, half = rig.key, rig.folder / "wrong", rig.folder / "half"
    assert command("keygen", wrong)[0] == 0
    # It knows the sidecar's public key, which is enough for CURVE without an authenticator.
    known = {"server_public": read_key(right).server_public}
    half.write_text(json.dumps(json.loads(wrong.read_text()) | known))
    sidecar = rig.serve()
    with zmq.Context() as context, new_socket(context, Endpoint(rig.address)) as keyless:
        keyless.connect(rig.address)
        keyless.send(messages.encode(messages.Hello(bytes(16), 1, 0)))
        wait_for(lambda: refusals(rig.run)["handshake"])
        assert not keyless.poll(0)
    strangers = [rig.rank(key=key) for key in (wrong, half)]
    for stranger in strangers:
        stranger.do("steps 0 2")
    for stranger in strangers:
        wait_for(lambda stranger=stranger: "the key is wrong or missing" in stranger.said)
    strangers[0].kill()  # its ring stays behind, and must not get in that way
    assert [stranger.finish() for stranger in strangers[1:]] == [0]
    assert all("2 of 2 steps were not delivered" in each.said for each in strangers[1:])

    rig.set(close_wait=60)
    rank = rig.rank(key=right)
    rank.do("steps 5 7")
    assert rank.finish() == 0 and sidecar.stop() == 0
    assert read(rig.run, "steps")["step"].to_pylist() == [5, 6]
    assert refusals(rig.run)["handshake"] >= 2
    files = [path for path in rig.folder.rglob("*") if path.is_file()]
    written = b"".join(path.read_bytes() for path in files if path not in (right, wrong, half))
    written += (sidecar.stdout.read() + str(read(rig.run, "events").to_pylist())).encode()
    assert not any(part.encode() in written for part in msgspec.structs.astuple(read_key(right)))


def test_serve_refuses_bad_places_before_it_makes_a_folder(rig):
    for address, complaint in [
        ("tcp://127.0.0.1:5555", "needs a key"),
        ("nonsense", "expected tcp://"),
        (rig.address + "/no/such/folder", "cannot listen"),
    ]:
        status, output = command("serve", "--out", rig.run, "--bind", address)
        assert status == 1 and complaint in output and "Traceback" not in output
    status, output = command("serve", "--out", "", "--bind", rig.address)
    assert status == 2 and "--out is empty" in output
    file = Path(rig.address.removeprefix("ipc://"))
    file.write_text("mine")
    status, output = command("serve", "--out", rig.run, "--bind", rig.address)
    assert status == 1 and "no socket" in output and file.read_text() == "mine"
    assert not rig.run.exists()
