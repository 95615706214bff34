"""Writes a checkpoint as one file that `torch.load` opens, with each rank writing its own share into it.

Rank 0 pickles the checkpoint with meta tensors, which fixes where each tensor's bytes go. When the ranks have written
those into a hidden file, rank 0 adds the archive's headers and a manifest, and renames it.
"""

import io
import itertools
import math
import os
import pickle
import sys
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from operator import mul
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_pipe.checkpoint import checksums, ownership
from lightning_pipe.checkpoint.archive import Archive
from lightning_pipe.checkpoint.location import Location
from lightning_pipe.checkpoint.manifest import MANIFEST_ENTRY, OBJECTS_ENTRY, OWN_FILE, Chunk, Manifest
from lightning_pipe.checkpoint.reader import bytes_of
from lightning_pipe.checkpoint.shares import Box, Shares, assembled
from lightning_pipe.compat.serialization import is_storage, storage_id, untyped
from lightning_pipe.errors import PipeError
from lightning_pipe.tree import Path

_PROTOCOL = 2  # the only one that `torch.load` takes with `weights_only`


class FilePlan(NamedTuple):
    """What each rank needs to write into a single-file checkpoint: the temporary file's name, and tensors' offsets."""

    token: str  # the name of the hidden file, so that a rank never writes into one of another save
    starts: dict[Path, int]  # of each tensor's bytes


class _ArchivePickler(pickle.Pickler):
    """Pickles a checkpoint as `torch.save` does, but without the data of the tensors that the ranks write later.

    `holes` has a meta tensor for each of those. It is pickled as a CPU tensor that refers to a zip entry.
    """

    def __init__(self, file: io.BytesIO, holes: dict[Path, Tensor]) -> None:
        super().__init__(file, _PROTOCOL)
        self.keys = {path: str(index) for index, path in enumerate(holes)}
        self.storages: dict[str, bytes] = {}  # of all other tensors
        # By the storage's Python object, which is the same for all views for as long as it is held.
        self._holes = {
            id(each.untyped_storage()): (self.keys[path], each.untyped_storage()) for path, each in holes.items()
        }
        self._seen: dict[int, tuple[str, int, torch.UntypedStorage]] = {}

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is not Tensor or not obj.is_meta or id(obj.untyped_storage()) not in self._holes:
            return NotImplemented
        empty: Any = torch.empty(0, dtype=obj.dtype, device="cpu")
        rebuild, (storage, _, _, _, *rest) = empty.__reduce_ex__(_PROTOCOL)
        self._seen[id(untyped(storage))] = self._holes[id(obj.untyped_storage())][0], obj.nbytes, untyped(storage)
        return rebuild, (storage, 0, tuple(obj.shape), obj.stride(), *rest)

    def persistent_id(self, obj: Any) -> tuple | None:
        if not is_storage(obj):
            return None
        if id(storage := untyped(obj)) not in self._seen:
            key = str(len(self.keys) + len(self.storages))
            self.storages[key] = bytes(bytes_of(torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage.cpu())))
            self._seen[id(storage)] = key, storage.nbytes(), storage
        return storage_id(obj, *self._seen[id(storage)][:2])


class Runs:
    """The byte ranges that a box takes in its tensor's row-major data. All have one length; iterating gives offsets."""

    def __init__(self, box: Box) -> None:
        shape, sizes, item = box.shape, box.sizes, box.dtype.itemsize
        strides = [item * math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        inner = max((axis for axis in range(len(shape)) if sizes[axis] != shape[axis]), default=0)
        self._steps = [range(0, size * stride, stride) for size, stride in zip(sizes[:inner], strides)]
        self.length = item * math.prod(sizes[inner:])
        self.start = sum(map(mul, box.offsets, strides))
        self.end = self.start + sum(steps[-1] for steps in self._steps) + self.length

    def __iter__(self) -> Iterator[int]:
        return (self.start + sum(steps) for steps in itertools.product(*self._steps))


class FileWriter:
    """Writes a checkpoint as one local file that `torch.load` opens, each rank putting its bytes at their offsets."""

    def __init__(self, target: Location, summary: dict[str, Any]) -> None:
        self.target, self._summary, self._folder = target, summary, target.hidden("partial")

    def plan(self, shares: Shares, remainder: dict[str, Any], objects: bytes) -> FilePlan:
        self._shares, self._records, self._archive = shares, shares.records(), (archive := Archive())
        holes = {path: torch.empty(each.shape, dtype=each.dtype, device="meta") for path, each in self._records.items()}
        pickler = _ArchivePickler(data := io.BytesIO(), holes)
        pickler.dump(assembled(remainder, zip(self._records.values(), holes.values())))
        archive.add("data.pkl", data.getvalue())
        archive.add("byteorder", sys.byteorder.encode())
        archive.add("version", b"3\n")
        for key, storage in pickler.storages.items():
            archive.add(f"data/{key}", storage)
        self._objects = archive.add(OBJECTS_ENTRY, objects)
        self._entries = {path: archive.reserve(f"data/{key}", holes[path].nbytes) for path, key in pickler.keys.items()}
        self._draft = self._folder / (token := ownership.new_token())
        return FilePlan(token, {path: entry.start for path, entry in self._entries.items()})

    def open(self) -> None:
        ownership.check_target(self.target, for_folder=False)
        ownership.clear_leftovers(self.target)
        self._folder.make_folder()
        with self._writing(self._draft, os.O_CREAT) as file:
            os.ftruncate(file, self._archive.size)

    def write(
        self, plan: FilePlan, opened: None, rank: int, boxes: Iterable[tuple[Box, Iterable[memoryview]]]
    ) -> list[int]:
        if not (draft := self._folder / plan.token).is_file():
            raise PipeError(f"This rank cannot see {self._folder}. Save to a file system that all nodes share.")
        with self._writing(draft) as file:
            return [
                _write_box(file, plan.starts[box.path], Runs(box), blocks) if box.nbytes else 0 for box, blocks in boxes
            ]

    @contextmanager
    def _writing(self, draft: Location, flags: int = 0) -> Iterator[int]:
        """Open the unfinished checkpoint file that all ranks write into, and flush it to disk on leaving.

        It is write-only, since otherwise an NFS client would write back stale copies of other ranks' bytes.
        """
        try:
            file = os.open(draft.path, os.O_WRONLY | flags, 0o666)
            try:
                yield file
                os.fsync(file)
            finally:
                os.close(file)
        except OSError as error:
            raise PipeError(f"Cannot write {self.target}: {error}") from error

    def discard(self) -> None:
        with suppress(Exception):
            self._folder.delete()

    def commit(self, checksums: list[list[int]]) -> None:
        try:
            self._archive.add(MANIFEST_ENTRY, self._manifest(checksums).dumps())
            with self._writing(self._draft) as file:
                for position, data in self._archive.writes():
                    _write_all(file, memoryview(data), position)
            ownership.check_target(self.target, for_folder=False)  # something may have come there during the write
            self._draft.move_to(self.target)
        finally:
            self.discard()

    def _manifest(self, written: list[list[int]]) -> Manifest:
        """Build the checkpoint's table of contents, and set the CRC-32 of each tensor's zip entry.

        `written` has, for each rank, the checksums of the boxes that it wrote.
        """
        by_tensor: dict[Path, list[tuple[Box, Runs, int]]] = defaultdict(list)
        for boxes, found in zip(self._shares.boxes, written, strict=True):
            for box, checksum in zip(boxes, found, strict=True):
                if box.nbytes:
                    by_tensor[box.path].append((box, Runs(box), checksum))
        for path, own in by_tensor.items():
            entry, record = self._entries[path], self._records[path]
            entry.crc32 = checksums.combined(entry.size, [(runs.start, runs.end, crc) for _, runs, crc in own])
            if all(runs.length == box.nbytes for box, runs, _ in own):
                for box, runs, crc in own:
                    record.chunks.append(Chunk(box.offsets, box.sizes, OWN_FILE, entry.start + runs.start, crc))
            else:
                record.chunks.append(Chunk((0,) * len(record.shape), record.shape, OWN_FILE, entry.start, entry.crc32))
        files = {OWN_FILE: self._archive.size}
        return Manifest(self._summary, files, OWN_FILE, self._objects.crc32, list(self._records.values()))


def _write_all(file: int, data: memoryview, position: int) -> None:
    while data:
        count = os.pwrite(file, data, position)
        data, position = data[count:], position + count


def _write_box(file: int, base: int, runs: Runs, blocks: Iterable[memoryview]) -> int:
    """Write one box of a tensor into the checkpoint file, in which the whole tensor starts at byte `base`.

    `blocks` are the box's bytes, and `runs` the ranges that they go to. Returns the CRC-32 from the box's first byte to
    its last, counting the gaps between its ranges as zeros.
    """
    starts, position, left, checksum = iter(runs), runs.start, 0, 0
    for block in blocks:
        while block:
            if not left:
                start, left = next(starts), runs.length
                checksum, position = checksums.after_zeros(checksum, start - position), start
            data, block = block[:left], block[left:]
            checksum = zlib.crc32(data, checksum)
            _write_all(file, data, base + position)
            position, left = position + len(data), left - len(data)
    return checksum
