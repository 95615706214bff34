"""Makes a step's result depend on its rows alone, so that runs on different rows can be compared."""

from collections.abc import Callable, Mapping
from traceback import walk_stack
from typing import Any

import torch
from torch import Tensor, nn

from lightning_pipe.compat import internals
from lightning_pipe.compat.python import frame_at

BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_RATES = ("dropout_p", "dropout")  # of fused kernels
_SWITCHES = (*_RATES, "training", "train")  # a kernel that has one of them off draws nothing


class Steady(internals.DispatchMode):
    """Writes to `weights` can be undone.

    With `on_draw`, which is told of each, draws give constants, and batch norm treats each element by itself.
    """

    def __init__(self, weights: Mapping[str, Tensor], on_draw: Callable[[], None] | None = None) -> None:
        super().__init__()
        self._on_draw = on_draw
        plain = {name: each for name, each in weights.items() if type(each) in (Tensor, torch.nn.Parameter)}
        self._weights = {_address(each): name for name, each in plain.items() if each.numel()}
        self._tensors = weights
        self.originals: dict[str, Tensor] = {}
        self.switched = 0  # counts the kernels that ran in another mode than their backward would expect

    def undo(self) -> None:
        for name, original in self.originals.items():
            self._tensors[name].data.copy_(original)
        self.originals = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(func, internals.OpOverload):
            return func(*args, **kwargs)
        name = func.overloadpacket.__name__
        is_random = torch.Tag.nondeterministic_seeded in func.tags
        if self._on_draw is not None and (is_random or ("batch_norm" in name and _is_in_batch_norm())):
            given = internals.named_arguments(func, args, kwargs)
            if is_random and all(given.get(switch, True) for switch in _SWITCHES):
                self._on_draw()
            self.switched += not is_random or (name != "native_dropout" and any(map(given.get, _SWITCHES)))
            return _without_chance(func, name, given) if is_random else func(**_elementwise(given))
        if internals.writes_arguments(func):
            for target in internals.written_arguments(func, args, kwargs):
                weight = self._weights.get(_address(target)) if isinstance(target, Tensor) else None
                if weight is not None and weight not in self.originals:
                    self.originals[weight] = self._tensors[weight].detach().clone()
        return func(*args, **kwargs)


def _address(tensor: Tensor) -> int:
    is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout is torch.strided and not tensor.is_meta
    return tensor.untyped_storage().data_ptr() if is_plain else 0


def _is_in_batch_norm() -> bool:
    """Only those modules are warned of. Other users of the kernel, such as instance norm, must be exact."""
    frames = (frame for frame, _ in walk_stack(frame_at(0)) if frame.f_code.co_name == "forward")
    return any(isinstance(frame.f_locals.get("self"), BATCH_NORMS) for frame in frames)


def _elementwise(given: dict[str, Any]) -> dict[str, Any]:
    if not given.get("training") or "running_mean" not in given:
        return given
    channels = given["input"].shape[1]
    like = next(each for each in (given["running_mean"], given["weight"], given["input"]) if each is not None)
    return given | {"training": False, "running_mean": like.new_zeros(channels), "running_var": like.new_ones(channels)}


def _without_chance(func: Any, name: str, given: dict[str, Any]) -> Any:
    def call(**changed: Any) -> Any:
        arguments = given | changed
        return func(*[arguments.pop("self")] if "self" in arguments else [], **arguments)

    if rate := next((each for each in _RATES if each in given), None):
        return call(**{rate: 0.0})
    if name == "native_dropout":
        return call(p=0.0)
    if "training" in given or "train" in given:
        return call(**{"training" if "training" in given else "train": False})
    result = call()
    if not isinstance(result, Tensor):
        return result
    if name == "randperm":
        return result.copy_(torch.arange(len(result)).flip(0))
    if name == "multinomial":
        return result.copy_(given["self"].topk(result.shape[-1]).indices)
    if name.startswith("bernoulli"):
        return result.fill_(1)
    return result.fill_(0.75 if result.is_floating_point() else given.get("low", given.get("from", 0)))
