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
MEDIUM = (
    "vocab_size: 128256, hidden_size: 4096, intermediate_size: 14336, num_hidden_layers: 32, num_attention_heads: 32, "
    "num_key_value_heads: 8, max_position_embeddings: 131072"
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
@pytest.mark.slow
@pytest.mark.sample(1)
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


def on_a_login_node(arguments):
    """What `plan` prints under a cap of 8 GB on address space. It may hold 2 GiB."""
    script = (
        "import resource, sys; resource.setrlimit(resource.RLIMIT_AS, (8 * 10**9,) * 2); "
        "from lightning_pipe.cli import main; code = main(sys.argv[1:]); "
        "print(open('/proc/self/status').read()); sys.exit(code)"
    )
    command = [sys.executable, "-c", script, "plan", "config.yaml", *arguments.split()]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert int(re.search(r"VmHWM:\s+(\d+) kB", output)[1]) < 2 * 2**20
    return output


@pytest.mark.slow
@pytest.mark.spare
def test_a_70b_llama_is_planned_for_32_cards(configure):
    configure(f"kind: llama, sizes: {{{LARGE}}}, rows: 128, length: 4096", "devices: 32, precision: bf16-mixed")
    output = on_a_login_node("--memory-limit 80GiB")
    rows = re.findall(r"^\d+ +[\d.]+% +([\d.]+)GiB +\S+ +([\d.]+)GiB", output, re.MULTILINE)
    weights, optimizer = (sum(map(float, column)) for column in zip(*rows))
    assert len(rows) == 32
    assert (weights, optimizer) == pytest.approx((70.55e9 * 4 / 2**30, 70.55e9 * 8 / 2**30), rel=0.01)
    assert "within 80.0GiB" in output
    assert float(re.search(r"Bubble ([\d.]+)%", output)[1]) < 45


@pytest.mark.slow
@pytest.mark.spare
@pytest.mark.parametrize(
    ("sizes", "length", "memory"), [(LARGE, 4096, "80GiB"), (MEDIUM, 65536, "180GiB")], ids=["70B", "8B at 64k"]
)
def test_the_layouts_of_a_large_job_are_searched(configure, sizes, length, memory):
    configure(f"kind: llama, sizes: {{{sizes}}}, rows: 2, length: {length}", "precision: bf16-mixed")
    output = on_a_login_node(f"--cards 32 --memory-limit {memory} --global-batch 256 --node-bandwidth 300GB")
    peaks = re.findall(r"^\d.* ([\d.]+)GiB +[\d.]+% +[\d,]+$", output, re.MULTILINE)
    assert len(peaks) > 1
    assert max(map(float, peaks)) < float(memory.removesuffix("GiB"))
