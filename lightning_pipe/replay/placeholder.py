"""Tensors with a shape, a dtype and a device, but no data."""

from typing import Any

import torch
from torch import Tensor

from lightning_pipe.compat import internals
from lightning_pipe.errors import PipeError

# Shape, dtype, whether it is on the CPU, and whether it requires a gradient. A bare tuple pickles fastest.
Spec = tuple[tuple[int, ...], torch.dtype, bool, bool]
CPU = torch.device("cpu")


class PlaceholderError(PipeError):
    """Code that replay cannot see read a tensor that another stage computed."""


class Placeholder(Tensor):
    """Stands for a tensor that another stage computed."""

    __torch_function__ = internals.no_torch_function  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise PlaceholderError(
            f"{func} read a tensor that another pipeline stage computed and this rank does not have. Pass tensors to "
            "submodules as arguments, and return from the step what hooks and callbacks need."
        )

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"Placeholder(shape={tuple(self.shape)}, dtype={self.dtype})"


internals.treat_as_plain_in_foreach(Placeholder)


def spec_of(tensor: Tensor) -> Spec:
    return tuple(tensor.shape), tensor.dtype, tensor.is_cpu, tensor.requires_grad


def placeholder(spec: Spec, device: torch.device) -> Tensor:
    shape, dtype, on_cpu, requires_grad = spec
    return internals.make_dataless(
        Placeholder, shape, dtype=dtype, device=CPU if on_cpu else device, requires_grad=requires_grad
    )
