"""`Run.export`. The formats' contents are tested through the command, in tests/cli."""

import pyarrow as pa
import pytest

from sidecar.readers import open_run
from sidecar.terms.errors import UsageError
from sidecar.terms.exports import EXPORT_FORMATS
from tests.readers.commands import eventful_run


@pytest.fixture
def run(tmp_path):
    return open_run(eventful_run(tmp_path / "run", ["rnn.l0", "head"]))


def test_an_export_holds_the_chosen_rows_and_says_where(run, tmp_path):
    exported = run.export(str(tmp_path / "out"), tables="stats", site="head", signal="h")
    path = tmp_path / "out" / "stats.arrow"
    assert list(exported.folder.iterdir()) == [path]
    assert str(exported) == f"Wrote {path} (720 rows)"
    rows = pa.ipc.open_file(path).read_all()
    assert rows["l2"].to_pylist() == run.stats("head", "h", arrow=True)["l2"].to_pylist()


@pytest.mark.parametrize("to", ["arrow", "tensorboard"])
def test_the_default_folder_is_beside_the_run(run, tmp_path, to):
    folder = run.export(to=to).folder
    assert folder == tmp_path / f"run-{to}" and any(folder.iterdir())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"to": "format"}, f"no format 'format'. Choose from {', '.join(EXPORT_FORMATS)}"),
        ({"tables": ["stats", "typo"]}, "no table 'typo'. Choose from stats, aggregate"),
        ({"to": "tensorboard", "site": "head"}, "are for to='arrow'"),
        ({"signal": "c"}, "no signal 'c'. It has h"),
    ],
)
def test_a_wrong_argument_is_named_and_nothing_is_written(run, tmp_path, arguments, message):
    with pytest.raises(UsageError, match=message):
        run.export(**arguments)
    assert list(tmp_path.iterdir()) == [run.path]
