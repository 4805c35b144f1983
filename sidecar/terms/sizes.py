"""Sizes in bytes, as users type and read them."""

import re

from sidecar.terms.errors import UsageError

AUTO = "auto"
DEFAULT_MAX_SIZE = 10 * 10**9
_LEAST, _MOST = 500_000, 2**60
_SIZE = re.compile(r"([0-9]{1,20}(?:\.[0-9]{0,20})?|\.[0-9]{1,20}) *(?:([kmgt])(i?))?b?")


def parse_max_size(given: object, has_every: bool = False) -> int | None:
    """A run's size limit in bytes, from such as "2GB", "1.5 GiB", a number, or "none".

    `AUTO` is the default: 10 GB, unless the user chose `every`.
    """
    text = str(given).strip().lower()
    if text == AUTO:
        return None if has_every else DEFAULT_MAX_SIZE
    if text == "none":
        return None
    if not (match := _SIZE.fullmatch(text)):
        raise UsageError(f"{given!r} is no size. Write 2GB, 500MB or none")
    unit = (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " ")
    if not _LEAST <= (size := round(float(match[1]) * unit)) <= _MOST:
        raise UsageError(f"a size limit must be 500kB or more, such as 2GB, or none; not {given!r}")
    return int(size)


def size_text(count: float) -> str:
    """Bytes in round figures: "4.2 GB", "420 MB"."""
    for unit in ("kB", "MB", "GB", "TB"):
        count /= 1000
        if count < 995 or unit == "TB":
            break
    return f"{float(f'{count:.2g}'):g} {unit}"
