"""Brings the whole checkpoint to rank 0's host memory, for a `CheckpointIO` plugin. It needs no shared storage."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from lightning_pipe.checkpoint import embedded
from lightning_pipe.checkpoint.agreement import agree
from lightning_pipe.checkpoint.shares import Box, Offer, Shares, assembled, make_offer
from lightning_pipe.comm.together import Ranks
from lightning_pipe.tree import Path
from lightning_pipe.weights.shards import box_of


class Gathering:
    """Gathers all ranks' state into one ordinary checkpoint dict, `result`, on rank 0. Building it is collective.

    With `detached` the dict shares no memory with the training state, so it may be written while training goes on.
    """

    def __init__(self, checkpoint: dict[str, Any], ranks: Ranks, what: str, module: nn.Module, detached: bool) -> None:
        self.result: dict[str, Any] = {}
        self._checkpoint, self._rank, self._detached = checkpoint, ranks.rank, detached
        self._wholes: dict[Path, Tensor] = {}
        writers, rounds = agree(ranks, what, lambda: self._offer(module), self._choose_writers)
        own = [box for box in self._offered if writers.get(box, self._rank) == self._rank]
        for index in range(rounds):  # one box of each rank at a time, so that no rank copies its whole share
            agree(ranks, what, lambda: self._on_host(own[index : index + 1]), self._fill)  # noqa: B023
        agree(ranks, what, lambda: None, self._assemble)

    def _offer(self, module: nn.Module) -> Offer:
        self._checkpoint = embedded.extracted(self._checkpoint, module)
        offer, self._offered = make_offer(self._checkpoint, self._rank)
        return offer

    def _choose_writers(self, offers: list[Offer]) -> tuple[dict[Box, int | None], int]:
        self._shares = shares = Shares(offers)
        for path, record in shares.records().items():
            self._wholes[path] = torch.empty(record.shape, dtype=record.dtype, device="cpu")
        return shares.writers, max(map(len, shares.boxes))

    def _on_host(self, boxes: list[Box]) -> dict[Box, Tensor]:
        return {box: self._offered[box].detach().cpu() for box in boxes}

    def _fill(self, received: list[dict[Box, Tensor]]) -> None:
        for box, data in (item for each in received for item in each.items()):
            box_of(self._wholes[box.path], box.offsets, box.sizes).copy_(data.reshape(box.sizes))

    def _assemble(self, _: object) -> None:
        remainder = self._shares.remainder(self._checkpoint)
        tensors = zip(self._shares.records().values(), self._wholes.values())
        self.result = assembled(copy.deepcopy(remainder) if self._detached else remainder, tensors)
