"""Finds how many rows a batch of nested containers has, and how to copy a range of them.

A list may hold one item per row, or several fields that each hold all the rows. So each field reports every row count
that it could have, and the batch is split only if exactly one count fits all fields, in one way.
"""

from collections.abc import Callable, Iterator, Sized
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_pipe.batch.containers import alike, map_arrays, only_scalars, path_to
from lightning_pipe.compat.internals import ENCODINGS
from lightning_pipe.tree import ARRAYS, SCALARS, fields_of, is_sequence, rebuild

RowCutter = Callable[[int, int], Any]  # (first row, end row) -> a copy of those rows
Cutters = dict[int, RowCutter | None]  # by row count; None where that count can be cut in two ways
_SEARCH_DEPTH = 4


@dataclass(frozen=True)
class Collation:
    """What a DataLoader reveals of its batches: their size, and whether it uses torch's default collate function."""

    stacks: bool = False  # it uses torch's default collate function, which leaves only strings in per-row lists
    batch_size: int | None = None


def copy_of(value: Any) -> Any:
    """A copy of a batch, or of some of its rows, in which all tensors and arrays are cloned.

    Parts of a batch must not be views of it: a write to one part would break the backward pass of another.
    """
    return map_arrays(lambda array: array.clone() if isinstance(array, Tensor) else array.copy(), value)


def row_cutters(batch: Any, collation: Collation) -> Cutters | None:
    """For each row count that fits one loader's batch, a function `(start, stop)` that copies those rows of it.

    None if nothing in the batch has rows, and empty if its fields agree on no count.
    """
    # By convention, a tuple is `(inputs, labels, ...)`. So is a list of arrays, unless it may be the loader's samples.
    is_fields = not isinstance(batch, list) or (
        any(isinstance(item, ARRAYS) and item.ndim for item in batch) and len(batch) > (collation.batch_size or 0)
    )
    found = _cutters(batch, collation.stacks, may_be_rows=not is_fields)
    if found and len(found) > 1 and collation.batch_size in found:
        return {collation.batch_size: found[collation.batch_size]}
    return found


def _cutters(value: Any, stacked: bool, may_be_rows: bool = True) -> Cutters | None:
    if isinstance(value, ARRAYS):
        return _array_cutters(value)
    if is_sequence(value) and value and only_scalars(value):
        return {len(value): _as_rows(value)}
    if (fields := fields_of(value)) is None:
        return {} if _hides_rows(value) else None
    found = _as_fields(value, fields, stacked)
    if not (is_sequence(value) and value):
        return found
    if found is None:
        return {len(value): _as_rows(value)} if alike(value) else None
    if (stacked and found) or not may_be_rows or not alike(value):
        return found
    return found | {len(value): None if len(value) in found else _as_rows(value)}


def _array_cutters(array: Any) -> Cutters | None:
    if not array.ndim:
        return None
    if not isinstance(array, Tensor):
        return {len(array): lambda start, stop: array[start:stop].copy()}
    if array.layout == torch.sparse_coo:
        return {len(array): lambda start, stop: array.narrow_copy(0, start, stop - start)}
    if array.layout != torch.strided or array.is_nested:
        return {}
    return {array.shape[0]: lambda start, stop: array[start:stop].clone()}


def _as_rows(items: Any) -> RowCutter:
    return lambda start, stop: copy_of(items[start:stop])


def _as_fields(container: Any, fields: dict[Any, Any], stacked: bool) -> Cutters | None:
    children: dict[Any, Cutters] = {}
    counts: list[int] | None = None
    for key, child in fields.items():
        if (found := _cutters(child, stacked)) is not None:
            children[key] = found
            counts = list(found) if counts is None else [rows for rows in counts if rows in found]
            if not counts:
                return {}
    if counts is None:
        return None
    return {rows: _join(container, fields, {key: found[rows] for key, found in children.items()}) for rows in counts}


def _join(container: Any, fields: dict[Any, Any], by_field: dict[Any, RowCutter | None]) -> RowCutter | None:
    cuts = {key: cutter for key, cutter in by_field.items() if cutter}

    def cut(start: int, stop: int) -> Any:
        taken = {key: cuts[key](start, stop) if key in cuts else copy_of(child) for key, child in fields.items()}
        part = rebuild(container, taken)
        # A Hugging Face BatchEncoding keeps one more per-row list beside its items, for `word_ids` and the like.
        if encodings := getattr(part, "__dict__", {}).get(ENCODINGS):
            setattr(part, ENCODINGS, encodings[start:stop])
        return part

    return cut if len(cuts) == len(by_field) else None


def attributes_of(value: Any) -> dict[str, Any]:
    """An arbitrary object's attributes by name, from its `__dict__`, `__slots__` or namedtuple fields."""
    slots = [name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ())]
    found = {name: getattr(value, name, None) for name in (*getattr(value, "_fields", ()), *slots)}
    return found | dict(getattr(value, "__dict__", {}))


def _hides_rows(value: Any) -> bool:
    """Whether an object of unknown type in a batch may hold per-row data, so that the batch cannot safely be split."""
    if isinstance(value, (*SCALARS, type)):
        return False
    public = [child for name, child in attributes_of(value).items() if not name.startswith("_")]
    return isinstance(value, Sized) or any(isinstance(child, list) for child in public) or _holds_arrays(value)


def _holds_arrays(value: Any, depth: int = _SEARCH_DEPTH) -> bool:
    if isinstance(value, ARRAYS):
        return value.ndim > 0
    if not depth or isinstance(value, (*SCALARS, type)):
        return False
    return any(_holds_arrays(child, depth - 1) for child in (fields_of(value) or attributes_of(value)).values())


def _fields_with_cutters(value: Any, path: str, stacked: bool) -> Iterator[tuple[str, Any, Cutters]]:
    """Yield each field of a batch with its path and possible row counts, to explain why the batch cannot be split."""
    for key, child in (fields_of(value) or {}).items():
        found, where = _cutters(child, stacked), path_to(path, value, key)
        if found is None:
            continue
        if fields_of(child) and not (found and is_sequence(child) and alike(child)):
            yield from _fields_with_cutters(child, where, stacked)
        else:
            yield where, child, found


def explain_misfit(batch: Any, path: str, collation: Collation) -> str:
    """An error message that names the field of a batch whose size fits no common count of rows."""
    fields = list(_fields_with_cutters(batch, path, collation.stacks)) or [(path, batch, {})]
    for where, value, found in fields:
        if not found:
            return f"{where} is a {type(value).__name__}, which cannot be cut along rows"
    counts = [rows for _, _, found in fields for rows in found]
    rows = max(counts, key=counts.count)
    other = next(where for where, _, found in fields if rows in found)
    where, value, _ = next(field for field in fields if rows not in field[2])
    size = f"shape {tuple(value.shape)}" if isinstance(value, ARRAYS) else f"{len(value)} items"
    return f"{where} has {size}, but {other} has {rows} rows"


def explain_ambiguity(batch: Any, path: str, collation: Collation) -> str:
    """An error message that names the list in a batch whose items could be either rows or fields."""
    fields = _fields_with_cutters(batch, path, collation.stacks)
    ambiguous = (where for where, _, found in fields if len(found) > 1 or not all(found.values()))
    return f"the items of {next(ambiguous, path)} could be one per row, or could each hold all the rows"
