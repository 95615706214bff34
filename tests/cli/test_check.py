import contextlib
import io
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import yaml
from torch import nn

from lightning_pipe.cli import main
from lightning_pipe.cli.comparison import Trained, compare
from lightning_pipe.cli.dropout import without_dropout, zero_dropout_rates
from lightning_pipe.errors import PipeConfigError
from lightning_pipe.optim.gradients import Gradients
from tests.install.programs import EXAMPLES, run_program

MODELS = """
import lightning as L
import torch
import torch.nn.functional as F
import torchmetrics
from torch import nn


class Net(L.LightningModule):
    def __init__(self, reduction: str = "mean", noise: float = 0.0, ignored: int = -100):
        super().__init__()
        self.reduction, self.noise, self.ignored = reduction, noise, ignored
        self.seen, self.embed = torchmetrics.MeanMetric(), None

    def configure_model(self):
        self.embed = nn.Embedding(4, 8)
        self.blocks = nn.Sequential(*(nn.TransformerEncoderLayer(8, 2, 16, 0.5, batch_first=True) for _ in range(2)))
        self.head = nn.Linear(8, 4, bias=False)
        self.head.weight = self.embed.weight

    def training_step(self, batch, batch_idx):
        x = F.dropout(self.embed(batch), 0.5)
        if self.noise:
            x = x + self.noise * torch.randn_like(x)
        logits, labels = self.head(self.blocks(x)).flatten(0, 1), batch.roll(1, 1).flatten()
        loss = F.cross_entropy(logits, labels, reduction=self.reduction, ignore_index=self.ignored)
        self.seen(loss.detach())
        self.log("seen", self.seen, on_epoch=True)
        return loss * (batch_idx + 1)

    def train_dataloader(self):
        rows = torch.randint(1, 4, (22, 6))
        rows[::2, 1:] = 0
        return torch.utils.data.DataLoader(rows, batch_size=8, shuffle=True)


class Normed(Net):
    def configure_model(self):
        super().configure_model()
        self.blocks.append(nn.BatchNorm1d(6))


class Weighted(Net):
    def microbatch_weight(self, microbatch):
        return (microbatch != self.ignored).sum()
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "check_models.py").write_text(MODELS)
    yield tmp_path
    sys.modules.pop("check_models", None)


def write_config(name="Net", strategy=None, **arguments):
    strategy = {"class_path": "lightning_pipe.PipeStrategy", "init_args": {"num_microbatches": 3, **(strategy or {})}}
    trainer = {"accelerator": "cpu", "devices": 2, "precision": "bf16-mixed", "strategy": strategy}
    model = {"class_path": f"check_models.{name}", "init_args": arguments}
    Path("config.yaml").write_text(yaml.safe_dump({"model": model, "trainer": trainer}))


def check(arguments=""):
    output = io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
        code = main(["check", "--config", "config.yaml", *arguments.split()])
    return code, output.getvalue()


def check_with_a_wrong_gradient():
    """The losses stay close, so only the weights can give it away."""
    finish = Gradients._finish

    def spoiled(self, reducers):
        finish(self, reducers)
        bias = self.weights.tensors["blocks.1.linear1.bias"]
        if bias.grad is not None:
            bias.grad *= 1.01

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Gradients, "_finish", spoiled)
        return check()


@pytest.mark.parametrize(
    ("processes", "name", "strategy", "arguments"),
    [
        (2, "Net", {}, {"ignored": 0}),
        pytest.param(4, "Weighted", {"data_parallel_size": 2}, {"ignored": 0}, marks=pytest.mark.slow),
        (2, "Normed", {}, {}),
        pytest.param(2, "Normed", {"rows_meet_in": "microbatch"}, {}, marks=pytest.mark.slow),
        (2, "Net", {"data_parallel_size": 2, "loss_reduction": "sum"}, {"reduction": "sum"}),
    ],
    ids=[
        "dropout, ties, configure_model and a token mean",
        "replicas with a token mean",
        "batch norm",
        "accumulated batch norm",
        "replicas with a sum",
    ],
)
def test_a_module_that_trains_alike_passes(ranks, project, processes, name, strategy, arguments):
    write_config(name, strategy, **arguments)
    (code, output), *others = ranks.run(processes, check, f"--devices {processes} --lr 0.002")
    assert (code, "PASS" in output) == (0, True), output
    assert all(code == 0 and "PASS" not in output for code, output in others)
    assert {path.name for path in project.iterdir()} <= {"check_models.py", "config.yaml", "__pycache__"}


@pytest.mark.slow
def test_a_step_that_draws_fails_with_the_cause(ranks):
    write_config(noise=1.0)
    code, output = ranks.run(2, check)[0]
    assert (code, "FAIL" in output, "draws random numbers" in output) == (1, True, True), output


def test_one_gradient_that_is_one_percent_off_fails_and_is_named(ranks):
    write_config()
    code, output = ranks.run(2, check_with_a_wrong_gradient)[0]
    assert code == 1
    assert output.partition("relative to the update:")[2].split()[1] == "blocks.1.linear1.bias"
    assert "If --precision 64-true passes" in output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--devices 1", "no pipeline to check"),
        ("--steps 0", "--steps=0"),
        ("--steps 10001", "--steps=10001, but the limit"),
        ("--lr 1e39", "--lr=1e+39, but the limit"),
        ("--tolerance 1001", "--tolerance=1001.0, but the limit"),
        ("--devices 1025", "devices=1025, but the limit"),
        ("--num-nodes 1000001", "num_nodes=1000001, but the limit"),
        ("missing.yaml", "Cannot read missing.yaml"),
    ],
)
def test_a_check_that_cannot_run_says_why(arguments, message):
    write_config()
    code, output = check(arguments)
    assert (code, message in output) == (1, True), output


def test_comparisons_that_would_mean_nothing_are_refused():
    start = {"w": torch.ones(2)}
    with pytest.raises(PipeConfigError, match="No weight changed"):
        compare(start, Trained([1.0], start), Trained([1.0], start), 1e-3)
    diverged = Trained([1.0], {"w": torch.full((2,), torch.nan)})
    with pytest.raises(PipeConfigError, match="not finite"):
        compare(start, diverged, diverged, 1e-3)


@pytest.mark.parametrize(
    ("losses", "changes", "agrees"),
    [
        ([1.0], {}, True),
        ([1.01], {}, False),
        ([float("nan")], {}, False),
        ([1.0], {"w": torch.tensor([torch.nan])}, False),
        ([1.0], {"w": torch.tensor([100.0])}, False),
        ([1.0], {"w": None}, False),
        ([1.0], {"count": torch.tensor(2)}, False),
    ],
)
def test_what_counts_as_agreement(losses, changes, agrees):
    start = {"w": torch.tensor([100.0]), "mask": torch.tensor([-torch.inf]), "count": torch.tensor(0)}
    end = start | {"w": torch.tensor([100.01]), "count": torch.tensor(1)}
    assert compare(start, Trained([1.0], end), Trained(losses, end | changes), 1e-3).agrees == agrees


def test_dropout_is_off_in_its_usual_forms_and_then_on_again():
    x, recurrent = torch.ones(1, 4, 8), nn.GRU(8, 8, num_layers=2, dropout=0.5)
    zero_dropout_rates(recurrent)
    before = torch.get_rng_state()
    with without_dropout():
        nn.Dropout()(x), nn.Dropout1d()(x), recurrent(x)
        F.scaled_dot_product_attention(x, x, x, dropout_p=0.5), F.scaled_dot_product_attention(x, x, x, None, 0.5)
    assert torch.equal(before, torch.get_rng_state())
    assert not torch.equal(F.dropout(x), x)


@pytest.mark.slow
def test_the_command_starts_its_own_ranks_on_the_example(project):
    command = Path(sys.executable).with_name("lightning-pipe")
    arguments = ["--config", EXAMPLES / "configs/interleaved.yaml", "--model=cli.ByteModel", "--data=cli.ReferenceText"]
    assert run_program([command, "check", *arguments], project, PYTHONPATH=str(EXAMPLES)).count("PASS") == 1
