"""`plan` and `check` take from a set of files what LightningCLI takes, and refuse what it refuses."""

import os
import sys
from pathlib import Path

import lightning as L
import pytest
from lightning.pytorch.callbacks import BaseFinetuning
from lightning.pytorch.cli import LightningCLI

from lightning_pipe import PipeConfigError
from lightning_pipe.cli.config import read_config


class Net(L.LightningModule):
    def __init__(self, depth: int = 1, sizes: list[int] | None = None, table: dict[str, int] | None = None):
        super().__init__()
        self.given = depth, sizes, table


class Deeper(Net):
    pass


class ConfigFreeze(BaseFinetuning):
    """A short name is looked up among all imported callbacks, so no other test may define one of this name."""


class ConfigThaw(ConfigFreeze):
    pass


class Script(LightningCLI):
    def fit(self, **arguments):
        pass


NET = f"{__name__}.Net"
BASE = f"""
model:
  class_path: {NET}
  init_args: {{depth: 2, sizes: [1], table: {{a: 1}}}}
trainer:
  accelerator: cpu
  callbacks: [{__name__}.ConfigFreeze]
  strategy:
    class_path: lightning_pipe.PipeStrategy
    init_args: {{num_microbatches: 3}}
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["train.py"])
    Path("base.yaml").write_text(BASE)
    Path("more").mkdir()
    Path("more/strategy.yaml").write_text("{class_path: lightning_pipe.PipeStrategy, init_args: {schedule: gpipe}}")


def as_the_script(*arguments):
    script = Script(args=list(arguments), seed_everything_default=False, save_config_callback=None)
    freezers = [each for each in script.trainer.callbacks if isinstance(each, ConfigFreeze)]
    return (
        type(script.model),
        script.model.given,
        script.trainer.strategy._options,
        len(freezers),
        script.trainer.max_steps,
    )


def as_the_commands(*paths):
    config = read_config(paths, None, None)
    model = config.model()
    return type(model), model.given, config.options(), len(config.callbacks()), config.lengths()["max_steps"]


@pytest.mark.parametrize(
    "text",
    [
        "model: {depth: 5}",
        "model.init_args.sizes+: [2]",
        "model: {init_args: {table: {b: 2}}}",
        f"model: {{class_path: {__name__}.Deeper}}",
        "trainer: {strategy: {class_path: PipeStrategy, init_args: {schedule: zbv}}}",
        "trainer: {strategy: strategy.yaml}",
        "trainer: {strategy: PIPE}",
        f"trainer: {{callbacks+: [{__name__}.ConfigThaw]}}",
        "trainer: {callbacks: [ConfigFreeze, ConfigThaw, ModelSummary]}",
        "trainer: {max_steps: 4}\ntrainer.strategy.init_args.schedule: zbv",
    ],
)
def test_a_second_file_changes_what_it_changes_for_lightning(text):
    Path("more/second.yaml").write_text(text)
    expected = as_the_script("fit", "--config=base.yaml", "--config=more/second.yaml")
    assert as_the_commands("base.yaml", "more/second.yaml") == expected


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("trainer: {strategy: {class_path: pipe, init_args: {schedule: zbv}}}", "class_path: lightning_pipe.Pipe"),
        ("trainer: {strategy: null}", "strategy"),
        ("trainer: 3", "trainer=3"),
        ("trainer: {strategy: pip}", "Did you mean 'pipe'"),
        ("trainer: {strategy: {class_path: DDPStrategi}}", "DDPStrategi"),
        ("trainer: {callbacks: [Freez]}", "Freez"),
        ("trainer: {gradient_clip_val: much}", "gradient_clip_val"),
        ("optimizer: {class_path: torch.optim.SGD, init_args: {rate: 1}}", "rate"),
    ],
)
def test_what_lightning_refuses_is_refused(text, cause):
    Path("second.yaml").write_text(text)
    with pytest.raises((SystemExit, ValueError, TypeError)):
        as_the_script("fit", "--config=base.yaml", "--config=second.yaml")
    with pytest.raises(PipeConfigError, match=cause):
        as_the_commands("base.yaml", "second.yaml")


def test_a_file_for_several_subcommands_comes_first():
    Path("all.yaml").write_text(f"fit: {{model: {NET}, trainer: {{strategy: pipe}}}}\ntest: {{model: Deeper}}")
    expected = as_the_script("--config=all.yaml", "fit", "--config=base.yaml")
    assert as_the_commands("all.yaml", "base.yaml") == expected
    with pytest.raises(PipeConfigError, match="give it before"):
        as_the_commands("base.yaml", "all.yaml")


def test_sections_that_a_script_adds_are_passed_over(capsys):
    Path("own.yaml").write_text("stopping: {patience: 3}\nnotes.author: me\nckpt_path: last\nseed_everything: 7")
    before = dict(os.environ)
    assert as_the_commands("base.yaml", "own.yaml") == as_the_commands("base.yaml")
    assert "`stopping` is no standard section" in capsys.readouterr().err
    assert os.environ == before


def test_a_config_may_come_through_a_pipe():
    reader, writer = os.pipe()
    with open(writer, "w") as stream:
        stream.write(BASE)
    with open(reader):
        assert as_the_commands(f"/dev/fd/{reader}") == as_the_commands("base.yaml")
