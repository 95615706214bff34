"""Every private name of torch that replay relies on. tests/replay/test_internals.py pins them."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils import _foreach_utils

from lightning_pipe.patching import replaced

SavedTensorHooks = tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]]

shares_storage: Callable[[Tensor, Tensor], bool] = torch._C._is_alias_of  # type: ignore[attr-defined]
without_subclass_overrides = torch._C.DisableTorchFunctionSubclass
without_overrides = torch._C.DisableTorchFunction
no_torch_function = torch._C._disabled_torch_function_impl
make_dataless = Tensor._make_wrapper_subclass
make_subclass = Tensor._make_subclass

function_mode_count = torch._C._len_torch_function_stack
function_mode_at = torch._C._get_function_stack_at
pop_function_mode = torch._C._pop_torch_function_stack
push_function_mode = torch._C._push_on_torch_function_stack
pop_saved_tensor_hooks = torch._C._autograd._pop_saved_tensors_default_hooks
push_saved_tensor_hooks = torch._C._autograd._push_saved_tensors_default_hooks

# A module calls this attribute, if it is set, in place of its hooks and its forward.
_CALL_OVERRIDE = "_compiled_call_impl"


def current_call(module: torch.nn.Module) -> Callable[..., Any]:
    """What calling the module does."""
    return vars(module).get(_CALL_OVERRIDE) or module._call_impl


def uncompiled_call(module: torch.nn.Module) -> Callable[..., Any] | None:
    """What calling a compiled module would do without the compiler. None if it is not compiled."""
    original = compiled_original(module)
    return module._call_impl if original is None and vars(module).get(_CALL_OVERRIDE) else original


@contextmanager
def calls_replaced(calls: Mapping[torch.nn.Module, Callable[..., Any]]) -> Iterator[None]:
    """Calling these modules, hooks and all, calls these functions instead."""
    before = {module: vars(module).get(_CALL_OVERRIDE) for module in calls}
    for module, call in calls.items():
        vars(module)[_CALL_OVERRIDE] = call
    try:
        yield
    finally:
        for module, previous in before.items():
            vars(module)[_CALL_OVERRIDE] = previous
            if previous is None:
                del vars(module)[_CALL_OVERRIDE]


def compiled_original(module: torch.nn.Module) -> torch.nn.Module | None:
    """The module inside a `torch.compile` wrapper."""
    return module._modules.get("_orig_mod")


def treat_as_plain_in_foreach(kind: type[Tensor]) -> None:
    """torch picks its foreach kernels by exact class, and all ranks must pick the same."""
    _foreach_utils._foreach_supported_types.append(kind)


def top_saved_tensor_hooks() -> SavedTensorHooks | None:
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


def checkpoint_region() -> object | None:
    """An object that stands for the innermost non-reentrant `checkpoint` call that is running."""
    hooks = top_saved_tensor_hooks()
    return hooks[0] if hooks and getattr(hooks[0], "__module__", None) == "torch.utils.checkpoint" else None


def version(tensor: Tensor) -> int:
    """A count of in-place writes. Inference tensors keep none."""
    return -1 if tensor.is_inference() else tensor._version


def view_base(tensor: Tensor) -> Tensor:
    base = tensor._base
    return tensor if base is None else base


def held_by_torch(tensor: Tensor) -> bool:
    """Whether autograd or a view refers to this very tensor."""
    return bool(tensor._use_count() > 1)  # type: ignore[attr-defined]


def become(tensor: Tensor, other: Tensor) -> None:
    """Give `tensor` the contents and class of `other`, for all who refer to it. `other` is used up."""
    torch._C._swap_tensor_impl(tensor, other)
    tensor.__class__, other.__class__ = other.__class__, tensor.__class__


def rearm_gradient_hooks(tensor: Tensor) -> None:
    """`become` leaves a tensor's hooks on the Python object, where autograd no longer looks."""
    for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if hooks := getattr(tensor, name):
            setattr(tensor, name, hooks)


@contextmanager
def scripts_routed(route: Callable[[str, Callable[..., Any], tuple, dict], Any]) -> Iterator[None]:
    """Send calls of TorchScript, which function modes do not see into, through `route(name, call, args, kwargs)`."""

    def routed(original: Any) -> Callable[..., Any]:
        return lambda script, *args, **kwargs: route(script.name, partial(original, script), args, kwargs)

    function, method = torch.ScriptFunction, torch.ScriptMethod
    with (
        replaced(function, "__call__", routed(function.__call__)),
        replaced(method, "__call__", routed(method.__call__)),
    ):
        yield


def legacy_variables_routed(route: Callable[[str, Callable[..., Any], tuple, dict], Any]) -> AbstractContextManager:
    """Send `Variable(tensor)`, which function modes do not see either, through `route(name, call, args, kwargs)`."""

    def construct(cls: type, *args: Any, **kwargs: Any) -> Any:
        return route("Variable", partial(type.__call__, cls), args, kwargs)

    return replaced(type(torch.autograd.Variable), "__call__", construct)


@contextmanager
def inference_mode_as_no_grad() -> Iterator[None]:
    """Inference tensors record neither writes nor what they are views of, and replay must know both."""

    def enter(context: Any) -> None:
        context.grad_was_enabled = torch.is_grad_enabled()
        torch.set_grad_enabled(not context.mode)

    def leave(context: Any, *_: object) -> None:
        torch.set_grad_enabled(context.grad_was_enabled)

    with replaced(torch.inference_mode, "__enter__", enter), replaced(torch.inference_mode, "__exit__", leave):
        yield


def attribute_holder(module: torch.nn.Module, name: str) -> dict[str, Any]:
    """The dict in which the module keeps a buffer or a plain attribute of this name."""
    buffers = vars(module).get("_buffers", {})
    return buffers if name in buffers else vars(module)
