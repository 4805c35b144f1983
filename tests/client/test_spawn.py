"""What a sidecar that cannot start tells the process that started it."""

import pytest

from sidecar.client.local import SidecarProcess
from sidecar.protocol.launch import SidecarConfig
from sidecar.terms.errors import UsageError
from tests.store.building import build_usual_run


def test_a_users_mistake_keeps_its_class_and_prints_nothing(tmp_path, capfd):
    build_usual_run(tmp_path, ranks=1, steps=1)
    with pytest.raises(UsageError, match="already holds a run"):
        SidecarProcess(tmp_path, SidecarConfig()).wait_until_ready()
    assert capfd.readouterr().err == ""
