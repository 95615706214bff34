"""Takes state from a module and its optimizer, and puts it back, on a rank that has only some of the weights."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from lightning_pipe.checkpoint import names
from lightning_pipe.checkpoint.lazy import read_box
from lightning_pipe.checkpoint.shares import LocalShard
from lightning_pipe.compat.internals import version
from lightning_pipe.graph.weights import RemoteWeightError
from lightning_pipe.optim.local_params import MASTER, LocalParams
from lightning_pipe.optim.one_bit import ERRORS, OneBitAdam
from lightning_pipe.optim.optimizer_shards import OptimizerShard
from lightning_pipe.tree import Path, addressed, replace_tensors, with_values


class _ShapesOnly(TorchFunctionMode):
    """A torch function mode for `load_state_dict`, in which an operation on a remote weight runs on meta tensors.

    A module's loading hooks can then compute with weights that this rank does not hold.
    """

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        try:
            return func(*args, **(kwargs or {}))
        except RemoteWeightError:
            args, kwargs = replace_tensors((args, kwargs or {}), partial(torch.empty_like, device="meta"))
            return func(*args, **kwargs)


class _IntoShards(TorchFunctionMode):
    """A torch function mode for `load_state_dict`, in which copying a whole tensor into a DTensor copies its shard."""

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if func is Tensor.copy_:
            return _copy(*args[:2])
        return func(*args, **(kwargs or {}))


def _copy(target: Tensor, source: Tensor) -> Tensor:
    if isinstance(target, DTensor) and type(source) is Tensor:
        source = distribute_tensor(source, target.device_mesh, target.placements, src_data_rank=None)
    return target.copy_(source)


def versions(module: nn.Module) -> dict[str, int]:
    """The count of in-place writes to each parameter and buffer, by name.

    It shows which ones a callback has changed since a checkpoint was read, so that loading it does not overwrite them.
    """
    tensors = (*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False))
    return {name: version(each) for name, each in tensors if not nn.parameter.is_lazy(each)}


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


def named_optimizer_state(
    module: nn.Module, optimizer: Optimizer, saved: Any, local_params: LocalParams | None = None
) -> Any:
    """Convert `saved`, the optimizer's state dict, for a checkpoint: by name, and only for this rank's weights.

    If the optimizer is sharded, `local_params` says where in each whole tensor this rank's shard lies.
    """
    if not names.is_torch_layout(saved):
        return saved
    groups, parameters = _parameters(module, optimizer)
    saved, shards = names.with_keys(saved, groups), local_params.shards() if local_params else {}
    held = {name: state for name, state in saved["state"].items() if is_held(parameters[name])}
    states = {name: _with_offsets(state, shards.get(id(parameters[name]))) for name, state in held.items()}
    if isinstance(optimizer, OneBitAdam) and (replicas := optimizer.replicas) is not None:
        for name, state in states.items():
            rows = {key: state[key] for key in ERRORS if key in state}
            own = {key: LocalShard(row, (replicas.size, row.numel()), (replicas.rank, 0)) for key, row in rows.items()}
            states[name] = state | own
    return saved | {"state": states}


def _with_offsets(state: Any, shard: OptimizerShard | None) -> Any:
    """Prepare one weight's optimizer state for saving, where this rank has only the slice `shard` of it.

    Each per-element tensor, such as momentum, is wrapped in a `LocalShard`, which gives its place in the whole.
    """
    if shard is None or shard.shape == shard.weight.shape:
        return state
    alike = {path: leaf for path, leaf in addressed(state) if _is_per_element(path, leaf, shard.shape)}
    return with_values(
        state, {path: LocalShard(leaf, tuple(shard.weight.shape), shard.offsets) for path, leaf in alike.items()}
    )


def _is_per_element(path: Path, leaf: Any, shape: Sequence[int]) -> bool:
    return isinstance(leaf, Tensor) and bool(shape) and leaf.shape == shape and path != ("step",)


def load_optimizer_state(
    module: nn.Module,
    optimizer: Optimizer,
    saved: Any,
    wants: Callable[[Tensor], bool] = is_held,
    local_params: LocalParams | None = None,
) -> None:
    """Load the optimizer's state from a checkpoint, reading only what this rank needs.

    `wants(parameter)` selects the parameters, by default those held here. If the optimizer is sharded, `local_params`
    says which slice of each to read.
    """
    if not names.is_torch_layout(saved):
        optimizer.load_state_dict(_read_groups(saved))
        return
    groups, parameters = _parameters(module, optimizer)
    saved, shards = _read_groups(names.by_name(saved, groups)), local_params.shards() if local_params else {}
    optimizer.state.clear()  # before the new state takes its memory
    own = {}
    for name, state in saved["state"].items():
        shard = shards.get(id(parameters[name]))
        if isinstance(state, dict) and not (shard and shard.has_master):
            state = {key: value for key, value in state.items() if key != MASTER}
        if wants(parameters[name]) and (shard is None or shard.is_here):
            state, errors = _own_errors(state, optimizer)
            own[name] = _own_copy(state, parameters[name], shard)
            if errors:
                own[name] |= errors
    with local_params.for_loading() if local_params else nullcontext():
        optimizer.load_state_dict(names.by_position(saved | {"state": own}))


def _own_errors(state: Any, optimizer: Optimizer) -> tuple[Any, dict[str, Tensor]]:
    """Split 1-bit Adam's saved state into the rest and this replica's error feedback.

    The error feedback is dropped if the number of replicas has changed.
    """
    if not isinstance(optimizer, OneBitAdam):
        return state, {}
    rest, replicas = {key: value for key, value in state.items() if key not in ERRORS}, optimizer.replicas
    return rest, {
        key: read_box(rows, (replicas.rank, 0), torch.empty(1, rows.shape[1], dtype=rows.dtype, device="cpu"))
        for key, rows in state.items()
        if key in ERRORS and replicas is not None and len(rows) == replicas.size
    }


def _read_groups(saved: Any) -> Any:
    """An optimizer's saved state dict, with tensors outside `state`, such as a learning rate, read into memory."""
    found = {path: leaf for path, leaf in addressed(saved) if isinstance(leaf, Tensor) and path[:1] != ("state",)}
    return with_values(saved, {path: leaf.clone() for path, leaf in found.items()})


def _own_copy(state: Any, parameter: Tensor, shard: OptimizerShard | None) -> Any:
    """Read into memory this rank's shard of a weight's saved optimizer state.

    Tensors of the weight's shape, such as momentum, get the strides of the updated tensor, as fused kernels need.
    """

    def copy(path: Path, source: Tensor) -> Tensor:
        if source.layout is not torch.strided:
            if shard is None or shard.shape == parameter.shape:
                return source.clone()
            source = source.to_dense()
        if not _is_per_element(path, source, parameter.shape):
            return torch.empty(source.shape, dtype=source.dtype, device="cpu").copy_(source)
        if shard is None:
            return _copy(torch.empty_like(parameter, dtype=source.dtype), source)
        return read_box(source, shard.offsets, shard.empty(source.dtype))

    with torch.no_grad():
        return with_values(
            state, {path: copy(path, leaf) for path, leaf in addressed(state) if isinstance(leaf, Tensor)}
        )
