"""Makes every tensor that outlives a batch real on all ranks of the pipeline."""

from collections import defaultdict

import torch
from torch import Tensor

from lightning_pipe.comm import Group
from lightning_pipe.comm.objects import first_by_key
from lightning_pipe.engine.distributed_tensors import whole
from lightning_pipe.replay.placeholder import spec_of
from lightning_pipe.replay.tape import ValueId
from lightning_pipe.replay.values import Values, make_ordinary


def settle(values: Values, pipeline: Group, device: torch.device, notes: dict | None = None) -> dict:
    """What nobody logged, kept or returned is gone by now, and so never travels. Returns all ranks' `notes`."""
    alive = list(values)
    data = {value.id: value.tensor.detach() for value, _ in alive if value.real}
    lacking = [value.id for value, _ in alive if not value.real]
    wanted, noted = pipeline.reduce_object((dict.fromkeys(lacking), notes or {}), _joined, what="the end of the step")
    if wanted:
        offers = {identity: (pipeline.rank, *spec_of(data[identity])[:3]) for identity in wanted if identity in data}
        offered, kinds = pipeline.reduce_object(offers, first_by_key, what="the step's results"), defaultdict(list)
        for identity, (source, shape, dtype, on_cpu) in offered.items():
            kinds[source, dtype, torch.device("cpu") if on_cpu else device].append((identity, torch.Size(shape)))
        for (source, dtype, place), items in kinds.items():
            _share(items, dtype, place, data, pipeline, source)
    values.clear()
    for value, handle in alive:
        if value.id in data:
            make_ordinary(handle, data[value.id])
    return noted


def _joined(one: tuple[dict, dict], other: tuple[dict, dict]) -> tuple[dict, dict]:
    return first_by_key(one[0], other[0]), first_by_key(one[1], other[1])


def _share(
    items: list[tuple[ValueId, torch.Size]],
    dtype: torch.dtype,
    device: torch.device,
    data: dict[ValueId, Tensor],
    pipeline: Group,
    source: int,
) -> None:
    sizes = [shape.numel() for _, shape in items]
    if pipeline.rank == source:
        flat = torch.cat([whole(data[identity]).to_dense().reshape(-1) for identity, _ in items])
    else:
        flat = torch.empty(sum(sizes), dtype=dtype, device=device)
    pipeline.broadcast(flat, source)
    for (identity, shape), part in zip(items, flat.split(sizes)):
        if identity not in data:
            data[identity] = part.view(shape).clone()
