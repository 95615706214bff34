"""Keeps one module's tensors registered in the weight store, as they move and as hooks replace them."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torchmetrics import Metric

from lightning_pipe.comm import Topology
from lightning_pipe.comm.objects import first_by_key
from lightning_pipe.errors import PipeConfigError
from lightning_pipe.graph.weights import Weights
from lightning_pipe.weights import aliases
from lightning_pipe.weights.building.deferred import allocate
from lightning_pipe.weights.inventory import agreeing
from lightning_pipe.weights.remote import Remote, give_up
from lightning_pipe.weights.store import registration
from lightning_pipe.weights.store.cells import Recipe, Ref, StoreCell
from lightning_pipe.weights.store.store import store_of
from lightning_pipe.weights.store.syncing import align_replicas, rebind_views
from lightning_pipe.weights.structure import Structure
from lightning_pipe.weights.tensor.styles import is_on_tensor_axis
from lightning_pipe.weights.transfer import send

Holders = dict[str, frozenset[int]]


class _Tensors(dict):
    """The module's weights by name. Looking up a dependent's name works too, though iteration leaves dependents out."""

    dependents: dict[str, Tensor]

    def __missing__(self, name: str) -> Tensor:
        return self.dependents[name]


class Holdings(Weights):
    """The module's weights and their holders, extended by the dependents, which a step may use like weights."""

    def __post_init__(self) -> None:
        self.dependents: dict[str, list[tuple[Tensor, StoreCell]]] = {}
        super().__post_init__()

    def rebind(self, tensors: dict[str, Tensor]) -> None:
        super().rebind(listed := _Tensors(tensors))
        listed.dependents = {name: shown[0][0] for name, shown in self.dependents.items()}
        self.names |= {id(tensor): name for name, shown in self.dependents.items() for tensor, _ in shown}

    def track(self, dependents: dict[str, list[tuple[Tensor, StoreCell]]]) -> None:
        if dependents or self.dependents:
            if dependents:
                self.holders = {name: self.holders[name] for name in self.tensors}
                self.holders |= {name: shown[0][1].holders for name, shown in dependents.items()}
                self._common_holders.clear()
            self.dependents = dependents
            self.rebind(self.tensors)


class Membership:
    """Registers one module's tensors in the store, and knows which of them are tied or are copies of others.

    Building it is collective, and closes the store if an earlier run has left it open.
    """

    def __init__(self, module: nn.Module, topology: Topology) -> None:
        self.module, self.topology, self.store = module, topology, store_of(topology)
        registration.close_stores(self.store, aliases.named_tensors(module).values())
        self._number = self.store.number_of(module)
        self.structure = Structure(module)
        self.has_changed = False  # on any rank of this pipeline, since the tensors were placed
        self.ties: aliases.Ties = {}
        self.leaders: dict[str, str] = {}  # for the tensors that are copies of others
        self.renormed: set[str] = set()  # weights that the step rewrites, and that can therefore have no copies
        self._attributes: dict[str, str] = {}

    def is_member(self, tensor: Tensor) -> bool:
        return (handle := self.store.table.find(tensor)) is not None and handle.cell.key is not None and not handle.path

    def holders_of(self, tensor: Tensor) -> frozenset[int]:
        return self.store.table.handles[id(tensor)].cell.holders

    def find_aliases(self, tensors: Mapping[str, Tensor], derived: Mapping[str, str]) -> None:
        """Find the weights that share memory (`ties`) or are copies of others (`leaders`), to place them together.

        Collective. `derived` maps attributes such as `weight_norm`'s to the parameters that they are computed from.
        """
        own = aliases.ties_through_data(tensors), dict(derived)
        ties, self._attributes = self.topology.world.reduce_object(own, _firsts, what="the tied weights")
        self.ties = {name: tie for name, tie in (self.ties | ties).items() if name in tensors and tie[0] in tensors}
        tables = aliases.renormed_tables(self.module)
        self.renormed = {name for name, tensor in tensors.items() if id(tensor) in tables}
        if self.renormed and self.topology.replicas.size > 1:
            raise PipeConfigError(
                f"`{min(self.renormed)}` has a max_norm, so each replica would rewrite only the rows that it looks up, "
                "and they would drift apart. Leave out max_norm and call `weight.data.renorm_(2, 0, max_norm)` in "
                "on_train_batch_start, or train without replicas."
            )
        self.leaders = aliases.copies_within(self.module)
        for name, tensor in tensors.items():
            handle = self.store.table.find(tensor)
            if (leader := handle and handle.cell.leader) and leader[0] == self._number and leader[1] != name:
                self.leaders[name] = leader[1]
        self.leaders = {name: other for name, other in self.leaders.items() if name in tensors and other in tensors}

    def with_ties(self, holders: Holders) -> Holders:
        """A copy of `holders` in which parameters that share memory have the same ranks, the union of theirs.

        An embedding with `max_norm` is first limited to one rank, since lookups rewrite it.
        """
        holders = dict(holders)
        holders |= {name: frozenset({min(holders[name])}) for name in self.renormed & holders.keys()}
        for name, (first, _) in self.ties.items():
            holders[first] |= holders[name]
        return holders | {name: holders[first] for name, (first, _) in self.ties.items()}

    def enter(self, tensors: Mapping[str, Tensor], holders: Holders, divided: Iterable[str]) -> None:
        """Register the module's tensors in the store, once each is on the ranks in `holders`. Collective.

        `divided` names those that are DTensors over the tensor ranks.
        """
        store, divided = self.store, set(divided)
        store.entries += 1
        store.module_number = self._number
        in_metrics = {
            id(each)
            for part in self.module.modules()
            if isinstance(part, Metric)
            for each in aliases.named_tensors(part).values()
        }
        cells = {}
        for name, tensor in tensors.items():
            if id(tensor) in in_metrics or (isinstance(tensor, DTensor) and not is_on_tensor_axis(tensor)):
                continue
            weight_id, (first, order) = (self._number, name), self.ties.get(name, (name, None))
            if order is None:
                leader = self._number, self.leaders.get(name, name)
                cells[name] = StoreCell(name, holders[name], name in divided, leader, ("weight", store.entries, name))
                registration.enter(store, tensor, cells[name], weight_id)
                continue
            if not isinstance(tensor, (Remote, DTensor)):
                tensor.data = tensors[first].detach().permute(order)
            registration.enter(
                store, tensor, cells[first], weight_id, (Recipe(Tensor.permute, (Ref(None), order), {}),)
            )
        self._enter_attributes(holders)
        self.has_changed = False

    def have_moved(self, tensors: Mapping[str, Tensor], holders: Holders) -> None:
        self._notice_replacements()
        for name, tensor in tensors.items():
            if name in self.ties and not isinstance(tensor, Remote):
                tensor.data = tensors[self.ties[name][0]].detach().permute(self.ties[name][1])
            if (handle := self.store.table.find(tensor)) is not None:
                self.store.table.attach(tensor, handle.cell, handle.path)
                if not handle.path and handle.cell.holders != holders[name]:
                    handle.cell.holders = holders[name]
                    rebind_views(self.store, handle.cell, None if isinstance(tensor, Remote) else tensor.detach())

    def _enter_attributes(self, holders: Holders) -> None:
        store, found = self.store, []
        for path, part in self.module.named_modules():
            for key, value in vars(part).items():
                name = f"{path}.{key}".removeprefix(".")
                if (
                    isinstance(value, Tensor)
                    and (weight := self._attributes.pop(name, None))
                    and not store.table.find(value)
                ):
                    cell = StoreCell(
                        name, holders[weight], False, (self._number, weight), ("derived", store.entries, name)
                    )
                    registration.enter(store, value, cell)
                if isinstance(value, Tensor) and store.table.find(value):
                    found.append((vars(part), key, value))
        self.structure = Structure(self.module)
        self.structure.include(found)

    def take_in_copies(self, owners: Iterable[Any]) -> None:
        """Split the model's copies that `owners` keep, such as a callback's moving average, like the model. Collective.

        Each of their tensors joins the store, and keeps its data only on the holders of the original.
        """
        store, world = self.store, self.topology.world
        pairs: dict[Any, Any] = {}
        for tensor, original in aliases.copies_beside(self.module, owners):
            handle = store.table.find(original)
            if handle and handle.cell.holders != store.stages and not store.table.find(tensor) and not tensor.is_meta:
                pairs[f"{len(pairs)} {handle.cell.name}"] = tensor, handle
        # A copy that only some ranks have stays whole.
        if len(world.distinct(list(pairs), what="the copies of the model")) > 1 or not pairs:
            return
        store.entries += 1
        tensors = {name: tensor for name, (tensor, _) in pairs.items()}
        alike = agreeing(tensors, {name: list(range(world.size)) for name in pairs}, world)
        for name, (tensor, handle) in pairs.items():
            cell = StoreCell(
                handle.cell.name, handle.cell.holders, False, handle.weight_id, ("copy", store.entries, name)
            )
            is_held = store.stage in cell.holders
            if len(alike[name]) < world.size:
                send(tensor, world, 0, is_held, tensor.device)
            allocate(tensor) if is_held else give_up(tensor, cell.name, store.owner(cell.holders))
            registration.enter(store, tensor, cell)

    def open(self, is_resting: bool) -> None:
        self._notice_replacements()
        self.store.open(is_resting)

    def align(self, with_gradients: bool) -> None:
        """Give all replicas the changes that hooks made to weights on only some. Collective over the replicas."""
        if self.topology.replicas.size > 1:
            self.has_changed = align_replicas(self.store, with_gradients, self.has_changed)

    def agree_on_changes(self) -> None:
        """Tell all replicas, through `has_changed`, if a hook has replaced a submodule or tensor on any. Collective."""
        self.has_changed = any(self.topology.replicas.distinct(self.has_changed, what="the model"))

    def _notice_replacements(self) -> None:
        for old, new in self.structure.replacements(with_attributes=True):
            if isinstance(old, Tensor) and isinstance(new, Tensor):
                registration.replace_tensor(self.store, old, new)

    def close(self) -> None:
        """Close the store after a hook, which passes on its writes. Collective over the pipeline and its tensor ranks.

        It sets `has_changed` if the hook has added or replaced a submodule, parameter or buffer on any of them.
        """
        is_new = bool(list(self.structure.replacements(with_attributes=False))) or self.structure.is_rebuilt
        self.has_changed |= self.store.close(is_new)


def _firsts(one: tuple[dict, dict], other: tuple[dict, dict]) -> tuple[dict, dict]:
    return first_by_key(one[0], other[0]), first_by_key(one[1], other[1])
