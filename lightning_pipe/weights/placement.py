"""Decides which ranks hold each weight, and gives them its data: at setup, after a hook's change, for a new plan."""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from operator import or_
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.jit import ScriptModule
from torch.optim import Optimizer
from torchmetrics import Metric

from lightning_pipe.capture.deferred import Deferred
from lightning_pipe.comm import Topology
from lightning_pipe.compat import internals
from lightning_pipe.compat.bitsandbytes import named_scales, scales_of
from lightning_pipe.errors import PipeConfigError
from lightning_pipe.options import Options
from lightning_pipe.plan.costs import Machine, machine_of, size_in_bytes
from lightning_pipe.plan.stages import Plan, first_holders, make_plan, structural_pieces
from lightning_pipe.plan.units import UnitTree, resolve_split_points
from lightning_pipe.weights import attributes
from lightning_pipe.weights.aliases import named_tensors
from lightning_pipe.weights.building.deferred import UnbuiltTensor, allocate, compute_together, value_of
from lightning_pipe.weights.building.matching import listing
from lightning_pipe.weights.building.pretrained import Pretrained
from lightning_pipe.weights.building.resetting import reset_meta_tensors
from lightning_pipe.weights.inventory import agreeing, ranks_with_data
from lightning_pipe.weights.membership import Holders, Holdings, Membership
from lightning_pipe.weights.moving import move_weights
from lightning_pipe.weights.quantized import prepare_4bit_layers
from lightning_pipe.weights.remote import Remote, give_up, take_over
from lightning_pipe.weights.store.registration import dependents, move_dependents
from lightning_pipe.weights.structure import nearest, tensor_entries
from lightning_pipe.weights.tensor.division import Division
from lightning_pipe.weights.transfer import Delivery, deliver


class Placement:
    """Which ranks hold each weight of a module. Building it makes the first split, by the order and size of submodules.

    The module may be whole, deferred or split already. Each tensor gets its pretrained value, or else that of the first
    rank that has it. Collective over the world.

    With a tensor axis that split, `fixed_plan`, is final. `closed` has the modules that must never be opened.
    """

    tree: UnitTree
    weights: Holdings
    pinned: frozenset[str]
    division_class = Division

    def __init__(self, module: nn.Module, topology: Topology, options: Options) -> None:
        self.module, self.topology, self._options = module, topology, options
        self.split_points = resolve_split_points(module, options.split_points)
        self.members = Membership(module, topology)
        self.fixed_plan: Plan | None = None
        self.was_split = False
        self.closings = 0  # of the store, and so a count of the times that the script has had the module
        self.before_move: Callable[[], None] = lambda: None
        self.find_anchored: Callable[[], set[str]] = set  # those that this rank knows of
        everything = named_tensors(module)
        present = ranks_with_data(everything, topology.world)
        pretrained = Pretrained(module, options.pretrained_weights, options.pretrained_prefix, topology.world)
        prepare_4bit_layers(module, pretrained)
        if named_scales(module):  # packing makes new tensors
            present = ranks_with_data(everything := named_tensors(module), topology.world)
        self._place(everything, present, pretrained, None)

    def follow_changes(self) -> bool:
        """Give holders to the weights that hooks have added or replaced, and return whether the plan is out of date.

        Collective over the world.
        """
        prepare_4bit_layers(self.module)
        everything, members, world = named_tensors(self.module), self.members, self.topology.world
        before, parts = self.weights, (list(self.tree.units.values()), list(self.tree.opened))
        present = ranks_with_data(everything, world)
        foreign = world.tally(
            (name for name, each in everything.items() if not members.is_member(each)), what="the model"
        )
        # What some ranks have put in place counts, and not what the others still have there.
        present |= {
            name: [rank for rank in ranks if rank in present[name]] or present[name] for name, ranks in foreign.items()
        }
        staying = {name: members.holders_of(each) for name, each in everything.items() if name not in foreign}
        staying |= {name: before.holders[name] for name in foreign if name in self.pinned}
        self._place(everything, present, Pretrained.done(self.module, self._options.pretrained_weights, world), staying)
        after = self.weights
        is_same = parts == (list(self.tree.units.values()), list(self.tree.opened)) and all(
            before.holders.get(name) == after.holders[name]
            and (before.tensors[name] is each or not after.is_parameter(name))
            for name, each in after.tensors.items()
        )
        if not any(world.distinct(not is_same, what="the model")):
            self.weights = before
            before.rebind(after.tensors)
        self._track_dependents()
        return self.weights is not before

    def _place(
        self,
        everything: dict[str, Tensor],
        present: dict[str, list[int]],
        pretrained: Pretrained,
        staying: Holders | None,
    ) -> None:
        """Choose the holders of all the module's tensors, give them the data, and register the tensors in the store.

        `present` has the ranks that have each tensor now. `staying` is None at setup; after a hook's change it has the
        holders of the tensors that are to stay where they are.
        """
        module, topology, options, members = self.module, self.topology, self._options, self.members
        size = topology.pipeline.size
        if blank := [name for name, ranks in present.items() if not ranks and name not in pretrained.entries]:
            self._initialize({name: everything[name] for name in blank})
            present |= {name: list(range(topology.world.size)) for name in blank}
        names = {id(tensor): name for name, tensor in everything.items()}
        points = self.split_points if staying is None else ()
        tree = UnitTree(module, names, () if staying is None else list(self.tree.opened))
        tree = tree.divided(options.expected_stages(size), points)
        self._division = self.division_class(module, everything, topology, options.tensor, tree.opened)
        self.closed, self.divided = self._division.closed, self._division.divided
        self.has_tensor_axis = self._division.is_active
        tree = UnitTree(module, names, [part for part in tree.opened if part not in self.closed])
        in_units = {name for unit in tree.units.values() for name in unit.weights}
        in_units |= {name for name, ranks in (staying or {}).items() if len(ranks) < size}
        # Metrics are computed outside the step too, so every rank keeps the networks inside them.
        metrics = [part for part in module.modules() if isinstance(part, Metric)]
        in_metrics = {names[id(each)] for metric in metrics for each in (*metric.parameters(), *metric.buffers())}
        placed = {
            name: tensor
            for name, tensor in everything.items()
            if isinstance(tensor, nn.Parameter) or (name in in_units and name not in in_metrics)
        }
        self.pinned = frozenset(in_metrics & placed.keys())
        self._buffer_entries = _buffer_entries(module, placed)
        self._script_entries = tensor_entries(part for part in module.modules() if isinstance(part, ScriptModule))
        self.tree = UnitTree(module, {id(tensor): name for name, tensor in placed.items()}, list(tree.opened))
        derived = attributes.derived_attributes(module, everything)
        derived = {path: found for path, found in derived.items() if not members.is_member(found[0])}
        members.find_aliases(everything, {path: name for path, (_, name) in derived.items()})
        holders = dict.fromkeys(everything, frozenset(range(size)))
        movable = {name: tensor for name, tensor in placed.items() if name not in self.pinned}
        if staying is not None:
            holders |= self._beside_others(movable, staying)
        elif size > 1:
            holders |= self._choose_holders(movable, present, options)
        holders = members.with_ties(holders)
        kept = self._division.keep_or_gather({name: self._ranks(holders[name]) for name in holders}, pretrained.entries)
        kept |= {name for name, ranks in (staying or {}).items() if ranks == holders[name] and name not in self.divided}
        self._distribute(everything, holders, present, pretrained, kept, list(derived.values()))
        self._division.install(members.store)
        self.distributed = set(self._division.distributed if self.has_tensor_axis else ())
        members.enter(everything, holders, self.distributed)
        placed = {name: everything[name] for name in placed}
        self.tree = UnitTree(module, {id(tensor): name for name, tensor in placed.items()}, list(tree.opened))
        self.weights = Holdings(topology.pipeline.rank, placed, {name: holders[name] for name in placed})
        if staying is None:
            move_dependents(members.store, {})
            self._track_dependents()

    def _beside_others(self, tensors: Mapping[str, Tensor], staying: Holders) -> Holders:
        """Choose holders after a hook has changed the module. Those in `staying` keep theirs.

        A new tensor goes to a rank of the weight whose name has the longest prefix in common with its own.
        """
        earlier = {name: self.weights.holders[name] for name in self.weights.tensors if name not in self.pinned}
        known = {name: staying[name] for name in tensors if name in staying}
        pool = earlier | {name: ranks for name, ranks in known.items() if isinstance(tensors[name], nn.Parameter)}
        return {name: known.get(name) or frozenset({max(pool[nearest(name, pool)])}) for name in tensors}

    def open(self, is_resting: bool) -> None:
        """Open the store, so that code outside a step can use the weights of all ranks.

        With `is_resting`, each replica has only a shard of the weights.
        """
        self.current_weights().track({})
        self.members.open(is_resting)

    def close(self) -> None:
        """Close the store after a hook: pass on its writes, and make other ranks' weights unreadable again.

        Collective over the pipeline and its tensor ranks.
        """
        self.members.close()
        self.closings += 1
        self._track_dependents()

    def take_in_copies(self, owners: Iterable[Any]) -> None:
        self.members.take_in_copies(owners)
        self._track_dependents()

    def _track_dependents(self) -> None:
        self.weights.track(dependents(self.members.store))

    def _initialize(self, tensors: Mapping[str, Tensor]) -> None:
        for name, tensor in tensors.items():
            if isinstance(tensor, Remote):
                raise PipeConfigError(
                    f"`{name}` was given to {tensor.owner}, but no rank has it now. Load a checkpoint."
                )
        reset_meta_tensors(self.module, tensors)
        if self.topology.world.rank == 0:
            warnings.warn(
                f"{listing(list(tensors))} were on the meta device, and got their values from `reset_parameters` and "
                "`_init_weights` alone. To keep what the constructor does too, build under `trainer.init_module()`.",
                stacklevel=2,
            )

    def _ranks(self, stages: frozenset[int]) -> frozenset[int]:
        """The global ranks that make up the pipeline ranks in `stages`, across all replicas and tensor ranks."""
        width = self.topology.world.size // self.topology.pipeline.size
        return frozenset(stage * width + offset for stage in stages for offset in range(width))

    def _choose_holders(
        self, tensors: Mapping[str, Tensor], present: Mapping[str, list[int]], options: Options
    ) -> Holders:
        topology, size = self.topology, self.topology.pipeline.size
        if not self.has_tensor_axis:
            earlier = self._earlier_holders(tensors, present)
            self.was_split = earlier is not None
            return earlier or first_holders(self.tree, tensors, options, self.split_points, size)
        self.fixed_plan = self.plan_by_structure(tensors, options, size, machine_of(topology.device))
        return {name: self.fixed_plan.holders[name] for name in tensors}

    def plan_by_structure(self, tensors: Mapping[str, Tensor], options: Options, ranks: int, machine: Machine) -> Plan:
        """Make the fixed plan, which a tensor axis needs at setup, from the sizes of the weights alone and no batch."""
        pieces = structural_pieces(self.tree.units, tensors, self.divided, options.tensor.size, machine)
        return make_plan(pieces, list(tensors), options, self.split_points, ranks, options.planned_microbatches(ranks))

    def _earlier_holders(self, tensors: Mapping[str, Tensor], present: Mapping[str, list[int]]) -> Holders | None:
        """The present holders of the weights, if an earlier run has split the module over as many ranks, or None."""
        size, replicas = self.topology.pipeline.size, self.topology.replicas.size
        holders = {name: frozenset(rank // replicas for rank in present[name]) for name in tensors}
        fits = all(ranks and len(present[name]) == len(ranks) * replicas for name, ranks in holders.items())
        # Ranks with the same share were replicas, or have built the whole module.
        shares = [frozenset(name for name, ranks in holders.items() if rank in ranks) for rank in range(size)]
        is_split = len(set(filter(None, shares))) == sum(map(bool, shares)) and len(tensors) not in map(len, shares)
        is_built = not any(self.topology.world.distinct(UnbuiltTensor in map(type, tensors.values()), what="the split"))
        return holders if fits and is_split and is_built else None

    def _distribute(
        self,
        tensors: Mapping[str, Tensor],
        holders: Holders,
        present: Mapping[str, list[int]],
        pretrained: Pretrained,
        kept: set[str],
        derived: Sequence[tuple[Tensor, str]],
    ) -> None:
        """Give each tensor its data on its holders, by sending, reading or replaying it, and make it remote elsewhere.

        Those named in `kept` need no sending. A weight that becomes a DTensor is replaced in `tensors`.
        """
        world, device, stage = self.topology.world, self.topology.device, self.topology.pipeline.rank
        unloaded = {name: ranks for name, ranks in present.items() if name not in pretrained.entries}
        unloaded = {name: ranks for name, ranks in unloaded.items() if name not in kept}
        transfers = self._transfers(tensors, holders, unloaded)

        def divide_if_held(transfer: Delivery) -> None:
            if stage in holders[transfer.name]:
                self._division.divide(transfer.name)

        def release(name: str) -> None:
            self._release(tensors[name], name, holders[name])

        for tensor, name in derived:
            self._release(tensor, name, holders[name])
        deliver(transfers, tensors, world, device, divide_if_held, release)
        held = dict.fromkeys(name for name in tensors if stage in holders[name])
        self._division.apply_torch_styles(held, lambda name: self._fill(name, tensors, pretrained))
        for name in held:
            self._fill(name, tensors, pretrained)
        self._rebind_scripts()
        pretrained.finish()
        attributes.allocate_attributes(self.module)
        # Once the module has run as a pipeline, only the rank that runs a unit has its attributes up to date.
        if all(len(ranks) in (0, world.size) for ranks in present.values()):
            for group in (self.topology.tensor, self.topology.pipeline):
                if group.size > 1:
                    attributes.share_constants(self.module, group)

    def _fill(self, name: str, tensors: Mapping[str, Tensor], pretrained: Pretrained) -> None:
        """Give a tensor that this rank holds its data on the device: read from a pretrained file, replayed, or copied.

        Of a divided weight, only this rank's share is kept.
        """
        device = self.topology.device
        if name in pretrained.entries and not isinstance(tensors[name], DTensor):
            take_over(tensors[name], pretrained.read(name, tensors[name], device))
        if scales := scales_of(tensors[name]):
            compute_together([tensors[name], *scales.values()])
        self._division.divide(name)
        if isinstance(tensor := tensors[name], DTensor):
            return
        if tensor.device != device and not isinstance(tensor, Remote):
            take_over(tensor, value_of(tensor).to(device))
        else:
            allocate(tensor)

    def _transfers(
        self, tensors: Mapping[str, Tensor], holders: Holders, present: Mapping[str, list[int]]
    ) -> list[Delivery]:
        """List the sends that give each holder the first rank's value of a tensor, where it has none or another.

        `present` has the ranks that have each tensor now. Ranks seeded alike built equal values, and need none.
        """
        world, wanted = self.topology.world, {name: self._ranks(holders[name]) for name in present}
        copies = {name: sorted({ranks[0], *wanted[name].intersection(ranks)}) for name, ranks in present.items()}
        return [
            Delivery(name, size_in_bytes(tensors[name]), min(ranks), wanted[name] - ranks, min(ranks) in wanted[name])
            for name, ranks in agreeing(tensors, copies, world).items()
            if wanted[name] - ranks
        ]

    def current_weights(self) -> Holdings:
        """The module's weights and their holders, updated for buffers reassigned since, as by `self.mean = ...`."""
        tensors = self.weights.tensors
        if any(table.get(key) is not tensors[name] for name, (table, key) in self._buffer_entries.items()):
            now = {name: table.get(key) for name, (table, key) in self._buffer_entries.items()}
            real = {name: each for name, each in now.items() if each is not None and type(each) is not Deferred}
            self.weights.rebind(tensors | real)
        return self.weights

    def anchored(self) -> set[str]:
        """The weights that a new plan must not move, such as those with gradient hooks. Collective over the world."""
        return self.topology.world.reduce_object(self.find_anchored(), or_, what="the weights that must stay")

    def is_profiled(self) -> bool:
        """Whether a profiler on any rank refers to weights, which then cannot move. Collective over the world."""
        is_free = all(map(internals.can_become, self.weights.tensors.values()))
        return not all(self.topology.world.distinct(is_free, what="the weights that must stay"))

    def move(self, plan: Plan, optimizers: Sequence[Optimizer]) -> None:
        """Move the weights and their optimizer state to the holders that the plan names. Collective over the pipeline.

        A copy of a weight that the step does not use, such as its moving average, goes where that weight goes.
        """
        self.before_move()
        pipeline, weights = self.topology.pipeline, self.current_weights()
        used = {name for pieces in plan.stages for piece in pieces for name in piece.weights}
        leaders = {name: other for name, other in self.members.leaders.items() if name not in used and other in used}
        after = plan.holders | {name: plan.holders[other] for name, other in leaders.items() if name in plan.holders}
        after = self.members.with_ties(after | {name: weights.holders[name] for name in self.pinned})
        move_weights(weights, after, optimizers, self.topology, self._release)
        self._rebind_scripts()
        self.members.have_moved(weights.tensors, after)
        wanted = {shown[0][1]: after[name] for name, shown in weights.dependents.items() if name in used}
        move_dependents(self.members.store, wanted)
        self.weights = Holdings(pipeline.rank, weights.tensors, {name: after[name] for name in weights.tensors})
        self._track_dependents()

    def _rebind_scripts(self) -> None:
        """Set TorchScript submodules' tensors again: they would not see that a weight got or lost its data in place."""
        for table, key, tensor in self._script_entries:
            table[key] = tensor

    def _release(self, tensor: Tensor, name: str, holders: frozenset[int]) -> None:
        """Free the tensor's data and make it remote, unless this rank is one of its holders."""
        if self.topology.pipeline.rank not in holders:
            give_up(tensor, name, self.members.store.owner(holders), self.topology.device)


def _buffer_entries(module: nn.Module, tensors: Mapping[str, Tensor]) -> dict[str, tuple[dict[str, Tensor], str]]:
    """Map each buffer among `tensors` to (its module's `_buffers` dict, its key), where a reassignment will show."""
    entries, buffers = {}, dict(module.named_buffers())
    for name in tensors:
        path, _, key = name.rpartition(".")
        if name in buffers and not isinstance(part := module.get_submodule(path), ScriptModule):
            entries[name] = internals.tensor_slots(part)[1], key
    return entries
