"""Names come from a model's author, and must not reach a terminal as commands."""

import contextlib
import json

import pytest
from msgspec.structs import replace

from sidecar.hooks._base.failures import warn
from sidecar.store.entries import Dropped, Event, Item
from sidecar.store.writer import Writer
from sidecar.terms.terminal import say
from sidecar.terms.words import shortlist
from tests.client.fakes import gradients, make_record
from tests.store.building import stored
from tests.store.test_snapshot import command

NAME = "a\x1b]0;title\x07\x9b2J\rb"


def is_harmless(text):
    return "title" in text and not set(text) & set("\x1b\x07\x9b\r")


def test_no_command_prints_a_names_control_characters(tmp_path):
    items = []
    for step in range(3):
        record, payload = make_record(step, gradients(0, step), model=NAME)
        blocks = tuple(replace(block, site=NAME) for block in record.blocks)
        items.append(stored(0, 1, replace(record, blocks=blocks), payload))
    items.append(Item(Dropped(0, 0, 1, NAME, 3, 1, 1, 1.0, 0, 0, NAME)))
    detail = json.dumps(dict.fromkeys(("model", "site", "reason", "error"), NAME))
    items += [Item(Event(1.0, 0, 0, 0, kind, detail)) for kind in ("not_captured", "capture_error")]
    with contextlib.closing(Writer(tmp_path)) as writer:
        writer.append(items)
    for words in (
        ["recover"],
        ["verify"],
        ["inspect"],
        ["inspect", tmp_path],
        ["inspect", "--json"],
    ):
        assert is_harmless(command(*words, tmp_path)[1]), words
    assert is_harmless(command("inspect", tmp_path, "--model", "typo")[1])


def test_nor_does_a_rank(capsys):
    say(f"{NAME} has a NaN")
    assert is_harmless(capsys.readouterr().err)


def test_nor_does_a_warning_or_an_error_that_lists_names():
    with pytest.warns(RuntimeWarning) as caught:
        warn(f"{NAME} is not captured")
    assert is_harmless(str(caught[0].message)) and is_harmless(shortlist([NAME]))
