"""Saves a checkpoint with every rank writing its own tensors. If any rank fails, no partial checkpoint is left."""

import io
from collections.abc import Iterable, Iterator
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from lightning_pipe.checkpoint import embedded
from lightning_pipe.checkpoint.agreement import agree
from lightning_pipe.checkpoint.location import Location
from lightning_pipe.checkpoint.reader import BLOCK, bytes_of
from lightning_pipe.checkpoint.shares import Box, Offer, Shares, make_offer
from lightning_pipe.checkpoint.snapshots import Snapshots, flat_bytes
from lightning_pipe.comm.faults import Faults
from lightning_pipe.comm.together import Ranks
from lightning_pipe.errors import PipeError


class CheckpointWriter(Protocol):
    """How a checkpoint is put on disk, as a file or as a folder. All ranks call `write`, and only rank 0 the rest."""

    target: Location

    def plan(self, shares: Shares, remainder: dict[str, Any], objects: bytes) -> Any:
        """Decide where on disk each rank's tensors go, and return what the ranks need to know of that. Runs on rank 0.

        `shares` says which rank writes which boxes. `remainder` is the checkpoint dict without those tensors, and
        `objects` is its pickle.
        """

    def open(self) -> Any:
        """Create the file or folder that the ranks write into. Called once all earlier saves have ended."""

    def write(self, plan: Any, opened: Any, rank: int, boxes: Iterable[tuple[Box, Iterable[memoryview]]]) -> list[int]:
        """Write one rank's boxes of tensors, and return a checksum for each.

        `plan` and `opened` are what rank 0's `plan` and `open` have returned.
        """

    def discard(self) -> None:
        """Delete what a failed save has written. It does not raise, since the first error is the one to report."""

    def commit(self, checksums: list[list[int]]) -> None:
        """Finish the save once all ranks have written: add the manifest, and make the checkpoint appear atomically."""


class Save:
    """One save of a checkpoint, on one rank. Building it decides who writes what, and `write` writes; both collective.

    With `snapshots` it first copies its tensors to host memory, so that `write` can run while training goes on.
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
        self._offered: dict[Box, Tensor] = {}
        self._data: dict[Box, list[Tensor]] = {}  # of each box that this rank writes, in consecutive segments
        self._slabs: list[Tensor] = []
        self._plan, writers = agree(ranks, self._what, lambda: self._offer(module), self._choose_writers)
        agree(ranks, self._what, lambda: self._take_share(writers))

    def _offer(self, module: nn.Module | None) -> Offer:
        self._checkpoint = embedded.extracted(self._checkpoint, module)
        offer, self._offered = make_offer(self._checkpoint, self._rank)
        return offer

    def _choose_writers(self, offers: list[Offer]) -> tuple[Any, dict[Box, int | None]]:
        shares = Shares(offers)
        torch.save(remainder := shares.remainder(self._checkpoint), objects := io.BytesIO())
        return self._writer.plan(shares, remainder, objects.getvalue()), shares.writers

    def _take_share(self, writers: dict[Box, int | None]) -> None:
        offered, self._offered, self._checkpoint = self._offered, {}, {}
        own = {box: tensor for box, tensor in offered.items() if writers.get(box, self._rank) == self._rank}
        if self._snapshots is None:
            self._data = {box: [tensor] for box, tensor in own.items()}
        else:
            copies, self._slabs = self._snapshots.take(own.values())
            self._data = dict(zip(own, copies))

    def write(self, ranks: Ranks, job: Faults | None = None) -> None:
        """Write this rank's tensors to disk, and have rank 0 complete the checkpoint once all have. Collective.

        `job` monitors failures: if it reports a dead rank, the write raises, and the partial files are deleted.
        """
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
        boxes = ((box, _blocks(segments, job)) for box, segments in self._data.items())
        return self._writer.write(self._plan, opened, self._rank, boxes)


def _blocks(segments: list[Tensor], job: Faults | None) -> Iterator[memoryview]:
    for segment in segments:
        for block in flat_bytes(segment.cpu()).split(BLOCK):
            if job is not None and job.has_lost_rank:
                raise PipeError("The job has lost a rank.")
            yield bytes_of(block)
