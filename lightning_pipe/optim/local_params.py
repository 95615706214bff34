"""Lets the user's optimizer step on *local parameters*: plain tensors for this rank's shards or master weights.

Outside `optimizer.step` it lists the module's own parameters, but keeps state only for this rank's shard of each.
"""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.optim import Optimizer

from lightning_pipe.comm import Topology
from lightning_pipe.errors import PipeError
from lightning_pipe.optim.optimizer_shards import OptimizerShard
from lightning_pipe.optim.sharded_weights import is_resting
from lightning_pipe.patching import replaced
from lightning_pipe.weights.shards import all_gather_in_place, box_of, copy_from, local_of

MASTER = "master_weight"  # kept in the weight's optimizer state, so that it moves and is saved along with that
_SET_BY_SCALER = ("grad_scale", "found_inf")


class LocalParams:
    """Makes an optimizer update this rank's shards or fp32 master weights, by swapping them in during its `step`.

    `shards()` returns what this rank updates of each weight, by the weight's id.
    """

    def __init__(
        self, optimizer: Optimizer, topology: Topology, shards: Callable[[], Mapping[int, OptimizerShard]]
    ) -> None:
        self.optimizer, self.shards, self._topology = optimizer, shards, topology
        self._checked: set[int] = set()
        self._mastered: set[int] = set()  # not the unused weights: an optimizer cannot load a state of a master alone
        for shard in self._own_shards():
            narrow_state(optimizer.state, shard)  # some optimizers make it as they are built

    def _own_shards(self) -> list[OptimizerShard]:
        shards, groups = self.shards(), self.optimizer.param_groups
        return [shards[id(weight)] for group in groups for weight in group["params"] if id(weight) in shards]

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """A context in which `optimizer.step` updates this rank's shards or fp32 master weights, then copies them back.

        They go back into the module's own weights. The step's closure runs beforehand, on those.
        """
        own_step = self.optimizer.step

        def step(closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
            if closure is not None:
                with torch.enable_grad():
                    loss = closure()
                kwargs["closure"] = lambda: loss
            return self._update(lambda: own_step(**kwargs))

        with replaced(self.optimizer, "step", step):
            yield

    @contextmanager
    def for_loading(self) -> Iterator[None]:
        """A context in which `optimizer.load_state_dict` casts state to the dtype and device that the update works in.

        torch would follow the module's weights, which is wrong with fp32 master weights or CPU offload.
        """
        blanks = [(shard.weight, _blank(shard, shard.device)) for shard in self._own_shards()]
        with _swapped(self.optimizer, blanks):
            yield

    def _update(self, step: Callable[[], Any]) -> Any:
        shards = [shard for shard in self._own_shards() if shard.weight.requires_grad or shard.weight.grad is not None]
        with torch.no_grad():
            fetched = deque(map(self._fetch, shards))
            if any(shard.device != self._topology.device for shard in shards):
                torch.accelerator.current_stream(self._topology.device).synchronize()
            pairs = [(shard, self._local_param(shard, *fetched.popleft())) for shard in shards]
        for name in _SET_BY_SCALER if shards else ():
            if isinstance(value := vars(self.optimizer).get(name), Tensor):
                setattr(self.optimizer, name, value.to(shards[0].device))
        with _swapped(self.optimizer, [(shard.weight, local) for shard, local in pairs]):
            result = step()
        with torch.no_grad():
            for shard, local in pairs:
                self._write_back(shard, local)
        self._sync_replicas(shards)
        return result

    def _fetch(self, shard: OptimizerShard) -> list[Tensor]:
        """This rank's shard of a weight and its gradient, on the optimizer's device. Empty if another rank updates it.

        With CPU offload the copies do not block, so the caller must synchronize.
        """
        if shard.replica not in (None, self._topology.replicas.rank):
            return []
        tensors = [shard.of(each) for each in (shard.weight, shard.weight.grad) if each is not None]
        if not shard.is_here:
            return []
        if shard.cut is not None or shard.gatherer is not None:
            tensors[0] = tensors[0].contiguous()  # fused kernels take no gaps
        return [each.to(shard.device, non_blocking=not each.is_sparse) for each in tensors]

    def _local_param(
        self, shard: OptimizerShard, value: Tensor | None = None, gradient: Tensor | None = None
    ) -> Tensor:
        if value is None:
            return _blank(shard, "meta")
        # Out of the state for the step, because optimizers take an empty state for a sign of the first.
        if (master := self.optimizer.state.get(shard.weight, {}).pop(MASTER, None)) is not None:
            self._mastered.add(id(shard.weight))
            # Where the weight is no longer the rounded master, somebody has changed it.
            value = torch.where(master.to(value.dtype) == value, master, value, out=master)
        local = nn.Parameter(value.to(shard.dtype))
        vars(local).update(vars(shard.weight))
        if gradient is not None:
            gradient = gradient.to(shard.dtype)
            is_alike = gradient.is_sparse or gradient.stride() == local.stride()
            local.grad = gradient if is_alike else torch.empty_like(local).copy_(gradient)
        return local

    def _write_back(self, shard: OptimizerShard, local: Tensor) -> None:
        was_updated, value = local.grad is not None, local.detach()
        local.grad = None
        if not shard.is_here:
            self.optimizer.state.pop(shard.weight, None)
        elif shard.has_master and (was_updated or id(shard.weight) in self._mastered):
            self.optimizer.state[shard.weight][MASTER] = value
        if shard.gatherer is None and shard.is_here:
            self._check_state(shard)
            if (own := shard.of(shard.weight)).data_ptr() != value.data_ptr():
                _copy_back(own, value)
        elif shard.gatherer is not None and shard.replica in (None, self._topology.replicas.rank):
            weight, device = shard.weight, self._topology.device
            assert isinstance(weight, DTensor)
            whole = torch.empty(shard.shape, dtype=weight.dtype, device=device)
            self._topology.tensor.broadcast(_copy_back(whole, value) if shard.is_here else whole, shard.gatherer)
            own = distribute_tensor(whole, weight.device_mesh, weight.placements, src_data_rank=None)
            local_of(weight).copy_(local_of(own))

    def _check_state(self, shard: OptimizerShard) -> None:
        """Raise if the optimizer's state for a shard has another shape than the shard, so it is not elementwise."""
        if id(shard.weight) in self._checked or not (state := self.optimizer.state.get(shard.weight)):
            return
        self._checked.add(id(shard.weight))
        for key, value in state.items() if shard.shape != shard.weight.shape else ():
            if isinstance(value, Tensor) and value.numel() > 1 and value.shape != shard.shape:
                raise PipeError(
                    f"{type(self.optimizer).__name__} keeps `{key}` of shape {tuple(value.shape)} for a shard of shape "
                    f"{shard.shape}, so it does not update each element alone. Set `elementwise = False` on the "
                    "optimizer, and it will step on whole weights."
                )

    def _sync_replicas(self, shards: list[OptimizerShard]) -> None:
        """After the optimizer's step, exchange the updated shards, so that each replica has whole weights again.

        Weights that stay sharded between steps, under `sharding="parameters"`, are left out.
        """
        replicas = self._topology.replicas
        sharded = [
            (local_of(shard.weight), shard.cut) for shard in shards if shard.cut and not is_resting(shard.weight)
        ]
        all_gather_in_place(sharded, replicas)
        for owner in sorted({shard.replica for shard in shards if shard.replica is not None}):
            copy_from(owner, [local_of(shard.weight) for shard in shards if shard.replica == owner], replicas)


def narrow_state(states: MutableMapping, shard: OptimizerShard) -> None:
    """Cut a weight's optimizer state down to the shard that this rank updates, in place."""
    state = states.get(shard.weight) or {}
    for key, value in state.items():
        if key != "step" and isinstance(value, Tensor) and value.shape == shard.whole:
            dtype = shard.dtype if value.dtype == shard.weight.dtype else value.dtype
            own = shard.of(value) if isinstance(value, DTensor) else box_of(value, shard.offsets, shard.shape)
            state[key] = shard.empty(dtype).copy_(own)
    if not shard.is_here:
        states.pop(shard.weight, None)


def _copy_back(target: Tensor, value: Tensor) -> Tensor:
    """Copy an updated value to its weight. From the host it goes through pinned memory, so the host need not wait."""
    if value.device != target.device and not (value.is_pinned() and value.dtype == target.dtype):
        value = torch.empty_like(value, dtype=target.dtype, pin_memory=True).copy_(value)
    return target.copy_(value, non_blocking=True)


def _blank(shard: OptimizerShard, device: torch.device | str) -> Tensor:
    """A parameter of a shard's shape that takes no memory, to list in the optimizer where no values are needed."""
    blank = nn.Parameter(torch.empty((), dtype=shard.dtype, device=device).expand(shard.shape), requires_grad=False)
    vars(blank).update(vars(shard.weight))
    return blank


@contextmanager
def _swapped(optimizer: Optimizer, pairs: list[tuple[Tensor, Tensor]]) -> Iterator[None]:
    def swap(new: dict[int, Tensor]) -> None:
        for group in optimizer.param_groups:
            group["params"][:] = [new.get(id(weight), weight) for weight in group["params"]]
        for key in [key for key in optimizer.state if id(key) in new]:
            optimizer.state[new[id(key)]] = optimizer.state.pop(key)

    swap({id(weight): local for weight, local in pairs})
    try:
        yield
    finally:
        swap({id(local): weight for weight, local in pairs})
