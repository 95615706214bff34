"""A model with every awkward kind of weight, optimizers by name, and the scenarios that train it."""

from functools import partial

import pytorch_optimizer as published
import torch
from torch import nn

from tests.trainer.helpers import Held, TiedNet, shares, text

OPTIMIZERS = {
    "sgd": partial(torch.optim.SGD, lr=0.05, momentum=0.9, weight_decay=0.01),
    "adam": partial(torch.optim.Adam, lr=0.01, eps=1e-3),
    "adamw_foreach": partial(torch.optim.AdamW, lr=0.01, eps=1e-3, foreach=True),
    "adamw_fused": partial(torch.optim.AdamW, lr=0.01, eps=1e-3, fused=True),
    "adagrad": partial(torch.optim.Adagrad, lr=0.01, initial_accumulator_value=0.1),
    "adafactor": partial(torch.optim.Adafactor, lr=0.01),
    "lion": partial(published.Lion, lr=0.001),
    "sm3": partial(published.SM3, lr=0.01, momentum=0.5, eps=1e-4),
    "madgrad": partial(published.MADGRAD, lr=0.01, eps=1e-3),
    "prodigy": published.Prodigy,
    "schedule_free": published.ScheduleFreeSGD,
    "lookahead": lambda groups: published.Lookahead(torch.optim.SGD(groups, lr=0.05)),
}
TWO_BY_TWO = {"pipeline_parallel_size": 2, "num_microbatches": 2}


class Awkward(TiedNet):
    """Tied, frozen, unused and scalar weights, one with a single row and one that two replicas share unevenly."""

    def __init__(self, optimizer="sgd"):
        super().__init__()
        self.optimizer = optimizer
        self.gain, self.row = nn.Parameter(torch.tensor(1.0)), nn.Parameter(torch.randn(1, 8) / 4)
        self.odd, self.unused = nn.Parameter(torch.randn(3, 8) / 4), nn.Linear(4, 4)
        self.blocks[1].requires_grad_(False)

    def forward(self, ids):
        return self.head(self.blocks(self.embed(ids) + self.row) + self.odd.square().sum(0)) * self.gain

    def configure_optimizers(self):
        groups = [
            {"params": [each for each in self.parameters() if (each.dim() > 1) == wide]} for wide in (True, False)
        ]
        optimizer = OPTIMIZERS[self.optimizer](groups)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def whole(module):
    held = {name: weight for name, weight in module.named_parameters() if not weight.is_meta}
    return Held({name: getattr(each, "full_tensor", each.detach)().detach().clone() for name, each in held.items()})


def train(new_trainer, optimizer="sgd", model=Awkward, load=None, save=None, **options):
    module, trainer = model(optimizer), new_trainer(**options)
    data = shares(trainer, text(5, 4, 5))
    trainer.fit(module, data, data, ckpt_path=load)
    if save:
        trainer.save_checkpoint(save)
    return whole(module), {name: float(value) for name, value in trainer.callback_metrics.items()}
