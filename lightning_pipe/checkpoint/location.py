"""File operations for checkpoints, such as listing, atomic renaming and deleting, on local paths and fsspec URLs."""

import glob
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

from lightning_pipe.checkpoint.manifest import MANIFEST
from lightning_pipe.errors import PipeError


@dataclass(frozen=True)
class Location:
    """A path on an fsspec file system, local or remote."""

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

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def identity(self) -> str:
        """The canonical form of this path, with links resolved, to tell whether two paths name the same file."""
        return os.path.realpath(self.path) if self.is_local else str(self)

    def hidden(self, purpose: str) -> "Location":
        """A hidden temporary path beside this one, such as `.partial-3fa2...` for an unfinished save.

        The name is hashed, so that Lightning's searches for "last" and "hpc" checkpoints do not find it.
        """
        digest = hashlib.blake2b(self.name.encode(), digest_size=6).hexdigest()
        return self.parent / f".{purpose}-{digest}"

    def exists(self) -> bool:
        self.fs.invalidate_cache()
        return os.path.lexists(self.path) if self.is_local else bool(self.fs.exists(self.path))

    def is_folder(self) -> bool:
        self.fs.invalidate_cache()
        return os.path.isdir(self.path) if self.is_local else bool(self.fs.isdir(self.path))

    def is_file(self) -> bool:
        self.fs.invalidate_cache()
        return os.path.isfile(self.path) if self.is_local else bool(self.fs.isfile(self.path))

    def is_link(self) -> bool:
        return self.is_local and os.path.islink(self.path)

    def make_folder(self) -> None:
        self.fs.makedirs(self.path, exist_ok=True)

    def names(self) -> set[str]:
        """The names of all entries of this folder."""
        self.fs.invalidate_cache()
        if self.is_local:
            return set(os.listdir(self.path))
        paths = {path.rstrip("/") for path in self.fs.ls(self.path, detail=False)}
        return {posixpath.basename(path) for path in paths - {self.path}}  # some stores list the folder itself

    def sizes(self) -> dict[str, int]:
        """The size of each entry of this folder, by name."""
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
        with self.naming_read_errors(), self.fs.open(self.path, "rb") as file:
            yield file

    @contextmanager
    def naming_read_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise PipeError(f"Cannot read {self}: {type(error).__name__}: {error}") from error

    @contextmanager
    def writing(self) -> Iterator[BinaryIO]:
        """Open the file for writing. The data is on the disk when the block ends."""
        try:
            with self.fs.open(self.path, "wb") as file:
                yield file
                if self.is_local:
                    file.flush()
                    os.fsync(file.fileno())
        except OSError as error:
            raise PipeError(f"Cannot write {self}: {error}") from error

    def move_to(self, target: "Location") -> None:
        """Rename this file or folder to `target`, replacing what is there.

        That is atomic on a local disk, unless a folder replaces or is replaced: the old target is then renamed first.
        """
        aside = target.hidden("replaced")
        if steps_aside := target.exists() and (self._is_real_folder() or target._is_real_folder()):
            aside.delete()
            target._rename(aside)
        try:
            self._rename(target)
        except OSError:
            if steps_aside and not target.exists():
                aside._rename(target)
            raise
        aside.delete()

    def move_into(self, folder: "Location") -> None:
        """Move this checkpoint folder's files into `folder`, and delete the emptied one.

        The manifest goes last, since it marks the checkpoint as complete.
        """
        folder.make_folder()
        for name in sorted(self.names(), key=MANIFEST.__eq__):
            (self / name)._rename(folder / name)
        self.delete()

    def _is_real_folder(self) -> bool:
        return self.is_folder() and not self.is_link()

    def _rename(self, target: "Location") -> None:
        if self.is_local:
            os.replace(self.path, target.path)
            target.parent.sync()
        elif self.is_folder():
            self.move_into(target)
        elif glob.has_magic(self.path):
            self.fs.cp_file(self.path, target.path)
            self.fs.rm_file(self.path)
        else:
            self.fs.mv(self.path, target.path)

    def sync(self) -> None:
        """Flush a local file, or a folder's list of entries, to disk with `fsync`."""
        if self.is_local:
            descriptor = os.open(self.path, os.O_RDONLY)
            try:
                with suppress(OSError):  # some network file systems cannot do it for folders
                    os.fsync(descriptor)
            finally:
                os.close(descriptor)

    def delete(self) -> None:
        """Delete this file or folder with all that is in it, without checking whose files they are."""
        if self.is_link():
            os.unlink(self.path)
        elif not self.exists():
            return
        elif self.is_local or not glob.has_magic(self.path):
            self.fs.rm(self.path, recursive=True)
        else:  # `rm` and `mv` would take a name like "run[12]" for a pattern, and find other runs
            for path in self.fs.find(self.path):
                self.fs.rm_file(path)
            if self.is_folder():
                self.fs.rmdir(self.path)


def known_location(path: str) -> Location | None:
    """The path as a `Location`, or None for a URL that fsspec cannot open, such as a plugin's own scheme."""
    try:
        return Location.of(path)
    except (ValueError, ImportError):
        return None


def identity_of(path: str) -> str:
    return path if (place := known_location(path)) is None else place.identity
