"""A convolutional network on real images learns the same under every layout."""

from statistics import fmean

import pytest
import torch
from torch import nn

from tests.trainer.helpers import Net, on_one_device, on_pipeline, shares

STEPS, ROWS = 100, 32


def convolution(inputs, outputs):
    return nn.Conv2d(inputs, outputs, 3, padding=1), nn.ReLU(inplace=True)


class AlexNet(Net):
    """Five convolutions and three linear layers. It has no dropout, whose masks depend on the replica."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(
            *convolution(1, 8), nn.MaxPool2d(2), *convolution(8, 24), nn.MaxPool2d(2),
            *convolution(24, 48), *convolution(48, 32), *convolution(32, 32), nn.Flatten(),
        )  # fmt: skip
        self.head = nn.Sequential(nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
        for weight in self.parameters():
            if weight.ndim > 1:
                nn.init.kaiming_normal_(weight)
        self.losses = []

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.losses.append(float(self.trainer.callback_metrics["loss"]))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01, momentum=0.9)


def train(new_trainer, batches):
    module, trainer = AlexNet(), new_trainer()
    trainer.fit(module, shares(trainer, batches))
    return module.losses


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_layouts_agree_on_digits(ranks):
    digits = pytest.importorskip("sklearn.datasets").load_digits()
    images, labels = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 8 - 1, torch.tensor(digits.target)
    picks = torch.randint(len(labels), (STEPS, ROWS), generator=torch.Generator().manual_seed(0))
    batches = [(images[rows], labels[rows]) for rows in picks]
    losses = {"one device": on_one_device(ranks, train, batches)}
    for stages in (1, 2, 4):
        pipe = {"pipeline_parallel_size": stages, "num_microbatches": 4}
        losses[f"{stages}x{4 // stages}"] = on_pipeline(ranks, 4, pipe, train, batches, time_limit=120)[0]
    means = {layout: fmean(run) for layout, run in losses.items()}
    print(means)
    for run in losses.values():
        assert len(run) == STEPS
        assert fmean(run[-10:]) < fmean(run[:10]) / 4
    assert max(means.values()) < 1.01 * min(means.values())
