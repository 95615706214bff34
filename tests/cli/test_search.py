"""`plan --global-batch` chooses a layout that the product accepts, and its YAML trains."""

import os
import re
import sys

import pytest
import yaml
from lightning.pytorch.cli import LightningCLI

MODELS = """
import lightning as L
import torch
from torch import nn
from torch.nn import functional as F

from lightning_pipe import OneBitAdam


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(64, 64) for _ in range(4))
        self.num_heads = 2

    def forward(self, x):
        q, k, v = (each(x).unflatten(-1, (self.num_heads, -1)).transpose(1, 2) for each in (self.q, self.k, self.v))
        return self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.attention = nn.LayerNorm(64), Attention()
        self.mlp = nn.Sequential(nn.Linear(64, 512), nn.GELU(), nn.Linear(512, 64))

    def forward(self, x):
        x = x + self.attention(self.norm(x))
        return x + self.mlp(x)


class Net(L.LightningModule):
    def __init__(self, kind: str = "plain"):
        super().__init__()
        self.embed, self.head, self.kind = nn.Embedding(32, 64), nn.Linear(64, 32), kind
        self.blocks = nn.Sequential(Block(), Block())
        self.automatic_optimization, self.rows = kind != "manual", 0

    def training_step(self, batch, batch_idx):
        self.rows += len(batch)
        x = self.head(self.blocks(self.embed(batch)))
        loss = F.cross_entropy(x.flatten(0, 1), batch.flatten())
        if self.kind == "manual":
            self.manual_backward(loss)
        return loss + (x[:, 0] @ x[:, 1].T).logsumexp(1).mean() if self.kind == "contrastive" else loss

    def configure_optimizers(self):
        return (OneBitAdam if self.kind == "one bit" else torch.optim.AdamW)(self.parameters())


class Data(L.LightningDataModule):
    def __init__(self, batch_size: int = 4):
        super().__init__()
        self.batch_size = batch_size

    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.randint(32, (64, 64)), batch_size=self.batch_size)
"""
PLAN = {"attention.[qkv]": "colwise", "attention.out": "rowwise", "mlp.0": "colwise", "mlp.2": "rowwise"}
SEARCH = "config.yaml --memory-limit 1GiB --global-batch 8"
KEY = "--batch-key data.init_args.batch_size"


@pytest.fixture
def configure(tmp_path, monkeypatch):
    def write(kind="plain", rows=4, **settings):
        silent = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
        strategy = {"class_path": "lightning_pipe.PipeStrategy", "init_args": settings} if settings else "pipe"
        config = {
            "seed_everything": 1,
            "model": {"class_path": "search_models.Net", "init_args": {"kind": kind}},
            "data": {"class_path": "search_models.Data", "init_args": {"batch_size": rows}},
            "trainer": {"accelerator": "cpu", "devices": 2, "max_steps": 1, "strategy": strategy, **silent},
        }
        (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))

    monkeypatch.chdir(tmp_path)
    (tmp_path / "search_models.py").write_text(MODELS)
    write()
    yield write
    sys.modules.pop("search_models", None)


def ranking(output):
    """The rows of the table, by their pipeline, tensor and data sizes."""
    names, *rows = (re.split(r"  +", line) for line in output.split("\n\n")[0].splitlines()[1:-1])
    return {tuple(map(int, row[:3])): dict(zip(names, row)) for row in rows}


def speed(row):
    return float(row["tokens/s"].replace(",", ""))


def trained(configs):
    """The sizes of the job, the rows of its one step, and the fullest rank as training's planner sees it."""
    sys.path.insert(0, os.getcwd())
    try:
        cli = LightningCLI(args=["fit", *(f"--config={each}" for each in configs)], save_config_callback=None)
    finally:
        sys.path.pop(0)
        sys.modules.pop("search_models", None)
    strategy = cli.trainer.strategy
    sizes = tuple(getattr(strategy.topology, axis).size for axis in ("pipeline", "tensor", "replicas"))
    assert cli.trainer.global_step == 1
    return sizes, cli.model.rows * sizes[2], strategy.steps.pipeline.tuning.decision.fit.peaks


def case(*values, name):
    return pytest.param(*values, id=name, marks=[pytest.mark.slow, pytest.mark.sample(1)])


@pytest.mark.parametrize(
    ("settings", "flags", "mesh"),
    [
        case({"split_points": ["head"], "activation_checkpointing": 1}, "--ranks 2", (2, 1, 1), name="pipeline"),
        case({}, f"--ranks 1 --global-batch 6 {KEY}", (1, 1, 2), name="replicas"),
        case({"tensor_parallel_plan": PLAN}, "--ranks 1 --global-batch 4", (1, 2, 1), name="tensor"),
        case({}, "--global-batch 4 --microbatches 1 --memory-limit 4.5MiB", (2, 1, 1), name="tight"),
    ],
)
def test_the_yaml_trains_the_global_batch_in_the_first_layout(ranks, configure, plan, settings, flags, mesh):
    configure(**settings)
    output = plan(f"{SEARCH} {flags} --yaml layout.yaml")
    with open("layout.yaml") as file:
        assert output.endswith(file.read())
    (first, row), *_ = ranking(output).items()
    (sizes, rows, peaks), _ = ranks.run(2, trained, ["config.yaml", "layout.yaml"])
    assert first == sizes == mesh
    assert f"for steps of {rows} rows of 64 tokens" in output
    assert float(row["memory"].removesuffix("MiB")) == pytest.approx(max(peaks, key=sum).total / 2**20, rel=0.1)


@pytest.mark.slow
@pytest.mark.sample(1)
@pytest.mark.parametrize("sequence", [False, True])
def test_a_tensor_ranks_activations_are_those_that_training_measures(ranks, configure, plan, sequence):
    configure(tensor_parallel_size=2, tensor_parallel_plan=PLAN, sequence_parallel=sequence, memory_limit="1GiB")
    inferred = float(re.search(r"peak activations ([\d.]+)MiB", plan("config.yaml"))[1]) * 2**20
    (_, _, [peak]), _ = ranks.run(2, trained, ["config.yaml"])
    assert inferred == pytest.approx(peak.activations, rel=0.05)


def test_layouts_are_ranked_by_the_figures_that_are_given(configure, plan):
    fast, slow = (plan(f"{SEARCH} --node-bandwidth {each}") for each in ("100GB", "10MB/s"))
    assert list(ranking(fast)) == list(ranking(slow))[::-1] == [(1, 1, 2), (2, 1, 1)]
    assert all(speed(row) < speed(ranking(fast)[mesh]) for mesh, row in ranking(slow).items())
    assert "These are estimates" in slow
    assert "--card-flops 8e+10 --card-bandwidth 12GB --node-bandwidth 0.01GB" in slow
    assert "Left out 1 for the tensor axis: tensor_parallel_size=2 needs a plan" in slow


@pytest.mark.slow
def test_what_training_would_refuse_is_left_out(configure, plan):
    configure("one bit", tensor_parallel_plan=PLAN)
    output = plan(f"{SEARCH} --cards 8")
    assert set(ranking(output)) == {(8, 1, 1), (4, 2, 1), (2, 2, 2), (4, 1, 2)}
    assert {row["sharding"] for row in ranking(output).values()} == {"none"}
    assert re.search(r"Left out 3 for the tensor axis: .* has 2 heads", output)
    assert re.search(r"Left out 3 for the batch: .* --batch-key", output)
    assert "devices: 8\n  num_nodes: 1" in output


@pytest.mark.slow
@pytest.mark.spare
def test_less_memory_asks_for_sharding_and_recomputing(configure, plan):
    configure(chunks_per_rank=1)

    def replicas(limit):
        return ranking(plan(f"{SEARCH} --ranks 1 --microbatches 1 --node-bandwidth 10MB --memory-limit {limit}"))[
            1, 1, 2
        ]

    [line] = plan(f"{SEARCH} --ranks 1 --microbatches 1 --memory-limit 1MiB", 1).splitlines()
    roomy, tight = replicas("1GiB"), replicas(re.search(r"smallest needs ([0-9.]+.iB)", line)[1])
    assert (roomy["sharding"], roomy["recomputed"], tight["sharding"]) == ("none", "0", "optimizer")
    assert int(tight["recomputed"]) > 0
    assert speed(roomy) > speed(tight)


@pytest.mark.slow
@pytest.mark.spare
def test_a_result_that_depends_on_the_batch_keeps_it(configure, plan):
    configure("contrastive")
    output = plan(f"{SEARCH} {KEY}")
    assert {row["batches"] for row in ranking(output).values()} == {"1 x 4", "2 x 4"}
    assert "search_models.py:" in output
    configure(rows_meet_in="microbatch", num_microbatches=2)
    rows = ranking(plan(f"{SEARCH} {KEY}")).values()
    assert {(row["batches"], row["microbatches"]) for row in rows} == {("1 x 4", "2"), ("1 x 8", "4")}


@pytest.mark.slow
@pytest.mark.spare
def test_a_module_that_optimizes_by_itself_does_not_accumulate(configure, plan):
    configure("manual")
    output = plan(SEARCH)
    assert list(ranking(output)) == [(1, 1, 2)]
    assert "cannot accumulate" in output


@pytest.mark.slow
@pytest.mark.spare
def test_if_nothing_fits_the_limit_that_is_named_does(configure, plan):
    [line] = plan(f"{SEARCH} --memory-limit 100KiB", 1).splitlines()
    assert "No layout of 2 cards" in line
    assert ranking(plan(f"{SEARCH} --memory-limit {re.search(r'smallest needs ([0-9.]+.iB)', line)[1]}"))


def late(*values):
    return pytest.param(*values, marks=[pytest.mark.slow, pytest.mark.spare])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--global-batch 8", "needs a config"),
        ("config.yaml --cards 8", "--cards is for the search for a layout. Give --global-batch"),
        ("config.yaml --global-batch 8", "Give --memory-limit"),
        (f"{SEARCH} --svg plan.svg", "--svg is for the plan of one layout"),
        (f"{SEARCH} --yaml ./config.yaml", "would overwrite the config"),
        (f"{SEARCH} --cards 12", "12 cards do not fill nodes of 8"),
        (f"{SEARCH} --node-bandwidth 300", "--node-bandwidth=300, which is in bytes"),
        (f"{SEARCH} --batch-key data.size", "--batch-key='data.size'"),
        late(f"{SEARCH} --global-batch 0", "--global-batch='0'"),
        late(f"{SEARCH} --global-batch 100000000", "not its tokens"),
        late(f"{SEARCH} --cards many", "--cards='many'"),
        late(f"{SEARCH} --ranks 3", "--ranks 3 does not divide 2 cards"),
        late(f"{SEARCH} --card-flops 400", "such as 4e14"),
        late(f"{SEARCH} --card-flops nan", "--card-flops=nan"),
        late(f"{SEARCH} --network-bandwidth fast", "--network-bandwidth='fast'"),
        late(f"{SEARCH} --host-bandwidth 1GB", "--accelerator gpu"),
        late(f"{SEARCH} --batch-key trainer.devices", "trainer.devices=2, but the first batch has 4 rows"),
        late(f"{SEARCH} --batch-key model.init_args.kind.x", "no whole number there"),
        late(f"{SEARCH} --global-batch 3", "2 replicas cannot share a global batch of 3"),
        late(f"{SEARCH} --cards 64 --ranks 64", "cannot fill 64 stages"),
    ],
)
def test_bad_arguments_get_one_line_with_the_cause(configure, plan, arguments, cause):
    [line] = plan(arguments, 1).splitlines()
    assert cause in line
