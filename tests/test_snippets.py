"""The manual's fragments run as written, given the module and the data that they leave to the reader."""

import json
import re
import shlex
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import lightning as L
import pytest
import torch
import yaml
from jsonargparse import ArgumentParser
from lightning.pytorch.callbacks import ModelCheckpoint
from safetensors.torch import load_file
from torch import nn
from torch.distributed.tensor import DTensor, parallel
from torch.utils.data import DataLoader, TensorDataset

from lightning_pipe import PipeStrategy
from lightning_pipe.cli import main
from lightning_pipe.runtime.executor import Executor
from tests.cli.test_plan import MODELS
from tests.test_docs import PAGES, ROOT, snippets
from tests.trainer.helpers import Net, assert_parity, fit, loader, on_pipeline, outcome, table, weights
from tests.weights.tensor import models as tensor_models


def snippet(page, language, having):
    (source,) = (each for each in snippets(ROOT / page, language) if having in each)
    return source


def run(page, having, **names):
    """Returns the names that the Python snippet leaves."""
    names = {"L": L, "PipeStrategy": PipeStrategy} | names
    exec(snippet(page, "python", having), names)
    return names


def run_commands(source):
    for line in source.splitlines():
        program, *arguments = shlex.split(line.replace("[", "").replace("]", ""), comments=True)
        assert (program, main(arguments)) == ("lightning-pipe", 0), line


def lines(text):
    return [line.rstrip() for line in text.strip().splitlines()]


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Brief(Net):
    """The snippets set no limit, and leave the data to the module."""

    def __init__(self):
        super().__init__()
        self.model, self.blocks = self.blocks, torch.nn.Identity()

    def forward(self, x):
        return self.head(self.model(x))

    def train_dataloader(self):
        return loader(table(*[4] * 12))

    def val_dataloader(self):
        return loader(table(4))

    def on_train_epoch_end(self):
        self.trainer.should_stop = True


def readme():
    return run("README.md", "trainer.fit", module=Brief(), loader=loader(table(4, 4)))["trainer"].global_step


def test_the_readme_trains(ranks):
    assert ranks.run(4, readme) == [2] * 4


def checkpoints():
    run("docs/checkpoints.md", "save_checkpoint", Trainer=L.Trainer, ModelCheckpoint=ModelCheckpoint, model=Brief())


def test_a_checkpoint_is_saved_exported_and_inspected(ranks):
    ranks.run(4, checkpoints)
    run_commands(snippet("docs/checkpoints.md", "sh", "lightning-pipe export"))
    assert torch.load("model.ckpt")["state_dict"].keys() == Brief().state_dict().keys()
    assert load_file("hub/model.safetensors").keys() == Brief().model.state_dict().keys()


def trace():
    run("docs/inspecting.md", "PipelineTrace")["trainer"].fit(Brief())


def test_a_trace_is_written(ranks):
    ranks.run(4, trace)
    assert json.loads(Path("trace.json").read_text())["traceEvents"]


def test_the_planner_prints_what_is_shown(capsys):
    run("docs/planner.md", "draw_text")
    assert lines(capsys.readouterr().out) == lines(snippet("docs/planner.md", "text", "makespan"))
    run_commands(snippet("docs/inspecting.md", "sh", "--width"))
    assert lines(capsys.readouterr().out) == lines(snippet("docs/inspecting.md", "text", "equal units"))


def test_the_config_of_a_cluster_is_planned(capsys):
    Path("train.py").write_text(MODELS)
    Path("config.yaml").write_text(snippet("docs/inspecting.md", "yaml", "train.Net"))
    try:
        run_commands(snippet("docs/inspecting.md", "sh", "--svg").splitlines()[0])
    finally:
        sys.modules.pop("train", None)
    assert "Pipeline of 8 ranks" in capsys.readouterr().out
    assert Path("plan.svg").exists()


def test_the_strategies_in_yaml_are_built():
    parser = ArgumentParser(exit_on_error=False)
    parser.add_subclass_arguments(L.pytorch.strategies.Strategy, "strategy")
    configs = [yaml.safe_load(source).get("trainer", {}) for page in PAGES for source in snippets(page, "yaml")]
    strategies = [config["strategy"] for config in configs if isinstance(config.get("strategy"), dict)]
    assert strategies
    for strategy in strategies:
        built = parser.instantiate(parser.parse_object({"strategy": strategy}))
        assert isinstance(built.strategy, PipeStrategy)


def fit_time_first(new_trainer):
    class Module(Net, run("docs/steps.md", "split_batch")["TimeFirst"]):
        def loss(self, batch):
            return self(batch)[batch.ne(0).all(-1)].square().mean()

    module, trainer = Module(), new_trainer()
    padded = torch.arange(5)[:, None, None] >= torch.tensor([1, 5, 2, 4])[:, None]
    trainer.fit(module, loader([torch.randn(5, 4, 8).masked_fill(padded, 0)]))
    return outcome(trainer, module)


def test_the_batch_hooks_give_the_result_of_one_device(ranks):
    assert_parity(ranks, 2, {"num_microbatches": 2}, fit_time_first)


def fit_logging_the_norm(new_trainer):
    hook = run("docs/optimizers.md", "gradient_norm")["on_before_optimizer_step"]
    return fit(new_trainer, type("Module", (Net,), {hook.__name__: hook}))["logged"]["grad_norm"]


def test_the_gradient_norm_is_logged(ranks):
    first, second = on_pipeline(ranks, 2, {}, fit_logging_the_norm)
    assert first == second > 0


class ParallelisesItself(tensor_models.Gpt):
    is_parallel = False

    def configure_model(self):
        if self.device_mesh is not None:
            run("docs/3d.md", "parallelize_module", **vars(parallel))["configure_model"](self)


def test_the_tensor_plans_give_the_result_of_one_device(ranks):
    plan = yaml.safe_load(snippet("docs/3d.md", "yaml", "colwise_gather_output"))
    tensor_models.assert_parity(ranks, 2, tensor_models.gpt(), **plan)
    tensor_models.assert_parity(ranks, 2, tensor_models.gpt(kind=ParallelisesItself))


def example_program():
    with mock.patch.object(Executor, "execute", autospec=True, side_effect=Executor.execute) as execute:
        names = {"DataLoader": DataLoader, "TensorDataset": TensorDataset, "torch": torch, "nn": nn, "F": nn.functional}
        run("docs/architecture.md", "class Net", **names)
    rows = ["phase rank node shape rows"]
    for number, phase in enumerate(execute.call_args.args[1][0].program.phases):
        for stage in phase.stages:
            for node, _, cut, *_ in stage.nodes:
                place = cut and cut.batch_dims[-1]
                where = "whole" if place is None else getattr(place, "value", None) or f"dim {place.dim}"
                rows.append(f"{number} {stage.rank} {node.label or node.form.label} {node.form.outs[0].shape} {where}")
    return [row.split() for row in rows]


def test_the_program_that_is_shown_is_the_real_one(ranks):
    shown = [line.split() for line in lines(snippet("docs/architecture.md", "text", "phase"))]
    assert ranks.run(2, example_program) == [shown] * 2


def test_the_files_that_the_architecture_names_exist():
    text = (ROOT / "docs/architecture.md").read_text() + (ROOT / "docs/patches.md").read_text()
    paths = re.findall(r"`(\w+/[\w/]+\.py|tests/[\w/]+)`", text)
    assert len(paths) > 40
    assert [
        path for path in paths if not (ROOT / path).exists() and not (ROOT / "lightning_pipe" / path).exists()
    ] == []


def fine_tune():
    import transformers

    class Training(L.LightningModule):
        def training_step(self, batch, batch_idx):
            self.trainer.should_stop = True
            return self.model(batch, labels=batch).loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0)

    classes = {"AutoModelForCausalLM": transformers.AutoModelForCausalLM}
    with mock.patch.object(L, "LightningModule", Training):
        names = run("docs/large-models.md", "FineTuner", loader=loader([torch.arange(32).view(4, 8)]), **classes)
    return dict(weights(names["trainer"].lightning_module.model))


@pytest.mark.slow
def test_pretrained_weights_are_loaded(ranks):
    """A local folder has the hub model's name."""
    from transformers import GPT2Config, GPT2LMHeadModel

    saved = GPT2LMHeadModel(GPT2Config(vocab_size=32, n_embd=16, n_layer=4, n_head=2))
    saved.save_pretrained("distilbert/distilgpt2")
    found = {name: weight for own in ranks.run(4, fine_tune) for name, weight in own.items()}
    torch.testing.assert_close(found, dict(weights(saved)), rtol=0, atol=0)


def run_recipe(page, name, batch):
    """The share of the model's elements that this rank holds, and the number of steps."""
    import peft
    import transformers

    names = {key: getattr(transformers, key) for key in ("AutoModelForCausalLM", "BitsAndBytesConfig")}
    names |= {"LoraConfig": peft.LoraConfig, "get_peft_model": peft.get_peft_model, "torch": torch}
    trainer = run(page, f"class {name}", loader=loader([batch] * 2), **names)["trainer"]
    everything = list(trainer.lightning_module.parameters())
    own = [each.to_local() if isinstance(each, DTensor) else each for each in everything if not each.is_meta]
    return sum(map(torch.numel, own)) / sum(map(torch.numel, everything)), trainer.global_step


TOKENS = torch.arange(32).view(4, 8)
PREFERENCES = (TOKENS, TOKENS % 8 > 2), (TOKENS.flip(1), TOKENS % 8 > 3)


@pytest.mark.slow
@pytest.mark.sample(1)
@pytest.mark.parametrize(
    ("page", "name", "family", "folder", "batch"),
    [
        ("3d", "Mixture", "Qwen3Moe", "Qwen/Qwen3-30B-A3B", TOKENS),
        ("large-models", "Qlora", "Qwen3", "Qwen/Qwen3-32B", TOKENS),
        ("large-models", "LongContext", "Qwen3", "Qwen/Qwen3-4B", TOKENS),
        ("large-models", "Dpo", "Qwen3", "Qwen/Qwen3-8B", PREFERENCES),
    ],
)
def test_a_recipe_trains_a_quarter_of_the_model_on_each_rank(ranks, page, name, family, folder, batch):
    """A local folder has the hub model's name."""
    experts = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    sizes = {"hidden_size": 64, "head_dim": 16, "num_hidden_layers": 8}
    tensor_models.hub_case(family, **sizes | experts).module().model.save_pretrained(folder)
    for share, steps in ranks.run(4, run_recipe, f"docs/{page}.md", name, batch):
        assert 0.1 < share < 0.35
        assert steps == 2


def fit_with_power_sgd(new_trainer):
    strategy = mock.Mock()
    run("docs/optimizers.md", "PowerSGDState", PipeStrategy=strategy)
    options = strategy.call_args.kwargs
    fit(partial(new_trainer, options), Net, table(8, 8))
    return options["comm_state"].iter


def test_the_compressing_hook_is_called(ranks):
    assert on_pipeline(ranks, 4, {}, fit_with_power_sgd) == [2] * 4


def fit_with_one_bit_adam(new_trainer):
    hook = run("docs/optimizers.md", "OneBitAdam")["configure_optimizers"]
    return fit(new_trainer, type("Module", (Net,), {hook.__name__: hook}))


def test_one_bit_adam_trains(ranks):
    assert_parity(ranks, 2, {}, fit_with_one_bit_adam)
