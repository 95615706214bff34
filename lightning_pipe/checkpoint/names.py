"""Converts the keys of state dicts for a checkpoint: weights lose `_orig_mod`, and optimizers use parameter names."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn
from torch.optim import Optimizer

from lightning_pipe.compat.internals import COMPILED
from lightning_pipe.compat.serialization import module_versions, set_module_versions
from lightning_pipe.errors import PipeError

_OTHER_STATE = "other_state"  # what an optimizer keeps in `state` for no parameter, such as a count of steps


def plain_name(name: str) -> str:
    return ".".join(component for component in name.split(".") if component != COMPILED)


def name_in(module: nn.Module, name: str) -> str:
    """The name that a saved weight has in `module`: with the `_orig_mod` that `torch.compile` adds, if any."""
    found: list[str] = []
    current: nn.Module | None = module
    for component in plain_name(name).split("."):
        while (inner := _child(current, COMPILED)) is not None:
            found.append(COMPILED)
            current = inner
        found.append(component)
        current = _child(current, component)
    return ".".join(found)


def _child(module: nn.Module | None, name: str) -> nn.Module | None:
    child = getattr(module, name, None)
    return child if isinstance(child, nn.Module) else None


def renamed(state_dict: Mapping[str, Any], rename: Callable[[str], str]) -> dict[str, Any]:
    """A copy of the state dict with `rename` applied to each name, and to those in torch's `_metadata` on it."""
    result = copy.copy(state_dict) if isinstance(state_dict, dict) else {}
    result.clear()
    result.update((rename(name), value) for name, value in state_dict.items())
    if (versions := module_versions(state_dict)) is not None:
        # Renamed as a module's weight would be, so that a compiled module's version wins over its wrapper's.
        moved = {rename(f"{name}.x".lstrip("."))[:-2]: version for name, version in versions.items()}
        set_module_versions(result, moved)
    return result


def parameter_names(module: nn.Module, optimizer: Optimizer) -> list[list[str]]:
    """The names of the parameters in each of the optimizer's groups."""
    names = {id(parameter): plain_name(name) for name, parameter in module.named_parameters()}
    # Those of a layer that a hook has replaced stay in the optimizer.
    return [
        [names.get(id(each), f"replaced {index}.{position}") for position, each in enumerate(group["params"])]
        for index, group in enumerate(optimizer.param_groups)
    ]


def with_keys(saved: dict[str, Any], keys: list[list[Any]]) -> dict[str, Any]:
    """An optimizer's state dict with its parameters relabelled by `keys`, a list of names or numbers for each group."""
    sizes, wanted = [len(group["params"]) for group in saved["param_groups"]], [len(group) for group in keys]
    if sizes != wanted:
        raise PipeError(
            f"The saved optimizer has groups of {sizes} parameters, but this one has {wanted}. "
            "Build the optimizer as the run that saved it did."
        )
    pairs = [pair for group, new in zip(saved["param_groups"], keys) for pair in zip(group["params"], new)]
    known = {old for old, _ in pairs}
    if other := {key: value for key, value in saved["state"].items() if key not in known}:
        saved = saved | {_OTHER_STATE: other}
    return saved | {
        "state": {new: saved["state"][old] for old, new in pairs if old in saved["state"]},
        "param_groups": [group | {"params": new} for group, new in zip(saved["param_groups"], keys)],
    }


def by_position(saved: dict[str, Any]) -> dict[str, Any]:
    """Convert an optimizer's state dict from parameter names back to numbers, as `load_state_dict` expects."""
    keys, count = [], 0
    for group in saved["param_groups"]:
        keys.append(list(range(count, count + len(group["params"]))))
        count += len(group["params"])
    saved = with_keys(saved, keys)
    saved["state"] |= saved.pop(_OTHER_STATE, {})
    return saved


def by_name(saved: dict[str, Any], names: list[list[str]]) -> dict[str, Any]:
    """Match a saved optimizer state dict to the present optimizer, whose groups have the parameters in `names`.

    Parameters are matched by name or, if the names have changed, by position as on one device.
    """
    groups = saved["param_groups"]
    if [set(group["params"]) for group in groups] == [set(group) for group in names]:
        return saved | {"param_groups": [group | {"params": own} for group, own in zip(groups, names)]}
    saved_in = {name: index for index, group in enumerate(groups) for name in group["params"]}
    for index, group in enumerate(names):
        for name in group:
            if saved_in.get(name, index) != index:
                raise PipeError(
                    f"`{name}` is in group {index} of the optimizer, but was saved in group {saved_in[name]}. "
                    "Build the optimizer as the run that saved it did."
                )
    return with_keys(saved, names)


def is_torch_layout(saved: Any) -> bool:
    return isinstance(saved, dict) and "state" in saved and "param_groups" in saved
