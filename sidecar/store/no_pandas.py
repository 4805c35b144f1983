"""pyarrow loads pandas if it can, which takes a third of a second that most commands can save."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager


class _Refusal:
    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name == "pandas":
            raise ModuleNotFoundError("this process does not use pandas", name=name)


@contextmanager
def without_pandas() -> Iterator[None]:
    """Hides pandas for a while, unless it is loaded already.

    `sys.modules["pandas"] = None` will not do: pyarrow's Cython code takes None for the module.
    """
    refusal = _Refusal()
    sys.meta_path.insert(0, refusal)
    try:
        yield
    finally:
        sys.meta_path.remove(refusal)
