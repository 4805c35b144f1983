"""Addresses and keys, checked alike at both ends."""

import hashlib
import json
import os
import re
import stat
import sys
from pathlib import Path
from typing import NamedTuple

import msgspec

from sidecar.protocol.folder import check_utf8
from sidecar.terms.errors import UsageError

_TCP = re.compile(r"tcp://(\[[0-9a-fA-F:.]+\]|[\w.-]+|\*):([0-9]{1,5})", re.ASCII)
_Z85_KEY = re.compile(r"[0-9a-zA-Z.\-:+=^!/*?&<>()\[\]{}@%$#]{40}")
_MAX_IPC_BYTES = 103 if sys.platform == "darwin" else 107
_MAX_KEY_BYTES = 4096


class Key(msgspec.Struct, frozen=True):
    """A key file: one CURVE pair for the sidecar, and one that all ranks share."""

    server_public: str
    server_secret: str
    client_public: str
    client_secret: str

    def __repr__(self) -> str:
        return "Key(...)"


class Endpoint(NamedTuple):
    """A checked ZeroMQ address, and the key to use with it."""

    address: str
    key: Key | None = None

    @property
    def tag(self) -> bytes:
        """A hash of the address and the key, by which a sidecar finds the rings meant for it."""
        public_key = self.key.server_public.encode() if self.key else b""
        return hashlib.sha256(os.fsencode(self.address) + public_key).digest()[:16]


def parse_endpoint(address: str, key_file: str | None, *, bind: bool = False) -> Endpoint:
    """Checks an address, and reads its key file.

    Raises UsageError for a bad address or key, and for TCP without a key.
    """
    key = None if key_file is None else read_key(Path(key_file))
    if address.startswith("ipc://") and address[6:7] not in ("", "@", "*") and "\0" not in address:
        path = os.path.abspath(address.removeprefix("ipc://"))
        check_utf8(Path(path))
        if len(os.fsencode(path)) > _MAX_IPC_BYTES:
            raise UsageError(
                f"the path of {address} is longer than the {_MAX_IPC_BYTES} bytes that a socket "
                "allows. Choose a shorter one"
            )
        return Endpoint(f"ipc://{path}", key)
    match = _TCP.fullmatch(address)
    if not match or int(match[2]) > 65535 or (not bind and (match[1] == "*" or not int(match[2]))):
        raise UsageError(f"bad address {address!r}: expected tcp://HOST:PORT or ipc://PATH")
    if key is None:
        raise UsageError(
            f"{address} needs a key, as other users can reach it, on loopback too. Make one with "
            "`sidecar keygen`, and give it as --key (key= in Python) at both ends. On one host, "
            "ipc://PATH needs none"
        )
    return Endpoint(address.replace("//localhost:", "//127.0.0.1:"), key)


def read_key(path: Path) -> Key:
    """Reads a file from `sidecar keygen`. No error message shows the key."""
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_KEY_BYTES)
    except OSError as error:
        # Not str(error), nor the whole name: it may be the key itself, pasted in by mistake.
        shown = "that was given" if "_secret" in str(path) else str(path)
        raise type(error)(
            f"cannot read the key file {shown}: {error.strerror}. Make one with `sidecar keygen`"
        ) from None
    try:
        key = msgspec.convert(json.loads(data), Key)  # json takes a byte-order mark, and UTF-16
        if all(_Z85_KEY.fullmatch(part) for part in msgspec.structs.astuple(key)):
            return key
    except (ValueError, msgspec.ValidationError, RecursionError):
        pass
    raise UsageError(f"{path} is not a key file. Make one with `sidecar keygen`")


def private_endpoint(run: Path, run_id: str) -> Endpoint:
    """Where a run's own sidecar listens: the same for every rank, and after a restart."""
    # Not TMPDIR, which may be too long for a socket, or differ between ranks.
    folder = Path(f"/tmp/grad-sidecar-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    status = folder.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid() or status.st_mode & 0o077:
        raise PermissionError(f"{folder} must be a folder of yours with mode 700. Remove it")
    name = hashlib.sha256(os.fsencode(f"{run_id}{run.resolve()}")).hexdigest()[:32]
    return Endpoint(f"ipc://{folder}/{name}")
