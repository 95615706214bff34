"""The function mode, for what the dispatcher does not see: backward passes, hooks, `.grad`, `.data` and raw reads."""

import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.hooks import RemovableHandle

from lightning_pipe.capture.deferred import READS, Cell, Deferred
from lightning_pipe.capture.recorder import aten, script_line
from lightning_pipe.capture.tracing import Untraceable
from lightning_pipe.compat import internals
from lightning_pipe.errors import PipeError
from lightning_pipe.graph import primitives
from lightning_pipe.graph.arguments import tensors_in
from lightning_pipe.graph.divided import OnShares
from lightning_pipe.patching import replaced

if TYPE_CHECKING:
    from lightning_pipe.capture.capture import Capture

_PASS = object()  # from a handler, to let torch do it
_PLAIN = frozenset({Tensor, torch.nn.Parameter})


class Functions(TorchFunctionMode):
    """The function mode of a capture, which handles the calls that the dispatcher does not see.

    The overrides of tensor subclasses are ignored meanwhile, so that remote weights reach the dispatch mode too.
    """

    def __init__(self, capture: "Capture") -> None:
        super().__init__()
        self._capture, self._recorder = weakref.proxy(capture), capture.recorder
        self.gradients: dict[int, tuple[weakref.ref, Tensor | None]] = {}  # that deferred tensors have retained
        self.has_hooks = False

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (handler := _HANDLERS.get(func)) is not None:
            with internals.without_subclass_overrides():
                if (result := handler(self, *args, **kwargs)) is not _PASS:
                    return result
        elif internals.is_custom_operator(func):
            return self._capture.call_operator(func, args, kwargs)
        try:
            return self._call(func, types, args, kwargs)
        except RuntimeError as error:
            frames = self._capture.units.frames
            if not internals.is_refused_data_pointer(error) or not all(each.may_open for each in frames):
                raise
        return self._call_with_integers(func, types, args, kwargs)

    def _call_with_integers(self, func: Any, types: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        """Call a function that reads integer tensors through pointers, such as `pad_packed_sequence`, on real data."""
        capture, recorder = self._capture, self._recorder
        with internals.without_overrides():
            tensors = [each for each in tensors_in((args, kwargs)) if recorder.is_deferred(each)]
            values = {id(each): value for each in tensors if not (value := recorder.value(each)).spec.is_float}
        for frame in capture.units.frames:
            frame.is_specialized = True
        data = dict(zip(values, capture.read(list(values.values()), is_shape=True))) if values else {}
        args, kwargs = internals.map_only(Tensor, lambda each: data.get(id(each), each), (args, kwargs))
        with replaced(capture.dispatch, "follows_integers", False):
            return self._call(func, types, args, kwargs)

    def _call(self, func: Any, types: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        if _PLAIN.issuperset(types):
            return func(*args, **kwargs)
        with internals.without_overrides():
            names, tensors = self._recorder.weights.names, tensors_in((args, kwargs))
            others = [each for each in tensors if id(each) not in names]
            is_stored = any(type(each) is not Deferred and self._capture.coordinator.is_stored(each) for each in others)
        if is_stored:
            return self._through_store(func, args, kwargs)
        if len(others) == len(tensors):
            return func(*args, **kwargs)
        with internals.without_subclass_overrides():
            return func(*args, **kwargs)

    def _through_store(self, func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        """Run a torch function whose arguments include tensors that the store manages, such as another rank's `.grad`.

        Their data is fetched. If it is combined with a deferred tensor or a weight, it enters the graph as a constant.
        """
        capture, names = self._capture, self._recorder.weights.names
        with internals.without_overrides():
            tensors = tensors_in((args, kwargs))
            waiting = [each for each in tensors if type(each) is Deferred]
            values = [self._recorder.value(each) for each in waiting]
        if waiting or any(id(each) in names for each in tensors):  # they meet in the graph, as constants
            with capture.suspended():
                copies = {
                    id(each): capture.coordinator.value_of(each)
                    for each in tensors
                    if capture.coordinator.is_stored(each)
                }
            if id(tensors[0]) not in copies or id(tensors[0]) in names:
                args, kwargs = internals.map_only(
                    Tensor, lambda each: each if id(each) in names else copies.get(id(each), each), (args, kwargs)
                )
                with internals.without_subclass_overrides():
                    return func(*args, **kwargs)
        data = dict(zip(map(id, waiting), capture.read(values)))
        args, kwargs = internals.map_only(Deferred, lambda each: data[id(each)], (args, kwargs))
        is_on = torch.is_grad_enabled()
        with capture.suspended(), torch.set_grad_enabled(is_on):
            capture.coordinator.open_store()
            return func(*args, **kwargs)

    def _is_weight(self, tensor: Tensor) -> bool:
        return id(tensor) in self._recorder.weights.names

    def _leave_trace(self) -> None:
        """Mark the units that are being traced as having side effects, so that they are opened."""
        for frame in self._capture.units.frames:
            frame.has_effects = True

    def read(self, method: str, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not self._is_weight(tensor) and not self._recorder.is_written(tensor):
            if method in ("tolist", "numpy", "__array__"):
                self._capture.units.note_plain_read([tensor])
            return _PASS
        return self._capture.read_through(method, tensor, args, kwargs)

    def deepcopy(self, tensor: Tensor, memo: dict[int, Any]) -> Any:
        return Deferred.__deepcopy__(tensor, memo) if self._recorder.is_deferred(tensor) else _PASS  # type: ignore[arg-type]

    def set_data(self, tensor: Tensor, data: Tensor) -> Any:
        recorder = self._recorder
        if not (type(tensor) is Deferred or self._is_weight(tensor) or recorder.is_deferred(data)):
            self._leave_trace()
            return _PASS
        if (tensor.shape, tensor.dtype) != (data.shape, data.dtype):
            raise PipeError(f"The step gives `.data` another shape or dtype ({script_line()}). Do that in a hook.")
        self._capture.units.write(tensor, recorder.value(data.detach().clone()), False)
        return None

    def requires_grad(self, tensor: Tensor, requires_grad: bool = True) -> Any:
        if type(tensor) is Deferred and requires_grad and not tensor.requires_grad:
            value = self._recorder.fresh(self._recorder.emit(primitives.as_leaf, self._recorder.value(tensor)))
            value.grad = value.node.ins[0].grad = True  # type: ignore[union-attr]
            tensor.cell = Cell(value)
            if not self._capture.units.frames:
                self.retain_grad(tensor)
        return _PASS

    def on_shares(self, op: OnShares, tensor: Tensor) -> Any:
        value = self._recorder.emit(op, self._recorder.value(tensor), grad=torch.is_grad_enabled())
        return self._recorder.tensor(Cell(value), value.grad)

    def detach(self, tensor: Tensor) -> Any:
        """Record an in-place `detach_`, which autograd does without the dispatcher."""
        recorder = self._recorder
        if type(tensor) is Deferred and tensor.requires_grad:
            for frame in self._capture.units.frames:
                frame.has_effects |= tensor.cell.root.value in frame.ins
            tensor.cell = recorder.cell(tensor.detach())
        elif recorder.is_written(tensor):
            cell = recorder.cell(tensor).root
            cell.value = recorder.emit(aten.detach.default, cell.value)
        return _PASS

    def register_hook(self, tensor: Tensor, hook: Callable[[Tensor], Tensor | None]) -> Any:
        if type(tensor) is not Deferred or not (value := self._recorder.value(tensor)).grad:
            return _PASS
        self._leave_trace()
        self.has_hooks = True
        value.hooks = value.hooks or OrderedDict()
        value.weights = None  # it is computed once, so that it has one gradient
        handle = RemovableHandle(value.hooks)
        value.hooks[handle.id] = hook
        return handle

    def retain_grad(self, tensor: Tensor) -> Any:
        if type(tensor) is not Deferred:
            return _PASS
        gradients, key, reference = self.gradients, id(tensor), weakref.ref(tensor)
        gradients[key] = reference, None

        def keep(gradient: Tensor) -> None:
            earlier = gradients[key][1]
            gradients[key] = reference, gradient.clone() if earlier is None else earlier + gradient

        self.register_hook(tensor, keep)
        return None

    def get_grad(self, tensor: Tensor) -> Any:
        if type(tensor) is Deferred:
            reference, gradient = self.gradients.get(id(tensor), (None, None))
            return gradient if reference is not None and reference() is tensor else None
        return self._of_weight(lambda: tensor.grad) if self._is_weight(tensor) else _PASS

    def set_grad(self, tensor: Tensor, gradient: Tensor | None) -> Any:
        if gradient is not None and type(gradient) is Deferred:
            gradient = self._capture.read([self._recorder.value(gradient)])[0].clone()
        if type(tensor) is Deferred:
            self.gradients[id(tensor)] = weakref.ref(tensor), gradient
            return None
        if not self._is_weight(tensor):
            return Tensor.grad.__set__(tensor, gradient)  # type: ignore[union-attr]
        return self._of_weight(lambda: setattr(tensor, "grad", gradient))

    def _of_weight(self, access: Callable[[], Any]) -> Any:
        self._leave_trace()
        with self._capture.suspended():
            self._capture.coordinator.open_store()
            return access()

    def backward(
        self, tensors: Any, grad_tensors: Any = None, retain_graph: Any = None, create_graph: bool = False, **rest: Any
    ) -> Any:
        roots = tensors_in(tensors)
        if not any(map(self._recorder.is_deferred, roots)):
            return _PASS
        if create_graph or self._capture.units.frames:
            return self.refuse_gradient()
        given = [grad_tensors] if isinstance(grad_tensors, Tensor) else list(grad_tensors or [None] * len(roots))
        for root, gradient in zip(roots, given):
            if not root.requires_grad:
                raise RuntimeError("element 0 of tensors does not require grad and does not have a grad_fn")
            if gradient is None and root.numel() != 1:
                raise RuntimeError("grad can be implicitly created only for scalar outputs")
        ones = [torch.ones(each.shape, dtype=each.dtype, device=each.device) for each in roots]
        gradients = self._capture.read(
            [self._recorder.value(one if each is None else each) for each, one in zip(given, ones)]
        )
        values, only = [self._recorder.value(each) for each in roots], rest.get("inputs")
        with self._capture.suspended():
            self._capture.coordinator.backward(
                values,
                gradients,
                None if only is None else tensors_in(list(only) if not isinstance(only, Tensor) else only),
            )
        return None

    def tensor_backward(self, tensor: Tensor, gradient: Tensor | None = None, *args: Any, **kwargs: Any) -> Any:
        return self.backward(tensor, gradient, *args, **kwargs)

    def refuse_gradient(self, *args: Any, **kwargs: Any) -> Any:
        if (frames := self._capture.units.frames) and frames[-1].can_start_over:
            raise Untraceable
        raise PipeError(
            f"The step takes a gradient with `torch.autograd.grad` or `create_graph` ({script_line()}), through a "
            "graph that may span several stages. Take it inside the forward of one submodule, which one rank runs "
            "whole, or set pipeline_parallel_size=1."
        )


def _reader(method: str) -> Callable[..., Any]:
    return lambda mode, *args, **kwargs: mode.read(method, *args, **kwargs)


_HANDLERS: dict[Any, Callable[..., Any]] = {
    **{getattr(Tensor, method): _reader(method) for method in READS},
    Tensor.__deepcopy__: Functions.deepcopy,
    Tensor.data.__set__: Functions.set_data,  # type: ignore[attr-defined]
    Tensor.grad.__get__: Functions.get_grad,  # type: ignore[union-attr]
    Tensor.grad.__set__: Functions.set_grad,  # type: ignore[union-attr]
    Tensor.requires_grad.__set__: Functions.requires_grad,  # type: ignore[attr-defined]
    Tensor.requires_grad_: Functions.requires_grad,
    Tensor.detach_: Functions.detach,
    torch.detach_: Functions.detach,
    Tensor.register_hook: Functions.register_hook,
    Tensor.retain_grad: Functions.retain_grad,
    Tensor.backward: Functions.tensor_backward,
    OnShares.record: Functions.on_shares,
    torch.autograd.backward: Functions.backward,
    torch.autograd.grad: Functions.refuse_gradient,
}
