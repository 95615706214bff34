"""Wrappers for the private names of torch's autograd. tests/capture and tests/runtime check what they do."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import function, graph
from torch.autograd.graph import GradientEdge
from torch.utils import checkpoint

# The class that `autograd.Function` inherits `apply` and `setup_context` from.
FunctionBase: Any = function._SingleLevelFunction
# Functions of `torch.autograd.function` that an `apply` in C++ calls: to bind arguments, and under a transform.
BIND_ARGUMENTS, CALL_TRANSFORMED = "_bind_default_args", "_call_custom_function_call"
transforms_active = torch._C._are_functorch_transforms_active
nodes_made = torch._C._autograd._get_sequence_nr  # by this thread, so far
# What a non-reentrant checkpoint saves in place of a tensor.
CheckpointHolder = checkpoint._Holder


def feign_transforms(active: bool) -> None:
    """Make this thread seem to be inside a `torch.func` transform, or no longer.

    An `autograd.Function.apply` that is written in C++ then calls back into Python, where capture can intercept it.
    """
    torch._C._dispatch_tls_set_dispatch_key_included(torch._C.DispatchKey.FuncTorchDynamicLayerFrontMode, active)


def function_of(node: Any) -> type:
    """The `autograd.Function` class whose call made this node of the autograd graph."""
    return node._forward_cls


def run_engine(
    roots: Sequence[GradientEdge | Tensor],
    grads: Sequence[Tensor],
    targets: Sequence[GradientEdge | Tensor] = (),
) -> None:
    """Run a backward pass from tensors or edges of the autograd graph, and free the graph.

    With `targets`, only those get gradients, as with `inputs=` of `torch.autograd.backward`.
    """
    # The flags are keep_graph, create_graph, allow_unreachable and accumulate_grad.
    graph._engine_run_backward(tuple(roots), tuple(grads), False, False, tuple(targets), True, True)


def expected_shape(edge: Any) -> tuple[int, ...]:
    """The shape of the gradient that goes along an edge of the autograd graph."""
    return tuple(edge.node._input_metadata[edge.output_nr].shape)


def saved(node: Any, name: str, *default: Any) -> Any:
    """The value that a built-in autograd node has saved for backward under the argument `name`."""
    return getattr(node, f"_saved_{name}", *default)


def saved_tensor_fields(kind: type) -> tuple[str, ...]:
    """The `_raw_saved_*` attributes of a class of autograd node, which give its saved tensors without unpacking."""
    return tuple(name for name in dir(kind) if name.startswith("_raw_saved_"))


def storage_users(tensor: Tensor) -> tuple[int, int]:
    """The id of a tensor's storage, and how many tensors refer to that storage: 0 if it cannot be known."""
    if type(tensor) is not Tensor or tensor.layout is not torch.strided or tensor.is_nested:
        return id(tensor), 0
    storage = tensor.untyped_storage()  # which refers to it too
    return storage._cdata, torch._C._storage_Use_Count(storage._cdata) - 1


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def keeps_graph() -> bool:
    """Whether the running backward pass was started with `retain_graph`."""
    return torch._C._autograd._get_current_graph_task_keep_graph()
