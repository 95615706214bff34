"""Keeps the learning rates the same on all ranks, each of which applies its own to the weights that it holds."""

from collections import Counter
from typing import Any

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.hooks import RemovableHandle

from lightning_pipe.comm import Group
from lightning_pipe.compat.lightning import Trainer, rank_zero_warn
from lightning_pipe.errors import PipeError
from lightning_pipe.weights.optimizers import is_torch_optimizer

_DIFFERENT = (
    "The ranks have updated their weights with different learning rates. Set the rate on every rank, not under "
    "`is_global_zero`."
)


class Rates:
    """Checks between batches that all ranks have the same learning rates, and copies rank 0's to any that differ."""

    def __init__(self, trainer: Trainer, world: Group) -> None:
        self._trainer, self._world = trainer, world
        self._used: dict[int, int] = {}  # by the optimizer's position

    def watching(self) -> RemovableHandle:
        """A context that records the learning rates of each optimizer step, to compare between ranks afterwards."""
        return register_optimizer_step_post_hook(self._note_update)

    def _note_update(self, optimizer: Optimizer, *_: Any) -> None:
        if optimizer in (optimizers := self._trainer.optimizers):
            self._used[optimizers.index(optimizer)] = hash(tuple(_rates(optimizer).values()))

    def digests(self) -> tuple[set[tuple[int, int]], set[int]]:
        """Hashes to compare between ranks: of the learning rates used since the last call, and of the current ones."""
        used, self._used = self._used, {}
        return set(used.items()), {hash(tuple(rate for each in self._present() for rate in each.values()))}

    def settle(self, used: set[tuple[int, int]], present: set[int]) -> None:
        """Raise or warn if ranks have stepped with different learning rates, and copy rank 0's if they differ now.

        `used` and `present` hold all ranks' hashes of those rates. Collective over the world.
        """
        optimizers = self._trainer.optimizers
        differing = {position for position, count in Counter(each for each, _ in used).items() if count > 1}
        if any(is_torch_optimizer(each) for position, each in enumerate(optimizers) if position in differing):
            raise PipeError(_DIFFERENT)
        if differing:  # another library's optimizer may only have left its last weight's rate there
            rank_zero_warn(_DIFFERENT)
        if len(present) > 1:
            for optimizer, rates in zip(optimizers, self._world.broadcast_object(self._present(), what="the rates")):
                for index in rates.keys() & _rates(optimizer).keys():
                    optimizer.param_groups[index]["lr"] = rates[index]

    def _present(self) -> list[dict[int, float]]:
        return [_rates(each) for each in self._trainer.optimizers]


def _rates(optimizer: Optimizer) -> dict[int, float]:
    """Each parameter group's learning rate.

    Rates that are tensors are left out, since reading them waits for the GPU.
    """
    found = enumerate(group.get("lr") for group in optimizer.param_groups)
    return {index: rate for index, rate in found if isinstance(rate, float) and rate == rate}
