import numpy as np

from sidecar.readers import open_run
from tests.hooks.processes import SCRIPTS, python


def test_ddp_and_fsdp2_on_two_ranks(tmp_path):
    done = python(SCRIPTS / "distributed.py", tmp_path, ranks=2)
    assert "grad-sidecar" not in done.stderr
    steps = open_run(tmp_path / "accumulated").steps().sort_values(["step", "rank"])
    assert steps[["update", "micro"]].values.tolist()[::2] == [[0, 0], [0, 1], [1, 0], [1, 1]]
    assert len(steps) == 8 and set(steps.status) == {"stored"}
    reach = open_run(tmp_path / "accumulated").health(measure="reach").groupby("rank").value
    assert len(reach) == 2 and reach.get_group(0).tolist() != reach.get_group(1).tolist()
    sharded = open_run(tmp_path / "sharded").aggregate()
    assert set(sharded.step) == {2, 4, 6} and set(sharded.ranks) == {2}
    assert sharded.site.nunique() == 6
    by_step = sharded.sort_values(["site", "signal", "t"]).groupby("step").l2.apply(np.array)
    np.testing.assert_array_equal(by_step[2], by_step[6])
