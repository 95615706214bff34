"""Estimates what follows a batch's last action: summing the gradients of tied copies, and the optimizer's step."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import pairwise

from torch import Tensor

from lightning_pipe.plan.costs import Machine, size_in_bytes
from lightning_pipe.plan.pieces import Piece
from lightning_pipe.schedule import Layout

_PASSES = 10  # over a weight's bytes in an optimizer's step: SGD makes 3, and unfused Adam about 20


class UpdateTime:
    """Estimates, for a layout, the time of the optimizer's step and of summing tied gradients.

    No schedule hides this time, so the rank with the most weights holds up all others.
    """

    def __init__(self, pieces: Sequence[Piece], weights: Mapping[str, Tensor], machine: Machine) -> None:
        self._machine, self._piece_count = machine, len(pieces)
        readers: dict[str, list[int]] = defaultdict(list)
        for position, piece in enumerate(pieces):
            for name in piece.weights:
                readers[name].append(position)
        self._bytes_by_readers: dict[tuple[int, ...], int] = defaultdict(int)
        for name, positions in readers.items():
            if name in weights and weights[name].requires_grad:
                self._bytes_by_readers[tuple(positions)] += size_in_bytes(weights[name])

    def __call__(self, layout: Layout) -> float:
        spans = pairwise([*layout.cuts, self._piece_count])
        rank_of = [rank for rank, span in zip(layout.placement, spans) for _ in range(*span)]
        times = [0.0] * (max(layout.placement) + 1)
        for positions, size in self._bytes_by_readers.items():
            holders = {rank_of[position] for position in positions}
            summing = size / self._machine.link_bytes if len(holders) > 1 else 0.0
            for rank in holders:
                times[rank] += summing + _PASSES * size / self._machine.memory_bytes
        return max(times)
