"""Makes every tensor that outlives a batch real on all ranks of the pipeline."""

from collections import defaultdict

import torch
from torch import Tensor

from lightning_pipe.comm import Group
from lightning_pipe.replay.placeholder import spec_of
from lightning_pipe.replay.tape import ValueId
from lightning_pipe.replay.values import Values, make_ordinary
from lightning_pipe.runtime.distributed_tensors import whole


def settle(values: Values, pipeline: Group, device: torch.device) -> None:
    """What nobody logged, kept or returned is gone by now, and so never travels."""
    alive = list(values)
    data = {value.id: value.tensor.detach() for value, _ in alive if value.real}
    lacking = [value.id for value, _ in alive if not value.real]
    wanted = dict.fromkeys(identity for each in pipeline.all_gather_object(lacking) for identity in each)
    if wanted:
        offers = {identity: spec_of(data[identity])[:3] for identity in wanted if identity in data}
        for source, offered in enumerate(pipeline.all_gather_object(offers)):
            kinds = defaultdict(list)
            for identity, (shape, dtype, on_cpu) in offered.items():
                if wanted.pop(identity, False) is None:
                    kinds[dtype, torch.device("cpu") if on_cpu else device].append((identity, torch.Size(shape)))
            for (dtype, place), items in kinds.items():
                _share(items, dtype, place, data, pipeline, source)
    values.clear()
    for value, handle in alive:
        if value.id in data:
            make_ordinary(handle, data[value.id])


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
