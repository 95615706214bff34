"""`plan` sizes a model that the machine cannot hold."""

import re
import subprocess
import sys

import pytest

from lightning_pipe.cli import main, unbuilt

MODELS = """
import contextlib

import lightning as L
import torch
import transformers


class Net(L.LightningModule):
    def __init__(self, kind: str, sizes: dict, rows: int, length: int, on_meta: bool = False):
        super().__init__()
        self.config = transformers.AutoConfig.for_model(kind, **sizes)
        self.rows, self.length, self.on_meta = rows, length, on_meta

    def configure_model(self):
        with torch.device("meta") if self.on_meta else contextlib.nullcontext():
            self.model = transformers.AutoModelForCausalLM.from_config(self.config)

    def training_step(self, batch):
        loss = self.model(input_ids=batch, labels=batch).loss
        self.last = loss.item()
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())

    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.randint(256, (self.rows, self.length)), batch_size=self.rows)
"""
SMALL = "vocab_size: 256, hidden_size: 64, intermediate_size: 128, num_hidden_layers: 4, num_attention_heads: 2"
LARGE = (
    "vocab_size: 128256, hidden_size: 8192, intermediate_size: 28672, num_hidden_layers: 80, num_attention_heads: 64, "
    "num_key_value_heads: 8"
)


@pytest.fixture
def configure(tmp_path, monkeypatch):
    def write(model, trainer):
        (tmp_path / "config.yaml").write_text(
            f"seed_everything: 1\nmodel: {{class_path: unbuilt_models.Net, init_args: {{{model}}}}}\n"
            f"trainer: {{accelerator: gpu, strategy: pipe, {trainer}}}"
        )

    monkeypatch.chdir(tmp_path)
    (tmp_path / "unbuilt_models.py").write_text(MODELS)
    yield write
    sys.modules.pop("unbuilt_models", None)


@pytest.mark.filterwarnings("ignore:.*were on the meta device")
@pytest.mark.parametrize(
    ("model", "precision"),
    [
        (f"kind: llama, sizes: {{{SMALL}}}", "bf16-mixed"),
        (f"kind: llama, on_meta: true, sizes: {{{SMALL}}}", "bf16-true"),
        (f"kind: mixtral, sizes: {{{SMALL}, num_key_value_heads: 2, num_local_experts: 2}}", "32-true"),
    ],
)
def test_the_plan_is_that_of_the_real_model(configure, monkeypatch, capsys, model, precision):
    configure(f"{model}, rows: 8, length: 32", f"devices: 2, precision: {precision}")
    outputs = []
    for most in (unbuilt.MOST_BUILT_BYTES, 0):
        monkeypatch.setattr(unbuilt, "MOST_BUILT_BYTES", most)
        assert main(["plan", "config.yaml"]) == 0, capsys.readouterr().err
        outputs.append(capsys.readouterr().out.split("\n\n"))
    outputs[1].remove(unbuilt.NOTICE)
    # Zeros route the tokens to other experts than real weights do, so only the cuts and their costs are the same.
    compared = slice(2 if "mixtral" in model else None)
    assert outputs[0][compared] == outputs[1][compared]


@pytest.mark.slow
@pytest.mark.spare
def test_a_70b_llama_is_planned_for_32_cards(configure):
    configure(f"kind: llama, sizes: {{{LARGE}}}, rows: 128, length: 4096", "devices: 32, precision: bf16-mixed")
    script = (
        "import resource; resource.setrlimit(resource.RLIMIT_AS, (8 * 10**9,) * 2); "
        "from lightning_pipe.cli import main; main(['plan', 'config.yaml', '--memory-limit', '80GiB']); "
        "print(open('/proc/self/status').read())"
    )
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    rows = re.findall(r"^\d+ +[\d.]+% +([\d.]+)GiB +\S+ +([\d.]+)GiB", output, re.MULTILINE)
    weights, optimizer = (sum(map(float, column)) for column in zip(*rows))
    assert len(rows) == 32
    assert (weights, optimizer) == pytest.approx((70.55e9 * 4 / 2**30, 70.55e9 * 8 / 2**30), rel=0.01)
    assert "within 80.0GiB" in output
    assert float(re.search(r"Bubble ([\d.]+)%", output)[1]) < 45
    assert int(re.search(r"VmHWM:\s+(\d+) kB", output)[1]) < 2 * 2**20
