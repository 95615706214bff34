"""Implements `sharding="parameters"`: between steps, a replica keeps only its shard of each weight and gradient.

The parameter stays the same object, since optimizers, callbacks and the placement refer to it. While it rests it has
no data, and forwards all operations to a DTensor that holds the shard.
"""

from collections import Counter
from collections.abc import Mapping
from functools import cache
from operator import attrgetter, or_
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Shard

from lightning_pipe.comm import Topology
from lightning_pipe.compat import internals
from lightning_pipe.compat.distributed import local_tensor
from lightning_pipe.compat.internals import GRADIENT_HOOK_TABLES
from lightning_pipe.operations import FREEZING, describe
from lightning_pipe.tree import replace_tensors
from lightning_pipe.weights.shards import (
    DATA_AXIS,
    RESTING_SHARD,
    TENSOR_AXIS,
    ShardDim,
    all_gather_in_place,
    choose_cut,
    local_of,
)
from lightning_pipe.weights.store.table import is_in_open_store

_OF_A_DTENSOR = ("to_local", "full_tensor", "redistribute", "placements", "device_mesh")
# These concern the next backward pass, which runs on the parameter itself.
_KEPT = frozenset({
    "requires_grad", "requires_grad=", "requires_grad_", "register_hook", "register_post_accumulate_grad_hook",
    *GRADIENT_HOOK_TABLES, *(f"{name}=" for name in GRADIENT_HOOK_TABLES),
})  # fmt: skip


def is_resting(weight: Tensor) -> bool:
    return hasattr(type(weight), RESTING_SHARD)


def _pass_on(cls: type, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
    name = describe(func).name
    if name in FREEZING and is_in_open_store(shard := vars(args[0]).get(RESTING_SHARD)):
        func(shard, *args[1:], **(kwargs or {}))  # so that the other ranks hear of it
    if name in _KEPT:
        with internals.without_subclass_overrides():
            return func(*args, **(kwargs or {}))
    subject = args[0] if args else None
    args, kwargs = replace_tensors((args, kwargs or {}), lambda each: vars(each).get(RESTING_SHARD, each))
    if name == "data=" and not is_in_open_store(args[0]):  # which would not reach the local tensor of a DTensor
        args[0].detach().copy_(args[1])
        return None
    result = func(*args, **kwargs)
    return subject if args and result is args[0] else result


@cache
def _resting_class(kind: type) -> type:
    passed_on = {name: property(attrgetter(f"{RESTING_SHARD}.{name}")) for name in _OF_A_DTENSOR}
    members = {"__slots__": (), "__torch_function__": classmethod(_pass_on), RESTING_SHARD: None}
    members["__deepcopy__"] = lambda self, memo: vars(self)[RESTING_SHARD].__deepcopy__(memo)
    members["__repr__"] = lambda self: repr(vars(self)[RESTING_SHARD])
    return type(f"ShardedWeights{kind.__name__}", (kind,), members | passed_on)


class ShardedWeights:
    """Shards this rank's weights over the replicas between steps, and gathers them for the next, much like FSDP.

    Those named in `left_whole` are never sharded. Building it is collective over all ranks.
    """

    def __init__(self, tensors: Mapping[str, Tensor], left_whole: frozenset[str], topology: Topology) -> None:
        self._topology = topology
        held = {name: each for name, each in tensors.items() if not each.is_meta}
        left_whole = left_whole.union(topology.world.reduce_object(_must_stay_whole(held), or_, what="sharding"))
        weights = [each for name, each in held.items() if isinstance(each, nn.Parameter) and name not in left_whole]
        self.cuts = {id(each): cut for each in weights if (cut := choose_cut(each, topology.replicas.size))}
        self._weights = [weight for weight in weights if id(weight) in self.cuts]
        self._meshes = topology.mesh[DATA_AXIS], topology.mesh[DATA_AXIS, TENSOR_AXIS]
        self._resting: list[tuple[Tensor, type, Tensor]] = []  # with its class, and the layout of its local data
        self.is_resting = False

    def _shard_of(self, tensor: Tensor, cut: ShardDim) -> Tensor:
        own = cut.shard(local_of(tensor.detach()).to_dense(), self._topology.replicas.rank)
        own = own.clone(memory_format=torch.contiguous_format)
        inner = tensor.placements if isinstance(tensor, DTensor) else ()
        strides = torch.empty(tensor.shape, device="meta").stride()
        mesh = self._meshes[bool(inner)]
        return DTensor.from_local(own, mesh, [Shard(cut.dim), *inner], shape=tensor.shape, stride=strides)

    @torch.no_grad()
    def shard(self) -> None:
        """Free the whole weights and gradients, and keep only this replica's shards until they are gathered again."""
        was_resting, self.is_resting = self.is_resting, True
        for weight in () if was_resting else self._weights:
            cut, local = self.cuts[id(weight)], _data_holder(weight)
            shard = nn.Parameter(self._shard_of(weight, cut), weight.is_floating_point() or weight.is_complex())
            if weight.grad is not None:
                shard.grad_dtype = weight.grad.dtype
                shard.grad, weight.grad = self._shard_of(weight.grad, cut), None
            self._resting.append((weight, type(weight), torch.empty_like(local, device="meta")))
            local.data = local.new_empty(0)
            vars(weight)[RESTING_SHARD] = shard
            weight.__class__ = _resting_class(type(weight))

    @torch.no_grad()
    def gather(self) -> None:
        """All-gather the whole weights from the replicas' shards, and drop the last step's gradients. Collective."""
        replicas, wholes = self._topology.replicas, []
        resting, self._resting, self.is_resting = self._resting, [], False
        for weight, kind, layout in resting:
            weight.__class__ = kind
            own, cut = local_of(vars(weight).pop(RESTING_SHARD)), self.cuts[id(weight)]
            _data_holder(weight).data = whole = torch.empty_like(layout, device=own.device)
            cut.shard(whole, replicas.rank).copy_(own)
            wholes.append((whole, cut))
        all_gather_in_place(wholes, replicas)


def leave_shards(module: nn.Module) -> None:
    """Permanently replace each sharded parameter of the module by the DTensor that holds this replica's shard.

    It is for a job that has failed under `sharding="parameters"`, whose weights can no longer be gathered.
    """
    for submodule in module.modules():
        for name, weight in list(submodule.named_parameters(recurse=False, remove_duplicate=False)):
            if is_resting(weight):
                setattr(submodule, name, vars(weight)[RESTING_SHARD].requires_grad_(weight.requires_grad))


def _data_holder(weight: Tensor) -> Tensor:
    return local_tensor(weight) if isinstance(weight, DTensor) else weight


def _must_stay_whole(held: Mapping[str, Tensor]) -> set[str]:
    """The names of the weights that cannot be sharded: subclasses, sparse ones, and those that share memory."""
    plain = {name: each for name, each in held.items() if type(each) in (nn.Parameter, Tensor, DTensor)}
    dense = {name: local_of(each) for name, each in plain.items() if each.layout is torch.strided}
    memory = {name: each.untyped_storage().data_ptr() for name, each in dense.items()}
    users = Counter(memory.values())
    return {name for name in held if name not in memory or users[memory[name]] > 1}
