import json
import shlex

import pytest

from sidecar.readers import open_run
from sidecar.store.writer import Writer
from sidecar.terms.masking import mask_command
from tests.store.building import build_usual_run
from tests.store.test_snapshot import command

SECRET = "hu5h9Xq2LmZ0aa71BcDe"


@pytest.mark.parametrize(
    "line",
    [
        "train.py --token {} --lr 1",
        "train.py --hf_token={} --lr 1",
        "train.py --wandbApiKey {} -password {}",
        "train.py --db-pass '{} and more' '--secret={} and more'",
        "env PGPASSWORD={} AWS_SECRET_ACCESS_KEY={} AWS_ACCESS_KEY_ID={} train.py",
        "train.py +logger.wandb.api_key={} db.password={}",
        "train.py --data=postgres://me:{}@db:5432/x https://{}@github.com/a/b",
        "train.py redis://:a/b@{}@db 'https://s3/x?X-Amz-Signature={}&v=2&sig={}'",
        "sh -c 'TOKEN={} python train.py --api-key \"{} x\" --lr 1; wandb login {}'",
        "train.py --header 'Authorization: Bearer {}' -H 'X-Api-Key: {}'",
        """train.py --config '{{"lr": 1, "api_key": "{}"}}' """,
        "python -c 'login(token=\"{}\"); train()'",
        "train.py hf_{} --x sk-{} --y=ghp_{}",
    ],
)
def test_secrets_are_masked_and_the_rest_is_kept(line):
    masked = mask_command(shlex.split(line.format(*[SECRET] * 9)))
    text = " ".join(masked)
    assert SECRET not in text and "more" not in text and text.count("***") == line.count("{}")
    assert all(text.count(word) == line.count(word) for word in ("train", "lr", "db", "v=2"))
    assert mask_command(masked) == masked


@pytest.mark.parametrize(
    "line",
    [
        "train.py --max-tokens 512 --tokenizer bpe --key-dim 64 --token-file t --pad-token '<pad>'",
        "train.py --use-auth-token --lr 1 --monkey patch --bypass yes --passes 2 --author me",
        "torchrun --rdzv tcp://head:29500/a@b ssh://git@host/x sk-learn-baseline-experiment",
    ],
)
def test_ordinary_options_are_left_alone(line):
    assert mask_command(shlex.split(line)) == shlex.split(line)


def test_a_run_that_was_stored_with_secrets_is_shown_without(tmp_path):
    file = build_usual_run(tmp_path / "run", ranks=1, steps=1) / "run.json"
    old = {"command": ["train.py", "--token", SECRET], "format_version": 2}
    file.write_text(json.dumps(json.loads(file.read_text()) | old))
    assert open_run(file.parent).manifest["command"] == ["train.py", "--token", "***"]
    assert command("report", file.parent)[0] == command("export", file.parent)[0] == 0
    Writer(file.parent).close()  # as when it is resumed
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert not any(SECRET.encode() in path.read_bytes() for path in files)
