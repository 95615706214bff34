"""Writes a sharded checkpoint. The manifest comes last and in one step, so the checkpoint is whole or absent."""

import io
import zlib
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from lightning_pipe.checkpoint import ownership
from lightning_pipe.checkpoint.agreement import Gather, agree
from lightning_pipe.checkpoint.location import Location
from lightning_pipe.checkpoint.manifest import MANIFEST, Chunk, Manifest, Record
from lightning_pipe.checkpoint.reader import BLOCK, bytes_of
from lightning_pipe.checkpoint.shares import Offer, Piece, Shares, make_offer
from lightning_pipe.checkpoint.tree import Path
from lightning_pipe.errors import PipeError


class Snapshots:
    """Copies of a rank's share in host memory. The last is used again, since fresh memory is far slower to fill."""

    def __init__(self) -> None:
        self.spare: dict[Piece, Tensor] = {}

    def take(self, data: dict[Piece, Tensor]) -> dict[Piece, Tensor]:
        spare, self.spare = self.spare, {}
        return {
            piece: spare[piece].copy_(tensor) if piece in spare else tensor.to("cpu", copy=True)
            for piece, tensor in data.items()
        }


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
        rank: int,
        gather: Gather,
        *,
        snapshots: Snapshots | None = None,
        merge: Callable[[Location], None] | None = None,
    ) -> None:
        self._target, self._summary, self._rank, self._merge = target, summary, rank, merge
        self._what, self._snapshots = f"save {target}", snapshots
        self._data: dict[Piece, Tensor] = {}
        self._objects = b""
        offers = agree(gather, self._what, lambda: self._offer(checkpoint))
        # Each save has file names of its own, so overwriting leaves the old files alone until the new are whole.
        self._token = agree(gather, self._what, lambda: self._take_share(checkpoint, offers))[0]

    def _offer(self, checkpoint: dict[str, Any]) -> Offer:
        offer, self._data = make_offer(checkpoint, self._rank)
        return offer

    def _take_share(self, checkpoint: dict[str, Any], offers: list[Offer]) -> str:
        self._shares = Shares(offers)
        self._data = {piece: self._data[piece] for piece in self._shares.pieces[self._rank]}
        if self._snapshots is not None:
            self._data = self._snapshots.take(self._data)
        if self._rank == 0:
            torch.save(self._shares.remainder(checkpoint), buffer := io.BytesIO())
            self._objects = buffer.getvalue()
        return ownership.new_token()

    def write(self, gather: Gather) -> None:
        is_first = self._rank == 0
        is_draft = agree(gather, self._what, lambda: is_first and self._open())[0]
        folder = self._target.hidden("partial") if is_draft else self._target
        try:
            checksums = agree(gather, self._what, lambda: self._write_files(folder))
        except PipeError:
            self._discard(folder)
            raise
        finally:
            if self._snapshots is not None:
                self._snapshots.spare = self._data
            self._data = {}
        agree(gather, self._what, lambda: self._commit(folder, checksums) if is_first else None)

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

    def _write_files(self, folder: Location) -> list[int]:
        if folder.is_local and not folder.is_folder():
            raise PipeError(f"This rank cannot see {folder}. Save to a file system that all nodes share.")
        checksums = []
        with (folder / self._shard(self._rank)).writing() as file:
            for tensor in self._data.values():
                data, checksum = bytes_of(tensor.cpu().resolve_conj().resolve_neg().contiguous()), 0
                for start in range(0, len(data), BLOCK):
                    checksum = zlib.crc32(data[start : start + BLOCK], checksum)
                    file.write(data[start : start + BLOCK])
                checksums.append(checksum)
        if self._rank == 0:
            with (folder / self._objects_file).writing() as file:
                file.write(self._objects)
        return checksums

    def _discard(self, folder: Location) -> None:
        """Give the space back after a failure. The first error is the one to report."""
        # One rank removes a draft: the removal of a folder stops at a file that another rank has just taken.
        own = [folder / self._shard(self._rank)] if folder == self._target else []
        if self._rank == 0:
            own.append(folder / self._objects_file if folder == self._target else folder)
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
