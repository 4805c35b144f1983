import logging

import pytest


@pytest.fixture(autouse=True)
def each_test_compiles_anew(fresh_compiler, monkeypatch):
    """Writing the trace that pytest would capture takes a third of each compilation."""
    monkeypatch.setattr(logging.getLogger("torch.__trace"), "disabled", True)
