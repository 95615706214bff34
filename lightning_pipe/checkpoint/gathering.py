"""Brings the whole checkpoint to rank 0's host memory, for a `CheckpointIO` plugin. It needs no shared storage."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from lightning_pipe.checkpoint import embedded
from lightning_pipe.checkpoint.agreement import agree
from lightning_pipe.checkpoint.shares import Offer, Portion, Shares, assembled, make_offer
from lightning_pipe.comm.together import Ranks
from lightning_pipe.tree import Path
from lightning_pipe.weights.shards import box_of


class Gathering:
    """A collective gather of a checkpoint. On rank 0, `result` is then the checkpoint as one device would have it.

    With `detached` it shares nothing with the training state, so it may be written while training goes on.
    """

    def __init__(self, checkpoint: dict[str, Any], ranks: Ranks, what: str, module: nn.Module, detached: bool) -> None:
        self.result: dict[str, Any] = {}
        self._checkpoint, self._rank, self._detached = checkpoint, ranks.rank, detached
        self._wholes: dict[Path, Tensor] = {}
        writers, rounds = agree(ranks, what, lambda: self._offer(module), self._share_out)
        own = [piece for piece in self._offered if writers.get(piece, self._rank) == self._rank]
        for index in range(rounds):  # one piece of each rank at a time, so that no rank copies its whole share
            agree(ranks, what, lambda: self._on_host(own[index : index + 1]), self._fill)  # noqa: B023
        agree(ranks, what, lambda: None, self._assemble)

    def _offer(self, module: nn.Module) -> Offer:
        self._checkpoint = embedded.extracted(self._checkpoint, module)
        offer, self._offered = make_offer(self._checkpoint, self._rank)
        return offer

    def _share_out(self, offers: list[Offer]) -> tuple[dict[Portion, int | None], int]:
        self._shares = shares = Shares(offers)
        for path, record in shares.records().items():
            self._wholes[path] = torch.empty(record.shape, dtype=record.dtype, device="cpu")
        return shares.writers, max(map(len, shares.pieces))

    def _on_host(self, pieces: list[Portion]) -> dict[Portion, Tensor]:
        return {piece: self._offered[piece].detach().cpu() for piece in pieces}

    def _fill(self, received: list[dict[Portion, Tensor]]) -> None:
        for piece, data in (item for each in received for item in each.items()):
            box_of(self._wholes[piece.path], piece.offsets, piece.sizes).copy_(data.reshape(piece.sizes))

    def _assemble(self, _: object) -> None:
        remainder = self._shares.remainder(self._checkpoint)
        tensors = zip(self._shares.records().values(), self._wholes.values())
        self.result = assembled(copy.deepcopy(remainder) if self._detached else remainder, tensors)
