"""lightly, whose users write the module from its heads, losses and utilities, as in its examples."""

import copy
from functools import partial

import pytorch_lightning as pl
import torch
from lightly import loss
from lightly.models import modules, utils
from lightly.utils.benchmarking import OnlineLinearClassifier
from torch import nn
from torch.utils.data import DataLoader

from lightning_pipe.pytorch_lightning import PipeStrategy

__all__ = ["CASES", "PipeStrategy"]


class Method(pl.LightningModule):
    def __init__(self, head, criterion):
        super().__init__()
        layers = [nn.Sequential(nn.Conv2d(each, 8, 3, padding=1), nn.GroupNorm(2, 8), nn.GELU()) for each in (3, 8, 8)]
        self.backbone = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())
        self.head, self.criterion = head, criterion
        self.classifier = OnlineLinearClassifier(feature_dim=8, num_classes=5)

    def forward(self, images):
        return self.head(self.backbone(images))

    def loss(self, views):
        return self.criterion(*map(self, views))

    def training_step(self, batch, batch_idx):
        views, labels = batch
        probed, logs = self.classifier.training_step((self.backbone(views[0]).detach(), labels), batch_idx)
        self.log_dict(logs, sync_dist=True, batch_size=len(labels))
        return self.loss(views) + probed

    def validation_step(self, batch, batch_idx):
        views, labels = batch
        _, logs = self.classifier.validation_step((self.backbone(views[0]), labels), batch_idx)
        self.log_dict(logs, sync_dist=True, batch_size=len(labels))

    def predict_step(self, batch, batch_idx):
        return self(batch[0][0])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01, momentum=0.9)


class SimCLR(Method):
    def __init__(self):
        super().__init__(modules.SimCLRProjectionHead(8, 16, 8), loss.NTXentLoss(gather_distributed=True))


class BarlowTwins(Method):
    def __init__(self):
        super().__init__(modules.BarlowTwinsProjectionHead(8, 16, 8), loss.BarlowTwinsLoss(gather_distributed=True))


class SwaV(Method):
    def __init__(self):
        super().__init__(modules.SwaVProjectionHead(8, 16, 8), loss.SwaVLoss(sinkhorn_gather_distributed=True))
        self.prototypes = modules.SwaVPrototypes(8, n_prototypes=6)

    def loss(self, views):
        self.prototypes.normalize()
        return self.criterion([self.prototypes(nn.functional.normalize(self(each), dim=1)) for each in views], [])


class WithTeacher(Method):
    def __init__(self, head, criterion):
        super().__init__(head, criterion)
        self.teacher = copy.deepcopy(nn.Sequential(self.backbone, self.head))
        utils.deactivate_requires_grad(self.teacher)

    def follow(self):
        utils.update_momentum(self.backbone, self.teacher[0], m=0.9)
        utils.update_momentum(self.head, self.teacher[1], m=0.9)


class MoCo(WithTeacher):
    def __init__(self):
        super().__init__(modules.MoCoProjectionHead(8, 16, 8), loss.NTXentLoss(memory_bank_size=(20, 8)))

    def loss(self, views):
        self.follow()
        shuffled, order = utils.batch_shuffle(views[1])
        return self.criterion(self(views[0]), utils.batch_unshuffle(self.teacher(shuffled), order).detach())


class DINO(WithTeacher):
    def __init__(self):
        super().__init__(nn.Identity(), loss.DINOLoss(output_dim=8, warmup_teacher_temp_epochs=2))
        self.head = modules.DINOProjectionHead(8, 16, 4, 8, freeze_last_layer=1)
        self.teacher[1] = modules.DINOProjectionHead(8, 16, 4, 8)
        utils.deactivate_requires_grad(self.teacher)

    def loss(self, views):
        self.follow()
        return self.criterion([*map(self.teacher, views)], [*map(self, views)], epoch=self.current_epoch)

    def on_after_backward(self):
        self.head.cancel_last_layer_gradients(current_epoch=self.current_epoch)


def use(kind, arguments, folder):
    images = torch.randn(24, 3, 6, 6) + torch.randn(24, 3, 1, 1)
    items = [([each, each.flip(1) + torch.randn(3, 6, 6) / 4], index % 5) for index, each in enumerate(images)]
    model, loader = kind(), DataLoader(items, batch_size=8)
    trainer = pl.Trainer(max_epochs=2, logger=False, default_root_dir=folder, **arguments())
    trainer.fit(model, loader, loader)
    yield "train", dict(model.state_dict())
    yield "validate", trainer.validate(model, loader, verbose=False)[0]
    yield "predict", torch.cat(trainer.predict(model, loader))
    yield "load", dict(kind.load_from_checkpoint(trainer.checkpoint_callback.best_model_path).state_dict())


CASES = {each.__name__.lower(): partial(use, each) for each in (SimCLR, BarlowTwins, SwaV, MoCo, DINO)}
