"""The audit's test of a call's backward pass: its parts' gradients must make up those of the whole.

Results alone do not show a branch that a zero still hides, a gradient that is normalized, or a detached statistic.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.utils.hooks import RemovableHandle

from lightning_pipe.compat import internals
from lightning_pipe.rows.rules import dims_of
from lightning_pipe.rows.steady import Steady
from lightning_pipe.tree import Arguments

# What each part gets of the gradient of a result without rows. Unequal, so that clipping or a sign would show.
_SHARES = {False: 3.0, True: -2.0}
# Rounding may tip a ReLU or a maximum, which changes a gradient far more than a result.
_TOLERANCE, _HALF_TOLERANCE = 0.02, 0.15


class Pull(NamedTuple):
    """One call's gradients, by an input's position or a weight's name. Those of weights are shortened."""

    shapes: list[torch.Size]  # of the results
    gradients: dict[Hashable, Tensor] | None  # None if they could not be had
    epsilon: float


NO_PULL = Pull([], None, 0.0)


class Puller:
    """Makes a call of one of an audit's runs, and then its backward pass, from gradients that go with the rows.

    `free` gives the bytes that the device has left.
    """

    def __init__(self, weights: Mapping[int, str], steady: Steady, free: Callable[[], float]) -> None:
        self._weights, self._steady, self._free = weights, steady, free

    def call(
        self, whole: Pull | None, is_last: bool, function: Callable, args: tuple, kwargs: dict[str, Any]
    ) -> tuple[Any, Pull]:
        """For a part, `whole` is this call in the run on all rows."""
        inputs = {
            position: get_gradient_edge(each)
            for position, each in enumerate(Arguments(args, kwargs).tensors)
            if type(each) is Tensor and each.requires_grad and id(each) not in self._weights and _is_dense(each)
        }
        switched, handles, free = self._steady.switched, RemovableHandle.next_id, self._free()
        with self._steady:
            result = function(*args, **kwargs)
        if switched != self._steady.switched or handles != RemovableHandle.next_id:  # a hook must not run in vain
            return result, NO_PULL
        with internals.without_overrides():
            outputs = [each for each in Arguments((result,), {}).tensors if each.requires_grad]
            leaves = _leaves(outputs, {edge.node for edge in inputs.values()})
            weights = {self._weights[id(each)]: each for each in leaves if id(each) in self._weights}
            tensors = [*outputs, *weights.values()]
            if not outputs or not all(type(each) in (Tensor, nn.Parameter) and _is_dense(each) for each in tensors):
                return result, NO_PULL
            # The pass takes about as much again as the call has kept, and the gradients that come and go.
            if (left := self._free()) < free - left + 2 * sum(each.nbytes for each in tensors):
                return result, NO_PULL
            kind, shapes = outputs[0].device.type, [each.shape for each in outputs]
            narrowest = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else outputs[0].dtype
            try:
                with torch.autocast(kind, enabled=False), torch.autograd.set_multithreading_enabled(False):
                    pairs = enumerate(zip(outputs, shapes if whole is None else whole.shapes, strict=True))
                    seeds = [_seed(at, *pair, None if whole is None else is_last) for at, pair in pairs]
                    gradients = self._gradients(outputs, seeds, inputs, weights)
            except Exception:  # such as a backward that needs an earlier call's graph, which is gone
                return result, NO_PULL
        return result, Pull(shapes, gradients, torch.finfo(narrowest).eps)

    def _gradients(
        self, outputs: list[Tensor], seeds: list[Tensor], inputs: dict[int, Any], weights: dict[str, Tensor]
    ) -> dict[Hashable, Tensor]:
        with ExitStack() as stack:
            for weight in weights.values():
                stack.callback(setattr, weight, "grad", weight.grad)  # a reversible block writes it by itself
                weight.grad = None
                for table in filter(None, internals.gradient_hooks(weight)):
                    stack.callback(table.update, dict(table))
                    table.update(dict.fromkeys(table, lambda _: None))
            with self._steady:
                found = torch.autograd.grad(
                    outputs, [*inputs.values(), *weights.values()], seeds, retain_graph=True, allow_unused=True
                )
        return {
            key: _shortened(gradient) if key in weights else gradient.to("cpu", copy=True)
            for key, gradient in zip([*inputs, *weights], found)
            if gradient is not None and _is_dense(gradient)
        }


def _seed(position: int, output: Tensor, shape: torch.Size, is_last: bool | None) -> Tensor:
    """This run's rows of a random gradient for the whole's result. Only its two factors are drawn."""
    factors = [_noise((*shape[:-1], 1)[: len(shape)], 2 * position), _noise(shape[-1:], 2 * position + 1)]
    factors = [each.to(output.device, output.dtype).expand(shape) for each in factors]
    dims = dims_of([output.shape, shape]) or ()
    for dim in dims:
        size = output.size(dim)
        factors = [each.narrow(dim, shape[dim] - size if is_last else 0, size) for each in factors]
    seed = factors[0] * factors[1]
    return seed if dims or is_last is None else seed * _SHARES[is_last]


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_meta)


def _noise(shape: Sequence[int], seed: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float32, device="cpu")


def _leaves(outputs: list[Tensor], seen: set[Any]) -> Iterator[Tensor]:
    waiting = [each.grad_fn for each in outputs]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting.extend(earlier for earlier, _ in node.next_functions)
            yield from [node.variable] if hasattr(node, "variable") else []


def _shortened(gradient: Tensor) -> Tensor:
    if gradient.ndim > 1 and gradient.numel():
        gradient = gradient.flatten(1)
        width = gradient.size(1)
        gradient = gradient @ (_noise([width], 0) / width**0.5).to(gradient.device, gradient.dtype)
    return gradient.to("cpu", copy=True)


def adds_up(whole: Pull, first: Pull, last: Pull) -> bool:
    """True also if that cannot be told."""
    runs = [each.gradients for each in (whole, first, last) if each.gradients is not None]
    if len(runs) < 3:
        return True
    errors, sizes = [], []
    for key, expected in runs[0].items():
        # A weight that no row of a part has used, such as an expert's, has no gradient there.
        expected, *parts = (_widened(each[key]) for each in runs if key in each)
        dims = dims_of([each.shape for each in (expected, *parts)])
        if (
            dims is None
            or len(dims) > 1
            or (dims and sum(each.size(dims[0]) for each in parts) != expected.size(*dims))
        ):
            continue
        errors.append(float((expected - (torch.cat(parts, dims[0]) if dims else sum(parts))).norm()))
        sizes.append(max(float(each.norm()) for each in (expected, *parts)))
    # Some gradients, such as that of a bias before a norm, consist of nothing but the rounding of the others.
    floor = max(whole.epsilon, 1e-4) * sum(sizes)
    tolerance = _TOLERANCE if whole.epsilon < 1e-4 else _HALF_TOLERANCE
    return not any(error > tolerance * size + floor for error, size in zip(errors, sizes))


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
