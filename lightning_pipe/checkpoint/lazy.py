"""Opens a checkpoint as an ordinary dict whose tensors stay on disk until they are used."""

import os
import zipfile
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_pipe.checkpoint import embedded
from lightning_pipe.checkpoint.location import Location
from lightning_pipe.checkpoint.manifest import Record
from lightning_pipe.checkpoint.ownership import is_sharded
from lightning_pipe.checkpoint.reader import NoManifest, Reader, unpickle
from lightning_pipe.compat.internals import make_dataless, map_only
from lightning_pipe.compat.serialization import is_extra_state
from lightning_pipe.tree import Path, with_values
from lightning_pipe.weights.shards import box_of

_WITHOUT_DATA = frozenset({
    "shape", "size", "dim", "ndim", "numel", "dtype", "device", "layout", "is_meta", "is_cpu", "is_cuda", "is_sparse",
    "is_floating_point", "is_complex", "element_size", "requires_grad", "__len__",
})  # fmt: skip


class Stored(Tensor):
    """A checkpoint's tensor whose data is still on disk.

    `weight.copy_(stored)` reads from the file straight into the weight. Any other use loads the data and caches it.
    """

    _reader: Reader
    _record: Record
    _loaded: Tensor | None

    def __new__(cls, reader: Reader, record: Record) -> "Stored":
        stored = make_dataless(cls, record.shape, dtype=record.dtype, device=torch.device("cpu"))
        stored._reader, stored._record, stored._loaded = reader, record, None
        return stored

    def _load(self) -> Tensor:
        if self._loaded is None:
            self._loaded = self._reader.read(self._record)
        return self._loaded

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        name = getattr(func, "__name__", "")
        if (getattr(func.__self__, "__name__", "") if name == "__get__" else name) in _WITHOUT_DATA:
            return super().__torch_function__(func, (cls,), args, kwargs)
        if name == "copy_" and len(args) > 1 and not isinstance(args[0], Stored):
            target, source = args[:2]
            if source._loaded is None and target.shape == source.shape:
                if not target.is_meta:
                    source._reader.read_into(source._record, target)
                return target
        return cls.__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:  # type: ignore[override]
        args, kwargs = map_only(Stored, Stored._load, (args, kwargs or {}))
        return func(*args, **kwargs)


def read_box(source: Tensor, offsets: Sequence[int], target: Tensor) -> Tensor:
    """Fill `target` with the box at `offsets` of a checkpoint's tensor, without loading all of a `Stored` one."""
    if isinstance(source, Stored) and source._loaded is None:
        source._reader.read_box(source._record, offsets, target)
        return target
    return target.copy_(box_of(source, offsets, target.shape))


def open_checkpoint(source: Location, weights_only: bool, checks_sizes: bool = True) -> dict[str, Any]:
    """Open a checkpoint, this package's or a plain `torch.save` file, as a dict whose weights are read when used.

    With `checks_sizes`, a folder's files must first have the sizes that its manifest lists.
    """
    try:
        reader = Reader(source)
    except NoManifest:
        return _open_plain_file(source, weights_only)
    if checks_sizes:
        reader.check_sizes()
    return _open_lazily(reader, weights_only, fills_objects=False)


def _open_lazily(reader: Reader, weights_only: bool, fills_objects: bool) -> dict[str, Any]:
    """Open the checkpoint as a dict whose weights and optimizer state stay on disk until they are used.

    With `fills_objects`, weights inside pickled objects, such as a network among the hyperparameters, are read at once.
    """
    tensors: dict[Path, Tensor] = {}
    for record in reader.manifest.tensors:
        # Callbacks and `set_extra_state` keep what they are given, and the files may be deleted later.
        section, *inner = record.paths[0]
        is_copied = section == "optimizer_states" or (
            section == "state_dict" and len(inner) == 1 and not is_extra_state(inner[0])
        )
        in_objects = [path for path in record.paths if path[0] == embedded.WEIGHTS]
        if not is_copied or (in_objects and fills_objects):
            tensors |= dict.fromkeys(record.paths, reader.read(record))
        else:
            tensors |= dict.fromkeys(record.paths, Stored(reader, record))
            tensors |= {path: Stored(reader, record) for path in in_objects}
    return embedded.restored(with_values(reader.objects(weights_only), tensors))


def open_whole(path: str | os.PathLike, map_location: Any = None, weights_only: bool | None = None) -> dict | None:
    """Open a checkpoint folder for Lightning's `load_from_checkpoint`. Returns None if `path` is no such folder.

    The weights go to `map_location`, since Lightning puts the module on the device of the first one.
    """
    if str(path).startswith(("http://", "https://")) or not is_sharded(folder := Location.of(path)):
        return None
    reader = Reader(folder)
    reader.check_sizes()
    checkpoint = _open_lazily(reader, weights_only is not False, fills_objects=True)
    if isinstance(map_location, (str, int, torch.device)) and torch.device(map_location).type != "cpu":
        checkpoint["state_dict"] = map_only(Tensor, lambda each: each.to(map_location), checkpoint["state_dict"])
    return checkpoint


def _open_plain_file(file: Location, weights_only: bool) -> dict[str, Any]:
    """Load a file of `torch.save`. A local one is mapped, so only the tensors that are used take memory."""
    if file.is_local:
        return unpickle(file.path, file, weights_only, mmap=zipfile.is_zipfile(file.path))
    with file.reading() as stream:
        return unpickle(stream, file, weights_only)
