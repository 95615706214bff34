"""Wrappers for the private names of torch that replace a device's cast kernel, and set up DTensor's random state."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import _random


@contextmanager
def cast_kernel_replaced(
    device: torch.device, cast: Callable[[Callable[..., Tensor], Tensor, dict[str, Any]], Tensor]
) -> Iterator[None]:
    """A context in which each copying `tensor.to` on this type of device calls `cast(original, tensor, options)`."""
    key = torch._C._dispatch_key_for_device(device.type)
    original = torch.library.get_kernel("aten::_to_copy", key)

    def kernel(keys: Any, source: Any, **options: Any) -> Tensor:
        if not isinstance(source, Tensor):  # the number in `tensor * 2.5`
            dtype = {float: torch.float64, complex: torch.complex128}.get(type(source))
            source = torch.tensor(source, dtype=dtype, device="cpu")
        return cast(partial(original.call_boxed, keys), source, options)

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_to_copy", torch.compiler.disable(kernel), key, with_keyset=True)
        yield


def draw_without_broadcast(mesh: DeviceMesh, device: torch.device) -> None:
    """Set up DTensor's random number tracker without its usual broadcast of the generator's state to all ranks.

    That would hang, since other stages never join it. The tensor ranks of a microbatch are seeded alike anyway.
    """
    if device.type != "cpu" and _random._rng_tracker is None:
        _random._rng_tracker = _random.OffsetBasedRNGTracker(mesh, run_state_sync=False)
        _random._rng_tracker._device = device  # torch guesses it from the rank
