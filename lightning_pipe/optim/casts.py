"""Saves memory under mixed precision: all microbatches in flight share one 16-bit copy of each weight.

Autocast casts a weight at each use, and autograd keeps each copy until its backward pass. Autocast's own cache would
also share the autograd node, and leaves out frozen weights. So the cast's kernel is replaced, below autograd, by one
that reuses the memory of the last copy while that is alive. Autograd graphs and values do not change.
"""

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from lightning_pipe.compat.autograd import is_in_backward
from lightning_pipe.compat.devices import cast_kernel_replaced
from lightning_pipe.compat.internals import version, without_overrides
from lightning_pipe.weights.shards import local_of

_HALVES = (torch.float16, torch.bfloat16)


def autocast_depth() -> int:
    """How many nested `torch.autocast` blocks this thread is in, counting those with `enabled=False`."""
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


class SharedCasts:
    """Saves memory under autocast: the microbatches in flight all cast a weight into the same 16-bit buffer.

    The cast is still made at each use. This replaces torch's cast kernel until `close`, at the Trainer's teardown.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._kernel: ExitStack | None = None
        self._weights: dict[UntypedStorage, int] = {}  # their ids, during a batch
        self._copies: dict[tuple, tuple[weakref.ref[UntypedStorage], tuple[int, ...]]] = {}  # with their strides
        self._is_steady: dict[int, bool] = {}
        self._depth = 0  # that of the precision plugin's autocast

    @contextmanager
    def of(self, weights: Iterable[Tensor]) -> Iterator[None]:
        """A context in which autocast's 16-bit copies of each of these weights share one buffer, to save memory.

        It goes around all microbatches of a batch. The cast itself is still made at each use.
        """
        if self._weights:
            yield
            return
        if self._kernel is None:  # it stays between batches, since other threads may be casting
            self._kernel = ExitStack()
            self._kernel.enter_context(cast_kernel_replaced(self._device, self._cast))
        with torch.no_grad():
            local = {id(weight): local_of(weight) for weight in weights}
        plain = {key: each for key, each in local.items() if each.layout is torch.strided}
        self._weights = {each.untyped_storage(): key for key, each in plain.items()}
        self._depth = autocast_depth() + 1
        try:
            yield
        finally:
            self._weights, self._copies = {}, {}

    def close(self) -> None:
        kernel, self._kernel = self._kernel, None
        if kernel is not None:
            kernel.close()

    def _is_autocasts(self, options: dict[str, Any]) -> bool:
        """Whether a cast with these keyword arguments is autocast's own to 16 bits, so that its memory may be shared.

        The user's code might write to a copy that it makes. Autocast is recognized because it switches itself off while
        it casts, without entering another `torch.autocast` block.
        """
        if len(options) != 1 or options.get("dtype") not in _HALVES or torch.is_autocast_enabled(self._device.type):
            return False
        return autocast_depth() == self._depth and not is_in_backward()

    def _cast(self, original: Callable[..., Tensor], source: Tensor, options: dict[str, Any]) -> Tensor:
        if not self._is_autocasts(options):
            return original(source, **options)
        with without_overrides():
            weight = self._weights.get(source.untyped_storage())
            if weight is None or not self._is_steady.get(weight, True):
                return original(source, **options)
            key = weight, version(source), source.storage_offset(), source.shape, source.stride(), options["dtype"]
            reference, strides = self._copies.get(key, (None, ()))
            if reference is None or (memory := reference()) is None:
                copy = original(source, **options)
                self._copies[key] = weakref.ref(copy.untyped_storage()), copy.stride()
                return copy
            shared = source.new_empty(0, dtype=options["dtype"]).set_(memory, 0, source.shape, strides)
            if weight not in self._is_steady:
                # A write through `.data` leaves no trace, so compare once. It is the only wait for the device.
                copy = original(source, **options)
                self._is_steady[weight] = shared.equal(copy)
                return shared if self._is_steady[weight] else copy
            return shared.copy_(source)
