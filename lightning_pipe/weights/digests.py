"""Hashes by which ranks compare tensors and recorded calls without sending them."""

import hashlib
import zlib
from typing import Any

import torch
from torch import Tensor

from lightning_pipe.tree import replace_tensors


def checksum(tensor: Tensor) -> int:
    """The CRC-32 of a tensor's elements, whatever its device and strides."""
    dense = tensor.detach() if tensor.layout is torch.strided else tensor.detach().to_dense()
    flat = dense.resolve_conj().resolve_neg().cpu().contiguous().as_strided((dense.numel(),), (1,))
    return zlib.crc32(flat.view(torch.uint8).numpy().data)


def digest_of(value: Any) -> str:
    """A hash of a nested value's `repr`, in which each tensor counts by its dtype, shape and checksum."""
    described = replace_tensors(value, lambda each: (each.dtype, tuple(each.shape), checksum(each)))
    return hashlib.blake2b(repr(described).encode(), digest_size=16).hexdigest()
