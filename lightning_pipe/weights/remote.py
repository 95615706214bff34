"""Stand-ins on the meta device for the weights that other ranks hold."""

from typing import Any

import torch
from torch import Tensor, nn

from lightning_pipe.compat import internals
from lightning_pipe.compat.internals import PARAMETER_FLAG
from lightning_pipe.replay.operations import describe
from lightning_pipe.replay.weights import RemoteWeightError
from lightning_pipe.tree import Arguments, replace_tensors
from lightning_pipe.weights.building.deferred import Deferred, ordinary_class

# Their results are stand-ins too, so that `state_dict()`, `module.to()` and `weight.data.zero_()` work.
_DERIVING = frozenset({
    "data", "detach", "clone", "to", "cpu", "cuda", "float", "double", "half", "bfloat16", "type", "contiguous",
    "__deepcopy__", "__getitem__", "view", "view_as", "reshape", "T", "t",
})  # fmt: skip
# These need no data.
_HARMLESS = frozenset({
    "grad", "grad=", "grad_fn", "is_leaf", "requires_grad", "requires_grad=", "requires_grad_", "retains_grad",
    "layout", "is_sparse", "is_sparse_csr", "stride", "is_contiguous", "storage_offset", "untyped_storage", "data_ptr",
    "is_inference", "is_shared", "is_pinned", "names", "register_hook", "register_post_accumulate_grad_hook", "__dir__",
    "output_nr", "zeros_like", "ones_like", "empty_like", "full_like", "rand_like", "randn_like", "grad_dtype",
    "grad_dtype=", *internals.DATALESS_OPERATIONS,
})  # fmt: skip


class Remote(Tensor):
    """Writes to it do nothing, since the owner makes them too. Reads are errors that name the owner."""

    weight_name: str
    owner: str

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        operation = describe(func)
        remote = [tensor for tensor in Arguments(args[:1] if func is Tensor.__deepcopy__ else args, kwargs).tensors
                  if isinstance(tensor, Remote)]  # fmt: skip
        if any("loan" in tensor.__dict__ for tensor in remote):
            args, kwargs = replace_tensors((args, kwargs), lambda tensor: tensor.__dict__.get("loan", tensor))
            return func(*args, **kwargs)
        subject = args[0] if args else kwargs.get("tensor")
        with internals.without_subclass_overrides():
            if operation.asks_shape or operation.asks_device or operation.name in _HARMLESS:
                return func(*args, **kwargs)
            if operation.name == "data=" and isinstance(subject, Remote) and args[1].is_meta:
                return func(*args)
            if isinstance(subject, Remote) and operation.name in _DERIVING:
                return subject._derive(operation.name, func, args, kwargs)
            if operation.writes_first_argument and _all_remote(subject):
                return None if operation.name.endswith(("=", "__setitem__")) else subject
        if operation.writes_first_argument and isinstance(subject, (list, tuple)) and any(map(_all_remote, subject)):
            own = [index for index, each in enumerate(subject) if not isinstance(each, Remote)]
            func(*([each[i] for i in own] if isinstance(each, (list, tuple)) else each for each in args), **kwargs)
            return subject
        raise RemoteWeightError(
            f"`{remote[0].weight_name}` is held by {remote[0].owner}, so `{operation.name}` cannot read it here. "
            "Outside the step a rank has only its own weights: skip those with `is_meta`, or read them in the step.",
            tuple(tensor.weight_name for tensor in remote),
        )

    def _derive(self, name: str, func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        if name in ("cpu", "cuda"):
            return self
        plain = internals.make_subclass(Tensor, self, False)
        if name == "to":
            dtype = _requested_dtype(args[1:], kwargs) or self.dtype
            if dtype == self.dtype:
                return self
            result = plain.to(dtype)
        else:
            result = plain if name == "__deepcopy__" else func(plain, *args[1:], **kwargs)
        if not isinstance(result, Tensor):
            return result
        is_copy = name == "__deepcopy__"
        derived = internals.make_subclass(type(self) if is_copy else Remote, result, is_copy and self.requires_grad)
        derived.weight_name, derived.owner = self.weight_name, self.owner
        return derived

    def __reduce_ex__(self, protocol: Any) -> Any:
        with internals.without_subclass_overrides():
            plain = internals.make_subclass(Tensor, self, False)
            return (nn.Parameter(plain, self.requires_grad) if isinstance(self, nn.Parameter) else plain).__reduce_ex__(
                protocol
            )

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"<{self.weight_name}, shape {tuple(self.shape)}, held by {self.owner}>"


class RemoteParameter(Remote, nn.Parameter):
    def __deepcopy__(self, memo: dict) -> Any:
        with internals.without_subclass_overrides():
            return self._derive("__deepcopy__", None, (), {})


def _requested_dtype(args: tuple, kwargs: dict[str, Any]) -> torch.dtype | None:
    given = (each.dtype if isinstance(each, Tensor) else each for each in (*args, *kwargs.values()))
    return next((each for each in given if isinstance(each, torch.dtype)), None)


def _all_remote(target: Any) -> bool:
    targets = target if isinstance(target, (list, tuple)) else [target]
    return all(isinstance(each, Remote) for each in targets)


def meta_like(tensor: Tensor) -> Tensor:
    """With the same order of dimensions in memory, but no gaps or overlaps. It reads no data."""
    if tensor.layout is not torch.strided:
        return torch.empty_like(tensor.detach(), device="meta")
    return torch.empty_like(torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta"))


def give_up(tensor: Tensor, name: str, owner: str) -> None:
    """Turn the tensor into a stand-in, in place, so that optimizers and other references stay valid."""
    if not isinstance(tensor, Remote):
        kind = RemoteParameter if isinstance(tensor, nn.Parameter) else Remote
        tensor.__dict__["local_class"] = ordinary_class(tensor)
        tensor.__dict__.pop(PARAMETER_FLAG, None)
        empty = meta_like(tensor)
        internals.become(tensor, internals.make_subclass(kind, empty, tensor.requires_grad))
    tensor.__dict__.update(weight_name=name, owner=owner)


def take_over(tensor: Tensor, data: Tensor) -> None:
    """Give a stand-in, or any other tensor, this data in place."""
    kind = ordinary_class(tensor)
    if isinstance(tensor, Remote):
        kind = tensor.__dict__.pop("local_class", nn.Parameter if isinstance(tensor, nn.Parameter) else Tensor)
        del tensor.weight_name, tensor.owner
    tensor.__dict__.pop(PARAMETER_FLAG, None)
    if isinstance(data, Deferred):
        if issubclass(kind, nn.Parameter):
            tensor.__dict__[PARAMETER_FLAG] = True
        internals.become(tensor, data.detach().requires_grad_(tensor.requires_grad))
    else:
        with internals.without_subclass_overrides():
            internals.become(tensor, internals.make_subclass(kind, data, tensor.requires_grad))
    internals.rearm_gradient_hooks(tensor)
