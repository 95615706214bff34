"""Lets a flex attention `BlockMask` be split into microbatches, by passing its tensors to a unit as plain arguments.

The mask is rebuilt when the unit runs, and its `mask_mod` still gets each row's index in the whole batch.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from lightning_pipe.compat import internals

_ORIGIN = "lightning_pipe_origin"  # a mask's function, with the row numbers and the script's function behind it


class UnpackedMask(NamedTuple):
    """A flex attention `BlockMask` as plain data: its attributes, each row's index in the batch, and its `mask_mod`."""

    fields: dict[str, Any]
    rows: Tensor
    function: Callable[..., Tensor]


def has_rows(item: Any) -> bool:
    return type(item) is BlockMask and item.kv_num_blocks.dim() == 3 and len(item.kv_num_blocks) > 1


def taken_apart(arguments: Any) -> Any:
    return internals.replace_instances(BlockMask, lambda each: _unpack(each) if has_rows(each) else each, arguments)


def call_with_masks(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a unit's function, after turning each `UnpackedMask` in its arguments back into a `BlockMask`."""
    args, kwargs = internals.replace_instances(UnpackedMask, _rebuild, (args, kwargs))
    return function(*args, **kwargs)


def _unpack(mask: BlockMask) -> UnpackedMask:
    fields = vars(mask).copy()
    function, (own, rows, original) = fields.pop("mask_mod"), fields.pop(_ORIGIN, (None, None, None))
    if function is not own:
        with internals.without_modes():
            rows, original = torch.arange(len(mask.kv_num_blocks), device=mask.kv_num_blocks.device), function
        vars(mask)[_ORIGIN] = function, rows, original  # so that all units get the same constant
    return UnpackedMask(fields, rows, original)


def _rebuild(unpacked: UnpackedMask) -> BlockMask:
    fields, rows, function = unpacked

    def mask_mod(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return function(rows[row], head, query, key)

    mask = object.__new__(BlockMask)
    vars(mask).update(fields, mask_mod=mask_mod, **{_ORIGIN: (mask_mod, rows, function)})
    return mask
