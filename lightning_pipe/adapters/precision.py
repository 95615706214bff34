"""Gradient clipping and loss scaling, which must see the whole model and not one stage."""

import inspect
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import FunctionType
from typing import Any

import torch
from greenlet import getcurrent
from lightning.pytorch.plugins import Precision
from lightning.pytorch.utilities import grad_norm
from torch import Tensor, nn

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


def _forward(*args: Any, _target: Any, **kwargs: Any) -> Any:
    return _target(*args, **kwargs)


@contextmanager
def _redirected(function: Any, replacement: Callable[..., Any]) -> Iterator[None]:
    """Calls go to `replacement(original, ...)`, under whatever name the caller has imported the function.

    Calls from inside a pipelined step do not: it runs in a greenlet of its own, and its stages are never in unison.
    """
    function, outside = inspect.unwrap(function), getcurrent()
    code, keywords = function.__code__, function.__kwdefaults__
    original = FunctionType(code, function.__globals__, argdefs=function.__defaults__)
    original.__kwdefaults__ = keywords

    def target(*args: Any, **kwargs: Any) -> Any:
        return replacement(original, *args, **kwargs) if getcurrent() is outside else original(*args, **kwargs)

    function.__code__, function.__kwdefaults__ = _forward.__code__, {"_target": target}
    try:
        yield
    finally:
        function.__code__, function.__kwdefaults__ = code, keywords


@contextmanager
def _summed(gradients: Gradients) -> Iterator[None]:
    """Within a window of accumulation, each replica and each copy of a tied weight has only its part of a gradient."""
    parts = gradients.take()
    try:
        gradients.put([None if part is None else part.clone() for part in parts])
        with gradients.reducing(lambda: False):
            pass
        yield
    finally:
        gradients.put(parts)


def _memory_of(tensor: Tensor) -> int:
    """The same for a gradient and for its `.data` or `.detach()`."""
    return tensor.data_ptr() if type(tensor) is Tensor and tensor.layout is torch.strided else id(tensor)


class _WholeModel:
    """Replacements for the functions that take all the gradients of a model."""

    def __init__(self, topology: Topology, gradients: Callable[[], Gradients], accumulating: bool) -> None:
        self._topology, self._gradients, self._accumulating = topology, gradients, accumulating

    def _complete(self) -> AbstractContextManager[None]:
        return _summed(self._gradients()) if self._accumulating else nullcontext()

    def total_norm(
        self,
        local_norm: Callable[..., Tensor],
        tensors: Tensor | Iterable[Tensor],
        norm_type: float = 2.0,
        error_if_nonfinite: bool = False,
        foreach: bool | None = None,
    ) -> Tensor:
        if isinstance(tensors, Tensor):  # not a collection from which other stages' parts are missing
            return local_norm(tensors, norm_type, error_if_nonfinite, foreach)
        gradients, given = self._gradients(), list(tensors)
        owners = {_memory_of(weight.grad): weight for weight in gradients.held if weight.grad is not None}
        with self._complete():
            whole = [owner.grad if (owner := owners.get(_memory_of(each))) is not None else each for each in given]
            own = gradients.without_copies(each for each in whole if each is not None)
            norm = local_norm(own, norm_type, False, foreach).to(self._topology.device)
        norms = torch.stack(self._topology.pipeline.all_gather(norm.double()))
        # A stage without gradients has a norm of 0 in the default dtype.
        dtype = norm.dtype if own else next((weight.dtype for weight in gradients.held), norm.dtype)
        total = torch.linalg.vector_norm(norms, float(norm_type)).to(dtype)
        if error_if_nonfinite and not total.isfinite():
            raise RuntimeError(f"The total norm of order {norm_type} of the gradients is not finite.")
        return total

    def norms_by_name(
        self,
        local_norms: Callable[..., dict[str, Tensor]],
        module: nn.Module,
        norm_type: float | str,
        group_separator: str = "/",
    ) -> dict[str, Tensor]:
        with self._complete():
            own = {key: norm.cpu() for key, norm in local_norms(module, norm_type, group_separator).items()}
        found = ChainMap(*self._topology.pipeline.all_gather_object(own))
        prefix = f"grad_{float(norm_type)}_norm"
        keys = (f"{prefix}{group_separator}{name}" for name, _ in module.named_parameters())
        norms = {key: found[key].to(self._topology.device) for key in keys if key in found}
        if norms:
            norms[f"{prefix}_total"] = torch.tensor(list(norms.values())).norm(float(norm_type))
        return norms

    @staticmethod
    def clip_values(
        clip: Callable[..., None], parameters: Tensor | Iterable[Tensor], *args: Any, **kwargs: Any
    ) -> None:
        """Torch fails if there is no gradient at all, as on a frozen stage."""
        weights = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        if any(weight.grad is not None for weight in weights):
            clip(weights, *args, **kwargs)


@contextmanager
def whole_model_norm(
    topology: Topology, gradients: Callable[[], Gradients], accumulating: bool = False
) -> Iterator[None]:
    """Make the clipping and norm functions of torch and Lightning cover all stages, whoever calls them.

    The norms are collective. With `accumulating`, the gradients are not yet summed over replicas and ties.
    """
    whole = _WholeModel(topology, gradients, accumulating)
    with (
        _redirected(nn.utils.get_total_norm, whole.total_norm),
        _redirected(nn.utils.clip_grad_value_, whole.clip_values),
        _redirected(grad_norm, whole.norms_by_name),
    ):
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
