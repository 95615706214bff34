"""Writes a sharded checkpoint. The manifest comes last and in one step, so the checkpoint is whole or absent."""

import io
import zlib
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from lightning_pipe.checkpoint import ownership
from lightning_pipe.checkpoint.agreement import agree
from lightning_pipe.checkpoint.location import Location
from lightning_pipe.checkpoint.manifest import MANIFEST, Chunk, Manifest, Record
from lightning_pipe.checkpoint.reader import BLOCK, bytes_of
from lightning_pipe.checkpoint.shares import Offer, Portion, Shares, make_offer
from lightning_pipe.checkpoint.snapshots import Snapshots, flat_bytes
from lightning_pipe.comm.faults import Faults
from lightning_pipe.comm.together import Ranks
from lightning_pipe.errors import PipeError
from lightning_pipe.tree import Path


class Save:
    """One rank's part of one checkpoint. Building it and `write` are both collective.

    With `snapshots` it copies the state, which may then change. With `merge`, the shards are temporary, and rank 0
    passes their folder to that function.
    """

    def __init__(
        self,
        checkpoint: dict[str, Any],
        target: Location,
        summary: dict[str, Any],
        ranks: Ranks,
        *,
        snapshots: Snapshots | None = None,
        merge: Callable[[Location], None] | None = None,
    ) -> None:
        self._target, self._summary, self._rank, self._merge = target, summary, ranks.rank, merge
        self._what, self._snapshots = f"save {target.name}", snapshots
        self._offered: dict[Portion, Tensor] = {}
        self._data: list[list[Tensor]] = []  # the parts of each piece that this rank writes
        self._slabs: list[Tensor] = []
        self._objects = b""
        self._token, writers = agree(
            ranks, self._what, lambda: self._offer(checkpoint), lambda offers: self._share_out(checkpoint, offers)
        )
        agree(ranks, self._what, lambda: self._take_share(writers))

    def _offer(self, checkpoint: dict[str, Any]) -> Offer:
        offer, self._offered = make_offer(checkpoint, self._rank)
        return offer

    def _share_out(self, checkpoint: dict[str, Any], offers: list[Offer]) -> tuple[str, dict[Portion, int | None]]:
        self._shares = Shares(offers)
        torch.save(self._shares.remainder(checkpoint), buffer := io.BytesIO())
        self._objects = buffer.getvalue()
        # Each save has file names of its own, so overwriting leaves the old files alone until the new are whole.
        return ownership.new_token(), self._shares.writers

    def _take_share(self, writers: dict[Portion, int | None]) -> None:
        offered, self._offered = self._offered, {}
        own = [tensor for piece, tensor in offered.items() if writers.get(piece, self._rank) == self._rank]
        if self._snapshots is None:
            self._data = [[tensor] for tensor in own]
        else:
            self._data, self._slabs = self._snapshots.take(own)

    def write(self, ranks: Ranks, job: Faults | None = None) -> None:
        """It breaks off if the job loses a rank."""
        is_first = self._rank == 0
        is_draft = agree(ranks, self._what, lambda: is_first and self._open(), any)
        folder = self._target.hidden("partial") if is_draft else self._target
        checksums: list[list[int]] = []
        try:
            agree(ranks, self._what, lambda: self._write_files(folder, job), checksums.extend)
        except PipeError:
            if is_first:  # another rank that has given up waiting cannot know whether this one commits
                self._discard(folder)
            raise
        finally:
            if self._snapshots is not None:
                self._snapshots.spare = self._slabs
            self._data, self._slabs = [], []
        agree(ranks, self._what, lambda: self._commit(folder, checksums) if is_first else None)

    def _open(self) -> bool:
        """Make the folder, and say whether it is a hidden one. Object stores cannot rename, so they get none."""
        target = self._target
        if self._merge is None:
            ownership.check_target(target, for_folder=True)
        in_place = not target.is_link() and (target.is_folder() or not (target.is_local or target.exists()))
        is_draft = self._merge is not None or not in_place
        for leftover in ("partial", "removed"):
            target.hidden(leftover).delete()
        (target.hidden("partial") if is_draft else target).make_folder()
        return is_draft

    def _shard(self, rank: int) -> str:
        return f"shard-{rank:05d}-{self._token}.bin"

    @property
    def _objects_file(self) -> str:
        return f"objects-{self._token}.pt"

    def _write_files(self, folder: Location, job: Faults | None) -> list[int]:
        if folder.is_local and not folder.is_folder():
            raise PipeError(f"This rank cannot see {folder}. Save to a file system that all nodes share.")
        checksums = []
        with (folder / self._shard(self._rank)).writing() as file:
            for parts in self._data:
                checksum = 0
                for block in (block for part in parts for block in flat_bytes(part.cpu()).split(BLOCK)):
                    if job is not None and job.has_lost_rank:
                        raise PipeError("The job has lost a rank.")
                    checksum = zlib.crc32(data := bytes_of(block), checksum)
                    file.write(data)
                checksums.append(checksum)
        if self._rank == 0:
            with (folder / self._objects_file).writing() as file:
                file.write(self._objects)
        return checksums

    def _discard(self, folder: Location) -> None:
        """Give the space back after a failure. The first error is the one to report."""
        own = [folder]
        if folder == self._target:
            own = [folder / name for name in (self._objects_file, *map(self._shard, range(len(self._shares.pieces))))]
        for each in own:
            with suppress(Exception):
                each.delete()

    def _manifest(self, checksums: list[list[int]]) -> Manifest:
        files = {self._objects_file: len(self._objects)}
        records: dict[Path, Record] = {}
        for rank, pieces in enumerate(self._shares.pieces):
            start = 0
            for piece, checksum in zip(pieces, checksums[rank], strict=True):
                record = records.setdefault(piece.path, Record([piece.path], piece.dtype, piece.shape, []))
                if piece.nbytes:
                    record.chunks.append(Chunk(piece.offsets, piece.sizes, self._shard(rank), start, checksum))
                start += piece.nbytes
            files[self._shard(rank)] = start
        for alias, first in self._shares.aliases.items():
            records[first].paths.append(alias)
        for record in records.values():
            record.check()
        return Manifest(self._summary, files, self._objects_file, zlib.crc32(self._objects), list(records.values()))

    def _commit(self, folder: Location, checksums: list[list[int]]) -> None:
        manifest, sizes = self._manifest(checksums), folder.sizes()
        for name, size in manifest.files.items():
            if sizes.get(name) != size:
                raise PipeError(f"Rank 0 cannot see all of {folder / name}. Save to storage that all nodes share.")
        folder.sync()
        if self._merge is None:
            self._publish(folder, manifest)
            return
        try:
            _write_manifest(folder, manifest)
            self._merge(folder)
        finally:
            folder.delete()

    def _publish(self, folder: Location, manifest: Manifest) -> None:
        """Something may have come to the target during the write, such as a folder with the user's files."""
        target = self._target
        ownership.check_target(target, for_folder=True)
        is_folder = target.is_folder() and not target.is_link()
        old = ownership.sort_out(target)[0] if is_folder else set()
        _write_manifest(folder, manifest)
        if not is_folder:
            folder.move_to(target)
        elif folder != target:
            folder.move_into(target)
        for name in old - {MANIFEST, *manifest.files}:
            (target / name).delete()


def _write_manifest(folder: Location, manifest: Manifest) -> None:
    with ownership.replacing(folder / MANIFEST) as draft, draft.writing() as file:
        file.write(manifest.dumps())
