"""The private names of torch and transformers that are needed to build a model with deferred weights."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn import Parameter

from lightning_pipe.compat import internals

# Methods that give a module's tensors their initial values, by convention: its own, and those of a given submodule.
RESET_METHODS = ("reset_parameters", "_reset_parameters")
SUBMODULE_INITIALIZER = "_init_weights"
# What `from_pretrained` of transformers sets on the weights that it has loaded.
LOADED_FLAG = "_is_hf_initialized"


@contextmanager
def subclass_data_through(
    convert: Callable[[Tensor], Tensor], make_instead: Callable[[Any, Tensor], Tensor | None]
) -> Iterator[None]:
    """A context that intercepts the constructors of tensor subclasses, such as `Params4bit`, which no torch mode sees.

    `make_instead(cls, data)` may return the instance to use. If it returns None, one is built from `convert(data)`.
    """
    make, new, was_set = Tensor._make_subclass, vars(Parameter)["__new__"], vars(Tensor).get("_make_subclass")

    def make_subclass(cls: Any, data: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if (made := make_instead(cls, data)) is None:
            return make(cls, convert(data), *args, **kwargs)
        return made.requires_grad_(args[0] if args else kwargs.get("require_grad", False))

    def new_parameter(cls: Any, data: Any = None, *args: Any, **kwargs: Any) -> Tensor:
        return new(cls, data if cls is Parameter else convert(data), *args, **kwargs)

    type.__setattr__(Tensor, "_make_subclass", staticmethod(make_subclass))
    type.__setattr__(Parameter, "__new__", staticmethod(new_parameter))
    try:
        yield
    finally:
        type.__setattr__(Parameter, "__new__", new)
        type.__delattr__(Tensor, "_make_subclass")
        if was_set is not None:
            type.__setattr__(Tensor, "_make_subclass", was_set)


def with_device_query(kind: type[Tensor], meta: Tensor) -> Tensor:
    """Wrap a meta tensor in the subclass `kind`, with torch asking that class for the tensor's `device`.

    A deferred weight can thus report a real device instead of "meta".
    """
    return internals.make_subclass(kind, meta, False, dispatch_device=True)


def twister_words(state: Tensor) -> np.ndarray:
    """A writable view of the 624 Mersenne Twister words in a CPU generator's state, for skipping ahead over draws."""
    return state.numpy()[24 : 24 + 624 * 8].view(np.uint64)
