"""Which ranks have the data of each tensor before the module is split, and whether their copies agree."""

from collections.abc import Mapping

from torch import Tensor, nn

from lightning_pipe.comm import Group
from lightning_pipe.comm.objects import first_by_key
from lightning_pipe.errors import PipeConfigError
from lightning_pipe.weights.building.deferred import fingerprint


def ranks_with_data(tensors: Mapping[str, Tensor], world: Group) -> dict[str, list[int]]:
    """For each name, the ranks on which the tensor is real or a deferred weight, and not meta or remote. Collective.

    Raises unless all ranks have built the same model.
    """
    for name, tensor in tensors.items():
        if nn.parameter.is_lazy(tensor):
            raise PipeConfigError(f"`{name}` is lazy and has no shape yet. Call the module on a batch before training.")
    kinds = world.tally(((name, (tuple(each.shape), each.dtype)) for name, each in tensors.items()), what="the model")
    if odd := min((name for (name, _), ranks in kinds.items() if len(ranks) < world.size), default=None):
        found = {rank: kind for (name, kind), ranks in kinds.items() if name == odd for rank in ranks}
        rank = next(rank for rank in range(world.size) if found.get(rank) != found.get(0))
        raise PipeConfigError(
            f"The ranks built different models: `{odd}` is {found.get(0, 'missing')} on rank 0 and "
            f"{found.get(rank, 'missing')} on rank {rank}. Every rank must build the whole module in the same way."
        )
    holders = world.tally((name for name, tensor in tensors.items() if not tensor.is_meta), what="the weights")
    return {name: holders.get(name, []) for name, _ in kinds}


def agreeing(tensors: Mapping[str, Tensor], copies: Mapping[str, list[int]], world: Group) -> dict[str, frozenset[int]]:
    """For each tensor, which of the ranks that have it (`copies`) have the same value as the lowest of them.

    Those need not be sent it. Collective over the world.
    """
    own = {name: fingerprint(tensors[name]) for name, ranks in copies.items() if len(ranks) > 1 and world.rank in ranks}
    first = world.reduce_object(own, first_by_key, what="the weights' values")
    alike = world.tally((name for name in own if own[name] == first[name]), what="the weights' values")
    return {name: frozenset(alike.get(name, ranks)) for name, ranks in copies.items()}
