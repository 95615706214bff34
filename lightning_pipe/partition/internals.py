"""Every private name of torch that deferred building relies on. tests/partition/test_building.py exercises them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Parameter
from torch.utils import _python_dispatch, _pytree

DispatchMode = _python_dispatch.TorchDispatchMode
without_subclass_dispatch = torch._C._DisableTorchDispatch
can_set_data = torch._has_compatible_shallow_copy_type
leaves: Callable[[Any], list[Any]] = _pytree.tree_leaves
map_only: Callable[..., Any] = _pytree.tree_map_only

# What `nn.Parameter` sets on a tensor subclass, whose class it leaves alone.
PARAMETER_FLAG = "_is_param"
# Methods that give a module's tensors their initial values, by convention: its own, and those of a given submodule.
RESET_METHODS = ("reset_parameters", "_reset_parameters")
SUBMODULE_INITIALIZER = "_init_weights"


@contextmanager
def without_modes() -> Iterator[None]:
    with torch._C.DisableTorchFunction(), _python_dispatch._disable_current_modes():
        yield


@contextmanager
def subclass_data_through(convert: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """Convert the data that any other subclass of Tensor or Parameter is made from. No mode sees those calls."""
    make, new, was_set = Tensor._make_subclass, vars(Parameter)["__new__"], vars(Tensor).get("_make_subclass")

    def make_subclass(cls: Any, data: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return make(cls, convert(data), *args, **kwargs)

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
    """A subclass instance whose `device` is whatever its `__torch_dispatch__` answers."""
    return Tensor._make_subclass(kind, meta, False, dispatch_device=True)


def written_arguments(operator: Any, args: tuple, kwargs: dict[str, Any]) -> list[Any]:
    declared = operator._schema.arguments
    given = dict(zip((each.name for each in declared), args)) | kwargs
    # Batch norm writes its statistics without declaring so.
    names = [
        each.name
        for each in declared
        if (each.alias_info and each.alias_info.is_write) or each.name in ("running_mean", "running_var")
    ]
    return leaves([given.get(name) for name in names])


def twister_words(state: Tensor) -> np.ndarray:
    """The 624 words of the Mersenne Twister, as a view into the state of a CPU generator."""
    return state.numpy()[24 : 24 + 624 * 8].view(np.uint64)


def tensor_slots(module: torch.nn.Module) -> tuple[Any, Any]:
    """The mappings that hold the module's own parameters and buffers."""
    return module._parameters, module._buffers


def unsaved_buffers(module: torch.nn.Module) -> set[str]:
    return module._non_persistent_buffers_set
