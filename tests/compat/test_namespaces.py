"""`pytorch_lightning` as its users meet it. tests/other_namespace.py runs the other tests under it."""

import json
import sys

import pytest
import yaml

from tests.install.programs import ROOT, run_program

NET = """
import pytorch_lightning as pl
import torch
from pytorch_lightning.utilities import grad_norm


class Net(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.blocks = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(4)))
        self.norms = []

    def training_step(self, batch, batch_idx):
        return self.blocks(batch).square().mean()

    def on_before_optimizer_step(self, optimizer):
        self.norms.append(grad_norm(self, 2)["grad_2.0_norm_total"].item())

    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.linspace(-1, 1, 48).view(12, 4), batch_size=4)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)
"""
SCRIPT = """
import json, sys
from pytorch_lightning.cli import LightningCLI
from net import Net, pl

cli = LightningCLI(Net, run=False, save_config_callback=None)
cli.trainer.fit(cli.model)
if cli.trainer.is_global_zero:
    pl.seed_everything(0)
    pl.Trainer(accelerator="cpu", devices=1, max_epochs=1, barebones=True).fit(alone := Net())
    stages = cli.trainer.strategy.topology.pipeline.size
    print(json.dumps([cli.model.norms, alone.norms, stages, "lightning.fabric" in sys.modules]))
"""
WITH_OPTIONS = {
    "strategy": {"class_path": "lightning_pipe.pytorch_lightning.PipeStrategy", "init_args": {"schedule": "gpipe"}},
    "callbacks": [{"class_path": "lightning_pipe.pytorch_lightning.PipelineTrace", "init_args": {"steps": 1}}],
}
slow = pytest.mark.slow


def run(folder, command, trainer, is_alone):
    (folder / "net.py").write_text(NET)
    (folder / "script.py").write_text(SCRIPT)
    trainer = {"accelerator": "cpu", "devices": 2, "max_epochs": 1, "enable_progress_bar": False} | trainer
    (folder / "config.yaml").write_text(yaml.safe_dump({"seed_everything": 0, "trainer": trainer}))
    if is_alone:
        (folder / "sitecustomize.py").write_text("import sys\nsys.modules['lightning'] = None")
    return run_program([sys.executable, *command, "--config=config.yaml"], folder, PYTHONPATH=f"{folder}:{ROOT}")


@pytest.mark.parametrize(
    ("trainer", "is_alone"),
    [({"strategy": "pipe"}, True), pytest.param(WITH_OPTIONS, False, marks=slow)],
    ids=["by name, without lightning", "with options, beside lightning"],
)
@pytest.mark.slow
@pytest.mark.sample(1)
def test_its_command_line_trains_as_one_device_with_no_import_of_ours(tmp_path, trainer, is_alone):
    output = run(tmp_path, ["script.py"], trainer, is_alone)
    norms, expected, stages, has_lightning = json.loads(output.splitlines()[-1])
    assert (len(norms), stages, has_lightning) == (3, 2, not is_alone)
    assert norms == pytest.approx(expected, rel=1e-5)
    assert (tmp_path / "pipeline_trace.json").exists() == ("callbacks" in trainer)


@slow
@pytest.mark.spare
def test_our_commands_take_its_modules(tmp_path):
    (tmp_path / "commands.py").write_text(
        "import sys\nfrom lightning_pipe.cli import main\n"
        "main(['plan', 'config.yaml', '--model=net.Net'])\nmain(['check', '--model=net.Net', *sys.argv[1:]])"
    )
    output = run(tmp_path, ["commands.py"], {"strategy": {"class_path": "PipeStrategy"}}, is_alone=False)
    assert "blocks.3" in output
    assert "PASS" in output
