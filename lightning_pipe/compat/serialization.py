"""How `torch.save` refers to a storage in its pickle. Every later version of torch reads it."""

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
