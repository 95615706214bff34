"""The private parts of torch's formats: a state dict's own entries, and how `torch.save` refers to a storage.

Every later version of torch reads them.
"""

from collections.abc import Mapping
from typing import Any

import torch


def is_storage(value: Any) -> bool:
    return isinstance(value, (torch.TypedStorage, torch.UntypedStorage))


def untyped(storage: Any) -> torch.UntypedStorage:
    return storage._untyped_storage if isinstance(storage, torch.TypedStorage) else storage


def storage_id(storage: Any, key: str, nbytes: int) -> tuple:
    """The persistent id of a storage like this one, whose bytes are in the archive's entry `data/{key}`."""
    if not isinstance(storage, torch.TypedStorage):
        return "storage", torch.UntypedStorage, key, "cpu", nbytes
    return "storage", getattr(torch, storage._pickle_storage_type()), key, "cpu", nbytes // storage.dtype.itemsize


def is_extra_state(name: Any) -> bool:
    """Whether this entry of a state dict comes from a module's `get_extra_state`."""
    return isinstance(name, str) and name.rpartition(".")[2] == "_extra_state"


def module_versions(state_dict: Mapping[str, Any]) -> dict[str, Any] | None:
    """The version of each module, by name. torch keeps them in an attribute of the dict."""
    return getattr(state_dict, "_metadata", None)


def set_module_versions(state_dict: Mapping[str, Any], versions: dict[str, Any]) -> None:
    vars(state_dict)["_metadata"] = versions
