"""Plans under a memory limit, for equal layers whose weights cannot move, as under a tensor axis."""

import pytest
import torch

from lightning_pipe.options import Options
from lightning_pipe.plan.costs import machine_of
from lightning_pipe.plan.fitting import Cutting, Problem
from lightning_pipe.plan.memory import Sizes, WeightSize
from lightning_pipe.plan.pieces import Piece
from lightning_pipe.plan.usage import Usage
from lightning_pipe.schedule import Layout, StageCost

RANKS, LAYERS, MICROBATCHES = 4, 24, 16
INTERLEAVED = Layout("interleaved", tuple(range(0, LAYERS, 3)), (0, 1, 2, 3) * 2)


def layer(index, is_recomputed):
    cost, name = StageCost(input_grad=1 + is_recomputed, activation=100), f"layers.{index}"
    tensors = {"given": (index,), "saved": (index,), "made": (index + 1,), "sizes": {index + 1: 4}}
    call = Usage(cost, inner=100, forward=100, unit=name, is_recomputed=is_recomputed, **tensors)
    return Piece(name, {name: None}, cost, calls=[call])


def solved(limit, recomputes_all=False):
    pieces = [layer(index, recomputes_all) for index in range(LAYERS)]
    sizes = Sizes({piece.name: WeightSize(10, 10) for piece in pieces})
    machine, cuttings = machine_of(torch.device("cpu")), [Cutting(MICROBATCHES)]
    return Problem(
        pieces, sizes, Options(), RANKS, machine, limit, cuttings, 0, lambda _: 0, layout=INTERLEAVED
    ).solve()


@pytest.mark.parametrize("limit", range(600, 2400, 300))
def test_waiting_for_memory_is_not_preferred_to_recomputing_everything(limit):
    chosen, recomputing = solved(limit), solved(limit, recomputes_all=True)
    assert max(chosen.needed, recomputing.needed) <= limit
    assert chosen.time <= recomputing.time
