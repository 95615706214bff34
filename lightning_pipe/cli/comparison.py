"""Compares the losses and weights of two short runs."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_pipe.errors import PipeConfigError

_SHOWN = 5
_NOISE = 0.01  # a change below this share of the model's typical one may be rounding alone, like a key bias's


@dataclass(frozen=True)
class Trained:
    """The losses and the final weights of a short run."""

    losses: list[float]
    weights: Mapping[str, Any]
    drew_random_numbers: bool = False


@dataclass(frozen=True)
class Comparison:
    """How far two runs are apart, in their losses and in each tensor."""

    losses: list[tuple[float, float]]  # of one device and of the pipeline
    errors: dict[str, float]  # of each tensor, relative to how far training moved it
    tolerance: float

    @property
    def wrong(self) -> list[str]:
        """The names of the weights whose error between the two runs exceeds the tolerance, worst first."""
        names = [name for name, error in self.errors.items() if error > self.tolerance]
        return sorted(names, key=self.errors.__getitem__, reverse=True)

    @property
    def agrees(self) -> bool:
        slack = self.tolerance * max(abs(expected) for expected, _ in self.losses)
        return not self.wrong and all(abs(expected - found) <= slack for expected, found in self.losses)

    def report(self) -> str:
        lines = [f"step  {'one device':>12}  {'pipeline':>12}"]
        lines += [f"{step:<4}  {one:>12.7g}  {other:>12.7g}" for step, (one, other) in enumerate(self.losses, 1)]
        lines.append(f"{len(self.wrong)} of {len(self.errors)} tensors differ. Largest errors, relative to the update:")
        shown = self.wrong[:_SHOWN] or [max(self.errors, key=self.errors.__getitem__)]
        return "\n".join(lines + [f"  {self.errors[name]:.1e}  {name}" for name in shown])


def compare(start: Mapping[str, Any], expected: Trained, found: Trained, tolerance: float) -> Comparison:
    """Measure how far the pipelined run `found` is from the one-device run `expected`, both from the weights `start`.

    A weight's error is relative to how far training moved it, since after a few steps all weights still look alike.
    """
    tensors = {name: value for name, value in expected.weights.items() if isinstance(value, Tensor)}
    moves = {name: _distance(value, start[name]) for name, value in tensors.items() if _is_inexact(value)}
    if not all(map(math.isfinite, [*expected.losses, *moves.values()])):
        raise PipeConfigError("The losses or weights are not finite on one device either. Lower --lr.")
    moved = [name for name, move in moves.items() if move]
    if not moved:
        raise PipeConfigError("No weight changed on one device, so there is nothing to compare. Raise --lr or --steps.")
    typical = math.hypot(*moves.values()) / math.sqrt(sum(tensors[name].numel() for name in moved))
    errors = {}
    for name, value in tensors.items():
        other = found.weights.get(name)
        if not isinstance(other, Tensor) or other.shape != value.shape:
            errors[name] = math.inf
        elif name not in moves or not value.numel():
            errors[name] = 0.0 if torch.equal(value, other) else math.inf
        else:
            # Adding an update to a weight rounds it, however exact the update is.
            rounding = torch.finfo(value.dtype).eps * _distance(value, torch.zeros_like(value))
            scale = moves[name] + _NOISE * typical * math.sqrt(value.numel()) + rounding / tolerance
            error = _distance(value, other) / scale
            errors[name] = math.inf if math.isnan(error) else error
    return Comparison(list(zip(expected.losses, found.losses, strict=True)), errors, tolerance)


def _is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _distance(one: Tensor, other: Tensor) -> float:
    # Masks hold infinities, whose difference is not a number.
    difference = torch.where(one == other, 0, one - other)
    return float(torch.linalg.vector_norm(difference.abs().double()))
