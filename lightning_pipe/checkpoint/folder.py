"""Writes a checkpoint as a folder with a data file for each rank. Writing `manifest.json`, last, makes it valid."""

import zlib
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from lightning_pipe.checkpoint import ownership
from lightning_pipe.checkpoint.location import Location
from lightning_pipe.checkpoint.manifest import MANIFEST, Chunk, Manifest
from lightning_pipe.checkpoint.shares import Box, Shares
from lightning_pipe.errors import PipeError


class FolderWriter:
    """The `CheckpointWriter` for a folder with a data file for each rank.

    Each save uses new file names, so a checkpoint that is overwritten stays valid until the new one is complete.
    """

    def __init__(self, target: Location, summary: dict[str, Any]) -> None:
        self.target, self._summary = target, summary

    def plan(self, shares: Shares, remainder: dict[str, Any], objects: bytes) -> str:
        self._shares, self._objects, self._token = shares, objects, ownership.new_token()
        return self._token

    def open(self) -> bool:
        """Create the folder to write to, and return whether it is a temporary one that is renamed at the end.

        An existing folder is written in place, and so is one on an object store such as S3, which cannot rename.
        """
        target = self.target
        ownership.check_target(target, for_folder=True)
        in_place = not target.is_link() and (target.is_folder() or not (target.is_local or target.exists()))
        ownership.clear_leftovers(target)
        self._folder = self._destination(not in_place)
        self._folder.make_folder()
        return not in_place

    def _destination(self, is_draft: bool) -> Location:
        return self.target.hidden("partial") if is_draft else self.target

    @property
    def _objects_file(self) -> str:
        return f"objects-{self._token}.pt"

    def write(self, plan: str, opened: bool, rank: int, boxes: Iterable[tuple[Box, Iterable[memoryview]]]) -> list[int]:
        folder, checksums = self._destination(opened), []
        if folder.is_local and not folder.is_folder():
            raise PipeError(f"This rank cannot see {folder}. Save to a file system that all nodes share.")
        with (folder / _shard(rank, plan)).writing() as file:
            for _, blocks in boxes:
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
            shards = (_shard(rank, self._token) for rank in range(len(self._shares.boxes)))
            own = [self._folder / name for name in (self._objects_file, *shards)]
        for each in own:
            with suppress(Exception):
                each.delete()

    def commit(self, checksums: list[list[int]]) -> None:
        folder, manifest = self._folder, self._manifest(checksums)
        sizes = folder.sizes()
        for name, size in manifest.files.items():
            if sizes.get(name) != size:
                self.discard()
                raise PipeError(f"Rank 0 cannot see all of {folder / name}. Save to storage that all nodes share.")
        folder.sync()
        self._publish(manifest)

    def _manifest(self, checksums: list[list[int]]) -> Manifest:
        files, records = {self._objects_file: len(self._objects)}, self._shares.records()
        for rank, boxes in enumerate(self._shares.boxes):
            start, shard = 0, _shard(rank, self._token)
            for box, checksum in zip(boxes, checksums[rank], strict=True):
                if box.nbytes:
                    records[box.path].chunks.append(Chunk(box.offsets, box.sizes, shard, start, checksum))
                start += box.nbytes
            files[shard] = start
        return Manifest(self._summary, files, self._objects_file, zlib.crc32(self._objects), list(records.values()))

    def _publish(self, manifest: Manifest) -> None:
        """Finish a save: write the manifest, move the files to the checkpoint's path, and delete the older save's.

        The path is checked again, since the user may have put files there during the write.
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
