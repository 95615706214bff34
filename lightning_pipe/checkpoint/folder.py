"""Writes a checkpoint as a folder with a shard for each rank. The manifest comes last and in one step."""

import zlib
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from lightning_pipe.checkpoint import ownership
from lightning_pipe.checkpoint.location import Location
from lightning_pipe.checkpoint.manifest import MANIFEST, Chunk, Manifest
from lightning_pipe.checkpoint.shares import Portion, Shares
from lightning_pipe.errors import PipeError


class FolderWriter:
    """The `CheckpointWriter` for a folder.

    Each save has its own file names, so the old stay until the new are whole.
    """

    def __init__(self, target: Location, summary: dict[str, Any]) -> None:
        self.target, self._summary = target, summary

    def plan(self, shares: Shares, remainder: dict[str, Any], objects: bytes) -> str:
        self._shares, self._objects, self._token = shares, objects, ownership.new_token()
        return self._token

    def open(self) -> bool:
        """Create the folder to write to, and return whether it is a hidden draft that is renamed at the end.

        Object stores cannot rename, so there the target is written in place.
        """
        target = self.target
        ownership.check_target(target, for_folder=True)
        in_place = not target.is_link() and (target.is_folder() or not (target.is_local or target.exists()))
        ownership.clear_leftovers(target)
        self._folder = self._place(not in_place)
        self._folder.make_folder()
        return not in_place

    def _place(self, is_draft: bool) -> Location:
        return self.target.hidden("partial") if is_draft else self.target

    @property
    def _objects_file(self) -> str:
        return f"objects-{self._token}.pt"

    def write(
        self, plan: str, opened: bool, rank: int, pieces: Iterable[tuple[Portion, Iterable[memoryview]]]
    ) -> list[int]:
        folder, checksums = self._place(opened), []
        if folder.is_local and not folder.is_folder():
            raise PipeError(f"This rank cannot see {folder}. Save to a file system that all nodes share.")
        with (folder / _shard(rank, plan)).writing() as file:
            for _, blocks in pieces:
                checksum = 0
                for block in blocks:
                    checksum = zlib.crc32(block, checksum)
                    file.write(block)
                checksums.append(checksum)
        if rank == 0:
            with (folder / self._objects_file).writing() as file:
                file.write(self._objects)
        return checksums

    def discard(self) -> None:
        own = [self._folder]
        if self._folder == self.target:
            shards = (_shard(rank, self._token) for rank in range(len(self._shares.pieces)))
            own = [self._folder / name for name in (self._objects_file, *shards)]
        for each in own:
            with suppress(Exception):
                each.delete()

    def commit(self, checksums: list[list[int]]) -> None:
        folder, manifest = self._folder, self._manifest(checksums)
        sizes = folder.sizes()
        for name, size in manifest.files.items():
            if sizes.get(name) != size:
                raise PipeError(f"Rank 0 cannot see all of {folder / name}. Save to storage that all nodes share.")
        folder.sync()
        self._publish(manifest)

    def _manifest(self, checksums: list[list[int]]) -> Manifest:
        files, records = {self._objects_file: len(self._objects)}, self._shares.records()
        for rank, pieces in enumerate(self._shares.pieces):
            start, shard = 0, _shard(rank, self._token)
            for piece, checksum in zip(pieces, checksums[rank], strict=True):
                if piece.nbytes:
                    records[piece.path].chunks.append(Chunk(piece.offsets, piece.sizes, shard, start, checksum))
                start += piece.nbytes
            files[shard] = start
        return Manifest(self._summary, files, self._objects_file, zlib.crc32(self._objects), list(records.values()))

    def _publish(self, manifest: Manifest) -> None:
        """Bring the finished files to the target.

        Something may have come to the target during the write, such as a folder with the user's files.
        """
        target, folder = self.target, self._folder
        ownership.check_target(target, for_folder=True)
        is_folder = target.is_folder() and not target.is_link()
        old = ownership.sort_out(target)[0] if is_folder else set()
        with ownership.replacing(folder / MANIFEST) as draft, draft.writing() as file:
            file.write(manifest.dumps())
        if not is_folder:
            folder.move_to(target)
        elif folder != target:
            folder.move_into(target)
        for name in old - {MANIFEST, *manifest.files}:
            (target / name).delete()


def _shard(rank: int, token: str) -> str:
    return f"shard-{rank:05d}-{token}.bin"
