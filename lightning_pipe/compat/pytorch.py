"""Hides differences between versions of torch. It tests for features, since vendors' builds lie between releases."""

import inspect
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.distributed.tensor import DTensor, _redistribute, debug
from torch.utils import checkpoint

from lightning_pipe.compat.autograd import nodes_made
from lightning_pipe.compat.internals import top_saved_tensor_hooks, without_modes, without_overrides

# From 2.14, `autograd.Function.apply` is written in C++.
APPLY_IS_NATIVE = not inspect.ismethod(torch.autograd.Function.apply)
# 2.9 has neither: gradients of another dtype than their weights, and a way to split a backward over packed tensors.
HAS_GRAD_DTYPE = hasattr(Tensor, "grad_dtype")
SHOWS_PACKING = hasattr(torch._C._autograd.SavedTensor, "unpack_hook") and hasattr(checkpoint, "GraphExecGroup")

grouped_mm: Callable[..., Tensor] = getattr(torch.nn.functional, "grouped_mm", None) or torch._grouped_mm
# In older versions a `checkpoint` saves its inputs through this `autograd.Function`, which computes nothing.
INPUT_SAVER: type | None = getattr(checkpoint, "_NoopSaveInputs", None)


def reduce_scatter_single(own: Tensor, flat: Tensor, **options: Any) -> Any:
    """Call torch's reduce-scatter of one tensor, under its name from 2.13 or its older one."""
    return (getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor)(own, flat, **options)


def gradient_dtype(weight: Tensor) -> torch.dtype:
    return (weight.grad_dtype if HAS_GRAD_DTYPE else None) or weight.dtype


def clear_dtensor_caches(device: torch.device) -> None:
    """Clear DTensor's caches of output shardings, which may refer to an earlier run's mesh and its closed groups.

    The caches are per thread, so on a GPU a tiny backward pass also clears those of autograd's thread.
    """
    _clear_caches_of_thread()
    if device.type != "cpu":
        with torch.inference_mode(False), torch.enable_grad():
            leaf = torch.empty((), device=device, requires_grad=True)
            leaf.register_hook(lambda _: _clear_caches_of_thread())
            leaf.clone().backward()


def _clear_caches_of_thread() -> None:
    if hasattr(debug, "_clear_sharding_prop_cache"):
        debug._clear_sharding_prop_cache()
    else:
        DTensor._op_dispatcher.sharding_propagator.propagate_op_sharding.cache.cache_clear()
        _redistribute._gen_transform_infos.cache_clear()  # it would keep the masks of embeddings that are forgotten


def save_inputs_unseen(apply: Callable[..., Tensor], *args: Any) -> SimpleNamespace:
    """Call the autograd function that saves an activation checkpoint's inputs, hidden from torch function modes.

    The result is a stand-in with only the `grad_fn`, which is all that the checkpoint reads.
    """
    with without_overrides():
        result = apply(*args)
        return SimpleNamespace(grad_fn=result.grad_fn, owner=result)


def owners_of(roots: Iterable[Any]) -> list[Any]:
    """The objects to hold on to so that the autograd graph behind `roots` stays alive.

    Older versions of torch need the roots themselves, or they free custom functions' nodes. Newer ones need none.
    """
    return [] if _custom_nodes_hold_themselves() else list(roots)


@cache
def _custom_nodes_hold_themselves() -> bool:
    class Copy(torch.autograd.Function):
        forward = staticmethod(lambda ctx, tensor: tensor.clone())

    with without_modes(), torch.enable_grad():
        node = Copy.apply(torch.zeros(1, device="cpu", requires_grad=True)).grad_fn
    try:
        return bool(node.next_functions)
    except RuntimeError:
        return False


def shared_recomputation() -> AbstractContextManager[Any]:
    """A reusable context whose backward passes share one recomputation of each activation checkpoint."""
    return checkpoint.GraphExecGroup() if SHOWS_PACKING else nullcontext()


def is_packed(saved: Any) -> bool:
    """Whether an autograd node's saved tensor was packed by `saved_tensors_hooks`. Always False on torch 2.9."""
    return SHOWS_PACKING and saved.unpack_hook is not None


def has_hidden_packing(nodes: Iterable[Any]) -> bool:
    """Whether `saved_tensors_hooks` may have packed tensors of these autograd nodes without `is_packed` showing it.

    That happens only on torch 2.9.
    """
    return _PACKING is not None and _PACKING.may_have_touched(nodes)


class _PackingWatch:
    """Tracks when `saved_tensors_hooks` are active on torch 2.9, to tell which autograd nodes they may apply to."""

    def __init__(self) -> None:
        self._open: set[int] = set()
        self._first_untouched = 0
        enter, leave = saved_tensors_hooks.__enter__, saved_tensors_hooks.__exit__

        def entering(hooks: Any) -> None:
            enter(hooks)
            self._open.add(id(hooks))

        def leaving(hooks: Any, *error: Any) -> None:
            self._first_untouched = max(self._first_untouched, nodes_made())
            self._open.discard(id(hooks))
            leave(hooks, *error)

        type.__setattr__(saved_tensors_hooks, "__enter__", entering)
        type.__setattr__(saved_tensors_hooks, "__exit__", leaving)

    def may_have_touched(self, nodes: Iterable[Any]) -> bool:
        if self._open or top_saved_tensor_hooks() is not None:
            return True
        return any(node._sequence_nr() < self._first_untouched for node in nodes)


_PACKING = None if SHOWS_PACKING else _PackingWatch()
