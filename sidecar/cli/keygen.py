"""`sidecar keygen`."""

import os
import shlex
from pathlib import Path

import click

from sidecar.terms.errors import UsageError


@click.command("keygen")
@click.argument("file", type=click.Path(path_type=Path), default="sidecar.key")
def command(file: Path) -> None:
    """Make the key that `serve` and its ranks share.

    It is written to FILE (by default sidecar.key), which only you can read.
    """
    import msgspec
    import zmq

    from sidecar.protocol.address import Key

    key = Key(*(half.decode() for _ in range(2) for half in zmq.curve_keypair()))
    try:
        descriptor = os.open(file, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    except FileExistsError:
        raise UsageError(f"{file} exists, and a job may depend on it. Give another name") from None
    except OSError as error:
        raise OSError(f"cannot write {file}: {error.strerror}. Give another path") from None
    try:
        with open(descriptor, "wb") as stream:
            stream.write(msgspec.json.format(msgspec.json.encode(key)) + b"\n")
    except OSError as error:
        file.unlink()
        raise OSError(f"cannot write {file}: {error.strerror}. Give another path") from None
    click.echo(f"Wrote {file}. Keep it secret, copy it to every host, and give it at both ends:")
    click.echo(f"  --key {shlex.quote(str(file))}")
