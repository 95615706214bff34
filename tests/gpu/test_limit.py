"""The planner's memory against the device's own count."""

import gc
import re

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_pipe.options import memory
from tests.trainer.helpers import Held, assert_same, on_one_device, on_pipeline, play, shares

SLOW = pytest.mark.slow


class Sized(L.LightningModule):
    optimizer = staticmethod(torch.optim.AdamW)

    def configure_optimizers(self):
        return self.optimizer([each for each in self.parameters() if each.requires_grad], lr=0.01)


class Llama(Sized):
    sizes = {"hidden_size": 64, "intermediate_size": 176, "num_attention_heads": 4, "num_key_value_heads": 2}

    def __init__(self):
        super().__init__()
        from transformers import LlamaConfig, LlamaForCausalLM

        self.model = LlamaForCausalLM(LlamaConfig(vocab_size=512, num_hidden_layers=8, **self.sizes))

    def training_step(self, batch, batch_idx):
        return self.model(input_ids=batch[0], labels=batch[0]).loss

    @staticmethod
    def batch():
        return (torch.randint(512, (16, 64)),)


def convolutions(before, after):
    return nn.Sequential(
        nn.Conv2d(before, after, 3, padding=1), nn.GroupNorm(2, after), nn.SiLU(),
        nn.Conv2d(after, after, 3, padding=1), nn.ReLU(),
    )  # fmt: skip


class UNet(Sized):
    def __init__(self):
        super().__init__()
        self.down = nn.ModuleList(convolutions(*sizes) for sizes in [(3, 8), (8, 16), (16, 32)])
        self.middle = convolutions(32, 32)
        self.up = nn.ModuleList(convolutions(*sizes) for sizes in [(64, 16), (32, 8), (16, 8)])
        self.out = nn.Conv2d(8, 1, 1)

    def training_step(self, batch, batch_idx):
        x, skips = batch[0], []
        for block in self.down:
            skips.append(x := block(x))
            x = F.avg_pool2d(x, 2)
        x = self.middle(x)
        for block in self.up:
            x = block(torch.cat([F.interpolate(x, scale_factor=2), skips.pop()], 1))
        return F.mse_loss(self.out(x), batch[1])

    @staticmethod
    def batch():
        return torch.randn(32, 3, 32, 32), torch.randn(32, 1, 32, 32)


class Tables(Sized):
    def __init__(self):
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(8192, 64).requires_grad_(False) for _ in range(8))
        self.blocks = nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.GELU()) for _ in range(8)))

    def training_step(self, batch, batch_idx):
        x = sum(table(batch[0][..., index]) for index, table in enumerate(self.tables))
        return self.blocks(x).square().mean()

    @staticmethod
    def batch():
        return (torch.randint(8192, (16, 32, 8)),)


class Contrastive(UNet):
    def training_step(self, batch, batch_idx):
        x = batch[0]
        for block in (*self.down, self.middle):
            x = block(x)
        x = x.mean((2, 3))
        return (x @ x.T).logsumexp(1).mean()


def measure(new_trainer, model, optimizer=torch.optim.AdamW, **options):
    """The predicted and the measured peak of this rank over the whole fit, the decision, and the weights."""
    torch.manual_seed(0)
    module, trainer = model(), new_trainer(**options)
    module.optimizer, batches = optimizer, [model.batch() for _ in range(2)]
    gc.collect()
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    trainer.fit(module, shares(trainer, batches))
    peak = torch.cuda.max_memory_allocated() - before
    weights = Held({name: each.detach().cpu() for name, each in module.named_parameters() if not each.is_meta})
    if not hasattr(trainer.strategy, "steps"):
        return weights
    fit = trainer.strategy.steps.pipeline.tuning.decision.fit
    rank = trainer.strategy.topology.pipeline.rank
    return max(fit.peaks[rank].total, fit.starting[rank]), peak, fit, weights


def assert_fits(found, limit):
    predicted, measured = ([each[index] for each in found] for index in (0, 1))
    print(f"predicted / measured: {[round(a / b, 3) for a, b in zip(predicted, measured)]}")
    assert max(measured) <= limit
    assert max(predicted) == pytest.approx(max(measured), rel=0.1)
    assert all(a > 0.9 * b for a, b in zip(predicted, measured))


@pytest.mark.parametrize("size", [2, pytest.param(4, marks=SLOW)])
@pytest.mark.parametrize("model", [pytest.param(Llama, marks=SLOW), UNet, pytest.param(Tables, marks=SLOW)])
@pytest.mark.sample(1)
def test_the_limit_that_a_refusal_names_is_enough_and_is_nearly_all_used(simulated, model, size):
    errors = simulated.errors(size, play, measure, {"memory_limit": "100KiB"}, model)
    (needed,) = {re.search(r"No plan fits memory_limit=100KiB.* set memory_limit='(.+?)'", each)[1] for each in errors}
    assert_fits(on_pipeline(simulated, size, {"memory_limit": needed}, measure, model), memory("limit", needed))


@SLOW
@pytest.mark.parametrize("model", [Llama, UNet, Tables])
def test_the_prediction_for_the_fastest_plan(simulated, model):
    found = on_pipeline(simulated, 2, {}, measure, model)
    assert not any(found[0][2].savings)
    assert_fits(found, found[0][2].needed)


@SLOW
@pytest.mark.parametrize(("offloads", "means"), [(None, "offloaded"), (False, "recomputed")])
@pytest.mark.sample(1)
def test_a_tight_limit_keeps_the_settings_and_the_result(simulated, offloads, means):
    pipe = {"num_microbatches": 4, "schedule": "gpipe", "offload_activations": offloads}
    limit = int(0.7 * max(each[1] for each in on_pipeline(simulated, 2, pipe, measure, Llama, torch.optim.SGD)))
    found = on_pipeline(simulated, 2, pipe | {"memory_limit": limit}, measure, Llama, torch.optim.SGD)
    assert_fits(found, limit)
    fit = found[0][2]
    assert (fit.layout.schedule, fit.cutting.microbatches) == ("gpipe", 4)
    assert getattr(fit.savings, means)
    assert offloads is None or not fit.savings.offloaded
    assert_same([each[3] for each in found], on_one_device(simulated, measure, Llama, torch.optim.SGD))


class Wordy(Llama):
    """The logits of one row take 250 MiB."""

    def __init__(self):
        from transformers import LlamaConfig, LlamaForCausalLM

        Sized.__init__(self)
        sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 1, "num_hidden_layers": 2}
        self.model = LlamaForCausalLM(LlamaConfig(vocab_size=128_000, **sizes))

    def training_step(self, batch, batch_idx):
        output = self.model(input_ids=batch[0], labels=batch[0])
        print(output.loss.item(), (output.logits.argmax(-1) == batch[0]).float().mean().item())
        return output.loss

    @staticmethod
    def batch():
        return (torch.randint(128_000, (2, 512)),)


@SLOW
def test_logits_that_are_larger_than_the_limit(simulated):
    found = on_pipeline(simulated, 2, {"memory_limit": "150MiB"}, measure, Wordy, torch.optim.SGD)
    assert_fits(found, 150 << 20)
    assert_same([each[3] for each in found], on_one_device(simulated, measure, Wordy, torch.optim.SGD))


@SLOW
def test_a_step_that_holds_the_whole_batch_is_counted_so(simulated):
    found = on_pipeline(simulated, 2, {}, measure, Contrastive)
    assert all(measured < predicted / 0.95 for predicted, measured, *_ in found)
