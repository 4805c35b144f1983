import logging

import pytest
from torch._inductor import config


@pytest.fixture(autouse=True)
def each_test_compiles_anew(fresh_compiler, monkeypatch):
    """Writing the trace that pytest would capture takes a third of each compilation."""
    monkeypatch.setattr(logging.getLogger("torch.__trace"), "disabled", True)
    # Inductor would otherwise try out each vector instruction set, with a compiler and a process.
    with config.patch({"cpp.vec_isa_ok": False, "cpp_cache_precompile_headers": False}):
        yield
