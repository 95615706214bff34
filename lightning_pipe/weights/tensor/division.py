"""Turns the weights that a rank holds into DTensors, one at a time, and back when the layout changes."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from operator import or_
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import ParallelStyle, parallelize_module

from lightning_pipe.comm import Topology
from lightning_pipe.comm.objects import first_by_key
from lightning_pipe.compat import internals, module_hooks
from lightning_pipe.compat.devices import draw_without_broadcast
from lightning_pipe.compat.distributed import local_tensor
from lightning_pipe.errors import PipeConfigError
from lightning_pipe.options import TensorOptions
from lightning_pipe.weights.building.deferred import allocate, fingerprint, value_of
from lightning_pipe.weights.remote import give_up
from lightning_pipe.weights.structure import tensor_entries
from lightning_pipe.weights.tensor.axis import Axis
from lightning_pipe.weights.tensor.layers import Forward, restore_forward
from lightning_pipe.weights.tensor.layout import TensorLayout
from lightning_pipe.weights.tensor.styles import Styles, given_styles, is_on_tensor_axis, shipped_styles
from lightning_pipe.weights.transfer import send

_HAS_STYLE = "_has_parallel_style"  # a ParallelStyle cannot be applied twice, nor taken off
_REPLACEMENT = "replaced_by"


class Division:
    """Applies tensor parallelism to a module: makes its weights DTensors, and replaces its layers' `forward`.

    It updates `tensors`, the caller's dict of weights by name, with the DTensors. Building it is collective.
    """

    def __init__(
        self,
        module: nn.Module,
        tensors: dict[str, Tensor],
        topology: Topology,
        options: TensorOptions,
        opened: Collection[nn.Module],
    ) -> None:
        self._module, self._tensors, self._topology = module, tensors, topology
        self._mesh = topology.mesh["tensor_parallel"]
        draw_without_broadcast(self._mesh, topology.device)
        names = {id(tensor): name for name, tensor in tensors.items()}
        self._entries: dict[str, list[tuple[Any, str]]] = defaultdict(list)
        earlier = set()
        for part in module.modules():
            for table, key, tensor in tensor_entries([part]):
                if id(tensor) in names:
                    self._entries[names[id(tensor)]].append((table, key))
                    if isinstance(vars(part).get("forward"), Forward):
                        earlier.add(names[id(tensor)])
        divided = {name for name, tensor in tensors.items() if is_on_tensor_axis(tensor)}
        self._earlier = divided & earlier
        # Those that torch's styles made, whose hooks tie them to their mesh.
        self._foreign: set[str] = topology.world.reduce_object(divided - earlier, or_, what="the tensor axis")
        self.is_active = options.size > 1 or bool(self._foreign)
        styles = self._styles(options)
        self._layout = TensorLayout(module, styles, options.size, options.sequence_parallel and bool(styles), opened)
        self._dimensions = {names[key]: dim for key, dim in self._layout.divisions().items()}
        self.closed = self._layout.closed() | {part for part in module.modules() if _has_torch_style(part)}
        for name in self._dimensions:
            if internals.has_gradient_hooks(tensors[name]) and not isinstance(tensors[name], DTensor):
                raise PipeConfigError(
                    f"`{name}` has a gradient hook, but is about to be replaced by a DTensor. Register the hook in "
                    "on_fit_start."
                )
        if both := sorted(self._foreign & self._dimensions.keys()):
            raise PipeConfigError(f"`{both[0]}` is a DTensor already. Leave it out of tensor_parallel_plan.")

    @property
    def divided(self) -> set[str]:
        """The names of the weights that are or will be split among tensor ranks.

        Those that a torch `ParallelStyle` in the plan has yet to split are left out.
        """
        return self._foreign | {name for name, dim in self._dimensions.items() if dim is not None}

    @property
    def distributed(self) -> set[str]:
        """The names of the weights that are DTensors on their holders. Collective over the world."""
        own = {name for name, tensor in self._tensors.items() if isinstance(tensor, DTensor)}
        return self._topology.world.reduce_object(own, or_, what="the tensor axis")

    def _styles(self, options: TensorOptions) -> Styles:
        if options.size == 1:
            return {}
        if options.plan is None and self._foreign:
            if options.sequence_parallel:
                raise PipeConfigError(
                    "sequence_parallel does not apply to a module that parallelises itself. Turn it off, and use "
                    "torch's SequenceParallel style."
                )
            return {}
        module = self._module
        styles = shipped_styles(module, options.size) if options.plan is None else given_styles(module, options.plan)
        if not styles:
            raise PipeConfigError(
                f"tensor_parallel_size={options.size} needs a plan, and {type(module).__name__} ships none. Give "
                "tensor_parallel_plan, such as {'mlp.up': 'colwise', 'mlp.down': 'rowwise'}, or parallelise the module "
                "in configure_model on `self.device_mesh['tensor_parallel']`."
            )
        return styles

    def keep_or_gather(self, wanted: Mapping[str, frozenset[int]], reloaded: Collection[str]) -> set[str]:
        """Keep the DTensors from an earlier run that suit the new placement, and gather the others into whole tensors.

        `wanted` has the global ranks that are to hold each tensor, and `reloaded` the tensors to be read from
        pretrained files, which are never kept. Returns the names of those kept.
        """
        world, tensors = self._topology.world, self._tensors
        own = {name: _describe(tensors[name]) for name in {*self._earlier, *self._foreign} if not tensors[name].is_meta}
        kept, size = set(), self._topology.tensor.size
        # Counted from its tensor group's first rank, a mesh is the same on many ranks, and travels once for them all.
        relative = ((name, _shifted(ranks, -(world.rank // size * size)), dim) for name, (ranks, dim) in own.items())
        found: dict[str, dict[int, Any]] = defaultdict(dict)
        for (name, mesh, divided), holders in world.tally(relative, what="the divided weights").items():
            found[name] |= {rank: (_shifted(mesh, rank // size * size), divided) for rank in holders}
        for name in (name for name in tensors if name in found):
            layouts = found[name]
            meshes = {rank: tuple(range(rank - rank % size, rank - rank % size + size)) for rank in wanted[name]}
            fits = name not in reloaded and all(layouts.get(rank, [None])[0] == each for rank, each in meshes.items())
            ranks, dim = layouts[min(layouts)]
            if name in self._foreign and not fits:
                raise PipeConfigError(
                    f"`{name}` was parallelised by a ParallelStyle, so it can neither move to other ranks nor be read "
                    "from pretrained_weights. Build the module anew and load a checkpoint, or use named styles."
                )
            if name in self._foreign and len(layouts) == world.size:
                self._align(name, world.rank in wanted[name])
            if name in self._foreign or (fits and self._dimensions.get(name, -1) == dim):
                kept.add(name)
                self._keep(name, world.rank in wanted[name])
            else:
                self._make_whole(name, ranks, dim)
        for part in self._module.modules():
            restore_forward(part)
        return kept

    def _keep(self, name: str, is_holder: bool) -> None:
        tensor = self._tensors[name]
        if not isinstance(tensor, DTensor):
            return
        if not is_holder:
            self._replace(name, torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"))
        elif name in self._foreign:
            allocate(local_tensor(tensor))
        elif not _uses_group(tensor, self._topology.tensor.process_group):
            local = tensor.to_local().detach().to(self._topology.device)
            self._replace(name, DTensor.from_local(local, self._mesh, tensor.placements))

    def _make_whole(self, name: str, ranks: tuple[int, ...], dim: int | None) -> None:
        world, tensor = self._topology.world, self._tensors[name]
        sources, shape = ranks[:1] if dim is None else ranks, list(tensor.shape)
        if dim is not None:
            shape[dim] //= len(ranks)
        shares = []
        for source in sources:
            shares.append(torch.empty(shape, dtype=tensor.dtype, device=self._topology.device))
            if source == world.rank:
                shares[-1].copy_(local_tensor(tensor).detach())
            world.broadcast(shares[-1], source)
        if isinstance(tensor, DTensor):
            self._replace(name, torch.cat(shares, dim or 0))

    def _align(self, name: str, is_holder: bool) -> None:
        """Give a DTensor that the script made with a `ParallelStyle` the same value on all stages and replicas.

        torch makes only the ranks of one tensor group agree.
        """
        topology, local = self._topology, local_tensor(self._tensors[name])
        own, share = fingerprint(local), topology.tensor.rank
        first = topology.world.reduce_object({share: own}, first_by_key, what="the divided weights")
        if any(topology.world.distinct(own != first[share], what="the divided weights")):
            if topology.pipeline.rank == 0:
                send(local, topology.replicas, 0, True, topology.device)
            send(local, topology.pipeline, 0, is_holder, topology.device)

    def divide(self, name: str) -> None:
        """Replace a whole weight by a DTensor with this rank's share, if its module has a style such as "colwise"."""
        tensor, group = self._tensors[name], self._topology.tensor
        if name in self._dimensions and not isinstance(tensor, DTensor):
            dim, data = self._dimensions[name], value_of(tensor)
            data = data if dim is None else data.chunk(group.size, dim)[group.rank]
            local = data.to(self._topology.device, memory_format=torch.contiguous_format, copy=True)
            self._replace(name, DTensor.from_local(local, self._mesh, [Replicate() if dim is None else Shard(dim)]))

    def apply_torch_styles(self, held: Collection[str], fetch: Callable[[str], None]) -> None:
        """Apply the torch `ParallelStyle` objects in `tensor_parallel_plan` to the modules that this rank holds.

        It goes one module at a time, and first calls `fetch` to give each of its weights its data.
        """
        for part, style in self._layout.styles.items():
            if not isinstance(style, ParallelStyle) or vars(part).get(_HAS_STYLE):
                continue
            known = {id(tensor): name for name, tensor in self._tensors.items()}
            own = {key: known[id(each)] for key, each in (*part.named_parameters(), *part.named_buffers())}
            if not all(name in held for name in own.values()):
                continue
            for name in own.values():
                fetch(name)
            parallelize_module(part, self._mesh, style)
            vars(part)[_HAS_STYLE] = True
            for key, tensor in (*part.named_parameters(), *part.named_buffers()):
                if tensor is not self._tensors[own[key]]:
                    self._put(own[key], tensor)

    def install(self, store: Any) -> None:
        """Give the divided modules their tensor-parallel `forward`. Call it when all weights are in place.

        While `store` is open, as in hooks, they run their original one.
        """
        self._layout.install(Axis(self._topology.tensor, store))

    def _replace(self, name: str, data: Tensor) -> None:
        old = self._tensors[name]
        self._put(name, nn.Parameter(data, old.requires_grad) if isinstance(old, nn.Parameter) else data)

    def _put(self, name: str, new: Tensor) -> None:
        old, self._tensors[name] = self._tensors[name], new
        for table, key in self._entries[name]:
            table[key] = new
        vars(old)[_REPLACEMENT] = new
        if not isinstance(old, DTensor):  # frees it, and whoever kept a reference gets an error for an answer
            give_up(old, name, "the DTensor that replaced it in the module")


def successor(tensor: Tensor) -> Tensor:
    """The DTensor that has replaced this weight in its module, or the weight itself if none has."""
    while _REPLACEMENT in vars(tensor):
        tensor = vars(tensor)[_REPLACEMENT]
    return tensor


def _describe(tensor: Any) -> tuple[tuple[int, ...], int | None]:
    """The ranks of a DTensor's mesh, and the dimension that it is sharded along, if any."""
    return tuple(tensor.device_mesh.mesh.flatten().tolist()), getattr(tensor.placements[0], "dim", None)


def _shifted(ranks: tuple[int, ...], by: int) -> tuple[int, ...]:
    return tuple(rank + by for rank in ranks)


def _uses_group(tensor: DTensor, group: Any) -> bool:
    try:
        return tensor.device_mesh.get_group() is group
    except RuntimeError:  # it was closed
        return False


def _has_torch_style(module: nn.Module) -> bool:
    origins = (getattr(hook, "__module__", None) or "" for hook in module_hooks.forward_hooks(module))
    return any(origin.startswith("torch.distributed.tensor") for origin in origins)
