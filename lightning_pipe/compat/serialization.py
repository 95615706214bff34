"""Wrappers for the private details of torch's formats: special entries of state dicts, and storages in `torch.save`."""

from collections.abc import Mapping
from typing import Any

import torch


def is_storage(value: Any) -> bool:
    return isinstance(value, (torch.TypedStorage, torch.UntypedStorage))


def untyped(storage: Any) -> torch.UntypedStorage:
    return storage._untyped_storage if isinstance(storage, torch.TypedStorage) else storage


def storage_id(storage: Any, key: str, nbytes: int) -> tuple:
    """The pickle persistent id by which `torch.load` finds a storage of this type in the zip entry `data/{key}`."""
    if not isinstance(storage, torch.TypedStorage):
        return "storage", torch.UntypedStorage, key, "cpu", nbytes
    return "storage", getattr(torch, storage._pickle_storage_type()), key, "cpu", nbytes // storage.dtype.itemsize


def is_extra_state(name: Any) -> bool:
    """Whether this entry of a state dict comes from a module's `get_extra_state`."""
    return isinstance(name, str) and name.rpartition(".")[2] == "_extra_state"


def module_versions(state_dict: Mapping[str, Any]) -> dict[str, Any] | None:
    """A state dict's `_metadata`: the version of each submodule's format, which `load_state_dict` passes to it."""
    return getattr(state_dict, "_metadata", None)


def set_module_versions(state_dict: Mapping[str, Any], versions: dict[str, Any]) -> None:
    vars(state_dict)["_metadata"] = versions
