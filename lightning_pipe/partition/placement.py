"""Puts each weight on the ranks that hold it, and moves it when the plan changes."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torchmetrics import Metric

from lightning_pipe.comm import Group, Topology
from lightning_pipe.errors import PipeConfigError
from lightning_pipe.options import Options
from lightning_pipe.partition.plan import declared_pieces, make_plan
from lightning_pipe.partition.remote import Remote, give_up, take_over
from lightning_pipe.partition.units import UnitTree, resolve_split_points
from lightning_pipe.replay.weights import Weights

Holders = dict[str, frozenset[int]]


class Placement:
    """Building it splits the module, by the order and size of its parts, since no batch has been seen yet.

    The module may be whole, or split already by any earlier layout. Collective over the world.
    """

    def __init__(self, module: nn.Module, topology: Topology, options: Options) -> None:
        self.module, self.topology = module, topology
        self.split_points = resolve_split_points(module, options.split_points)
        size = topology.pipeline.size
        everything: dict[str, Tensor] = {**dict(module.named_parameters()), **dict(module.named_buffers())}
        present = _take_stock(everything, topology.world)
        names = {id(tensor): name for name, tensor in everything.items()}
        tree = UnitTree(module, names).divided(options.expected_stages(size), self.split_points)
        in_units = {name for unit in tree.units.values() for name in unit.weights}
        # Metrics are computed outside the step too, so every rank keeps the networks inside them.
        metrics = [part for part in module.modules() if isinstance(part, Metric)]
        in_metrics = {names[id(each)] for metric in metrics for each in (*metric.parameters(), *metric.buffers())}
        placed = {
            name: tensor
            for name, tensor in everything.items()
            if isinstance(tensor, nn.Parameter) or (name in in_units and name not in in_metrics)
        }
        self.pinned = frozenset(in_metrics & placed.keys())
        self._buffer_slots = {
            name: (vars(module.get_submodule(name.rpartition(".")[0]))["_buffers"], name.rpartition(".")[2])
            for name, tensor in placed.items()
            if not isinstance(tensor, nn.Parameter)
        }
        self.tree = UnitTree(module, {id(tensor): name for name, tensor in placed.items()}, list(tree.opened))
        holders = dict.fromkeys(everything, frozenset(range(size)))
        if size > 1:
            movable = {name: tensor for name, tensor in placed.items() if name not in self.pinned}
            holders |= self._earlier_holders(movable, present) or self._first_holders(movable, options)
        self._distribute(everything, holders, present)
        self.weights = Weights(topology.pipeline.rank, placed, {name: holders[name] for name in placed})

    def _earlier_holders(self, tensors: Mapping[str, Tensor], present: Mapping[str, list[int]]) -> Holders | None:
        """Where the weights are now, if the module is already split in a way that fits this topology."""
        size, replicas = self.topology.pipeline.size, self.topology.replicas.size
        holders = {name: frozenset(rank // replicas for rank in present[name]) for name in tensors}
        fits = all(len(present[name]) == len(ranks) * replicas for name, ranks in holders.items())
        is_split = all(any(rank not in ranks for ranks in holders.values()) for rank in range(size))
        return holders if fits and is_split else None

    def _first_holders(self, tensors: Mapping[str, Tensor], options: Options) -> Holders:
        pieces = declared_pieces(self.tree.units, tensors)
        size, options = self.topology.pipeline.size, replace(options, activation_memory=1.0)
        if self.split_points:
            # They follow the order of execution, which may not be that of declaration.
            with suppress(PipeConfigError):
                return make_plan(pieces, list(tensors), options, self.split_points, size, 1).holders
        ranks = min(size, len(pieces))
        if not ranks:
            raise PipeConfigError(f"{type(self.module).__name__} has no parameters to split. Use one device.")
        return make_plan(pieces, list(tensors), Options(schedule="gpipe"), (), ranks, 1).holders

    def _distribute(self, tensors: Mapping[str, Tensor], holders: Holders, present: Mapping[str, list[int]]) -> None:
        topology = self.topology
        pipeline, replicas = topology.pipeline, topology.replicas
        for name, tensor in tensors.items():
            is_mine = pipeline.rank in holders[name]
            wanted = {stage * replicas.size + replica for stage in holders[name] for replica in range(replicas.size)}
            if not wanted <= set(present[name]):
                self._broadcast(tensor, topology.world, present[name][0], keep=is_mine)
            elif len(holders[name]) > 1:
                self._broadcast(tensor, pipeline, min(holders[name]), keep=is_mine)
            if is_mine:
                self._broadcast(tensor, replicas, 0, keep=True)
            else:
                give_up(tensor, name, self._owner(holders[name]))
        # Constants that are not buffers, such as a random projection, must agree along the pipeline too.
        loose = [
            value
            for part in self.module.modules()
            for value in vars(part).values()
            if type(value) is Tensor and not value.requires_grad and not value.is_meta and not isinstance(part, Metric)
        ]
        for own, first in zip(loose, pipeline.broadcast_object(loose if pipeline.rank == 0 else None)):
            if own.shape == first.shape and own.layout is torch.strided and not torch.equal(own, first.to(own.device)):
                own.data = first.to(own.device)

    def _broadcast(self, tensor: Tensor, group: Group, source: int, keep: bool) -> None:
        """Bring the tensor to this rank's device, with the data that rank `source` of the group has."""
        device = self.topology.device
        has_data = not isinstance(tensor, Remote)
        if has_data and (keep or group.rank == source):
            data = tensor.detach().to(device)
        else:
            data = torch.empty_like(torch.empty_like(tensor.detach(), device="meta"), device=device)
        if group.size > 1:
            # Expanded buffers, such as position ids, cannot be written in place.
            data = data.contiguous() if 0 in data.stride() else data
            group.broadcast(data, source)
        if keep and (not has_data or data.device != tensor.device or data.data_ptr() != tensor.data_ptr()):
            take_over(tensor, data)

    def _owner(self, holders: frozenset[int]) -> str:
        stage = min(holders)
        return f"rank {self.topology.pipeline.ranks[stage]} (pipeline rank {stage})"

    def current_weights(self) -> Weights:
        """With the buffers that the modules have now."""
        tensors = self.weights.tensors
        if any(holder.get(key) is not tensors[name] for name, (holder, key) in self._buffer_slots.items()):
            now = {name: holder.get(key) for name, (holder, key) in self._buffer_slots.items()}
            self.weights.rebind(tensors | {name: buffer for name, buffer in now.items() if buffer is not None})
        return self.weights

    def move(self, holders: Holders, optimizers: Sequence[Optimizer]) -> None:
        """Collective over the pipeline. A weight takes its optimizer state along."""
        pipeline, weights = self.topology.pipeline, self.current_weights()
        holders = holders | {name: weights.holders[name] for name in self.pinned}
        for name, tensor in weights.tensors.items():
            before, after = weights.holders[name], holders[name]
            if not after <= before:
                source, is_new = min(before), pipeline.rank in after - before
                self._broadcast(tensor, pipeline, source, keep=is_new)
                states = [optimizer.state.get(tensor) for optimizer in optimizers] if pipeline.rank == source else None
                for optimizer, state in zip(optimizers, pipeline.broadcast_object(states, source)):
                    if is_new and state is not None:
                        optimizer.state[tensor] = state
            if pipeline.rank not in after:
                give_up(tensor, name, self._owner(after))
                for optimizer in optimizers:
                    optimizer.state.pop(tensor, None)
        self.weights = Weights(pipeline.rank, weights.tensors, holders)


def _take_stock(tensors: Mapping[str, Tensor], world: Group) -> dict[str, list[int]]:
    """Which ranks have the data of each tensor. Also checks that all have built the same model."""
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
    present = {name: [rank for rank, stock in enumerate(stocks) if stock[name][2]] for name in tensors}
    for name, ranks in present.items():
        if not ranks:
            raise PipeConfigError(f"`{name}` is on the meta device on every rank. Build the module with real weights.")
    return present
