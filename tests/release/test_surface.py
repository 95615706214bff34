"""What a release offered keeps working. Each JSON file here lists one release, and is never edited."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from lightning_pipe.batch.splitting import split_batch, weighed
from tests.release.surface import parameters, surface

# The defaults that have changed on purpose. Each has its upgrade step in CHANGELOG.md.
NEW_DEFAULTS = {"save_distributed_checkpoint": "False"}


def takes_the_same_calls(old, new):
    """New parameters are optional, and move none of the old ones."""
    if not isinstance(old, list):
        return old is None or old == new
    old = [[name, kind, NEW_DEFAULTS.get(name, default)] for name, kind, default in old]
    by_position = [each for each in old if each[1] != "keyword"]
    return (
        isinstance(new, list)
        and new[: len(by_position)] == by_position
        and all(each in new for each in old)
        and all(each in old or each[2] != "required" for each in new)
    )


@pytest.mark.parametrize("path", sorted(Path(__file__).parent.glob("*.json")), ids=lambda path: path.stem)
def test_every_name_argument_default_and_flag_is_still_there(path):
    released, now = json.loads(path.read_text()), surface()
    assert sorted(released.keys() - now.keys()) == []
    assert {name: now[name] for name, old in released.items() if not takes_the_same_calls(old, now[name])} == {}


@pytest.mark.parametrize(
    ("function", "is_kept"),
    [
        (lambda a, b=1, c=0, *, new=None, key=2: 0, True),
        (lambda a, b=2, *, key=2: 0, False),
        (lambda a, c=0, b=1, *, key=2: 0, False),
        (lambda a, *, b=1, key=2: 0, False),
        (lambda a, b=1, *, name=2: 0, False),
        (lambda a, b=1, *, new, key=2: 0, False),
    ],
    ids=["added", "default", "moved", "keyword only", "renamed", "required"],
)
def test_each_way_to_break_a_call_is_found(function, is_kept):
    assert takes_the_same_calls(parameters(lambda a, b=1, *, key=2: 0), parameters(function)) == is_kept


def test_the_hooks_are_called_by_their_names_and_by_position():
    module = SimpleNamespace(split_batch=lambda rows, n, /: rows.chunk(n), microbatch_weight=lambda rows, /: rows.sum())
    assert [each.weight for each in weighed(module, split_batch(module, torch.arange(4), 2))] == [1, 5]
