"""Finds the shapes of an aten operation's results without its data, and remembers them."""

import sys
from collections.abc import Hashable, Sequence
from itertools import repeat, zip_longest
from typing import Any

import torch
from torch import Tensor

from lightning_pipe.compat import internals
from lightning_pipe.graph.arguments import Tree, build, flatten
from lightning_pipe.graph.ir import Form, Spec, Value
from lightning_pipe.graph.primitives import Scatter

_MOST_FORMS = 1 << 16  # a new length of sequence brings a few hundred
_CPU = torch.device("cpu")
_ANY_TENSOR = torch.empty(0, device=_CPU)


class Shapes:
    """Infers the form of each aten operation, with its results' shapes, by running it on the meta device. It caches."""

    def __init__(self) -> None:
        self._forms: dict[Hashable, Form] = {}
        self._elementwise: dict[Hashable, Form] = {}  # by all but the sizes

    def form(self, op: Any, tree: Tree, ins: tuple[Spec, ...], numbers: Sequence[float] = ()) -> Form | None:
        """The cached form, with its results' shapes, of an operation on inputs like `ins`. None if they depend on data.

        `tree` is the structure of its arguments, and `numbers` has the scalar ones that are left out of the cache key.
        """
        if (form := self._forms.get((op, tree, ins))) is None and (form := self._find(op, tree, ins, numbers)):
            if len(self._forms) >= _MOST_FORMS:
                self._forms.clear()
            self._forms[op, tree, ins] = form
        return form

    def applied(self, op: Any, *args: Any, **kwargs: Any) -> tuple[Form, list[Value]]:
        """The form and the input values for a node that the package itself inserts, such as a reshape.

        The arguments are those of `op`, with graph values in place of tensors.
        """
        ins = [each for each in args if isinstance(each, Value)]
        tree = flatten((tuple(_ANY_TENSOR if isinstance(each, Value) else each for each in args), kwargs), [])
        form = self.form(op, tree, tuple(each.spec for each in ins))
        assert form is not None
        return form, ins

    def _find(self, op: Any, tree: Tree, ins: tuple[Spec, ...], numbers: Sequence[float]) -> Form | None:
        """Infer the form of an operation, with its results' shapes, by running it on meta tensors like `ins`.

        That takes a millisecond for an elementwise operation, so those reuse what was found for other sizes.
        """
        shape = _broadcast_shape(ins) if torch.Tag.pointwise in getattr(op, "tags", ()) else None
        if shape is None:
            return _infer(op, tree, ins, numbers)
        if (like := self._elementwise.get(key := (op, tree, *map(_layout, ins)))) is not None:
            outs = (like.outs[0].resized(shape),)
            return Form(op, like.label, tree, ins, outs, like.result, (), like.is_random)
        form = _infer(op, tree, ins, numbers)
        if form is not None and not form.written and [each.shape for each in form.outs] == [shape]:
            self._elementwise[key] = form
        return form

    def form_by_running(self, op: Any, tree: Tree, tensors: list[Tensor]) -> tuple[Form, Any]:
        """Run an operation whose shapes depend on data, such as `nonzero`, and return its form and its result."""
        form, result = _run(op, tree, tuple(map(Spec.of, tensors)), tensors, ())
        return self._forms.setdefault((op, tree, form.ins, form.outs), form), result

    def scatter(self, view: Form, index: int, new: Spec) -> Form:
        if (form := view.cache.get(("scatter", index, new))) is None:
            base, tree = view.ins[0], flatten(((torch.empty(0),) * 2, {}), [])
            spec = Spec.of(torch.empty(base.shape, dtype=base.dtype, device="meta"), base.device)
            label = f"scatter_view.{view.digest}.{index}"
            form = view.cache["scatter", index, new] = Form(
                Scatter(view, index), label, tree, (base, new), (spec,), flatten(torch.empty(0), [])
            )
        return form


def _broadcast_shape(ins: Sequence[Spec]) -> tuple[int, ...] | None:
    """The shape that the inputs broadcast to. None if they do not, or if any is empty or not strided."""
    if any(each.strides is None or 0 in each.shape for each in ins):
        return None
    columns = [set(sizes) - {1} for sizes in zip_longest(*(reversed(each.shape) for each in ins), fillvalue=1)]
    return None if any(len(each) > 1 for each in columns) else tuple(max(each, default=1) for each in columns[::-1])


def _layout(spec: Spec) -> Hashable:
    """A cache key for an input of an elementwise operation: its dtype, device and order of strides, but not sizes."""
    strides = sorted({0, *(spec.strides or ())})
    dims = tuple((size == 1, strides.index(stride)) for size, stride in zip(spec.shape, spec.strides or ()))
    return spec.dtype, spec.device, dims


def _infer(op: Any, tree: Tree, ins: tuple[Spec, ...], numbers: Sequence[float]) -> Form | None:
    tags = getattr(op, "tags", ())
    if torch.Tag.data_dependent_output in tags or any(spec.strides is None for spec in ins):
        return None
    if getattr(op, "overloadpacket", None) in internals.SEQUENCE_OPERATIONS:
        return None
    tracer = sys.gettrace()
    sys.settrace(None)  # a guard has nothing to watch in torch's kernels, and would make them twice as slow
    try:
        return _run(op, tree, ins, [spec.empty("meta") for spec in ins], numbers)[0]
    except (NotImplementedError, RuntimeError) as error:
        if torch.Tag.dynamic_output_shape in tags or isinstance(error, NotImplementedError):
            return None
        raise
    finally:
        sys.settrace(tracer)


def _run(
    op: Any, tree: Tree, ins: tuple[Spec, ...], tensors: list[Tensor], numbers: Sequence[float]
) -> tuple[Form, Any]:
    is_aten = isinstance(op, internals.OpOverload)
    args, kwargs = build(tree, iter(range(len(ins))), repeat(0.5))
    written = tuple(internals.written_slots(op, args, kwargs)) if is_aten else ()
    tensors = [each.clone() if slot in written and not each.is_meta else each for slot, each in enumerate(tensors)]
    args, kwargs = build(tree, iter(tensors), iter(numbers))
    device = _device_of(ins, kwargs)
    is_meta = all(each.is_meta for each in tensors)
    with torch.no_grad():
        result = op(*args, **kwargs | ({"device": "meta"} if is_meta and _takes_device(op) else {}))
    # What an operation has written to, it returns as it is.
    fresh = None if written and internals.returns_its_arguments(op) else result
    shape = flatten(fresh, outs := list[Tensor]())
    specs = [Spec.of(each, device if each.is_meta else None) for each in outs]
    specs += [Spec.of(tensors[slot], ins[slot].device) for slot in written]
    label = str(op) if is_aten else op.__name__
    is_random = is_aten and _is_random(op, args, kwargs)
    return Form(op, label, tree, ins, tuple(specs), shape, written, is_random), result


def _takes_device(op: Any) -> bool:
    return isinstance(op, internals.OpOverload) and "device" in internals.arguments_by_name(op, (), {})


def _device_of(ins: Sequence[Spec], kwargs: dict[str, Any]) -> torch.device:
    if (device := kwargs.get("device")) is None:
        return next((spec.device for spec in ins if spec.device.type != "cpu"), _CPU)
    if device.type not in ("cpu", "meta") and device.index is None:
        return torch.device(device.type, torch.get_device_module(device).current_device())
    return device


def _is_random(op: Any, args: tuple, kwargs: dict[str, Any]) -> bool:
    if internals.is_custom_operator(op):  # few of those that draw have the tag
        return True
    named = internals.arguments_by_name(op, args, kwargs)
    return torch.Tag.nondeterministic_seeded in op.tags and named.get("dropout_p", named.get("dropout")) != 0
