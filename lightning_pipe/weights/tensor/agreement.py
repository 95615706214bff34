"""Checks that outputs and undivided gradients are equal on all tensor ranks, which a wrong choice of styles breaks."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from lightning_pipe.comm import Group
from lightning_pipe.errors import PipeError
from lightning_pipe.tree import Arguments

PATIENCE_SECONDS = 10.0  # after an error in a trial, for the other tensor ranks to end theirs
_SAMPLES = 256


def end_trial(name: str, error: Exception | None, group: Group) -> None:
    """Note that this tensor rank has ended the trial `name`. If it failed with `error`, wait for the others to end it.

    `error` is raised only if one does not in time, being stuck in a collective of the trial. All ranks must call this,
    and take part in a collective before they end another trial of that name.
    """
    if group.size == 1:
        return
    # Counted in the store, because a message could be taken for the collective that the other rank is in.
    store, key = group.process_group.get_group_store(), f"lightning_pipe/trials/{name}"
    store.add(key, 1)
    deadline = time.monotonic() + PATIENCE_SECONDS
    while error is not None and store.add(key, 0) % group.size:
        if time.monotonic() > deadline:
            raise error
        time.sleep(0.01)


def check_outputs(outputs: Sequence[Any], group: Group) -> None:
    tensors = {str(index): each for index, each in enumerate(Arguments(outputs, {}).tensors)}
    if _first_difference(tensors, group, 1e-4) is not None:
        raise PipeError(
            "The step gives different results on the ranks of the tensor axis, so it reads one rank's share of the "
            "features or the sequence as if it were whole. Make the layer colwise_gather_output, or turn "
            "sequence_parallel off if the step uses what lies inside or between the blocks."
        )


def check_gradients(weights: Mapping[str, Tensor], group: Group) -> None:
    gradients = {name: each.grad for name, each in weights.items() if each.is_leaf and each.grad is not None}
    if (name := _first_difference(gradients, group, 0.01)) is not None:
        raise PipeError(
            f"`{name}` is whole on every rank of the tensor axis, but its gradients there differ, so it acts on a "
            "share of the heads or the sequence. Give its module the style replicated_with_grad_allreduce."
        )


def _first_difference(tensors: Mapping[str, Tensor], group: Group, tolerance: float) -> str | None:
    """The name of the first tensor whose sampled values differ between the ranks beyond rounding, or None. Collective.

    `tolerance` is relative, and is needed because some kernels add in no fixed order.
    """
    plain = {name: each for name, each in tensors.items() if not isinstance(each, DTensor) and not each.is_meta}
    first, *others = group.all_gather_object({name: _sample(each) for name, each in plain.items()})
    # A gradient that should be zero is nothing but rounding.
    floor = 1e-5 * max((sample.norm() for sample, _ in first.values() if sample.isfinite().all()), default=0)
    for other in others:
        for name in sorted(first.keys() | other.keys()):
            if name not in first or name not in other or first[name][0].shape != other[name][0].shape:
                return name
            (ours, eps), (theirs, _) = first[name], other[name]
            if (ours - theirs).norm() > max(tolerance, 4 * eps) * ours.norm() + floor:
                return name
    return None


def _sample(tensor: Tensor) -> tuple[Tensor, float]:
    """A few of a tensor's values and its norm, to compare between ranks, with the epsilon of its dtype."""
    flat = (tensor.detach().coalesce().values() if tensor.is_sparse else tensor.detach()).flatten()
    flat = flat.abs() if flat.is_complex() else flat
    picked = flat[:: len(flat) // _SAMPLES | 1].float()
    is_float = flat.is_floating_point()
    sample = torch.cat([picked, flat.norm().float()[None]]) if is_float else picked
    return sample.cpu(), torch.finfo(flat.dtype).eps if is_float else 0.0
