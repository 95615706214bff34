"""The steps of a save, in which every rank writes its own share. The checkpoint is whole or absent."""

import io
from collections.abc import Iterable, Iterator
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from lightning_pipe.checkpoint import embedded
from lightning_pipe.checkpoint.agreement import agree
from lightning_pipe.checkpoint.location import Location
from lightning_pipe.checkpoint.reader import BLOCK, bytes_of
from lightning_pipe.checkpoint.shares import Offer, Portion, Shares, make_offer
from lightning_pipe.checkpoint.snapshots import Snapshots, flat_bytes
from lightning_pipe.comm.faults import Faults
from lightning_pipe.comm.together import Ranks
from lightning_pipe.errors import PipeError


class CheckpointWriter(Protocol):
    """The interface of a format on the disk, file or folder. All ranks call `write`, and only rank 0 the rest."""

    target: Location

    def plan(self, shares: Shares, remainder: dict[str, Any], objects: bytes) -> Any:
        """Decide the checkpoint's layout on disk, before training goes on. `objects` is its pickled part, as bytes."""

    def open(self) -> Any:
        """Make a place to write to, once all earlier saves have ended."""

    def write(
        self, plan: Any, opened: Any, rank: int, pieces: Iterable[tuple[Portion, Iterable[memoryview]]]
    ) -> list[int]:
        """Write one rank's boxes of tensors, as `plan` and `open` have prepared, and return a checksum for each."""

    def discard(self) -> None:
        """Give the space back after a failure. It does not raise, since the first error is the one to report."""

    def commit(self, checksums: list[list[int]]) -> None:
        """Bring the checkpoint to the target in one step."""


class Save:
    """One rank's part of one checkpoint. Building it and `write` are both collective.

    With `snapshots` it copies the state, which may then change. `module` is the one that is trained.
    """

    def __init__(
        self,
        checkpoint: dict[str, Any],
        writer: CheckpointWriter,
        ranks: Ranks,
        *,
        module: nn.Module | None = None,
        snapshots: Snapshots | None = None,
    ) -> None:
        self._writer, self._rank, self._snapshots = writer, ranks.rank, snapshots
        self._what, self._checkpoint = f"save {writer.target.name}", checkpoint
        self._offered: dict[Portion, Tensor] = {}
        self._data: dict[Portion, list[Tensor]] = {}  # the parts of each piece that this rank writes
        self._slabs: list[Tensor] = []
        self._plan, writers = agree(ranks, self._what, lambda: self._offer(module), self._share_out)
        agree(ranks, self._what, lambda: self._take_share(writers))

    def _offer(self, module: nn.Module | None) -> Offer:
        self._checkpoint = embedded.extracted(self._checkpoint, module)
        offer, self._offered = make_offer(self._checkpoint, self._rank)
        return offer

    def _share_out(self, offers: list[Offer]) -> tuple[Any, dict[Portion, int | None]]:
        shares = Shares(offers)
        torch.save(remainder := shares.remainder(self._checkpoint), objects := io.BytesIO())
        return self._writer.plan(shares, remainder, objects.getvalue()), shares.writers

    def _take_share(self, writers: dict[Portion, int | None]) -> None:
        offered, self._offered, self._checkpoint = self._offered, {}, {}
        own = {piece: tensor for piece, tensor in offered.items() if writers.get(piece, self._rank) == self._rank}
        if self._snapshots is None:
            self._data = {piece: [tensor] for piece, tensor in own.items()}
        else:
            copies, self._slabs = self._snapshots.take(own.values())
            self._data = dict(zip(own, copies))

    def write(self, ranks: Ranks, job: Faults | None = None) -> None:
        """Write this rank's share, and commit the checkpoint. It breaks off if the job loses a rank."""
        is_first, writer = self._rank == 0, self._writer
        opened = agree(ranks, self._what, lambda: writer.open() if is_first else None, lambda results: results[0])
        checksums: list[list[int]] = []
        try:
            agree(ranks, self._what, lambda: self._write_share(opened, job), checksums.extend)
        except PipeError:
            if is_first:  # another rank that has given up waiting cannot know whether this one commits
                writer.discard()
            raise
        finally:
            if self._snapshots is not None:
                self._snapshots.spare = self._slabs
            self._data, self._slabs = {}, []
        agree(ranks, self._what, lambda: writer.commit(checksums) if is_first else None)

    def _write_share(self, opened: Any, job: Faults | None) -> list[int]:
        pieces = ((piece, _blocks(parts, job)) for piece, parts in self._data.items())
        return self._writer.write(self._plan, opened, self._rank, pieces)


def _blocks(parts: list[Tensor], job: Faults | None) -> Iterator[memoryview]:
    for part in parts:
        for block in flat_bytes(part.cpu()).split(BLOCK):
            if job is not None and job.has_lost_rank:
                raise PipeError("The job has lost a rank.")
            yield bytes_of(block)
