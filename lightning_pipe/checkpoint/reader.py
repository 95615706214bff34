"""Reads tensors, or boxes of them, from a checkpoint's file or folder, and verifies their checksums."""

import io
import pickle
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from operator import add, sub
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint import (
    ChunkStorageMetadata,
    DefaultLoadPlanner,
    Metadata,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.metadata import TensorProperties

from lightning_pipe.checkpoint.archive import ROOT
from lightning_pipe.checkpoint.location import Location
from lightning_pipe.checkpoint.manifest import (
    MANIFEST,
    MANIFEST_ENTRY,
    OBJECTS_ENTRY,
    OWN_FILE,
    Chunk,
    Manifest,
    Record,
)
from lightning_pipe.errors import PipeError
from lightning_pipe.tree import show
from lightning_pipe.weights.shards import box_of

BLOCK = 1 << 22  # bytes that are summed and moved at a time, while they are in the cache
_REQUEST = 1 << 26  # bytes that are asked of remote storage at a time
_OPEN_FILES = 64
_REMEDY = "Restore the file, or use another checkpoint."


def bytes_of(tensor: Tensor) -> memoryview:
    """The bytes of a contiguous CPU tensor as a writable `memoryview`, without a copy."""
    return tensor.detach().as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy().data


def unpickle(source: Any, where: Location, weights_only: bool, mmap: bool = False) -> Any:
    try:
        return torch.load(source, map_location="cpu", weights_only=weights_only, mmap=mmap)
    except Exception as error:
        if weights_only and isinstance(error, pickle.UnpicklingError):
            raise PipeError(
                f"{where} holds objects whose loading could run code. If you trust it, pass weights_only=False "
                f"(--trust on the command line).\n{error}"
            ) from error
        raise PipeError(f"Cannot load {where}: {type(error).__name__}: {error}") from error


class NoManifest(PipeError):
    """The error for a checkpoint file without this package's table of contents, such as a plain one of `torch.save`."""


@contextmanager
def _archive(file: Location) -> Iterator[zipfile.ZipFile]:
    with file.naming_read_errors(), file.fs.open(file.path, "rb", cache_type="none") as stream:
        try:
            archive = zipfile.ZipFile(stream)
        except (zipfile.BadZipFile, NotImplementedError, ValueError) as error:
            raise NoManifest(f"{file} is cut short or damaged, or is no checkpoint of lightning-pipe.") from error
        try:
            yield archive
        except (zipfile.BadZipFile, KeyError, EOFError, RuntimeError, ValueError) as error:
            if isinstance(error, PipeError):
                raise
            raise PipeError(f"{file} is damaged: {error}. {_REMEDY}") from error


def _manifest_in(file: Location) -> Manifest:
    with _archive(file) as archive:
        if (name := ROOT + MANIFEST_ENTRY) in archive.namelist():
            manifest = Manifest.loads(archive.read(name), str(file))
            if manifest.files == {OWN_FILE: archive.getinfo(name).header_offset}:  # or a zip tool has moved the data
                return manifest
    raise NoManifest(f"{file} was not saved by lightning-pipe, or has been changed since. Open it with torch.load.")


class Reader:
    """Reads the tensors and pickled objects of a checkpoint that this package saved, as a file or as a folder."""

    def __init__(self, source: Location) -> None:
        self.source = source
        self._remote_files: dict[str, Any] = {}  # the one that was used last comes last
        if not source.exists():
            raise PipeError(f"There is no checkpoint at {source}.")
        self._is_file = not source.is_folder()
        if self._is_file:
            self.manifest = _manifest_in(source)
        elif (source / MANIFEST).exists():
            self.manifest = Manifest.loads((source / MANIFEST).read(), str(source / MANIFEST))
        else:
            raise PipeError(
                f"{source / MANIFEST} is missing: the save did not finish, or this is no checkpoint of lightning-pipe."
            )

    def _file(self, name: str) -> Location:
        return self.source if self._is_file else self.source / name

    def check_sizes(self) -> None:
        if self._is_file:  # its manifest is at the end
            return
        found = self.source.sizes()
        for name, size in self.manifest.files.items():
            if found.get(name) != size:
                problem = f"has {found[name]} bytes instead of {size}" if name in found else "is missing"
                raise PipeError(f"{self._file(name)} {problem}. {_REMEDY}")

    def verify(self, advance: Callable[[int], object]) -> None:
        """Check the whole checkpoint's sizes and checksums without unpickling, and raise if it is damaged.

        `advance` is called with each tensor's number of bytes, for a progress bar.
        """
        self.check_sizes()
        self._object_bytes()
        if self._is_file:
            with _archive(self.source) as archive:
                for entry in archive.infolist():
                    is_tensor = entry.header_offset > archive.getinfo(ROOT + OBJECTS_ENTRY).header_offset
                    with archive.open(entry) as data:  # checks the header, and at the end of the data the checksum
                        while not is_tensor and data.read(BLOCK):
                            pass
        for record in self.manifest.tensors:
            for chunk in record.chunks:
                self._read_chunk(record, chunk, torch.empty(chunk.sizes, dtype=record.dtype, device="cpu"))
            advance(record.nbytes)

    def objects(self, weights_only: bool) -> dict[str, Any]:
        """Unpickle the checkpoint dict. It has None in place of each tensor that was saved as raw bytes."""
        return unpickle(io.BytesIO(self._object_bytes()), self._file(self.manifest.objects), weights_only)

    def _object_bytes(self) -> bytes:
        file = self._file(self.manifest.objects)
        if self._is_file:
            with _archive(file) as archive:
                data = archive.read(ROOT + OBJECTS_ENTRY)
        else:
            data = file.read()
        if zlib.crc32(data) != self.manifest.objects_crc32:
            raise PipeError(f"{file} does not match its checksum. {_REMEDY}")
        return data

    def read(self, record: Record) -> Tensor:
        tensor = torch.empty(record.shape, dtype=record.dtype, device="cpu")
        self.read_into(record, tensor)
        return tensor

    @torch.no_grad()
    def read_into(self, record: Record, target: Tensor) -> None:
        """Read a saved tensor into `target`, of any dtype and device. A DTensor reads only what its shard needs."""
        if not record.chunks:
            return
        chunks = {chunk.offsets: chunk for chunk in record.chunks}
        boxes = [ChunkStorageMetadata(torch.Size(chunk.offsets), torch.Size(chunk.sizes)) for chunk in record.chunks]
        stored = TensorStorageMetadata(TensorProperties(record.dtype), torch.Size(record.shape), boxes)
        name = show(record.paths[0])
        planner = DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
        planner.set_up_planner({name: target.detach()}, Metadata({name: stored}))
        for item in planner.create_local_plan().items:
            chunk = chunks[tuple(item.storage_index.offset or ())]
            self._read_from(record, chunk, item.storage_offsets, planner.resolve_tensor(item))

    def read_box(self, record: Record, offsets: Sequence[int], target: Tensor) -> None:
        """Read one box of a saved tensor into `target`: the box that starts at `offsets` and has the target's shape."""
        for chunk in record.chunks:
            starts = list(map(max, offsets, chunk.offsets))
            ends = map(min, map(add, offsets, target.shape), map(add, chunk.offsets, chunk.sizes))
            if min(sizes := list(map(sub, ends, starts)), default=1) > 0:
                box = box_of(target, list(map(sub, starts, offsets)), sizes)
                self._read_from(record, chunk, list(map(sub, starts, chunk.offsets)), box)

    def _read_from(self, record: Record, chunk: Chunk, offsets: Sequence[int], box: Tensor) -> None:
        """Fill the tensor `box` with the data at `offsets` in `chunk`, one saved block of the tensor `record`.

        The whole block is read even for a part of it, to verify its checksum.
        """
        if box.is_cpu and box.is_contiguous() and (box.dtype, box.shape) == (record.dtype, chunk.sizes):
            self._read_chunk(record, chunk, box)
            return
        whole = torch.empty(chunk.sizes, dtype=record.dtype, device="cpu")
        self._read_chunk(record, chunk, whole)
        box.copy_(box_of(whole, offsets, box.shape))

    @contextmanager
    def _shard(self, name: str) -> Iterator[Any]:
        """A context that yields one of the checkpoint's data files, open for reading.

        Remote files stay open, since opening costs a request, and do not read ahead into what other ranks need.
        """
        shard, files = self._file(name), self._remote_files
        if shard.is_local:  # on NFS, an open file would keep rotation from removing the folder
            with shard.reading() as file:
                yield file
            return
        with shard.naming_read_errors():
            files[name] = files.pop(name) if name in files else shard.fs.open(shard.path, "rb", cache_type="none")
            if len(files) > _OPEN_FILES:
                files.pop(next(iter(files))).close()
            yield files[name]

    def _read_chunk(self, record: Record, chunk: Chunk, target: Tensor) -> None:
        data, checksum, done = bytes_of(target), 0, 0
        block = BLOCK if self.source.is_local else _REQUEST
        with self._shard(chunk.file) as file:
            file.seek(chunk.start)
            while done < len(data) and (count := file.readinto(data[done : done + block])):
                checksum = zlib.crc32(data[done : done + count], checksum)
                done += count
        if done < len(data) or checksum != chunk.crc32:
            where = self._file(chunk.file)
            raise PipeError(f"{where} is damaged: `{show(record.paths[0])}` does not match its checksum. {_REMEDY}")
