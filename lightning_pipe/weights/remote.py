"""Remote weights: proxies without data for the weights that other ranks hold, and conversion to and from them."""

from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_pipe.compat import internals
from lightning_pipe.compat.internals import PARAMETER_FLAG
from lightning_pipe.graph.weights import RemoteWeightError
from lightning_pipe.operations import Operation, declared_writes, describe, foreach_subset
from lightning_pipe.patching import assigned
from lightning_pipe.tree import Arguments, replace_tensors
from lightning_pipe.weights.building.context import as_class
from lightning_pipe.weights.building.deferred import UnbuiltTensor, ordinary_class

CONVERTING = frozenset({"to", "cpu", "cuda"})
# Their results are proxies too, so that `state_dict()`, `module.to()` and `weight.data.zero_()` work.
_DERIVING = CONVERTING | {
    "data", "detach", "clone", "float", "double", "half", "bfloat16", "type", "contiguous", "__getitem__", "view",
    "view_as", "reshape", "T", "t",
}  # fmt: skip
# These need no data.
HARMLESS = frozenset({
    "grad_fn", "is_leaf", "requires_grad", "retains_grad", "layout", "is_sparse", "is_sparse_csr", "stride",
    "is_contiguous", "storage_offset", "is_inference", "is_shared", "names", "register_hook", "is_conj", "is_neg",
    "register_post_accumulate_grad_hook", "__dir__", "output_nr", "grad_dtype", "grad_dtype=",
    *internals.DATALESS_OPERATIONS,
})  # fmt: skip
_ON_THE_OBJECT = frozenset({"grad", "grad=", "requires_grad=", "requires_grad_"})
_ON_SHAPES = frozenset({
    "untyped_storage", "data_ptr", "is_pinned", "zeros_like", "ones_like", "empty_like", "full_like", "rand_like",
    "randn_like",
})  # fmt: skip
_OWN_ATTRIBUTES = ("weight_name", "owner", "store", PARAMETER_FLAG)
_GRADIENT: Any = Tensor.grad
_IS_UPDATING = ContextVar("is_updating", default=False)


def updating(is_updating: bool = True) -> AbstractContextManager[None]:
    """A context for the optimizer's step, in which computing with a remote weight gives a remote result, not an error.

    So an optimizer's code can loop over all weights on every rank, and only each one's holder does the work.
    """
    return assigned(_IS_UPDATING, is_updating)


class TensorMeta(NamedTuple):
    """A tensor's shape, strides, dtype and device: all that is known of a remote one."""

    shape: tuple[int, ...]
    strides: tuple[int, ...] | None
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, tensor: Tensor, device: torch.device | None = None) -> "TensorMeta":
        strides = tensor.stride() if tensor.layout is torch.strided else None
        return cls(tuple(tensor.shape), strides, tensor.dtype, device or tensor.device)

    def meta(self) -> Tensor:
        if self.strides is None:
            return torch.empty(self.shape, dtype=self.dtype, device="meta", layout=torch.sparse_coo)
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device="meta")


class Remote(Tensor):
    """A proxy for a tensor that another rank holds. It has no data and says `is_meta`, but reports a real device.

    While the store is open, operations on it go to the store. Otherwise writes do nothing, since the holder makes them
    too, and reads raise an error that names the holder.
    """

    weight_name: str
    owner: str
    store: Any = None

    def _gradient(self) -> Tensor | None:
        """The getter of `grad`. It skips `__torch_function__` outside hooks, since optimizers ask for it so often."""
        if self.store is not None and self.store.is_open:
            return _GRADIENT.__get__(self)
        with internals.without_subclass_overrides():
            return _GRADIENT.__get__(self)

    grad = property(_gradient, _GRADIENT.__set__, _GRADIENT.__delete__)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs, operation = kwargs or {}, describe(func)
        remote = [tensor for tensor in Arguments(args, kwargs).tensors if isinstance(tensor, Remote)]
        if remote and (store := remote[0].store) is not None and store.is_open:
            return store.operate(func, args, kwargs)
        if operation.name == "is_meta" or func is internals.can_set_data:
            return True
        subject = args[0] if args else kwargs.get("tensor")
        with internals.without_subclass_overrides():
            name = operation.name
            if operation.asks_shape or operation.asks_device or name in HARMLESS or name in _ON_THE_OBJECT:
                return func(*args, **kwargs)
            if isinstance(subject, Remote):
                if name in _ON_SHAPES and not (_IS_UPDATING.get() and name.endswith("_like")):
                    return func(TensorMeta.of(subject).meta(), *args[1:], **kwargs)
                if name in _DERIVING:
                    return subject._derive(name, func, args, kwargs)
                if name == "data=" and isinstance(args[1], Remote) and TensorMeta.of(args[1]) != TensorMeta.of(subject):
                    become_proxy(subject, TensorMeta.of(args[1]))
            if operation.writes_first_argument and _all_remote(subject):
                return None if name.endswith(("=", "__setitem__")) else subject
        if operation.writes_first_argument and isinstance(subject, (list, tuple)) and any(map(_all_remote, subject)):
            own = [index for index, each in enumerate(subject) if not isinstance(each, Remote)]
            func(*foreach_subset(args, own), **kwargs)
            return subject
        if _IS_UPDATING.get():
            return _computed_elsewhere(operation, func, args, kwargs, remote)
        raise unreadable(remote, name)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:  # type: ignore[override]
        """Run an operation that has bypassed `__torch_function__`, as in compiled code, on the holders' values."""
        remote = [each for each in internals.leaves((args, kwargs)) if isinstance(each, Remote)]
        if (store := remote[0].store) is None or not store.is_open or internals.writes_arguments(func):
            raise unreadable(remote, str(func))
        args, kwargs = internals.map_only(Remote, store.value, (args, kwargs or {}))
        return func(*args, **kwargs)

    def _derive(self, name: str, func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        metadata = TensorMeta.of(self)
        if name in CONVERTING:
            if (converted := converted_metadata(metadata, name, args[1:], kwargs)) == metadata:
                return self
        elif isinstance(result := func(metadata.meta(), *args[1:], **kwargs), Tensor):
            converted = TensorMeta.of(result, metadata.device)
        else:
            return result
        return make_proxy(converted, self.weight_name, self.owner)

    def __deepcopy__(self, memo: dict) -> Any:
        if self.store is not None and self.store.is_open:
            return self.store.operate(Tensor.__deepcopy__, (self, memo), {})
        twin = make_proxy(TensorMeta.of(self), self.weight_name, self.owner).requires_grad_(self.requires_grad)
        vars(twin)[PARAMETER_FLAG] = isinstance(self, nn.Parameter)
        return twin

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__torch_function__(Tensor.__reduce_ex__, (), (self, protocol))

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        if self.store is not None and self.store.is_open and not self.store.topology.closed:
            return self.store.operate(Tensor.__repr__, (self,), {})
        return f"<{self.weight_name}, shape {tuple(self.shape)}, held by {self.owner}>"


internals.treat_as_plain_in_foreach(Remote)


def unreadable(remote: list[Remote], operation: str) -> RemoteWeightError:
    return RemoteWeightError(
        f"`{remote[0].weight_name}` is held by {remote[0].owner}, so `{operation}` cannot read it here. The whole "
        "model is at hand in steps, in the hooks of the module and of callbacks, and after a run that has not failed.",
        tuple(tensor.weight_name for tensor in remote),
    )


def _computed_elsewhere(operation: Operation, func: Any, args: tuple, kwargs: dict, remote: list[Remote]) -> Any:
    """Skip an optimizer's operation on a remote weight, which its holder runs, and return proxies for the results."""
    if operation.name.startswith(internals.FOREACH) and len(args[0]) > 1:
        return tuple(func(*foreach_subset(args, [index]), **kwargs)[0] for index in range(len(args[0])))
    first, written = remote[0], Arguments(declared_writes(operation, args, kwargs), {}).tensors
    if written and _all_remote(written):
        return written[0]
    if written:
        raise unreadable(remote, operation.name)
    with internals.without_subclass_overrides():
        args, kwargs = replace_tensors((args, kwargs), lambda each: TensorMeta.of(each).meta())
        try:
            result = func(*args, **kwargs | ({"device": "meta"} if "device" in kwargs else {}))
        except (RuntimeError, TypeError) as error:
            raise unreadable(remote, operation.name) from error
        return replace_tensors(
            result, lambda each: make_proxy(TensorMeta.of(each, first.device), first.weight_name, first.owner)
        )


def converted_metadata(metadata: TensorMeta, name: str, args: tuple, kwargs: dict[str, Any]) -> TensorMeta:
    """Work out the shape, strides, dtype and device that the call `name` (`to`, `cpu` or `cuda`) would give a tensor.

    It reads the arguments, since running the call on a meta tensor could not give the device.
    """
    given = [*args, *kwargs.values()]
    dtypes = (each.dtype if isinstance(each, Tensor) else each for each in given)
    dtype = next((each for each in dtypes if isinstance(each, torch.dtype)), metadata.dtype)
    devices = (each.device if isinstance(each, Tensor) else each for each in given)
    named = (each for each in devices if type(each) in (torch.device, str, int))
    device = torch.device(next(named, metadata.device if name == "to" else name))
    if device.type not in ("cpu", "meta") and device.index is None:
        device = torch.device(device.type, torch.get_device_module(device).current_device())
    meta = metadata.meta().to(dtype, memory_format=kwargs.get("memory_format", torch.preserve_format))
    return TensorMeta.of(meta, device)


def _all_remote(target: Any) -> bool:
    targets = target if isinstance(target, (list, tuple)) else [target]
    return all(isinstance(each, Remote) for each in targets)


def meta_like(tensor: Tensor) -> Tensor:
    """A dense meta tensor with this one's shape, dtype and memory format, such as channels-last. It reads no data."""
    return torch.empty_like(TensorMeta.of(tensor).meta())


def make_proxy(metadata: TensorMeta, name: str, owner: str) -> Remote:
    layout = torch.sparse_coo if metadata.strides is None else torch.strided
    tensor = internals.make_dataless(
        Remote, metadata.shape, metadata.strides, dtype=metadata.dtype, device=metadata.device, layout=layout
    )
    tensor.__dict__.update(weight_name=name, owner=owner)
    return tensor


def become_proxy(tensor: Tensor, metadata: TensorMeta) -> None:
    """Turn the tensor object, in place, into a remote one without data, whose shape and dtype `metadata` gives."""
    with internals.without_subclass_overrides():
        internals.become(tensor, make_proxy(metadata, "", "").requires_grad_(tensor.requires_grad))


def give_up(tensor: Tensor, name: str, owner: str, device: torch.device | None = None) -> None:
    """Free a tensor's data and turn it into a `Remote`, in place, so that optimizers' references stay valid.

    `name` and `owner`, a description of the holder, are for error messages.
    """
    if not isinstance(tensor, Remote):
        tensor.__dict__.update(
            {"local_class": ordinary_class(tensor), PARAMETER_FLAG: isinstance(tensor, nn.Parameter)}
        )
    if not isinstance(tensor, Remote) or device not in (None, tensor.device):
        become_proxy(tensor, TensorMeta.of(meta_like(tensor), device or tensor.device))
    tensor.__dict__.update(weight_name=name, owner=owner)


def local_class(tensor: Tensor) -> type[Tensor]:
    """The class that a remote tensor or deferred weight has when it has data, such as `nn.Parameter`."""
    if not isinstance(tensor, Remote):
        return ordinary_class(tensor)
    return tensor.__dict__.get("local_class", nn.Parameter if isinstance(tensor, nn.Parameter) else Tensor)


def user_attributes(tensor: Tensor) -> dict[str, Any]:
    own = (*_OWN_ATTRIBUTES, "local_class") if isinstance(tensor, Remote) else (PARAMETER_FLAG,)
    return {key: value for key, value in vars(tensor).items() if key not in own}


def take_over(tensor: Tensor, data: Tensor) -> None:
    """Give a tensor object, such as a remote weight, this `data` in place, so that references to it stay valid.

    It gets back its ordinary class, such as `nn.Parameter`, and keeps its attributes and gradient hooks.
    """
    kind, attributes = local_class(tensor), user_attributes(tensor)
    tensor.__dict__.clear()
    tensor.__dict__.update(attributes)
    if isinstance(data, UnbuiltTensor):
        if issubclass(kind, nn.Parameter):
            tensor.__dict__[PARAMETER_FLAG] = True
        internals.become(tensor, as_class(kind, data).requires_grad_(tensor.requires_grad))
    else:
        with internals.without_subclass_overrides():
            internals.become(tensor, internals.make_subclass(kind, data, tensor.requires_grad))
    internals.rearm_gradient_hooks(tensor)
