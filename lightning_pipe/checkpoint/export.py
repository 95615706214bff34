"""Converts a saved checkpoint to an ordinary file or to safetensors, in one process and without the model's code."""

import mmap
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from tqdm import tqdm

from lightning_pipe.checkpoint import ownership
from lightning_pipe.checkpoint.location import Location
from lightning_pipe.checkpoint.manifest import MANIFEST, Record
from lightning_pipe.checkpoint.reader import BLOCK, Reader
from lightning_pipe.checkpoint.shares import assembled
from lightning_pipe.compat.serialization import is_extra_state
from lightning_pipe.errors import PipeConfigError, PipeError


def export_checkpoint(
    sharded: str | os.PathLike,
    file: str | os.PathLike,
    *,
    strip_prefix: str = "",
    weights_only: bool = True,
    progress: bool = True,
) -> None:
    """Write a checkpoint as one file, or its weights as safetensors. Both may be local paths or fsspec URLs.

    Args:
        sharded: The checkpoint's file or folder.
        file: If it ends in `.safetensors`, it gets the weights. Otherwise it is an ordinary Lightning checkpoint.
        strip_prefix: For safetensors: export only the weights of this submodule, such as "model", by its own names.
        weights_only: As in `torch.load`. False allows arbitrary objects, so it needs a checkpoint that you trust.
        progress: Whether long work shows a progress bar.
    """
    reader, target = Reader(Location.of(sharded)), Location.of(file)
    is_safetensors = target.path.endswith(".safetensors")
    if strip_prefix and not is_safetensors:
        raise PipeConfigError(f"A prefix can be stripped only for a .safetensors file, but the file is {target}.")
    if target.is_folder():
        raise PipeConfigError(f"{target} is a folder. Give the name of the file to write.")
    if target.name in (MANIFEST, *reader.manifest.files) and ownership.is_sharded(target.parent):
        raise PipeConfigError(f"{target} is a part of a checkpoint. Give another name for the file to write.")
    if target.identity == reader.source.identity:
        raise PipeConfigError(f"{target} is the checkpoint itself. Give another name for the file to write.")
    ownership.check_target(target, for_folder=False)
    reader.check_sizes()
    if is_safetensors:
        _write_safetensors(reader, target, strip_prefix, progress)
    else:
        checkpoint, records = reader.objects(weights_only), reader.manifest.tensors
        tensors = _read_to_scratch(reader, records, target, progress)
        write_file(assembled(checkpoint, zip(records, tensors)), target, progress)


def progress_bar(what: str, total: int | None, enabled: bool = True) -> tqdm:
    return tqdm(desc=what, total=total, unit="B", unit_scale=True, delay=1, disable=not enabled)


def _read_to_scratch(reader: Reader, records: list[Record], beside: Location, progress: bool) -> list[Tensor]:
    """Read these tensors of a checkpoint into a memory-mapped temporary file, so that they need not fit in RAM."""
    starts = [0]
    for record in records:
        starts.append(starts[-1] + -(-record.nbytes // 64) * 64)
    with _naming(beside):
        beside.parent.make_folder()
        with tempfile.TemporaryFile(dir=beside.parent.path if beside.is_local else None) as scratch:
            _reserve(scratch, starts[-1] + 1)
            memory = mmap.mmap(scratch.fileno(), 0)
    tensors = []
    with progress_bar("Reading", sum(record.nbytes for record in records), progress) as bar:
        for record, start in zip(records, starts):
            if record.nbytes:
                flat = torch.frombuffer(
                    memory, dtype=record.dtype, count=record.nbytes // record.dtype.itemsize, offset=start
                )
                reader.read_into(record, tensor := flat.view(record.shape))
            else:
                tensor = reader.read(record)
            tensors.append(tensor)
            bar.update(record.nbytes)
    return tensors


def _reserve(file: Any, size: int) -> None:
    """Allocate a file's disk space before it is memory-mapped, since a full disk would later kill the process."""
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(file.fileno(), 0, size)
        return
    for start in range(0, size, BLOCK):
        file.write(bytes(min(BLOCK, size - start)))
    file.flush()


@contextmanager
def _naming(target: Location) -> Iterator[None]:
    try:
        yield
    except PipeError:
        raise
    except Exception as error:  # torch and safetensors each have their own type for a full disk
        raise PipeError(f"Cannot write {target}: {error.__context__ or error}") from error


class _Counted:
    """A file that advances a progress bar as it is written."""

    def __init__(self, file: Any, bar: tqdm) -> None:
        self._file, self._bar, self.flush = file, bar, file.flush

    def write(self, data: Any) -> int:
        self._bar.update(len(data))
        return self._file.write(data)


def write_file(checkpoint: dict[str, Any], target: Location, progress: bool = False) -> None:
    with (
        _naming(target),
        ownership.replacing(target) as draft,
        draft.writing() as file,
        progress_bar("Writing", None, progress) as bar,
    ):
        stream: Any = _Counted(file, bar)
        torch.save(checkpoint, stream)


def _write_safetensors(reader: Reader, target: Location, prefix: str, progress: bool) -> None:
    prefix = prefix and prefix.removesuffix(".") + "."
    weights = {
        str(path[1]): record
        for record in reader.manifest.tensors
        for path in record.paths
        if len(path) == 2 and path[0] == "state_dict" and not is_extra_state(path[1])
    }
    chosen = {name.removeprefix(prefix): record for name, record in weights.items() if name.startswith(prefix)}
    if not chosen:
        tops = sorted({name.partition(".")[0] for name in weights})
        raise PipeConfigError(f"No weight in {reader.source} begins with {prefix!r}. Their names begin with {tops}.")
    # The format has no ties, so each name gets a copy.
    tensors = dict(zip(chosen, _read_to_scratch(reader, list(chosen.values()), target, progress)))
    with _naming(target), ownership.replacing(target) as draft:
        if draft.is_local:
            save_file(tensors, draft.path, {"format": "pt"})
            draft.sync()
            return
        with tempfile.TemporaryDirectory() as folder:
            save_file(tensors, local := os.path.join(folder, "weights"), {"format": "pt"})
            draft.fs.put_file(local, draft.path)
