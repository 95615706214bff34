"""Takes state from a module and its optimizer, and puts it back, on a rank that has only some of the weights."""

import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from lightning_pipe.checkpoint import names
from lightning_pipe.checkpoint.tree import leaves, replaced
from lightning_pipe.replay.structure import replace_tensors
from lightning_pipe.replay.weights import RemoteWeightError


class _ShapesOnly(TorchFunctionMode):
    """A hook's arithmetic on another rank's weight gives a meta tensor here, and its real result there."""

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        try:
            return func(*args, **(kwargs or {}))
        except RemoteWeightError:
            args, kwargs = replace_tensors((args, kwargs or {}), partial(torch.empty_like, device="meta"))
            return func(*args, **kwargs)


class _IntoShards(TorchFunctionMode):
    """Lets a whole tensor from a single file be copied into a DTensor."""

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if func is Tensor.copy_:
            return _copy(*args[:2])
        return func(*args, **(kwargs or {}))


def _copy(target: Tensor, source: Tensor) -> Tensor:
    if isinstance(target, DTensor) and type(source) is Tensor:
        source = distribute_tensor(source, target.device_mesh, target.placements, src_data_rank=None)
    return target.copy_(source)


def module_state(module: nn.Module) -> dict[str, Any]:
    with _ShapesOnly():
        return module.state_dict()


def load_module_state(module: nn.Module, state_dict: Mapping[str, Any], strict: bool) -> None:
    with warnings.catch_warnings(), _ShapesOnly(), _IntoShards():
        warnings.filterwarnings("ignore", message=".*copying from a non-meta parameter")
        module.load_state_dict(names.renamed(state_dict, partial(names.name_in, module)), strict=strict)


def is_held(parameter: Tensor) -> bool:
    return not parameter.is_meta


def _parameters(module: nn.Module, optimizer: Optimizer) -> tuple[list[list[str]], dict[str, Tensor]]:
    groups = names.parameter_names(module, optimizer)
    pairs = (pair for own, group in zip(groups, optimizer.param_groups) for pair in zip(own, group["params"]))
    return groups, dict(pairs)


def named_optimizer_state(module: nn.Module, optimizer: Optimizer, saved: Any) -> Any:
    """The optimizer's state dict, by parameter name. Some optimizers make state even for stand-ins: that is dropped."""
    if not names.is_torch_layout(saved):
        return saved
    groups, parameters = _parameters(module, optimizer)
    saved = names.with_keys(saved, groups)
    return saved | {"state": {name: state for name, state in saved["state"].items() if is_held(parameters[name])}}


def load_optimizer_state(
    module: nn.Module, optimizer: Optimizer, saved: Any, wants: Callable[[Tensor], bool] = is_held
) -> None:
    """Reads only the state of the parameters that this rank `wants`."""
    if names.is_torch_layout(saved):
        groups, parameters = _parameters(module, optimizer)
        saved = names.by_name(saved, groups)
        optimizer.state.clear()  # before the new state takes its memory
        state = {
            name: _own_copy(state, parameters[name])
            for name, state in saved["state"].items()
            if wants(parameters[name])
        }
        saved = names.by_position(saved | {"state": state})
    optimizer.load_state_dict(_read_groups(saved))


def _read_groups(saved: Any) -> Any:
    """Hyperparameters may be tensors too."""
    found = {path: leaf for path, leaf in leaves(saved) if isinstance(leaf, Tensor) and path[:1] != ("state",)}
    return replaced(saved, {path: leaf.clone() for path, leaf in found.items()})


def _own_copy(state: Any, parameter: Tensor) -> Any:
    def copy(source: Tensor) -> Tensor:
        if source.layout is not torch.strided:
            return source.clone()
        if source.dim() and source.shape == parameter.shape:  # laid out like its parameter, as fused kernels need
            return _copy(torch.empty_like(parameter, dtype=source.dtype), source)
        return torch.empty(source.shape, dtype=source.dtype, device="cpu").copy_(source)

    with torch.no_grad():
        return replaced(state, {path: copy(leaf) for path, leaf in leaves(state) if isinstance(leaf, Tensor)})
