"""A local path or an fsspec URL, and the ways to change what is there without leaving half of it."""

import hashlib
import os
import posixpath
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any, BinaryIO

from fsspec import AbstractFileSystem
from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

from lightning_pipe.errors import PipeError


@dataclass(frozen=True)
class Location:
    fs: AbstractFileSystem
    path: str

    @classmethod
    def of(cls, url: str | os.PathLike, storage_options: dict[str, Any] | None = None) -> "Location":
        fs, path = url_to_fs(os.fspath(url), **(storage_options or {}))
        return cls(fs, path.rstrip("/") or "/")

    def __str__(self) -> str:
        return self.path if self.is_local else self.fs.unstrip_protocol(self.path)

    def __truediv__(self, name: str) -> "Location":
        return replace(self, path=posixpath.join(self.path, name))

    @property
    def is_local(self) -> bool:
        return type(self.fs) is LocalFileSystem

    @property
    def parent(self) -> "Location":
        return replace(self, path=posixpath.dirname(self.path))

    def hidden(self, purpose: str) -> "Location":
        """A sibling whose name Lightning's searches for "last" and "hpc" checkpoints cannot match."""
        digest = hashlib.blake2b(posixpath.basename(self.path).encode(), digest_size=6).hexdigest()
        return self.parent / f".{purpose}-{digest}"

    def exists(self) -> bool:
        self.fs.invalidate_cache()
        return os.path.lexists(self.path) if self.is_local else bool(self.fs.exists(self.path))

    def is_folder(self) -> bool:
        self.fs.invalidate_cache()
        return os.path.isdir(self.path) if self.is_local else bool(self.fs.isdir(self.path))

    def is_link(self) -> bool:
        return self.is_local and os.path.islink(self.path)

    def make_folder(self) -> None:
        self.fs.makedirs(self.path, exist_ok=True)

    def sizes(self) -> dict[str, int]:
        """Of the entries of this folder, by name."""
        self.fs.invalidate_cache()
        if self.is_local:  # fsspec does not list a folder through a link
            with os.scandir(self.path) as entries:
                return {entry.name: entry.stat().st_size for entry in entries if os.path.exists(entry)}
        return {posixpath.basename(entry["name"]): entry["size"] for entry in self.fs.ls(self.path, detail=True)}

    def read(self) -> bytes:
        with self.reading() as file:
            return file.read()

    @contextmanager
    def reading(self) -> Iterator[Any]:
        try:
            with self.fs.open(self.path, "rb") as file:
                yield file
        except OSError as error:
            raise PipeError(f"Cannot read {self}: {type(error).__name__}: {error}") from error

    @contextmanager
    def writing(self) -> Iterator[BinaryIO]:
        """The data is on the disk when the block ends."""
        try:
            with self.fs.open(self.path, "wb") as file:
                yield file
                if self.is_local:
                    file.flush()
                    os.fsync(file.fileno())
        except OSError as error:
            raise PipeError(f"Cannot write {self}: {error}") from error

    @contextmanager
    def replacing(self) -> Iterator["Location"]:
        """A place to write a file, which comes here in one step if the block succeeds."""
        self.parent.make_folder()
        draft = self.hidden("draft")
        try:
            yield draft
            draft.move_to(self)
        finally:
            with suppress(OSError):
                draft.delete()

    def move_to(self, target: "Location") -> None:
        """Atomic on a local disk, unless a folder and a file replace each other: the old one then steps aside first."""
        aside = target.hidden("replaced")
        if target.exists() and (self.is_folder() or target.is_folder()):
            aside.delete()
            target._rename(aside)
        self._rename(target)
        aside.delete()

    def _rename(self, target: "Location") -> None:
        if not self.is_local:
            self.fs.mv(self.path, target.path, recursive=self.is_folder())
            return
        os.replace(self.path, target.path)
        target.parent.sync()

    def sync(self) -> None:
        """Bring a local file, or the list of entries of a folder, to the disk."""
        if self.is_local:
            descriptor = os.open(self.path, os.O_RDONLY)
            try:
                with suppress(OSError):  # some network file systems cannot do it for folders
                    os.fsync(descriptor)
            finally:
                os.close(descriptor)

    def delete(self) -> None:
        if self.is_link():
            os.unlink(self.path)
        elif self.exists():
            self.fs.rm(self.path, recursive=True)
