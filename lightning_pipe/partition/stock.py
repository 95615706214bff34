"""Which ranks have the data of each tensor before the module is split, and whether their copies agree."""

from collections.abc import Mapping

from torch import Tensor, nn

from lightning_pipe.comm import Group
from lightning_pipe.errors import PipeConfigError
from lightning_pipe.partition.deferred import fingerprint


def take_stock(tensors: Mapping[str, Tensor], world: Group) -> dict[str, list[int]]:
    """The ranks that have each tensor, or a record of it. Also checks that all have built the same model."""
    for name, tensor in tensors.items():
        if nn.parameter.is_lazy(tensor):
            raise PipeConfigError(f"`{name}` is lazy and has no shape yet. Call the module on a batch before training.")
    own = {name: (tuple(tensor.shape), tensor.dtype, not tensor.is_meta) for name, tensor in tensors.items()}
    stocks = world.all_gather_object(own)
    for rank, stock in enumerate(stocks):
        for name in sorted(stock.keys() | stocks[0].keys()):
            first, other = (each[name][:2] if name in each else "missing" for each in (stocks[0], stock))
            if first != other:
                raise PipeConfigError(
                    f"The ranks built different models: `{name}` is {first} on rank 0 and {other} on rank {rank}. "
                    "Every rank must build the whole module in the same way."
                )
    return {name: [rank for rank, stock in enumerate(stocks) if stock[name][2]] for name in stocks[0]}


def agreeing(tensors: Mapping[str, Tensor], copies: Mapping[str, list[int]], world: Group) -> dict[str, frozenset[int]]:
    """Of the ranks that `copies` lists for each tensor, those with the same value as the first."""
    own = {name: fingerprint(tensors[name]) for name, ranks in copies.items() if len(ranks) > 1 and world.rank in ranks}
    prints = world.all_gather_object(own)
    return {
        name: frozenset(rank for rank in ranks if prints[rank].get(name) == prints[ranks[0]].get(name))
        for name, ranks in copies.items()
    }
