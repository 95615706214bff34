"""Uses of `nn.Sequential`."""

import torch.nn.functional as F
from torch import nn

from tests.parity.case import Base, Case
from tests.parity.plain import CLASSES, WIDTH, Residual, table


class Stack(Base):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(*(Residual() for _ in range(12)), nn.Tanh(), nn.Linear(WIDTH, WIDTH))
        self.head = nn.Linear(WIDTH, CLASSES)

    def features(self, x):
        return self.blocks(x)

    def loss(self, batch):
        return F.cross_entropy(self.head(self.features(batch[0])), batch[1])


class LateSlices(Stack):
    """After the first batch it also calls members singly, in slices and for a second time."""

    def features(self, x):
        if self.global_step % 3 == 1:
            return self.blocks[3:](self.blocks[:2](x)) + self.blocks[1](x)
        return self.blocks(self.blocks(x) if self.global_step % 3 else x)


class LateChanges(Stack):
    """Rank 0 alone puts hooks on the stack and on a member, and later the stack grows."""

    def on_train_batch_start(self, batch, batch_idx):
        if self.global_step == 1 and self.global_rank == 0:
            for module in (self.blocks, self.blocks[1]):
                module.register_forward_hook(lambda *_: None)
        if self.global_step == 4:
            self.blocks.append(nn.Softsign())


CASES = {module.__name__: Case(module, table) for module in (LateSlices, LateChanges)}
