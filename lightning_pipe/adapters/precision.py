"""Gradient clipping and loss scaling, which must see the whole model and not one stage."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch.plugins import Precision
from torch import Tensor
from torch.nn.utils import clip_grad

from lightning_pipe.comm import Topology
from lightning_pipe.runtime.gradients import Gradients


def loss_scale(precision: Precision, device: torch.device) -> float | Tensor:
    """A tensor under 16-mixed, so that reading it does not wait for the device."""
    scaler = getattr(precision, "scaler", None)
    return 1.0 if scaler is None else scaler.scale(torch.ones((), device=device))


@contextmanager
def _replaced(owner: Any, name: str, replacement: Any) -> Iterator[None]:
    own = vars(owner).get(name)
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        if own is None:
            delattr(owner, name)
        else:
            setattr(owner, name, own)


@contextmanager
def whole_model_norm(topology: Topology, gradients: Callable[[], Gradients]) -> Iterator[None]:
    """Make `clip_grad_norm_` use the norm over all stages, for Lightning and for a module that calls it itself."""
    local_norm = clip_grad._get_total_norm

    def total_norm(
        tensors: Iterable[Tensor], norm_type: float = 2.0, error_if_nonfinite: bool = False, *rest: Any
    ) -> Tensor:
        own = gradients().without_copies(tensors)
        norm = local_norm(own, norm_type, False, *rest).to(topology.device)
        norms = torch.stack(topology.pipeline.all_gather(norm.double()))
        total = torch.linalg.vector_norm(norms, float(norm_type)).to(norm.dtype)
        if error_if_nonfinite and not total.isfinite():
            raise RuntimeError(f"The total norm of order {norm_type} of the gradients is not finite.")
        return total

    with _replaced(clip_grad, "_get_total_norm", total_norm):
        yield


@contextmanager
def shared_overflow(precision: Precision, topology: Topology) -> Iterator[None]:
    """Under 16-mixed, an overflow on one stage skips the step on all, so that their loss scales stay equal."""
    scaler = getattr(precision, "scaler", None)
    if scaler is None:
        yield
        return
    local_check = scaler._unscale_grads_

    def check(*args: Any) -> dict[torch.device, Tensor]:
        found = torch.zeros((), device=topology.device)
        for flag in local_check(*args).values():
            found += flag.to(topology.device).reshape(())
        topology.pipeline.all_reduce(found, "max")
        return {topology.device: found}

    with _replaced(scaler, "_unscale_grads_", check):
        yield
