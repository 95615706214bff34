import codecs
import contextlib
import inspect
import io
import re
import sys
from datetime import timedelta
from pathlib import Path

import lightning as L
import pytest
import torch
import yaml
from lightning.pytorch.cli import LightningCLI
from torch import nn

from lightning_pipe import PipeStrategy, export_checkpoint
from tests.install.programs import EXAMPLES, run_program

DEFAULTS = {name: option.default for name, option in inspect.signature(PipeStrategy).parameters.items()}
# A value other than the default for every option. Those of the first group can train together on two ranks.
TRAINABLE = {
    "pipeline_parallel_size": 2,
    "data_parallel_size": 1,
    "num_microbatches": 2,
    "schedule": "interleaved",
    "chunks_per_rank": 2,
    "split_points": ["blocks.1", "blocks.2", "blocks.4"],
    "activation_memory": 1.5,
    "activation_checkpointing": ["Linear"],
    "loss_reduction": "sum",
    "rows_meet_in": "microbatch",
    "save_distributed_checkpoint": True,
    "async_checkpoint": True,
    "process_group_backend": "gloo",
    "timeout": "1 day, 0:01:30",
}
EVERY = {name: not default for name, default in DEFAULTS.items() if isinstance(default, bool)} | {
    **TRAINABLE,
    "memory_limit": "40GiB",
    "offload_activations": False,
    "tensor_parallel_size": 2,
    "tensor_parallel_plan": {"blocks.*": "colwise"},
    "pretrained_weights": "weights.safetensors",
    "pretrained_prefix": "blocks",
    "sharding": "optimizer",
    "gradient_dtype": "float32",
    "comm_hook": "bf16",
    "comm_state": {"rank": 1},
    "loss_scale_window": 100,
    "loss_scale_hysteresis": 2,
    "min_loss_scale": 0.5,
}
TIMEOUT = timedelta(days=1, seconds=90)
TRAINER = {"accelerator": "cpu", "max_steps": 2, "logger": False, "enable_progress_bar": False}
TEMPLATE = """\
trainer:
  accelerator: cpu
  strategy:
    class_path: lightning_pipe.PipeStrategy
    init_args:
      {}
"""


class Net(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(*(nn.Linear(4, 4) for _ in range(5)))

    def training_step(self, batch, batch_idx):
        return self.blocks(batch).square().sum()

    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.linspace(-1, 1, 32).view(8, 4), batch_size=4)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["train.py"])
    monkeypatch.setattr(sys.modules["__main__"], "__file__", "train.py", raising=False)  # a worker of xdist has none


def build(*arguments, run=False):
    return LightningCLI(Net, args=list(arguments), run=run, seed_everything_default=False)


def printed(*arguments, run=False):
    with contextlib.redirect_stdout(io.StringIO()) as output, pytest.raises(SystemExit) as stop:
        build(*arguments, run=run)
    assert stop.value.code == 0
    return output.getvalue()


def print_config(options, devices, *command):
    strategy = {"class_path": "lightning_pipe.PipeStrategy", "init_args": options}
    Path("given.yaml").write_text(yaml.safe_dump({"trainer": TRAINER | {"devices": devices, "strategy": strategy}}))
    text = printed(*command, "--config=given.yaml", "--print_config", run=bool(command))
    Path("printed.yaml").write_text(text)
    return yaml.safe_load(text)["trainer"]["strategy"]["init_args"]


def settings(strategy):
    return strategy._options, strategy._timeout, strategy._backend, strategy._saving


def test_every_option_is_set_by_yaml_and_survives_print_config():
    assert {name for name, value in EVERY.items() if value != DEFAULTS[name]} == set(DEFAULTS)
    assert print_config(EVERY, 4) == EVERY
    expected = PipeStrategy(**EVERY | {"timeout": TIMEOUT})
    assert settings(build("--config=printed.yaml").trainer.strategy) == settings(expected)


def test_the_defaults_survive_print_config():
    assert set(print_config({}, 2)) == set(DEFAULTS)
    assert settings(build("--config=printed.yaml").trainer.strategy) == settings(PipeStrategy())


def test_the_help_describes_every_option():
    text = printed("--trainer.strategy.help=lightning_pipe.PipeStrategy")
    entries = dict(re.findall(r"^  --trainer\.strategy\.(\w+) .*\n((?: {4,}.*\n)+)", text, re.MULTILINE))
    assert {name for name, entry in entries.items() if not entry.lstrip().startswith("(")} == set(DEFAULTS)


def fit_printed_config():
    strategy = build("fit", "--config=printed.yaml", "--seed_everything=1", run=True).trainer.strategy
    return strategy.steps.pipeline.plan.layout.placement, strategy.topology.timeout


def test_a_printed_config_trains_as_it_says(ranks):
    print_config(TRAINABLE, 2, "fit")
    assert ranks.run(2, fit_printed_config) == [((0, 1, 0, 1), TIMEOUT)] * 2
    L.seed_everything(1)
    trainer = L.Trainer(**TRAINER, devices=1, enable_checkpointing=False)
    trainer.fit(expected := Net())
    [folder] = Path("checkpoints").iterdir()
    assert folder.is_dir()
    export_checkpoint(folder, "one.ckpt")
    torch.testing.assert_close(torch.load("one.ckpt")["state_dict"], expected.state_dict())


@pytest.mark.parametrize(
    ("line", "meant"),
    [
        ("schedule: 1F1B", {"schedule": "1f1b"}),
        ("schedule: Zero-Bubble", {"schedule": "zero_bubble"}),
        ("num_microbatches: AUTO", {}),
        ("num_microbatches: '8'", {"num_microbatches": 8}),
        ('activation_memory: "1.5"', {"activation_memory": 1.5}),
        ("activation_checkpointing: '2'", {"activation_checkpointing": 2}),
        ("activation_checkpointing: true", {"activation_checkpointing": 1}),
        ("activation_checkpointing: Block", {"activation_checkpointing": ["Block"]}),
        ("split_points: [2, 4]", {"split_points": ["2", "4"]}),
        ("loss_reduction: SUM", {"loss_reduction": "sum"}),
        ("sharding: None", {}),
        ("async_checkpoint: 'False'", {}),
        ("timeout: 1:00:00", {"timeout": timedelta(hours=1)}),
        ("timeout: 0:10:00", {"timeout": timedelta(minutes=10)}),
        ("timeout: '600'", {"timeout": timedelta(minutes=10)}),
    ],
)
def test_values_as_people_type_them(line, meant):
    Path("config.yaml").write_text(TEMPLATE.format(line))
    assert settings(build("--config=config.yaml").trainer.strategy) == settings(PipeStrategy(**meant))


def test_a_config_saved_on_windows():
    text = TEMPLATE.format("schedule: gpipe").replace("\n", "\r\n")
    Path("config.yaml").write_bytes(codecs.BOM_UTF8 + text.encode())
    assert build("--config=config.yaml").trainer.strategy._options.schedule == "gpipe"


@pytest.mark.parametrize(
    ("line", "message"),
    [("num_microbatches: eight", "num_microbatches='eight'"), ("schedule: interleave", "Did you mean 'interleaved'")],
)
def test_a_wrong_value_is_named(line, message):
    Path("config.yaml").write_text(TEMPLATE.format(line))
    with pytest.raises(ValueError, match=message):
        build("--config=config.yaml")


@pytest.mark.slow
def test_the_example_trains_by_the_bare_name_without_importing_the_package(tmp_path):
    config = EXAMPLES / "configs/one_machine.yaml"
    run_program([sys.executable, EXAMPLES / "cli.py", "fit", "--config", config, "--trainer.max_steps=2"], tmp_path)
    [checkpoint] = tmp_path.glob("lightning_logs/version_0/checkpoints/*step=2.ckpt")
    assert torch.load(checkpoint)["lightning_pipe"]["layout"]["pipeline_parallel_size"] == 2
