"""The table of contents of a checkpoint. docs/checkpoint-format.md specifies it."""

import json
import math
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from lightning_pipe.errors import PipeError
from lightning_pipe.tree import Path, show

FORMAT = "lightning-pipe"
VERSION = 1
MANIFEST = "manifest.json"
# In a single file: the names of the package's own entries, and what its manifest calls the file.
MANIFEST_ENTRY, OBJECTS_ENTRY, OWN_FILE = f"lightning_pipe/{MANIFEST}", "lightning_pipe/objects.pt", "."
DATA_FILE = re.compile(r"shard-\d+-[0-9a-f]+\.bin|objects-[0-9a-f]+\.pt")


class Chunk(NamedTuple):
    """Where one box of a saved tensor lies on disk: as row-major bytes in `file`, from byte `start`."""

    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    file: str
    start: int
    crc32: int


class Record(NamedTuple):
    """One tensor in a checkpoint's table of contents: its dtype, its shape and where its bytes are on disk.

    Each of its `paths` leads to it in the checkpoint dict, as ("state_dict", "head.weight"). A tied weight has several.
    """

    paths: list[Path]
    dtype: torch.dtype
    shape: tuple[int, ...]
    chunks: list[Chunk]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def check(self) -> None:
        """Raise unless the saved boxes of this tensor lie inside its shape, and add up to its number of elements."""
        inside = all(
            0 <= offset <= offset + size <= limit
            for chunk in self.chunks
            for offset, size, limit in zip(chunk.offsets, chunk.sizes, self.shape, strict=True)
        )
        if not inside or sum(math.prod(chunk.sizes) for chunk in self.chunks) != math.prod(self.shape):
            raise ValueError(f"the chunks of `{show(self.paths[0])}` do not make up its shape {self.shape}")


@dataclass
class Manifest:
    """A checkpoint's table of contents, `manifest.json`: its files, and where each tensor's bytes are in them."""

    summary: dict[str, Any]  # for people: loading does not depend on it
    files: dict[str, int]  # their sizes
    objects: str
    objects_crc32: int
    tensors: list[Record]
    version: int = VERSION

    def dumps(self) -> bytes:
        head = {
            "format": FORMAT,
            "version": self.version,
            "summary": self.summary,
            "files": self.files,
            "objects": {"file": self.objects, "crc32": self.objects_crc32},
        }
        lines = "".join(f"{json.dumps(key)}: {json.dumps(value)},\n" for key, value in head.items())
        tensors = ",\n".join(json.dumps(_dump_record(record)) for record in self.tensors)
        return f'{{\n{lines}"tensors": [\n{tensors}\n]\n}}\n'.encode()

    @classmethod
    def loads(cls, text: bytes, where: str) -> "Manifest":
        try:
            found = json.loads(text)
            if found["format"] != FORMAT:
                raise ValueError(f"its format is {found['format']!r}")
            if found["version"] > VERSION:
                raise PipeError(
                    f"{where} has format version {found['version']}, but this lightning-pipe reads versions up to "
                    f"{VERSION}. Upgrade lightning-pipe."
                )
            objects, tensors = found["objects"], [_load_record(record) for record in found["tensors"]]
            files = {name: int(size) for name, size in found["files"].items()}
            for name in {objects["file"], *files, *(chunk.file for record in tensors for chunk in record.chunks)}:
                if name not in files or not (name == OWN_FILE or DATA_FILE.fullmatch(name)):
                    raise ValueError(f"{name!r} is not a file of the checkpoint")
            return cls(dict(found["summary"]), files, objects["file"], objects["crc32"], tensors, found["version"])
        except (ValueError, KeyError, TypeError, AttributeError, IndexError) as error:
            raise PipeError(f"{where} is damaged ({type(error).__name__}: {error}). Use another checkpoint.") from error


def _dump_record(record: Record) -> dict[str, Any]:
    dtype = str(record.dtype).removeprefix("torch.")
    return record._asdict() | {"dtype": dtype, "chunks": [chunk._asdict() for chunk in record.chunks]}


def _load_record(found: dict[str, Any]) -> Record:
    dtype = vars(torch).get(found["dtype"])
    if not isinstance(dtype, torch.dtype) or not found["paths"]:
        raise ValueError(f"the tensor at {found['paths']} has dtype {found['dtype']!r}")
    chunks = [
        Chunk(tuple(chunk["offsets"]), tuple(chunk["sizes"]), chunk["file"], int(chunk["start"]), chunk["crc32"])
        for chunk in found["chunks"]
    ]
    record = Record([tuple(path) for path in found["paths"]], dtype, tuple(found["shape"]), chunks)
    record.check()
    return record
