"""Which ranks hold which of the model's tensors."""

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
    """A submodule whose call is one node and runs on one rank, with its name and the names of its weights."""

    name: str
    module: nn.Module
    weights: tuple[str, ...]


@dataclass
class Weights:
    """The model's weights by name, with the ranks that hold each: the parameters, and the buffers inside units."""

    rank: int
    tensors: dict[str, Tensor]
    holders: dict[str, frozenset[int]]
    names: dict[int, str] = field(init=False)
    _common_holders: dict[Iterable[str], frozenset[int]] = field(init=False, default_factory=dict)

    def __post_init__(self) -> None:
        self.rebind(self.tensors)

    def rebind(self, tensors: dict[str, Tensor]) -> None:
        """Replace the table of weights by name with the module's present `tensors`, as it may reassign buffers."""
        self.tensors = tensors
        self.names = {id(tensor): name for name, tensor in tensors.items()}

    def common_holders(self, names: Iterable[str]) -> frozenset[int]:
        """The ranks that hold every one of the named weights. It is cached, so `names` must be hashable."""
        if (found := self._common_holders.get(names)) is None:
            found = self._common_holders[names] = frozenset.intersection(*(self.holders[name] for name in names))
        return found

    def is_parameter(self, name: str) -> bool:
        return isinstance(self.tensors[name], nn.Parameter)
