"""Lets `lightning-pipe plan` capture a model too large for this machine, by leaving its weights without data."""

import copy
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from typing_extensions import override

from lightning_pipe.cli.tensor_costs import Roles, roles_in
from lightning_pipe.compat.bitsandbytes import named_scales
from lightning_pipe.graph.ir import Call, Value
from lightning_pipe.options import TensorOptions
from lightning_pipe.plan.costs import size_in_bytes
from lightning_pipe.plan.units import UnitTree
from lightning_pipe.runtime.trials import Trials
from lightning_pipe.weights.aliases import named_tensors
from lightning_pipe.weights.building.deferred import UnbuiltTensor
from lightning_pipe.weights.building.pretrained import Pretrained
from lightning_pipe.weights.placement import Placement
from lightning_pipe.weights.remote import Remote, give_up, meta_like, take_over
from lightning_pipe.weights.tensor.division import Division

T = TypeVar("T")
MOST_BUILT_BYTES = 1 << 30  # of weights that have no data yet
NOTICE = (
    "The model is too large to build here, so it was planned from its graph alone. Values that the step reads were "
    "zeros, and rows were taken to stay apart in calls that only a test by value can tell."
)
_OWNER = "no rank, since `plan` does not build so large a model"


def is_too_large(module: nn.Module) -> bool:
    unbuilt = (each for each in module.parameters() if each.is_meta or isinstance(each, UnbuiltTensor))
    return sum(map(size_in_bytes, unbuilt)) > MOST_BUILT_BYTES


class _Undivided(Division):
    """A stand-in for tensor parallelism in `lightning-pipe plan`: it checks the styles, but divides no weight."""

    def roles(self) -> Roles:
        return roles_in(self._layout, self._tensors)

    @override
    def divide(self, name: str) -> None:
        pass

    @override
    def apply_torch_styles(self, held: Collection[str], fetch: Callable[[str], None]) -> None:
        pass

    @override
    def install(self, store: Any) -> None:
        pass


class UndividedPlacement(Placement):
    """The placement in `lightning-pipe plan`: one process holds all weights, whole even under tensor parallelism."""

    division_class = _Undivided
    _division: _Undivided

    def roles(self) -> Roles:
        return self._division.roles()

    def opened_for(self, stages: int) -> tuple[nn.Module, ...]:
        """The modules that setup would open, so as to cut inside them, for a pipeline of this many stages."""
        return tuple(self._tree(()).divided(stages, ()).opened)

    def with_tensor_options(self, tensor: TensorOptions, opened: Sequence[nn.Module]) -> "UndividedPlacement":
        """Copy this placement with the tensor-parallel options `tensor`, for a candidate of the layout search.

        `opened` are the modules that the pipeline may cut inside. Raises if a real run's setup would refuse the
        options.
        """
        other = copy.copy(self)
        other._division = division = _Undivided(self.module, named_tensors(self.module), self.topology, tensor, opened)
        other.closed, other.divided, other.has_tensor_axis = division.closed, division.divided, division.is_active
        other.tree = self._tree([each for each in opened if each not in division.closed])
        return other

    def _tree(self, opened: Sequence[nn.Module]) -> UnitTree:
        return UnitTree(self.module, {id(each): name for name, each in self.weights.tensors.items()}, opened)


class UnbuiltPlacement(UndividedPlacement):
    """The placement for planning a very large model: deferred weights are never built, and become remote."""

    _scales: set[int] | None = None

    @override
    def _fill(self, name: str, tensors: Mapping[str, Tensor], pretrained: Pretrained) -> None:
        if self._scales is None:
            self._scales = set(map(id, named_scales(self.module).values()))
        tensor = tensors[name]
        if isinstance(tensor, UnbuiltTensor) and (isinstance(tensor, nn.Parameter) or id(tensor) in self._scales):
            give_up(tensor, name, _OWNER, self.topology.device)
        else:
            super()._fill(name, tensors, pretrained)


class UnbuiltTrials(Trials):
    """Runs trials while planning a model whose weights have no data, by giving each call temporary zeros for them."""

    has_weights = False

    @override
    def _isolated(self, call: Call, trial: Callable[[], T]) -> T:
        tensors = self.weights().tensors
        lent = [name for name in call.weights if isinstance(tensors[name], Remote)]
        try:
            for name in lent:
                take_over(tensors[name], torch.zeros_like(meta_like(tensors[name]), device=self.topology.device))
            return super()._isolated(call, trial)
        finally:
            for name in lent:
                give_up(tensors[name], name, _OWNER, self.topology.device)


def read_zeros(values: Sequence[Value]) -> None:
    """Answer a step's reads, such as `loss.item()`, with zeros, since a model without weights cannot be run."""
    for each in values:
        each.data = torch.zeros((), dtype=each.spec.dtype, device=each.spec.device).expand(each.spec.shape)
