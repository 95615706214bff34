"""Wrappers for the private names of torch's tensors, operators and modules, which `test_internals.py` files check."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import _functional_collectives
from torch.optim import Optimizer
from torch.utils import _foreach_utils, _python_dispatch, _pytree

from lightning_pipe.errors import PipeError
from lightning_pipe.patching import replaced

# For capture

SavedTensorHooks = tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]]

shares_storage: Callable[[Tensor, Tensor], bool] = torch._C._is_alias_of  # type: ignore[attr-defined]
without_subclass_overrides = torch._C.DisableTorchFunctionSubclass
without_overrides = torch._C.DisableTorchFunction
no_torch_function = torch._C._disabled_torch_function_impl
make_dataless = Tensor._make_wrapper_subclass
make_subclass = Tensor._make_subclass


# A module calls this attribute, if it is set, in place of its hooks and its forward.
CALL_OVERRIDE = "_compiled_call_impl"


def current_call(module: torch.nn.Module) -> Callable[..., Any]:
    """The function that `module(...)` runs: the compiled one after `module.compile()`, or else torch's own."""
    return vars(module).get(CALL_OVERRIDE) or module._call_impl


def compiled_call(module: nn.Module) -> Callable[..., Any] | None:
    """The compiled function that `module.compile()` has installed, or None."""
    return vars(module).get(CALL_OVERRIDE)


def eager_call(module: nn.Module) -> Callable[..., Any]:
    return module._call_impl


refuse_data_pointer = torch._C._set_throw_on_mutable_data_ptr


def is_refused_data_pointer(error: Exception) -> bool:
    """Whether this is torch's error for a kernel that asked for the memory of a tensor without data."""
    return "data is not allocated yet" in str(error) or "Cannot access data pointer" in str(error)


without_dispatch = torch._C._DisableTorchDispatch
TO_COPY = torch.ops.aten._to_copy.default
SEQUENCE_OPERATIONS = (torch.ops.aten._pack_padded_sequence,)


def set_geometry(tensor: Tensor, shape: Any, strides: Any) -> None:
    """Change a tensor's shape and strides in place, so that a deferred one follows a call such as `unsqueeze_`."""
    was_included = torch._C._meta_in_tls_dispatch_include()
    with without_dispatch():
        torch._C._set_meta_in_tls_dispatch_include(True)
        try:
            torch.ops.aten.as_strided_.default(tensor, shape, strides)
        finally:
            torch._C._set_meta_in_tls_dispatch_include(was_included)


def is_custom_operator(function: Any) -> bool:
    if isinstance(function, torch._ops.OpOverloadPacket):
        return function._qualified_op_name.partition("::")[0] not in _OWN_NAMESPACES
    return isinstance(function, OpOverload) and function.namespace not in _OWN_NAMESPACES


_OWN_NAMESPACES = ("aten", "prim", "prims", "profiler", "c10d")


def operator_behind(function: Any) -> Any:
    """The `torch.library` custom operator for which torch has generated this `autograd.Function`, or None.

    Capture records the operator instead, since the function's last argument is valid for one call only.
    """
    if not function.__name__.startswith("GeneratedBackwardFor_"):
        return None
    return inspect.getclosurevars(function.forward).nonlocals["op"]


def arguments_by_name(operator: Any, args: tuple, kwargs: dict[str, Any], with_defaults: bool = True) -> dict[str, Any]:
    declared = operator._schema.arguments
    defaults = {each.name: each.default_value for each in declared if with_defaults}
    return defaults | dict(zip((each.name for each in declared), args)) | kwargs


def written_slots(operator: Any, args: tuple, kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that an operator's call writes to, including batch norm's statistics, which its schema omits."""
    is_norm = "batch_norm" in operator.__name__
    if not (is_norm or operator._schema.is_mutable):
        return []
    named = arguments_by_name(operator, args, kwargs)
    if is_norm and not named.get("training", operator._schema.is_mutable):
        return []
    return [each for each in written_arguments(operator, args, kwargs) if each is not None]


def returns_its_arguments(operator: Any) -> bool:
    return all(each.alias_info is not None for each in operator._schema.returns)


def returned_arguments(operator: Any, written: list[Tensor]) -> Any:
    count = len(operator._schema.returns)
    return None if not count else written[0] if count == 1 else tuple(written)


def returns_tensors(operator: Any) -> bool:
    return all("Tensor" in str(each.type) for each in operator._schema.returns)


def call_and_wait(collective: Any, *args: Any, **kwargs: Any) -> Any:
    result = collective(*args, **kwargs)
    if (work := result[-1] if isinstance(result, tuple) else result) is not None:
        torch.distributed.Work.unbox(work).wait()
    return result


def compiled_original(module: torch.nn.Module) -> torch.nn.Module | None:
    """The module inside a `torch.compile` wrapper."""
    return module._modules.get(COMPILED)


def treat_as_plain_in_foreach(kind: type[Tensor]) -> Callable[[], None]:
    """Let torch's optimizers and clipping use foreach kernels on this tensor subclass. Returns an undo function.

    Otherwise a rank that has such tensors, as remote weights, would pick other kernels than one that does not.
    """
    _foreach_utils._foreach_supported_types.append(kind)
    return lambda: _foreach_utils._foreach_supported_types.remove(kind)


def top_saved_tensor_hooks() -> SavedTensorHooks | None:
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


def checkpoint_region() -> object | None:
    """An object that identifies the innermost running non-reentrant activation checkpoint, or None outside any."""
    hooks = top_saved_tensor_hooks()
    return hooks[0] if hooks and getattr(hooks[0], "__module__", None) == "torch.utils.checkpoint" else None


def version(tensor: Tensor) -> int:
    """The tensor's version counter, which each in-place write raises, or -1 for an inference tensor."""
    return -1 if tensor.is_inference() else tensor._version


def is_of_higher_order_operator(function: type) -> bool:
    """Whether this autograd function belongs to a higher-order operator, such as `torch.cond` or flex attention."""
    return function.__module__.startswith("torch._higher_order_ops")


def rows_in_attention(function: Any, args: tuple) -> tuple[int, int] | None:
    """The batch sizes of the queries and the block mask in a call of flex attention, or None for any other call."""
    if not isinstance(function, torch._ops.HigherOrderOperator) or function.name() != "flex_attention":
        return None
    blocks = next(each for each in args[4] if isinstance(each, Tensor))
    return len(args[0]), len(blocks) if blocks.dim() == 3 else 1


def out_of_place(op: Any) -> Any:
    """The out-of-place overload of an in-place view operator, such as `transpose` for `transpose_`."""
    packet = getattr(torch.ops.aten, op.overloadpacket.__name__[:-1])
    overloads = (getattr(packet, name) for name in packet.overloads())
    kinds = [each.type for each in op._schema.arguments]
    return next(each for each in overloads if [argument.type for argument in each._schema.arguments] == kinds)


def view_base(tensor: Tensor) -> Tensor:
    base = tensor._base
    return tensor if base is None else base


def become(tensor: Tensor, other: Tensor) -> None:
    """Turn `tensor` into `other` in place, by swapping their contents and classes, so that all references see it."""
    try:
        torch._C._swap_tensor_impl(tensor, other)
    except RuntimeError as error:
        raise PipeError(
            "A weight cannot move to its rank, since a profiler that records shapes refers to it. Build the model "
            "before the profiler starts."
        ) from error
    tensor.__class__, other.__class__ = other.__class__, tensor.__class__


def can_become(tensor: Tensor) -> bool:
    """Whether the tensor's contents can be swapped in place, which torch refuses while it has a weak reference."""
    try:
        torch._C._swap_tensor_impl(tensor, tensor)
    except RuntimeError:
        return False
    return True


def rearm_gradient_hooks(tensor: Tensor) -> None:
    """Register the tensor's gradient hooks with autograd again, which loses them when its contents are swapped."""
    for name in GRADIENT_HOOK_TABLES:
        if hooks := getattr(tensor, name):
            setattr(tensor, name, hooks)


@contextmanager
def inference_mode_as_no_grad() -> Iterator[None]:
    """A context in which `torch.inference_mode` acts like `no_grad`, so that capture still sees writes and views."""

    def enter(context: Any) -> None:
        context.grad_was_enabled = torch.is_grad_enabled()
        torch.set_grad_enabled(not context.mode)

    def leave(context: Any, *_: object) -> None:
        torch.set_grad_enabled(context.grad_was_enabled)

    with replaced(torch.inference_mode, "__enter__", enter), replaced(torch.inference_mode, "__exit__", leave):
        yield


# For building and placing weights

DispatchMode = _python_dispatch.TorchDispatchMode
dispatch_mode_count = torch._C._len_torch_dispatch_stack
OpOverload = torch._ops.OpOverload
can_set_data = torch._has_compatible_shallow_copy_type
leaves: Callable[[Any], list[Any]] = _pytree.tree_leaves
flatten: Callable[[Any], tuple[list[Any], Any]] = _pytree.tree_flatten
map_only: Callable[..., Any] = _pytree.tree_map_only


def replace_instances(kind: type, replace: Callable[[Any], Any], tree: Any) -> Any:
    """A copy of the tree with each instance of `kind` replaced, even if it is a container itself."""
    return map_only(kind, replace, tree, is_leaf=lambda each: isinstance(each, kind))


# What `nn.Parameter` sets on a tensor subclass, whose class it leaves alone.
PARAMETER_FLAG = "_is_param"
# Private attributes and methods of a tensor that read none of its data. Setting one is spelled with "=".
DATALESS_OPERATIONS = frozenset({
    "_version", "_base", "_is_view", "_use_count", "_has_compatible_shallow_copy_type",
    "_backward_hooks", "_backward_hooks=", "_post_accumulate_grad_hooks", "_post_accumulate_grad_hooks=",
})  # fmt: skip
# Private methods of a tensor that hand out its memory.
ADDRESSING_OPERATIONS = frozenset({"_typed_storage"})
# How the names of operations on lists of tensors begin, and those of the compiler's modules.
FOREACH, COMPILER = "_foreach_", "torch._dynamo"


@contextmanager
def without_modes() -> Iterator[None]:
    with torch._C.DisableTorchFunction(), _python_dispatch._disable_current_modes():
        yield


def writes_arguments(operator: Any) -> bool:
    return bool(operator._schema.is_mutable)


def written_arguments(operator: Any, args: tuple, kwargs: dict[str, Any]) -> list[Any]:
    declared, given = operator._schema.arguments, arguments_by_name(operator, args, kwargs, with_defaults=False)
    # Batch norm writes its statistics without declaring so.
    names = [
        each.name
        for each in declared
        if (each.alias_info and each.alias_info.is_write) or each.name in ("running_mean", "running_var")
    ]
    return leaves([given.get(name) for name in names])


def tensor_slots(module: torch.nn.Module) -> tuple[Any, Any]:
    """The module's `_parameters` and `_buffers` dicts, through which its own tensors can be replaced."""
    return module._parameters, module._buffers


def submodule_table(module: torch.nn.Module) -> Any:
    return module._modules


def has_memory(tensor: Tensor) -> bool:
    """Whether the tensor has a storage of its own, unlike a subclass that only wraps others, such as a DTensor."""
    return not _python_dispatch.is_traceable_wrapper_subclass(tensor)


def unsaved_buffers(module: torch.nn.Module) -> set[str]:
    return module._non_persistent_buffers_set


def is_plain_parameter_class(kind: Any) -> bool:
    """Whether this tensor class overrides neither `__torch_function__` nor `__torch_dispatch__`."""
    return kind.__torch_function__ is no_torch_function and kind.__torch_dispatch__ is Tensor.__torch_dispatch__


def script_makers() -> list[tuple[Any, str]]:
    """The torch functions through which `torch.jit.script` and `trace` convert a module, as (owner, name) to patch."""
    public = [(torch.jit, "trace_module")] if hasattr(torch.jit, "trace_module") else []  # gone in torch 2.16
    return [(torch.jit._recursive, "create_script_module"), (torch.jit._trace, "trace_module"), *public]


# For batches

# The attribute in which a Hugging Face `BatchEncoding` has a list with an item for each row.
ENCODINGS = "_encodings"

# For the tensor axis

AsyncCollectiveTensor = _functional_collectives.AsyncCollectiveTensor


def has_gradient_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


# For the update

# The attributes in which a tensor keeps its hooks.
GRADIENT_HOOK_TABLES = ("_backward_hooks", "_post_accumulate_grad_hooks")


def gradient_hooks(tensor: Tensor) -> list[dict[int, Callable[..., Any]] | None]:
    """A tensor's two dicts of hooks: from `register_hook`, and from `register_post_accumulate_grad_hook`."""
    return [getattr(tensor, name) for name in GRADIENT_HOOK_TABLES]


def hook_table_names(optimizer: Optimizer) -> list[str]:
    return [name for name in vars(optimizer) if name.endswith("_hooks")]


# For checkpoints

# The child in which the wrapper from `torch.compile` keeps the module.
COMPILED = "_orig_mod"
