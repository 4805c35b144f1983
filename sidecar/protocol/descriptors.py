"""Checks for free file descriptors, because ZeroMQ aborts the process if it finds none."""

import errno
import os
import resource

FOR_LINK, FOR_SIDECAR = 24, 56
TOO_MANY = "too many open files"


class TooManyOpenFiles(OSError):
    """The process is at its limit of open files, or close to it."""


def check_free(count: int) -> None:
    """Raises TooManyOpenFiles unless so many more files can be opened."""
    opened: list[int] = []
    try:
        while len(opened) < count:
            opened.append(os.open(os.devnull, os.O_RDONLY))
    except OSError as error:
        if error.errno in (errno.EMFILE, errno.ENFILE):
            limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
            raise TooManyOpenFiles(
                f"{TOO_MANY}: {count} more are needed, and the limit of {limit} leaves "
                f"{len(opened)}. Raise it with `ulimit -n`"
            ) from None
    finally:
        for descriptor in opened:
            os.close(descriptor)
