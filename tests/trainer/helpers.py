"""Small models, and a way to run one scenario on one device and on a pipeline.

A scenario is a module-level function. Its first argument builds Trainers, and it returns what it observed.
"""

import logging
import warnings
from collections.abc import Mapping
from datetime import timedelta

import lightning as L
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from lightning_pipe import PipeStrategy
from tests.ranks import fetched, hardware

WIDTH, CLASSES, VOCAB = 8, 3, 12
TIGHT = {"rtol": 1e-5, "atol": 1e-6}
SCHEDULES = ("gpipe", "1f1b", "interleaved", "zero_bubble", "zbv", "auto")
QUIET = {
    "accelerator": "cpu",
    "max_epochs": 1,
    "num_sanity_val_steps": 0,
    "use_distributed_sampler": False,
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return x + self.linear(x).tanh()


class Net(L.LightningModule):
    """A classifier. It trains by SGD, because Adam hides a wrong gradient scale."""

    def __init__(self, depth=7, block=Block):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.Sequential(*(block() for _ in range(depth)))
        self.head = nn.Linear(WIDTH, CLASSES)
        self.seen = []  # for what the hooks of a subclass observe

    def forward(self, x):
        return self.head(self.blocks(x))

    def loss(self, batch):
        return F.cross_entropy(self(batch[0]), batch[1])

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("loss", loss, on_epoch=True, prog_bar=True)
        return loss

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("val_loss", self.loss(batch), prog_bar=True)

    def test_step(self, batch, batch_idx):
        self.log("test_loss", self.loss(batch))

    def predict_step(self, batch, batch_idx):
        return self(batch[0])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9)


class TiedNet(Net):
    """A language model whose head is its embedding. The label -100 is not counted."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCAB, WIDTH), nn.Linear(WIDTH, VOCAB, bias=False)
        self.embed.weight = self.head.weight

    def forward(self, ids):
        return super().forward(self.embed(ids))

    def loss(self, batch):
        return F.cross_entropy(self(batch[0]).flatten(0, 1), batch[1].flatten())


class TokenMean(TiedNet):
    def microbatch_weight(self, microbatch):
        return (microbatch[1] != -100).sum()


def table(*rows, seed=1):
    """One batch of features and labels for each number of rows."""
    source = torch.Generator().manual_seed(seed)
    return [(torch.randn(n, WIDTH, generator=source), torch.randint(CLASSES, (n,), generator=source)) for n in rows]


def text(*lengths, rows=8):
    """One batch of tokens and labels for each length."""
    source = torch.Generator().manual_seed(1)
    return [tuple(torch.randint(VOCAB, (2, rows, length), generator=source)) for length in lengths]


def replica_of(trainer):
    """This rank's replica, and their number."""
    shard = getattr(trainer.strategy, "distributed_sampler_kwargs", {"rank": 0, "num_replicas": 1})
    return shard["rank"], shard["num_replicas"]


def _as_is(batch):
    return batch


def loader(batches):
    return DataLoader(batches, batch_size=None, collate_fn=_as_is)


def shares(trainer, batches):
    """A loader of this replica's rows of each batch, so that all replicas together see what one device does."""
    replica, replicas = replica_of(trainer)
    return loader([tuple(field.tensor_split(replicas)[replica] for field in batch) for batch in batches])


class Held(dict):
    """Tensors by parameter name. A rank has only some, and all ranks together have all."""


def weights(module):
    named = module.named_parameters()
    return Held({name: weight.detach().clone() for name, weight in named if not weight.is_meta})


def gradients(module):
    return Held({name: weight.grad.clone() for name, weight in module.named_parameters() if weight.grad is not None})


def outcome(trainer, module):
    logged = {name: float(value) for name, value in trainer.callback_metrics.items()}
    return {"weights": weights(module), "logged": logged, "steps": trainer.global_step}


def fit(new_trainer, model=Net, batches=None, **options):
    """The plainest scenario."""
    module, trainer = model(), new_trainer(**options)
    trainer.fit(module, shares(trainer, batches or table(8, 8, 6)))
    return outcome(trainer, module)


def play(scenario, pipe, *args, **kwargs):
    """Run a scenario on this rank, with `pipe` as the strategy's options, or on one device if that is None."""
    warnings.simplefilter("ignore")
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    strategies = []

    def new_trainer(layout=None, **options):
        strategy = "auto"
        if pipe is not None:
            defaults = {"timeout": timedelta(seconds=60), **hardware().strategy_options()}
            strategy = PipeStrategy(**{**defaults, **pipe, **(layout or {})})
            strategies.append(strategy)
        return L.Trainer(strategy=strategy, **{**QUIET, **hardware().trainer_options(dist.get_world_size()), **options})

    result = fetched(scenario(new_trainer, *args, **kwargs))
    dist.barrier()
    for strategy in strategies:  # the process goes on to serve other tests
        strategy.topology.close()
    return result


def on_pipeline(ranks, size, pipe, scenario, *args, **kwargs):
    return ranks.run(size, play, scenario, pipe, *args, **kwargs)


def on_one_device(ranks, scenario, *args, **kwargs):
    return ranks.run(1, play, scenario, None, *args, **kwargs)[0]


def assert_parity(ranks, size, pipe, scenario, *args, tolerance=TIGHT, **kwargs):
    """Every rank must observe what one device does. Returns the observations of the ranks."""
    expected = on_one_device(ranks, scenario, *args, **kwargs)
    found = on_pipeline(ranks, size, pipe, scenario, *args, **kwargs)
    assert_same(found, expected, tolerance)
    return found


def assert_same(found, expected, tolerance=TIGHT, path="result"):
    """`found` has one entry for each rank."""
    __tracebackhide__ = True
    if isinstance(expected, Held):
        assert set().union(*found) == expected.keys(), path
        for name, value in expected.items():
            copies = [each[name] for each in found if name in each]
            assert_same(copies, value, tolerance, f"{path}[{name!r}]")
            assert all(torch.equal(copy, copies[0]) for copy in copies), f"The copies of {path}[{name!r}] differ"
    elif isinstance(expected, (Mapping, list, tuple)):
        keys = expected.keys() if isinstance(expected, Mapping) else range(len(expected))
        for each in found:
            assert (each.keys() if isinstance(each, Mapping) else range(len(each))) == keys, f"{path}: {each}"
        for key in keys:
            assert_same([each[key] for each in found], expected[key], tolerance, f"{path}[{key!r}]")
    elif isinstance(expected, (torch.Tensor, float)):
        for each in found:
            torch.testing.assert_close(each, expected, **tolerance, msg=lambda text: f"{path}: {text}")
    else:
        assert found == [expected] * len(found), f"{path}: {found} against {expected!r}"


def merged(held):
    """The whole model, from what each rank holds."""
    return Held({name: value for each in held for name, value in each.items()})


def assert_refused(ranks, size, pipe, scenario, *args, saying, **kwargs):
    """Every rank must stop with an error that has all the phrases in `saying`."""
    for error in ranks.errors(size, play, scenario, pipe, *args, time_limit=40, **kwargs):
        assert error is not None
        assert all(phrase in error for phrase in saying), error
