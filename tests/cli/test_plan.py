import logging
import os
import re
import sys
from xml.etree import ElementTree

import pytest
import torch.distributed as dist
import yaml
from lightning.pytorch.cli import LightningCLI

MODELS = """
import lightning as L
import torch
from lightning.pytorch.callbacks import BaseFinetuning
from torch import nn


class Net(L.LightningModule):
    def __init__(self, depth: int = 6, lr: float = 0.1, passes: int = 1, width: int = 64):
        super().__init__()
        self.embed = nn.Embedding(2048, 64)
        self.blocks = nn.Sequential(*(nn.Sequential(nn.Linear(width, 64), nn.Tanh()) for _ in range(depth)))
        self.head = nn.Linear(64, 256)
        self.lr, self.passes = lr + 0.0, passes

    def training_step(self, batch, batch_idx):
        x = self.embed(batch)
        for _ in range(self.passes):
            x = self.blocks(x)
        loss = nn.functional.cross_entropy(self.head(x).flatten(0, 1), batch.flatten())
        self.log("loss", loss)
        return loss


class Data(L.LightningDataModule):
    def __init__(self, batch_size: int = 16, rows: int = 32):
        super().__init__()
        self.batch_size, self.rows = batch_size, rows

    def setup(self, stage):
        self.tokens = torch.randint(256, (self.rows, 32))

    def train_dataloader(self):
        return torch.utils.data.DataLoader(self.tokens, batch_size=self.batch_size)


class Freeze(BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze([module.embed, module.blocks])

    def finetune_function(self, module, epoch, optimizer):
        pass
"""
CONFIG = """
seed_everything: 1
model:
  class_path: plan_models.Net
  init_args: {depth: 6, lr: 1e-3}
data:
  class_path: plan_models.Data
optimizer:
  class_path: torch.optim.SGD
trainer:
  accelerator: cpu
  devices: 2
  max_steps: 1
  logger: false
  enable_checkpointing: false
  enable_progress_bar: false
  enable_model_summary: false
  strategy:
    class_path: lightning_pipe.PipeStrategy
    init_args: {num_microbatches: 4}
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "plan_models.py").write_text(MODELS)
    (tmp_path / "config.yaml").write_text(CONFIG)
    yield tmp_path
    sys.modules.pop("plan_models", None)


def edit(project, old, new):
    assert old in CONFIG
    (project / "config.yaml").write_text(CONFIG.replace(old, new))


def peak(output):
    return float(re.search(r"Bubble .*, peak activations ([\d.]+)", output)[1])


@pytest.mark.parametrize(
    ("schedule", "makespan", "memory"),
    [("gpipe", 33, 8), ("1f1b", 33, 4), ("interleaved", 28.5, 5.5), ("zbv", 25.5, 4)],
)
def test_bare_sizes_give_the_textbook_figures(plan, schedule, makespan, memory):
    output = plan(f"--ranks 4 --microbatches 8 --schedule {schedule} --width 70")
    assert f"makespan {makespan}, bubble {1 - 24 / makespan:.1%}" in output
    assert peak(output) == memory
    assert [len(line) for line in output.splitlines() if re.match(r"rank \d", line)] == [70] * 4


def test_units_chunks_and_memory_shape_the_plan(plan):
    sizes = "--ranks 4 --microbatches 8 --units 24 --chunks-per-rank 3"
    assert re.search(r"^11 +3 +22-23$", plan(sizes), re.MULTILINE)
    assert peak(plan(f"{sizes} --activation-memory 0.5")) <= 2 < peak(plan(sizes))


def test_the_svg_has_a_box_for_each_action(plan, tmp_path):
    plan(f"--ranks 2 --microbatches 3 --schedule 1f1b --svg {tmp_path}/plan.svg")
    assert len(ElementTree.parse(tmp_path / "plan.svg").findall(".//{*}title")) == 2 * 3 * 2


def printed_by_training():
    lines, logger = [], logging.getLogger("lightning.pytorch.utilities.rank_zero")
    handler, level = logging.Handler(), logger.level
    handler.emit = lambda record: lines.append(record.getMessage())
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    sys.path.insert(0, os.getcwd())
    try:
        LightningCLI(args=["fit", "--config", "config.yaml"], save_config_callback=None)
    finally:
        sys.path.pop(0)
        logger.removeHandler(handler)
        logger.setLevel(level)
    return [line for line in lines if line.startswith("Pipeline of")]


@pytest.mark.slow
@pytest.mark.sample(1)
@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("devices: 2", "devices: 2"),
        ("devices: 2", "devices: 2\n  accumulate_grad_batches: 2"),
        ("num_microbatches: 4", "schedule: zbv, activation_checkpointing: 2"),
        ("num_microbatches: 4", "split_points: [blocks.1], num_microbatches: 32"),
        ("devices: 2", "devices: 2\n  precision: bf16-mixed\n  callbacks: [{class_path: plan_models.Freeze}]"),
    ],
    ids=["defaults", "accumulating", "zbv", "pinned", "frozen"],
)
def test_the_plan_is_the_one_that_training_prints(ranks, project, plan, old, new):
    edit(project, old, new)
    [printed], _ = ranks.run(2, printed_by_training)
    assert plan("config.yaml").startswith(f"{printed}\n\n")


@pytest.mark.parametrize(
    ("loss", "way"),
    [
        ("self.head(x).mean()", "The step runs on microbatches"),
        ("(x[:, 0] @ x[:, 1].T).logsumexp(1).mean()", "plan_models.py:"),
    ],
    ids=["rows apart", "rows meet"],
)
def test_the_way_of_the_step_is_told(project, plan, loss, way):
    (project / "plan_models.py").write_text(re.sub(r"nn.functional.cross_entropy.*", loss, MODELS))
    edit(project, "num_microbatches: 4", "schedule: auto")
    assert way in plan("config.yaml").split("\n\n")[1]


TENSOR_AXIS = "tensor_parallel_size: 2, tensor_parallel_plan: {'blocks.*.0': colwise_gather_output}"


@pytest.mark.slow
def test_with_a_tensor_axis_the_plan_is_the_one_fixed_at_setup(ranks, project, plan):
    config = CONFIG.replace("num_microbatches: 4", TENSOR_AXIS).replace("devices: 2", "devices: 4")
    (project / "config.yaml").write_text(config)
    [printed], *_ = ranks.run(4, printed_by_training)
    assert printed.startswith("Pipeline of 2 ranks x 1 replica x 2 tensor shards")
    assert plan("config.yaml").startswith(f"{printed}\n\n")


def test_a_rank_of_the_tensor_axis_holds_its_share_of_a_divided_weight(project, plan):
    edit(project, "num_microbatches: 4", TENSOR_AXIS)
    parameters = 2048 * 64 + 6 * 65 * 64 // 2 + 65 * 256
    assert f"weights {parameters * 4 / 2**10:.0f}KiB" in plan("config.yaml")


def test_the_optimizer_of_the_config_is_counted(project, plan):
    edit(project, "torch.optim.SGD", "torch.optim.AdamW\n  init_args: {lr: 0.1}")
    parameters = 2048 * 64 + 6 * 65 * 64 + 65 * 256
    assert f"optimizer {parameters * 8 / 2**20:.2f}MiB" in plan("config.yaml --ranks 1")


def test_planning_leaves_nothing_behind(project, plan):
    edit(project, "logger: false", "logger: true\n  callbacks: [{class_path: LearningRateMonitor}]")
    before = dict(os.environ), list(sys.path)
    plan("config.yaml")
    assert (dict(os.environ), sys.path) == before
    assert not dist.is_initialized()
    assert {path.name for path in project.iterdir()} <= {"config.yaml", "plan_models.py", "__pycache__"}


def test_a_cluster_of_gpus_is_planned_without_one(project, plan):
    (project / "cluster.yaml").write_text(
        "trainer: {accelerator: gpu, devices: [0, 1, 2, 3], num_nodes: 2, strategy.init_args.data_parallel_size: 2}"
    )
    output = plan("config.yaml cluster.yaml")
    assert output.startswith("Pipeline of 4 ranks x 2 replicas, 4 microbatches")
    assert output.split("\n\n")[0] != plan("config.yaml cluster.yaml --accelerator cpu").split("\n\n")[0]


def test_flags_override_the_config_and_memory_is_counted_in_bytes(project, plan):
    output = plan("config.yaml --ranks 1 --microbatches 2 --schedule gpipe")
    assert "gpipe: stages 1, microbatches 2" in output
    parameters = 2048 * 64 + 6 * 65 * 64 + 65 * 256
    assert f"weights {parameters * 4 / 2**10:.0f}KiB" in output


@pytest.mark.parametrize("axis", ["schedule: auto", TENSOR_AXIS], ids=["probed", "tensor axis"])
def test_more_microbatches_than_rows_cost_no_more_than_the_rows(project, plan, axis):
    edit(project, "num_microbatches: 4", axis)
    output = plan("config.yaml --ranks 2 --microbatches 1000000")
    assert "microbatches 16," in output
    assert output == plan("config.yaml --ranks 2 --microbatches 32")  # 16 per rank, the most for a tensor axis


def test_numbers_may_be_quoted(project, plan):
    expected = plan("config.yaml")
    (project / "config.yaml").write_text(re.sub(r": (\d+)", r': "\1"', CONFIG.replace("1e-3", ".1")))
    assert plan("config.yaml") == expected


def test_a_module_that_is_called_twice_is_drawn_twice(project, plan):
    edit(project, "depth: 6", "passes: 2")
    assert "1f1b: stages 4" in plan("config.yaml --schedule 1f1b")


def test_classes_that_the_script_fixes_are_named_by_flags(project, plan):
    expected = plan("config.yaml")
    config = yaml.safe_load(CONFIG) | {"model": {"depth": 6}, "data": {"batch_size": 16}}
    (project / "fixed.yaml").write_text(yaml.safe_dump({"fit": config}))
    assert plan("fixed.yaml --model plan_models.Net --data plan_models.Data") == expected
    assert "--model" in plan("fixed.yaml", 1)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (CONFIG, "", "no LightningCLI config"),
        ("  devices", "\tdevices", "line 12"),
        ("trainer:", "trainr:", "Did you mean `trainer`"),
        ("devices: 2", "device: 2", "'trainer.device'"),
        ("devices: 2", "devices: auto", "--ranks"),
        ("devices: 2", "devices: 2.5", "trainer.devices"),
        ("devices: 2", "devices: 2\n  precision: 12", "trainer.precision"),
        ("max_steps: 1", "max_steps: many", "Got value: many"),
        ("accelerator: cpu", "accelerator: tpu", "trainer.accelerator='tpu'"),
        ("plan_models.Net", "plan_models.Nett", "cannot import plan_models.Nett"),
        ("plan_models.Net", "plan_models.Data", "no subclass of LightningModule"),
        ("depth: 6", "dept: 6", "dept"),
        ("depth: 6", "depth: six", "six"),
        ("depth: 6", "width: 5", "shapes cannot be multiplied"),
        ("num_microbatches: 4", "schedule: zvb", "pipe: Unknown schedule 'zvb'. Did you mean 'zbv'"),
        ("num_microbatches: 4", "data_parallel_size: 3", "cannot be laid out on 2"),
        ("num_microbatches: 4", "split_points: [block.1]", "Did you mean `blocks.1`"),
        ("plan_models.Data", "plan_models.Data\n  init_args: {rows: 0}", "no batch"),
    ],
    ids=lambda text: text[:24],
)
def test_a_bad_config_gets_one_line_with_the_cause(project, plan, old, new, cause):
    edit(project, old, new)
    [line] = plan("config.yaml", 1).splitlines()
    assert cause in line


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("", "--ranks"),
        ("missing.yaml", "Cannot read missing.yaml"),
        ("config.yaml --units 4", "--units"),
        ("--ranks 0", "--ranks=0"),
        ("--ranks 1025", "--ranks=1025, but the limit is 1,024"),
        ("--ranks 1024", "1024 stages x 4096 microbatches"),
        ("--ranks 2 --microbatches 1000000000", "--microbatches=1000000000, but the limit"),
        ("--ranks 2 --chunks-per-rank 1000000", "--chunks-per-rank=1000000, but the limit"),
        ("--ranks 64 --chunks-per-rank 128", "--ranks x --chunks-per-rank=8192, but the limit"),
        ("config.yaml --chunks-per-rank 128", "Cannot make 256 stages from 8 units"),
        ("--ranks 2 --units 4097", "--units=4097, but the limit"),
        ("--ranks 2 --width 10001", "--width=10001, but the limit"),
        ("--ranks 2 --activation-memory 8e10", "not in bytes"),
        ("--ranks 4 --units 3", "cannot fill 4 stages"),
        ("--ranks 4 --activation-memory nan", "--activation-memory=nan"),
        ("--ranks 2 --svg missing/plan.svg", "Cannot write missing/plan.svg"),
    ],
)
def test_bad_arguments_get_one_line_with_the_cause(project, plan, arguments, cause):
    [line] = plan(arguments, 1).splitlines()
    assert cause in line
