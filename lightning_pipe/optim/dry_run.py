"""Finds by experiment whether an optimizer can be sharded, by running copies of it on a few tiny weights."""

import copy
from collections import Counter, OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from enum import Enum
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn, optim
from torch.optim import Optimizer

from lightning_pipe.compat.internals import hook_table_names
from lightning_pipe.compat.python import catch_warnings
from lightning_pipe.randomness import private_generators, seed_all
from lightning_pipe.weights.optimizers import is_torch_optimizer

_KNOWN_ELEMENTWISE = (
    optim.SGD, optim.Adam, optim.AdamW, optim.Adagrad, optim.Adadelta, optim.Adamax, optim.ASGD, optim.NAdam,
    optim.RAdam, optim.RMSprop, optim.Rprop,
)  # fmt: skip
_STEPS = 8  # some optimizers begin with a few steps of plain momentum
_SIDE, _CORNER = 4, 2
_HOST = torch.device("cpu")


class Reach(Enum):
    """What an optimizer's update of one element depends on: that element, its whole weight, or the whole model."""

    ELEMENT = "element"
    WEIGHT = "weight"
    MODEL = "model"
    UNKNOWN = "unknown"  # the dry run has failed


def reach_of(optimizer: Optimizer, device: torch.device = _HOST) -> Reach:
    """Find by experiment whether the optimizer's update depends on one element, one weight or the whole model.

    It is tried in float64 on the host or, if its kernels refuse that, in float32 on the weights' `device`.
    """
    if type(optimizer) in _KNOWN_ELEMENTWISE:
        return Reach.ELEMENT
    if outside_reference(optimizer):
        inner = [each for each in vars(optimizer).values() if isinstance(each, Optimizer)]
        found = [reach_of(each, device) for each in inner if not outside_reference(each)]
        return Reach.MODEL if Reach.MODEL in found else Reach.WEIGHT
    with suppress(Exception):
        reach = _try(optimizer, torch.float64, _HOST)
        # A mask is chosen over a whole weight, and the dry run only sets it.
        return Reach.WEIGHT if reach is Reach.ELEMENT and any(map(_is_mask, _contents(optimizer.state, 2))) else reach
    if is_torch_optimizer(optimizer):  # it needs sparse gradients, say
        return Reach.WEIGHT
    with suppress(Exception):  # such kernels often work in blocks, which tiny weights do not show
        return Reach.MODEL if _try(optimizer, torch.float32, device) is Reach.MODEL else Reach.WEIGHT
    return Reach.UNKNOWN


def _try(optimizer: Optimizer, dtype: torch.dtype, device: torch.device) -> Reach:
    run = partial(_run, optimizer, dtype, device)
    with private_generators(device), catch_warnings(action="ignore"), torch.device(_HOST):
        first, again = run(), run()
        if not first or not _agree(first, again):
            return Reach.WEIGHT
        if not _agree(first[::2], run(disturbed=True)[::2]):
            return Reach.MODEL
        corners = run(side=_CORNER)
    return Reach.ELEMENT if _agree([_corner(each, _CORNER) for each in first], corners) else Reach.WEIGHT


def states_per_weight(optimizer: Optimizer) -> float:
    """How many tensors of a weight's size the optimizer keeps as state, found by stepping a tiny copy of it.

    If that fails it is 2, as for Adam.
    """
    if outside_reference(optimizer):
        return 2
    try:
        with private_generators(_HOST), catch_warnings(action="ignore"), torch.device(_HOST):
            small = _small_copy(optimizer, _SIDE, torch.float64, _HOST)
            weights = [weight for group in small.param_groups for weight in group["params"]]
            for weight in weights:
                weight.grad = torch.ones_like(weight)
            small.step(closure=_loss)
    except Exception:
        return 2
    largest = max(weights, key=Tensor.numel)
    return sum(getattr(each, "shape", None) == largest.shape for each in _contents(small.state.get(largest), 2))


def outside_reference(optimizer: Optimizer) -> str | None:
    """The name of an attribute besides `param_groups` and `state` that holds parameters, a module or an optimizer.

    An optimizer that has one, such as a wrapper around another, would not notice shards swapped into its groups.
    """
    for name, value in vars(optimizer).items():
        if name not in ("param_groups", "state") and any(
            isinstance(each, (nn.Parameter, nn.Module, Optimizer)) for each in _contents(value, 3)
        ):
            return name
    return None


def _contents(value: Any, depth: int) -> Iterator[Any]:
    yield value
    if depth and isinstance(value, (Mapping, list, tuple, set)):
        for each in (*value, *value.values()) if isinstance(value, Mapping) else value:
            yield from _contents(each, depth - 1)


def _agree(first: list[Tensor], second: list[Tensor]) -> bool:
    return all(torch.allclose(one, other, rtol=0, atol=1e-13) for one, other in zip(first, second))


def _corner(tensor: Tensor, side: int) -> Tensor:
    return tensor[(slice(side),) * tensor.dim()].clone()


def _run(
    optimizer: Optimizer, dtype: torch.dtype, device: torch.device, side: int = _SIDE, disturbed: bool = False
) -> list[Tensor]:
    """Step a copy of the optimizer a few times on tiny seeded weights, of size `side` in each dimension. Returns them.

    `disturbed` scales every second weight and its gradients, to show whether the others' updates depend on them.
    """
    source = torch.Generator().manual_seed(0)

    def draw(dimensions: int) -> Tensor:
        return _corner(torch.randn((_SIDE,) * dimensions, generator=source, dtype=dtype), side).to(device)

    small = _small_copy(optimizer, side, dtype, device)
    weights = [weight for group in small.param_groups for weight in group["params"]]
    factors = [-7.0 if disturbed and index % 2 else 1.0 for index in range(len(weights))]
    trends = [draw(weight.dim()) for weight in weights]
    for weight, factor in zip(weights, factors):
        weight.detach().copy_(draw(weight.dim()) * factor)
    for step in range(_STEPS):
        for weight, trend, factor in zip(weights, trends, factors):
            weight.grad = (trend + draw(weight.dim()) / 2) * factor
        seed_all(step, device)
        small.step(closure=_loss)
    return [weight.detach() for weight in weights]


def _small_copy(optimizer: Optimizer, side: int, dtype: torch.dtype, device: torch.device) -> Optimizer:
    """A copy of the optimizer for experiments, without hooks or scheduler, and with tiny tensors for its weights.

    Each group keeps at most two weights for each number of dimensions.
    """
    memo: dict[int, Any] = {}
    groups, state = [], copy.copy(optimizer.state)
    for group in optimizer.param_groups:
        kept, seen = [], Counter[int]()
        for weight in group["params"]:
            own, shape = state.pop(weight, None), (side,) * weight.dim()
            seen[weight.dim()] += 1
            if seen[weight.dim()] <= 2:
                kept.append(weight)
                memo[id(weight)] = nn.Parameter(torch.zeros(shape, dtype=dtype, device=device))
                if own is not None:
                    state[weight] = own
                    alike = (each for each in _contents(own, 2) if getattr(each, "shape", None) == weight.shape)
                    memo |= {id(each): _small_state(each, memo[id(weight)]) for each in alike}
        # A warm-up may have set the rate to zero.
        rate = {"lr": group.get("initial_lr") or group["lr"] or 1e-3} if group.get("lr") is not None else {}
        groups.append(group | rate | {"params": kept})
    no_hooks: dict[str, Any] = {name: OrderedDict() for name in hook_table_names(optimizer)}
    attributes = vars(optimizer) | no_hooks
    attributes.pop("step", None)
    small = object.__new__(type(optimizer))
    vars(small).update(copy.deepcopy(attributes | {"param_groups": groups, "state": state}, memo))
    if callable(train := getattr(small, "train", None)):  # a schedule-free optimizer refuses to step before it
        train()
    return small


def _small_state(state: Any, weight: Tensor) -> Tensor:
    return torch.ones_like(weight, dtype=torch.bool) if _is_mask(state) else torch.full_like(weight, 0.1)


def _is_mask(state: Any) -> bool:
    return isinstance(state, Tensor) and state.dtype == torch.bool


def _loss() -> Any:
    """A dummy closure for `optimizer.step`. Lightning always passes one, so an optimizer may rely on it."""
    return torch.ones((), dtype=torch.float64, device=_HOST)
