"""Makes gradient norms and clipping cover the whole model, each element once, though a rank has only some weights."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from lightning_pipe.comm import Topology
from lightning_pipe.compat.pytorch import gradient_dtype
from lightning_pipe.optim.gradients import Gradients
from lightning_pipe.patching import redirected, replaced
from lightning_pipe.runtime.distributed_tensors import whole as whole_tensor
from lightning_pipe.weights.shards import local_of


def _redirected(function: Any, replacement: Callable[..., Any], is_local: Callable[[], bool]) -> AbstractContextManager:
    """A context that sends calls of a torch function such as `get_total_norm` to `replacement(original, ...)`.

    Only calls made while `is_local()`, when the caller sees just this rank's weights, are redirected.
    """

    def target(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return replacement(original, *args, **kwargs) if is_local() else original(*args, **kwargs)

    return redirected(function, target)


def _memory_of(tensor: Tensor) -> int:
    """A tensor's memory address, by which a gradient is recognized even as its `.data` or `.detach()`."""
    local = local_of(tensor)
    return (type(local) is Tensor and local.layout is torch.strided and local.data_ptr()) or id(tensor)


def _local_norm(tensors: list[Tensor], norm_type: float, *_: Any) -> Tensor:
    norms = [
        torch.linalg.vector_norm(each.coalesce().values() if each.is_sparse else each, norm_type) for each in tensors
    ]
    return torch.linalg.vector_norm(torch.stack(norms), norm_type) if norms else torch.tensor(0.0)


def _on_local_gradients(clip: Callable[..., None], parameters: Any, *args: Any, **kwargs: Any) -> None:
    """Call torch's `clip` function on this rank's gradients as plain tensors, or not at all if it has none.

    torch fails on a mix of DTensors and plain tensors, and on a frozen stage without gradients.
    """
    weights = [parameters] if isinstance(parameters, Tensor) else parameters
    if holders := [SimpleNamespace(grad=local_of(each.grad)) for each in weights if each.grad is not None]:
        clip(holders, *args, **kwargs)


class WholeModel:
    """Computes gradient norms over the whole model, by collectives among the ranks that hold its weights.

    Within `complete()`, gradients are summed over replicas and tied weights. `is_local()` says whether
    the caller sees only this rank's weights, unlike a step or a hook.
    """

    def __init__(
        self,
        topology: Topology,
        gradients: Callable[[], Gradients],
        complete: Callable[[], AbstractContextManager[None]],
        is_local: Callable[[], bool],
    ) -> None:
        self._topology, self._gradients, self._complete = topology, gradients, complete
        self._is_local, self._is_one_weight = is_local, False

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """A context in which torch's `clip_grad_norm_` and `get_total_norm` use the norm over all ranks' gradients."""
        with (
            _redirected(nn.utils.clip_grad_norm_, self._clip, self._is_local),
            _redirected(nn.utils.get_total_norm, self._total_norm, self._is_local),
            _redirected(nn.utils.clip_grads_with_norm_, _on_local_gradients, self._is_local),
            _redirected(nn.utils.clip_grad_value_, _on_local_gradients, self._is_local),
        ):
            yield

    def norm(self, norm_type: float) -> Tensor:
        gradients = [weight.grad for weight in self._gradients().held if weight.grad is not None]
        return self._total_norm(_local_norm, gradients, float(norm_type))

    def _clip(self, clip: Callable[..., Tensor], parameters: Any, *args: Any, **kwargs: Any) -> Tensor:
        """Stands in for `clip_grad_norm_`. A single weight, as BertAdam clips each, needs no other rank."""
        with replaced(self, "_is_one_weight", isinstance(parameters, Tensor)):
            return clip(parameters, *args, **kwargs)

    def _total_norm(
        self,
        local_norm: Callable[..., Tensor],
        tensors: Tensor | Iterable[Tensor],
        norm_type: float = 2.0,
        error_if_nonfinite: bool = False,
        foreach: bool | None = None,
    ) -> Tensor:
        if self._is_one_weight:
            return whole_tensor(local_norm(tensors, norm_type, error_if_nonfinite, foreach))
        if isinstance(tensors, Tensor):  # not a collection from which other stages' parts are missing
            return local_norm(tensors, norm_type, error_if_nonfinite, foreach)
        gradients, given = self._gradients(), list(tensors)
        owners = {_memory_of(weight.grad): weight for weight in gradients.held if weight.grad is not None}
        with self._complete():
            whole = [owner.grad if (owner := owners.get(_memory_of(each))) is not None else each for each in given]
            own = gradients.counted_here(each for each in whole if each is not None)
            norm = local_norm(own, norm_type, False, foreach).to(self._topology.device)
        # A rank without gradients has a norm of 0 in the default dtype.
        dtypes = map(gradient_dtype, gradients.held)
        dtype, total = norm.dtype if own else next(dtypes, norm.dtype), norm.double()
        for group in gradients.spread_over:
            total = torch.linalg.vector_norm(torch.stack(group.all_gather(total)), float(norm_type))
        total = (total / gradients.times_counted ** (1 / float(norm_type) if norm_type else 1)).to(dtype)
        if error_if_nonfinite and not total.isfinite():
            raise RuntimeError(f"The total norm of order {norm_type} of the gradients is not finite.")
        return total
