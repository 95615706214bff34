"""Which ranks hold which of the model's tensors, as far as replay needs to know."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor, nn

from lightning_pipe.errors import PipeError


class RemoteWeightError(PipeError):
    """Code read a weight that another rank holds."""

    def __init__(self, message: str, names: tuple[str, ...] = ()) -> None:
        super().__init__(message)
        self.names = names


class Unit(NamedTuple):
    """A submodule that one rank runs whole."""

    name: str
    module: nn.Module
    weights: tuple[str, ...]


@dataclass
class Weights:
    """The parameters, and the buffers inside units. All other buffers are on every rank."""

    rank: int
    tensors: dict[str, Tensor]
    holders: dict[str, frozenset[int]]
    names: dict[int, str] = field(init=False)
    _whereabouts: dict[tuple[str, ...], tuple[frozenset[int], tuple[str, ...]]] = field(
        init=False, default_factory=dict
    )

    def __post_init__(self) -> None:
        self.rebind(self.tensors)

    def rebind(self, tensors: dict[str, Tensor]) -> None:
        """Modules may replace their buffers at any time."""
        self.tensors = tensors
        self.names = {id(tensor): name for name, tensor in tensors.items()}

    def whereabouts(self, names: tuple[str, ...]) -> tuple[frozenset[int], tuple[str, ...]]:
        """The ranks that can run a call on these weights, and the weights that they must borrow for it.

        If no rank holds all, the largest stays and the rest travel.
        """
        if (found := self._whereabouts.get(names)) is None:
            hosts = frozenset.intersection(*(self.holders[name] for name in names))
            hosts = hosts or self.holders[max(names, key=lambda name: self.tensors[name].numel())]
            found = self._whereabouts[names] = hosts, tuple(name for name in names if not hosts <= self.holders[name])
        return found

    def elsewhere(self, names: Iterable[str]) -> tuple[str, ...]:
        return tuple(name for name in names if self.rank not in self.holders[name])

    def is_parameter(self, name: str) -> bool:
        return isinstance(self.tensors[name], nn.Parameter)
