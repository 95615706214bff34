"""Lets the user's optimizer step on *local parameters*: plain tensors for this rank's shards or master weights.

Outside its step the optimizer has the module's own parameters, with the state of each one's part.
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
from lightning_pipe.optim.parts import Part
from lightning_pipe.optim.sharded_weights import is_resting
from lightning_pipe.patching import replaced
from lightning_pipe.weights.shards import box_of, copy_from, fill_in_pieces, local_of

MASTER = "master_weight"  # kept in the weight's optimizer state, so that it moves and is saved along with that
_SET_BY_SCALER = ("grad_scale", "found_inf")


class LocalParams:
    """Swaps local parameters into one optimizer for its step. `parts` gives this rank's parts, by the weight's id."""

    def __init__(self, optimizer: Optimizer, topology: Topology, parts: Callable[[], Mapping[int, Part]]) -> None:
        self.optimizer, self.parts, self._topology = optimizer, parts, topology
        self._checked: set[int] = set()
        self._mastered: set[int] = set()  # not the unused weights: an optimizer cannot load a state of a master alone
        for part in self._own_parts():
            narrow_state(optimizer.state, part)  # some optimizers make it as they are built

    def _own_parts(self) -> list[Part]:
        parts, groups = self.parts(), self.optimizer.param_groups
        return [parts[id(weight)] for group in groups for weight in group["params"] if id(weight) in parts]

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """A context in which `optimizer.step` updates the local parameters. Its closure sees the module's weights."""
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
        """A context in which `load_state_dict` gives state the dtype and device of the shard or master weight."""
        blanks = [(part.weight, _blank(part, part.device)) for part in self._own_parts()]
        with _swapped(self.optimizer, blanks):
            yield

    def _update(self, step: Callable[[], Any]) -> Any:
        parts = [part for part in self._own_parts() if part.weight.requires_grad or part.weight.grad is not None]
        with torch.no_grad():
            fetched = deque(map(self._fetch, parts))
            if any(part.device != self._topology.device for part in parts):
                torch.accelerator.current_stream(self._topology.device).synchronize()
            pairs = [(part, self._local_param(part, *fetched.popleft())) for part in parts]
        for name in _SET_BY_SCALER if parts else ():
            if isinstance(value := vars(self.optimizer).get(name), Tensor):
                setattr(self.optimizer, name, value.to(parts[0].device))
        with _swapped(self.optimizer, [(part.weight, local) for part, local in pairs]):
            result = step()
        with torch.no_grad():
            for part, local in pairs:
                self._write_back(part, local)
        self._share(parts)
        return result

    def _fetch(self, part: Part) -> list[Tensor]:
        """This rank's part of a weight and of its gradient, on the optimizer's device.

        Copies to the host do not block.
        """
        if part.replica not in (None, self._topology.replicas.rank):
            return []
        tensors = [part.of(each) for each in (part.weight, part.weight.grad) if each is not None]
        if not part.is_here:
            return []
        if part.cut is not None or part.gatherer is not None:
            tensors[0] = tensors[0].contiguous()  # fused kernels take no gaps
        return [each.to(part.device, non_blocking=not each.is_sparse) for each in tensors]

    def _local_param(self, part: Part, value: Tensor | None = None, gradient: Tensor | None = None) -> Tensor:
        if value is None:
            return _blank(part, "meta")
        # Out of the state for the step, because optimizers take an empty state for a sign of the first.
        if (master := self.optimizer.state.get(part.weight, {}).pop(MASTER, None)) is not None:
            self._mastered.add(id(part.weight))
            # Where the weight is no longer the rounded master, somebody has changed it.
            value = torch.where(master.to(value.dtype) == value, master, value, out=master)
        local = nn.Parameter(value.to(part.dtype))
        vars(local).update(vars(part.weight))
        if gradient is not None:
            gradient = gradient.to(part.dtype)
            is_alike = gradient.is_sparse or gradient.stride() == local.stride()
            local.grad = gradient if is_alike else torch.empty_like(local).copy_(gradient)
        return local

    def _write_back(self, part: Part, local: Tensor) -> None:
        was_updated, value = local.grad is not None, local.detach()
        local.grad = None
        if not part.is_here:
            self.optimizer.state.pop(part.weight, None)
        elif part.has_master and (was_updated or id(part.weight) in self._mastered):
            self.optimizer.state[part.weight][MASTER] = value
        if part.gatherer is None and part.is_here:
            self._check_state(part)
            if (own := part.of(part.weight)).data_ptr() != value.data_ptr():
                _copy_back(own, value)
        elif part.gatherer is not None and part.replica in (None, self._topology.replicas.rank):
            weight, device = part.weight, self._topology.device
            assert isinstance(weight, DTensor)
            whole = torch.empty(part.shape, dtype=weight.dtype, device=device)
            self._topology.tensor.broadcast(_copy_back(whole, value) if part.is_here else whole, part.gatherer)
            own = distribute_tensor(whole, weight.device_mesh, weight.placements, src_data_rank=None)
            local_of(weight).copy_(local_of(own))

    def _check_state(self, part: Part) -> None:
        """Raise if the state does not fit a shard. The optimizer's trial on tiny weights may not have shown that."""
        if id(part.weight) in self._checked or not (state := self.optimizer.state.get(part.weight)):
            return
        self._checked.add(id(part.weight))
        for key, value in state.items() if part.shape != part.weight.shape else ():
            if isinstance(value, Tensor) and value.numel() > 1 and value.shape != part.shape:
                raise PipeError(
                    f"{type(self.optimizer).__name__} keeps `{key}` of shape {tuple(value.shape)} for a shard of shape "
                    f"{part.shape}, so it does not update each element alone. Set `elementwise = False` on the "
                    "optimizer, and it will step on whole weights."
                )

    def _share(self, parts: list[Part]) -> None:
        """After the step, send the updated shards to the other replicas, except of weights that stay sharded."""
        replicas = self._topology.replicas
        pieces = [(local_of(part.weight), part.cut) for part in parts if part.cut and not is_resting(part.weight)]
        fill_in_pieces(pieces, replicas)
        for owner in sorted({part.replica for part in parts if part.replica is not None}):
            copy_from(owner, [local_of(part.weight) for part in parts if part.replica == owner], replicas)


def narrow_state(states: MutableMapping, part: Part) -> None:
    """Cut a weight's optimizer state down to the part that this rank updates, in place."""
    state = states.get(part.weight) or {}
    for key, value in state.items():
        if key != "step" and isinstance(value, Tensor) and value.shape == part.whole:
            dtype = part.dtype if value.dtype == part.weight.dtype else value.dtype
            own = part.of(value) if isinstance(value, DTensor) else box_of(value, part.offsets, part.shape)
            state[key] = part.empty(dtype).copy_(own)
    if not part.is_here:
        states.pop(part.weight, None)


def _copy_back(target: Tensor, value: Tensor) -> Tensor:
    """Copy an updated value to its weight. From the host it goes through pinned memory, so the host need not wait."""
    if value.device != target.device and not (value.is_pinned() and value.dtype == target.dtype):
        value = torch.empty_like(value, dtype=target.dtype, pin_memory=True).copy_(value)
    return target.copy_(value, non_blocking=True)


def _blank(part: Part, device: torch.device | str) -> Tensor:
    """A placeholder parameter with the shape of this rank's part of a weight.

    It has no gradient and takes no memory.
    """
    blank = nn.Parameter(torch.empty((), dtype=part.dtype, device=device).expand(part.shape), requires_grad=False)
    vars(blank).update(vars(part.weight))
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
