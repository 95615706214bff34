"""The dynamic loss scale of 16-mixed, kept the same on all ranks."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from lightning_pipe.comm import Group
from lightning_pipe.compat import lightning_internals as internals
from lightning_pipe.compat.lightning import Precision
from lightning_pipe.options import UpdateOptions
from lightning_pipe.patching import replaced
from lightning_pipe.weights.shards import local_of


def loss_scale(precision: Precision, device: torch.device) -> float | Tensor:
    """What the loss is multiplied by before backward: the `GradScaler`'s scale under 16-mixed, and otherwise 1.

    The scale stays a tensor, so that getting it does not wait for the GPU.
    """
    scaler = getattr(precision, "scaler", None)
    return 1.0 if scaler is None else scaler.scale(torch.ones((), device=device))


class LossScale:
    """Makes the fp16 `GradScaler`s of all ranks see the same overflows, and applies options like `min_loss_scale`."""

    def __init__(self, options: UpdateOptions, device: torch.device) -> None:
        self._options, self._device = options, device
        self.overflows = torch.zeros((), device=device)  # since the scale last grew

    @contextmanager
    def shared(self, precision: Precision, groups: Callable[[], Sequence[Group]]) -> Iterator[None]:
        """A context around an optimizer step, in which an fp16 overflow on one rank makes all ranks skip the step.

        The overflow flag is reduced over each of `groups()` in turn.
        """
        scaler = getattr(precision, "scaler", None)
        if scaler is None or not scaler.is_enabled():
            yield
            return
        local_check, options = getattr(scaler, internals.UNSCALE_GRADIENTS), self._options
        found = torch.zeros((), device=self._device)

        def check(optimizer: Optimizer, *args: Any) -> dict[torch.device, Tensor]:
            for flag in local_check(_with_local_gradients(optimizer), *args).values():
                found.add_(flag.to(self._device).reshape(()))
            for group in groups():
                group.all_reduce(found, "max")
            return {self._device: found}

        if options.loss_scale_window is not None:
            scaler.set_growth_interval(options.loss_scale_window)
        is_adjusted = options.loss_scale_hysteresis > 1 or options.min_loss_scale is not None
        before = scaler.scale(torch.ones_like(found)) if is_adjusted else None
        with replaced(scaler, internals.UNSCALE_GRADIENTS, check):
            yield
        if before is not None:
            scaler.update(self._with_hysteresis(before, scaler.scale(torch.ones_like(found)), found > 0))

    def _with_hysteresis(self, before: Tensor, after: Tensor, has_overflowed: Tensor) -> Tensor:
        """The next fp16 loss scale, with Megatron's hysteresis, given `GradScaler`'s `before` and `after` its update.

        It falls only once `loss_scale_hysteresis` overflows have occurred since it last grew, and never below
        `min_loss_scale`.
        """
        self.overflows = torch.where(after > before, 0, self.overflows + has_overflowed)
        is_forgiven = has_overflowed & (self.overflows < self._options.loss_scale_hysteresis)
        return torch.where(is_forgiven, before, after).clamp(min=self._options.min_loss_scale or 0.0)


def _with_local_gradients(optimizer: Optimizer) -> Any:
    """A stand-in optimizer for `GradScaler` in which DTensor gradients are replaced by their local tensors.

    Its kernel for unscaling fails on a mix of DTensors and plain tensors.
    """

    def holder(weight: Tensor) -> Tensor:
        if not isinstance(weight.grad, DTensor):
            return weight
        local = local_of(weight.grad).detach()
        local.grad = local_of(weight.grad)
        return local

    weights = [holder(weight) for group in optimizer.param_groups for weight in group["params"]]
    return SimpleNamespace(param_groups=[{"params": weights}])
