"""Cuts a loader's batch into microbatches and weighs them."""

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
from lightning_pipe.batch.readings import (
    Collation,
    attributes_of,
    copy_of,
    explain_ambiguity,
    explain_misfit,
    read_batch,
)
from lightning_pipe.compat.lightning_internals import running_loaders, takes_loaders_in_turn
from lightning_pipe.errors import PipeConfigError
from lightning_pipe.tree import ARRAYS, SCALARS, fields_of, is_sequence, leaves, rebuild

_SEARCH_DEPTH = 6
_MOST_FIELDS = 64  # a longer list has an item for each row


class Uncuttable(Exception):
    """The batch has no rows that all its fields share, or can be read in two ways."""


@dataclass(frozen=True)
class Microbatch:
    """A part of a batch, for which the step is called."""

    data: Any
    rows: int
    weight: float  # its share of the batch's loss, relative to the other microbatches


class _Source(NamedTuple):
    """The part of a batch that one loader gave."""

    path: str
    batch: Any
    collation: Collation


def split_batch(module: Any, batch: Any, count: int) -> list[Microbatch]:
    """Up to `count` microbatches of contiguous rows, which share no tensor with `batch` or with each other."""
    if count < 1:
        raise PipeConfigError(f"A batch needs at least 1 microbatch, got {count}.")
    if count == 1:
        pieces, rows = _whole(batch)
    elif callable(getattr(module, "split_batch", None)):
        pieces, rows = _split_by_hook(module, batch, count)
    else:
        pieces, rows = _split_by_rows(batch, _collations(module), count)
    return [Microbatch(piece, size, float(size) if any(rows) else 1.0) for piece, size in zip(pieces, rows)]


def weighed(module: Any, microbatches: list[Microbatch]) -> list[Microbatch]:
    """The microbatches, with the weights that the module's `microbatch_weight` gives if it has that method."""
    if not callable(getattr(module, "microbatch_weight", None)):
        return microbatches
    weights = _checked_weights([module.microbatch_weight(each.data) for each in microbatches])
    return [replace(each, weight=weight) for each, weight in zip(microbatches, weights)]


def _whole(batch: Any) -> tuple[list[Any], list[int]]:
    return [copy_of(batch)], [guess_rows(batch)]


def guess_rows(batch: Any) -> int:
    """The likely size of the batch dimension. It runs for every batch, so it looks at few items of a long list."""
    if is_sequence(batch) and len(batch) > _MOST_FIELDS:
        return len(batch)
    if found := read_batch(batch, Collation()):
        return next(iter(found))
    return next((leaf.size(0) for leaf in leaves(batch) if isinstance(leaf, Tensor) and leaf.ndim), 1)


def _collations(module: Any) -> Any:
    """What is known of how the running loader collates its batches, or a collection of that for combined loaders."""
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


def _mirrors(batch: Any, collations: Any) -> bool:
    """Whether the batch comes from combined loaders, with one field for each."""
    return isinstance(collations, dict) and collations.keys() == (fields_of(batch) or {}).keys()


def _sources(batch: Any, collations: Any, path: str) -> Iterator[_Source]:
    if _mirrors(batch, collations):
        for key, child in (fields_of(batch) or {}).items():
            yield from _sources(child, collations[key], path_to(path, batch, key))
    else:
        yield _Source(path, batch, collations if isinstance(collations, Collation) else Collation())


def _assemble(batch: Any, collations: Any, pieces: Iterator[Any]) -> Any:
    """Rebuild the batch of combined loaders from one piece for each loader."""
    if not _mirrors(batch, collations):
        return next(pieces)
    fields = fields_of(batch) or {}
    return rebuild(batch, {key: _assemble(child, collations[key], pieces) for key, child in fields.items()})


def _split_by_rows(batch: Any, collations: Any, count: int) -> tuple[list[Any], list[int]]:
    sources = list(_sources(batch, collations, "batch"))
    cuts = {}
    for source in sources:
        found = read_batch(source.batch, source.collation)
        if found is None:
            continue
        if not found:
            raise Uncuttable(explain_misfit(source.batch, source.path, source.collation))
        (rows, cut), *others = found.items()
        if others or cut is None:
            raise Uncuttable(explain_ambiguity(source.batch, source.path, source.collation))
        cuts[source.path] = rows, cut
    # One weight per microbatch is right for every loader only if each gives it the same fraction of its rows.
    totals = [rows for rows, _ in cuts.values()]
    units = math.gcd(*totals)
    if not units:
        return _whole(batch)
    if units < min(count, *totals):
        warnings.warn(
            f"Some batches are cut into fewer than {count} parts, because their loaders' row counts do not divide into "
            f"so many equal shares. Choose batch sizes that are multiples of {count}, and drop a short last batch.",
            stacklevel=1,
        )
    count = min(count, units)
    sizes = [units // count + (index < units % count) for index in range(count)]

    def take(source: _Source, start: int, stop: int) -> Any:
        if source.path not in cuts:
            return copy_of(source.batch)
        rows, cut = cuts[source.path]
        return cut(start * rows // units, stop * rows // units)

    spans = [(stop - size, stop) for size, stop in zip(sizes, accumulate(sizes))]
    pieces = [_assemble(batch, collations, (take(source, *span) for source in sources)) for span in spans]
    return pieces, [size * totals[0] // units for size in sizes]


def _split_by_hook(module: Any, batch: Any, count: int) -> tuple[list[Any], list[int]]:
    returned = module.split_batch(batch, count)
    pieces = list(returned) if is_sequence(returned) or isinstance(returned, Iterator) else None
    if pieces is None or not 1 <= len(pieces) <= count:
        got = f"a {type(returned).__name__}" if pieces is None else f"{len(pieces)} of them"
        raise PipeConfigError(f"`split_batch(batch, {count})` must return a list of 1 to {count} batches, got {got}.")
    # Of the sizes that the hook divided, the smallest counts rows; larger ones count tokens, nodes or boxes.
    divided = _divided_sizes(batch, pieces, _SEARCH_DEPTH) if len(pieces) > 1 else ()
    rows = min(divided, key=sum, default=None) or [guess_rows(piece) for piece in pieces]
    return [copy_of(piece) for piece in pieces], rows


def _divided_sizes(whole: Any, pieces: Sequence[Any], depth: int) -> Iterator[list[int]]:
    """Yield the microbatches' sizes along each dimension or list that was split, where they add up to the batch's."""
    if isinstance(whole, (*SCALARS, type)) or not depth or getattr(whole, "is_nested", False):
        return
    if isinstance(whole, ARRAYS):
        if all(isinstance(piece, ARRAYS) and piece.ndim == whole.ndim for piece in pieces):
            columns = zip(whole.shape, zip(*(piece.shape for piece in pieces)))
            yield from (list(sizes) for total, sizes in columns if 0 < total == sum(sizes))
    elif is_sequence(whole) and all(map(is_sequence, pieces)) and 0 < len(whole) == sum(map(len, pieces)):
        yield [len(piece) for piece in pieces]
    else:
        fields, *parts = (fields_of(value) or attributes_of(value) for value in (whole, *pieces))
        for key, child in fields.items():
            if all(key in part for part in parts):
                yield from _divided_sizes(child, [part[key] for part in parts], depth - 1)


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
