"""Splits a batch by rows into parts, each of which gets its own call of the step, and gives each a weight."""

import math
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import default_collate

from lightning_pipe.batch.containers import path_to
from lightning_pipe.batch.rows import (
    Collation,
    attributes_of,
    copy_of,
    explain_ambiguity,
    explain_misfit,
    row_cutters,
)
from lightning_pipe.compat.lightning_internals import running_loaders, takes_loaders_in_turn
from lightning_pipe.errors import PipeConfigError
from lightning_pipe.tree import ARRAYS, SCALARS, fields_of, is_sequence, leaves, rebuild

_SEARCH_DEPTH = 6
_MOST_FIELDS = 64  # a longer list has an item for each row


class Uncuttable(Exception):
    """Raised if a batch cannot be split by rows: its fields differ in row count, or a list could be rows or fields."""


@dataclass(frozen=True)
class BatchPart:
    """Some rows of a batch that get their own call of the step, with their count and their weight in the loss."""

    data: Any
    rows: int
    weight: float  # its share of the batch's loss, relative to the other parts


class _LoaderBatch(NamedTuple):
    """What one loader gave to a batch: all of it, or under a `CombinedLoader` one field such as `batch["a"]`."""

    path: str
    batch: Any
    collation: Collation


def split_batch(module: Any, batch: Any, count: int) -> list[BatchPart]:
    """Split a batch into up to `count` parts, by the module's `split_batch` method or else into runs of rows.

    The parts are copies, which share no tensor with `batch` or with each other.
    """
    if count < 1:
        raise PipeConfigError(f"A batch needs at least 1 microbatch, got {count}.")
    if count == 1:
        parts, rows = _whole(batch)
    elif callable(getattr(module, "split_batch", None)):
        parts, rows = _split_by_hook(module, batch, count)
    else:
        parts, rows = _split_by_rows(batch, _collations(module), count)
    return [BatchPart(data, size, float(size) if any(rows) else 1.0) for data, size in zip(parts, rows)]


def weighed(module: Any, parts: list[BatchPart]) -> list[BatchPart]:
    """The parts, each with the loss weight that the module's `microbatch_weight` method gives it, if there is one."""
    if not callable(getattr(module, "microbatch_weight", None)):
        return parts
    weights = _checked_weights([module.microbatch_weight(each.data) for each in parts])
    return [replace(each, weight=weight) for each, weight in zip(parts, weights)]


def _whole(batch: Any) -> tuple[list[Any], list[int]]:
    return [copy_of(batch)], [guess_rows(batch)]


def guess_rows(batch: Any) -> int:
    """The likely size of the batch dimension. It runs for every batch, so it looks at few items of a long list."""
    if is_sequence(batch) and len(batch) > _MOST_FIELDS:
        return len(batch)
    if found := row_cutters(batch, Collation()):
        return next(iter(found))
    return next((leaf.size(0) for leaf in leaves(batch) if isinstance(leaf, Tensor) and leaf.ndim), 1)


def _collations(module: Any) -> Any:
    """The batch size and kind of collate function of the Trainer's current loader, or a dict for combined loaders."""
    if (combined := running_loaders(module)) is None:
        return Collation()
    if not takes_loaders_in_turn(combined):
        return _map_loaders(combined.iterables)
    each = set(map(_collation, combined.flattened))  # the batch is from any one of these
    return each.pop() if len(each) == 1 else Collation(all(collation.stacks for collation in each))


def _collation(loader: Any) -> Collation:
    size = getattr(loader, "batch_size", None)
    return Collation(getattr(loader, "collate_fn", None) is default_collate, size if isinstance(size, int) else None)


def _map_loaders(loaders: Any) -> Any:
    if isinstance(loaders, (dict, list, tuple)):
        return {key: _map_loaders(child) for key, child in (fields_of(loaders) or {}).items()}
    return _collation(loaders)


def _is_combined(batch: Any, collations: Any) -> bool:
    """Whether the batch comes from a `CombinedLoader`, and so has one field for each loader."""
    return isinstance(collations, dict) and collations.keys() == (fields_of(batch) or {}).keys()


def _loader_batches(batch: Any, collations: Any, path: str) -> Iterator[_LoaderBatch]:
    if _is_combined(batch, collations):
        for key, child in (fields_of(batch) or {}).items():
            yield from _loader_batches(child, collations[key], path_to(path, batch, key))
    else:
        yield _LoaderBatch(path, batch, collations if isinstance(collations, Collation) else Collation())


def _assemble(batch: Any, collations: Any, parts: Iterator[Any]) -> Any:
    """Build one part of a batch from `parts`, which yields that part's rows from each loader of a `CombinedLoader`.

    The result is nested like `batch`. `collations` describes the loaders, and shows which fields come from which.
    """
    if not _is_combined(batch, collations):
        return next(parts)
    fields = fields_of(batch) or {}
    return rebuild(batch, {key: _assemble(child, collations[key], parts) for key, child in fields.items()})


def _split_by_rows(batch: Any, collations: Any, count: int) -> tuple[list[Any], list[int]]:
    sources = list(_loader_batches(batch, collations, "batch"))
    cuts = {}
    for source in sources:
        found = row_cutters(source.batch, source.collation)
        if found is None:
            continue
        if not found:
            raise Uncuttable(explain_misfit(source.batch, source.path, source.collation))
        (rows, cut), *others = found.items()
        if others or cut is None:
            raise Uncuttable(explain_ambiguity(source.batch, source.path, source.collation))
        cuts[source.path] = rows, cut
    # One weight per part is right for every loader only if each gives it the same fraction of its rows.
    totals = [rows for rows, _ in cuts.values()]
    groups = math.gcd(*totals)  # the most equal groups of rows that every loader's batch has
    if not groups:
        return _whole(batch)
    if groups < min(count, *totals):
        warnings.warn(
            f"Some batches are cut into fewer than {count} parts, because their loaders' row counts do not divide into "
            f"so many equal shares. Choose batch sizes that are multiples of {count}, and drop a short last batch.",
            stacklevel=1,
        )
    count = min(count, groups)
    sizes = [groups // count + (index < groups % count) for index in range(count)]

    def take(source: _LoaderBatch, start: int, stop: int) -> Any:
        if source.path not in cuts:
            return copy_of(source.batch)
        rows, cut = cuts[source.path]
        return cut(start * rows // groups, stop * rows // groups)

    spans = [(stop - size, stop) for size, stop in zip(sizes, accumulate(sizes))]
    parts = [_assemble(batch, collations, (take(source, *span) for source in sources)) for span in spans]
    return parts, [size * totals[0] // groups for size in sizes]


def _split_by_hook(module: Any, batch: Any, count: int) -> tuple[list[Any], list[int]]:
    returned = module.split_batch(batch, count)
    parts = list(returned) if is_sequence(returned) or isinstance(returned, Iterator) else None
    if parts is None or not 1 <= len(parts) <= count:
        got = f"a {type(returned).__name__}" if parts is None else f"{len(parts)} of them"
        raise PipeConfigError(f"`split_batch(batch, {count})` must return a list of 1 to {count} batches, got {got}.")
    # Of the sizes that the hook has split, the smallest counts rows; larger ones count tokens, nodes or boxes.
    split = _split_sizes(batch, parts, _SEARCH_DEPTH) if len(parts) > 1 else ()
    rows = min(split, key=sum, default=None) or [guess_rows(part) for part in parts]
    return [copy_of(part) for part in parts], rows


def _split_sizes(whole: Any, parts: Sequence[Any], depth: int) -> Iterator[list[int]]:
    """Yield guesses at the row counts of the `parts` into which the module's `split_batch` has cut the batch `whole`.

    Each guess is the parts' sizes along a dimension or list in which they add up to the size in `whole`.
    """
    if isinstance(whole, (*SCALARS, type)) or not depth or getattr(whole, "is_nested", False):
        return
    if isinstance(whole, ARRAYS):
        if all(isinstance(part, ARRAYS) and part.ndim == whole.ndim for part in parts):
            columns = zip(whole.shape, zip(*(part.shape for part in parts)))
            yield from (list(sizes) for total, sizes in columns if 0 < total == sum(sizes))
    elif is_sequence(whole) and all(map(is_sequence, parts)) and 0 < len(whole) == sum(map(len, parts)):
        yield [len(part) for part in parts]
    else:
        fields, *of_parts = (fields_of(value) or attributes_of(value) for value in (whole, *parts))
        for key, child in fields.items():
            if all(key in each for each in of_parts):
                yield from _split_sizes(child, [each[key] for each in of_parts], depth - 1)


def _checked_weights(weights: list[Any]) -> list[float]:
    if all(isinstance(weight, Tensor) and weight.numel() == 1 for weight in weights):
        weights = torch.stack([weight.reshape(()) for weight in weights]).tolist()  # one host sync for all
    checked = []
    for weight in weights:
        number = weight.item() if isinstance(weight, ARRAYS) and math.prod(weight.shape) == 1 else weight
        if not isinstance(number, Real) or not 0 <= float(number) < math.inf:
            raise PipeConfigError(
                f"`microbatch_weight` must return one finite number that is 0 or more, such as the count of tokens "
                f"that the loss averages over, got {weight!r}."
            )
        checked.append(float(number))
    return checked
