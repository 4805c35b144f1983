import os
import sys

import pytest

from tests.readers.export.dashboards import OFFLINE


@pytest.fixture(scope="module", autouse=True)
def offline(tmp_path_factory):
    """No client may use the network, the user's settings or the user's folders."""
    home = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("WANDB_", "MLFLOW_"))]:
            patch.delenv(name)
        for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
            patch.setenv(name, str(home))
        for name, value in OFFLINE.items():
            patch.setenv(name, value)
        patch.chdir(home)
        yield
        if wandb := sys.modules.get("wandb"):
            wandb.teardown()
