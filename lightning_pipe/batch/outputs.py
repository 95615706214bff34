"""Merges the outputs of a step that was called for each part of a batch: rows are concatenated, scalars averaged."""

import warnings
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_pipe.batch.containers import alike, map_arrays, only_scalars, path_to
from lightning_pipe.batch.splitting import BatchPart
from lightning_pipe.tree import ARRAYS, SCALARS, fields_of, is_sequence, leaves, rebuild


class PerMicrobatch(list):
    """A list with one value for each part of a batch, for an output that cannot be merged, such as a KV cache."""

    def __repr__(self) -> str:
        return f"PerMicrobatch({super().__repr__()})"


@dataclass(frozen=True)
class _OutputField:
    """One field of a step's output, such as `output["loss"]`, with what is needed to merge it over a batch's parts."""

    parts: Sequence[BatchPart]
    sums_losses: bool
    constants: Container[tuple]
    path: str = "output"
    keys: tuple = ("output",)

    @property
    def rows(self) -> list[int]:
        return [part.rows for part in self.parts]

    @property
    def is_loss(self) -> bool:
        """Whether this field is the loss by Lightning's convention: the whole output, or its "loss" entry."""
        return self.keys in (("output",), ("output", "loss"))

    @property
    def is_summed_loss(self) -> bool:
        return self.sums_losses and self.is_loss

    def child(self, container: object, key: object) -> "_OutputField":
        return replace(self, path=path_to(self.path, container, key), keys=(*self.keys, key))


def merge_outputs(
    outputs: Sequence[Any], parts: Sequence[BatchPart], loss_reduction: str, constants: Container[tuple] = ()
) -> Any:
    """Merge what the step returned for each part of a batch into one detached output, as if for the whole batch.

    Rows are concatenated, floats averaged by the parts' weights, and integers summed. `constants` has the paths of
    integers to keep as they are, such as a `batch_idx`. What cannot be merged becomes a `PerMicrobatch` list.
    """
    detached = [map_arrays(_detach, output) for output in outputs]
    return _merge(detached, _OutputField(parts, loss_reduction == "sum", constants))


def loss_of(output: Any) -> Any:
    """The loss in what a training step returned."""
    return output.get("loss") if isinstance(output, Mapping) else output


def weighted_mean(values: Sequence[Any], weights: Sequence[float]) -> Any:
    """The weighted mean of numbers or same-shaped tensors. Values of weight zero, which may be NaN, are left out."""
    kept = [(value, weight) for value, weight in zip(values, weights) if weight] or [(value, 1.0) for value in values]
    values, weights = zip(*kept)
    total = sum(weights)
    if not isinstance(values[0], Tensor):
        if all(value == values[0] for value in values):
            return values[0]
        return sum(value * weight for value, weight in kept) / total
    stacked = torch.stack(values)
    precise = stacked.to(torch.promote_types(stacked.dtype, torch.float32))
    if len(set(weights)) == 1:
        return precise.mean(0).to(stacked.dtype)
    shares = torch.tensor([weight / total for weight in weights], dtype=precise.dtype)
    shares = shares.to(precise.device, non_blocking=True)
    return (precise.movedim(0, -1) * shares).sum(-1).to(stacked.dtype)


def _detach(array: Any) -> Any:
    return array.detach() if isinstance(array, Tensor) and array.requires_grad else array


def _merge(values: list[Any], field: _OutputField) -> Any:
    present = [index for index, value in enumerate(values) if value is not None]
    if len(present) < len(values):
        values = [values[index] for index in present]
        field = replace(field, parts=[field.parts[index] for index in present])
    if len(values) < 2:
        return values[0] if values else None
    first = values[0]
    if all(isinstance(value, (Real, np.bool_)) for value in values):
        return _merge_numbers(values, field)
    if any(isinstance(value, Tensor) for value in values):
        values = _as_tensors(values)
    if any(isinstance(value, kind) != isinstance(values[0], kind) for value in values for kind in ARRAYS):
        return PerMicrobatch(values)
    if isinstance(values[0], ARRAYS):
        return _merge_arrays(values, field)
    if any(type(value) is not type(first) for value in values):
        return PerMicrobatch(values)
    if is_sequence(first):
        return _merge_sequences(values, field)
    if fields_of(first) is not None:
        return _merge_fields(values, field)
    same = all(value is first or (isinstance(first, SCALARS) and value == first) for value in values)
    return first if same else PerMicrobatch(values)


def _as_tensors(values: list[Any]) -> list[Any]:
    """Turn plain numbers among the parts' values of one output into tensors, as when one part's loss is just `0`."""
    like = next(value for value in values if isinstance(value, Tensor))
    return [like.new_full((), value) if isinstance(value, (int, float)) else value for value in values]


def _merge_fields(values: list[Any], field: _OutputField) -> Any:
    fields = [fields_of(value) or {} for value in values]
    keys = dict.fromkeys(chain.from_iterable(fields))
    merged = {key: _merge([each.get(key) for each in fields], field.child(values[0], key)) for key in keys}
    return rebuild(values[0], merged)


def _merge_numbers(values: list[Any], field: _OutputField) -> Any:
    first, same = values[0], len(set(values)) == 1
    if all(isinstance(value, (bool, np.bool_)) for value in values):
        return first if same else PerMicrobatch(values)
    if not all(isinstance(value, Integral) for value in values):
        weights = [part.weight for part in field.parts]
        return sum(values) if field.is_summed_loss else weighted_mean(values, weights)
    return first if same and field.keys in field.constants else sum(values)


def _merge_arrays(values: list[Any], field: _OutputField) -> Any:
    first = values[0]
    if all(value is first for value in values) and not field.is_summed_loss:
        return first
    shapes = [tuple(value.shape) for value in values]
    if set(shapes) == {()} or (set(shapes) == {(1,)} and _is_lone_float(first, field)):
        return _merge_scalar_arrays(values, field)
    axis = _row_axis(shapes, field.rows)
    if axis is not None:
        return torch.cat(values, axis) if isinstance(first, Tensor) else np.concatenate(values, axis)
    warnings.warn(
        f"The step's {field.path} does not line up along the rows of its microbatches, so it is a list with one "
        "entry per microbatch. To get one tensor, put the rows first and pad the other dimensions to a fixed size.",
        stacklevel=1,
    )
    return PerMicrobatch(values)


def _is_float(array: Any) -> bool:
    return array.is_floating_point() or array.is_complex() if isinstance(array, Tensor) else array.dtype.kind in "fc"


def _is_lone_float(array: Any, field: _OutputField) -> bool:
    """Whether a step's output of shape (1,) is a scalar to average over the batch's parts, not a row to concatenate."""
    return _is_float(array) and (field.keys == ("output", "loss") or set(field.rows) != {1})


def _merge_scalar_arrays(values: list[Any], field: _OutputField) -> Any:
    first = values[0]
    if not isinstance(first, Tensor):
        merged = _merge([value.item() for value in values], field)
        return merged if isinstance(merged, PerMicrobatch) else np.full_like(first, merged)
    if first.dtype == torch.bool:
        return first if len(set(torch.stack(values).tolist())) == 1 else PerMicrobatch(values)
    if _is_float(first) and not field.is_summed_loss:
        return weighted_mean(values, [part.weight for part in field.parts])
    return torch.stack(values).sum(0)


def _row_axis(shapes: list[tuple[int, ...]], rows: list[int]) -> int | None:
    """The dimension along which to concatenate the parts' outputs, from their shapes and row counts.

    None if unclear.
    """
    if len(set(map(len, shapes))) > 1:
        return None
    columns = [list(column) for column in zip(*shapes)]
    varying = [axis for axis, sizes in enumerate(columns) if len(set(sizes)) > 1]
    exact = [axis for axis, sizes in enumerate(columns) if sizes == rows]
    if varying:  # the rows, or a selection such as the unmasked tokens
        return varying[0] if len(varying) == 1 and (varying[0] in exact or (varying == [0] and not exact)) else None
    if 0 in exact:
        return 0
    if len(set(rows)) > 1 or not rows[0]:
        return None
    flattened = [0] if columns[0][0] % rows[0] == 0 else []  # several entries per row
    return (exact + flattened)[0] if len(exact + flattened) == 1 else None


def _merge_sequences(values: list[Any], field: _OutputField) -> Any:
    first, rows = values[0], field.rows
    lengths = [len(value) for value in values]
    if len(set(lengths)) > 1 or (lengths == rows and _holds_rows(values, rows[0])):
        return rebuild(first, dict(enumerate(chain.from_iterable(values))))
    if isinstance(first, list) and first and only_scalars(first) and alike(first):
        if len(set(rows)) == 1 and rows[0] and lengths[0] % rows[0] == 0:
            return list(chain.from_iterable(values))
        return first if all(value == first for value in values) else PerMicrobatch(values)
    return _merge_fields(values, field)


def _holds_rows(values: list[Any], rows: int) -> bool:
    """Guess whether the lists or tuples that a step returned for its parts hold one item per row, or separate fields.

    Rows are then concatenated, and fields merged one by one. In doubt, a list has rows and a tuple has fields.
    """
    items = list(chain.from_iterable(values))
    if not alike(items):
        return False
    if isinstance(values[0], list):
        batched = all(isinstance(item, ARRAYS) and item.shape[:1] == (rows,) for item in items)
        return not batched or rows == 1
    sizes = {leaf.shape[0] for leaf in leaves(items) if isinstance(leaf, ARRAYS) and leaf.ndim}
    return all(isinstance(item, str) for item in items) or any(size % rows or rows == 1 != size for size in sizes)
