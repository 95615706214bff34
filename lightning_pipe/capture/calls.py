"""Records a call of a unit or an autograd function, so that it can run later in the state in which the step made it."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from lightning_pipe.capture.guards import Entry, Guard
from lightning_pipe.capture.loans import Loan
from lightning_pipe.compat import internals
from lightning_pipe.graph.arguments import ONE_TENSOR, TENSOR, Tree, build, tensors_in
from lightning_pipe.graph.ir import Form, Value

_MOST_TRIED = 32  # a number that changes in every batch, such as a length, must not have every block traced for ever
_ATTENTION = {
    SDPBackend.FLASH_ATTENTION: torch.backends.cuda.flash_sdp_enabled,
    SDPBackend.EFFICIENT_ATTENTION: torch.backends.cuda.mem_efficient_sdp_enabled,
    SDPBackend.CUDNN_ATTENTION: torch.backends.cuda.cudnn_sdp_enabled,
    SDPBackend.MATH: torch.backends.cuda.math_sdp_enabled,
}


class Modes(NamedTuple):
    """torch's thread settings at the time of a call, such as grad mode and autocast, to restore when it runs later."""

    device: str
    grad: bool
    autocast: torch.dtype | None
    attention: tuple[bool, ...]
    default_dtype: torch.dtype

    @classmethod
    def now(cls, device: str) -> "Modes":
        autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
        attention = tuple([is_enabled() for is_enabled in _ATTENTION.values()])
        return cls(device, torch.is_grad_enabled(), autocast, attention, torch.get_default_dtype())

    @contextmanager
    def entered(self) -> Iterator[None]:
        now = Modes.now(self.device)
        with ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(self.grad))
            if self.autocast != now.autocast:
                stack.enter_context(torch.autocast(self.device, self.autocast, self.autocast is not None, False))
            if self.attention != now.attention:
                stack.enter_context(sdpa_kernel([each for each, is_on in zip(_ATTENTION, self.attention) if is_on]))
            if self.default_dtype != now.default_dtype:
                stack.callback(torch.set_default_dtype, now.default_dtype)
                torch.set_default_dtype(self.default_dtype)
            yield


@dataclass(eq=False)
class Variant:
    """One configuration of a unit or autograd function, such as with its adapter on or off, which has its own trace.

    It applies as long as its guard holds and the same weights are trainable.
    """

    guard: Guard
    references: list[Any]  # the objects among its arguments that are not lent
    tensors: dict[str, Tensor]  # its weights
    trainable: list[bool]
    kind: str = ""
    fills_loans: bool = False
    is_traceable: bool = True
    _tried: set[Tree] = field(default_factory=set)

    def is_untried(self, arguments: Tree) -> bool:
        """Whether the unit must be traced itself for these flags and numbers, though a block like it has been."""
        return len(self._tried) < _MOST_TRIED and arguments not in self._tried

    def note_tried(self, arguments: Tree) -> None:
        if self.is_untried(arguments):
            self._tried.add(arguments)

    def matches(self, references: Sequence[Any]) -> bool:
        return self.holds() and all(one is other for one, other in zip(references, self.references))

    def holds(self) -> bool:
        return self.guard.holds() and [each.requires_grad for each in self.tensors.values()] == self.trainable

    def changes(self) -> "Changes":
        with internals.without_overrides():
            toggled = [each for each, was in zip(self.tensors.values(), self.trainable) if each.requires_grad != was]
        return Changes(self.guard.changes(), toggled)


class Changes(NamedTuple):
    """What the script has changed, such as a module's attribute, between the capture of a unit's call and its run."""

    entries: list[Entry]
    toggled: list[Tensor]  # the weights that have been frozen or unfrozen

    @contextmanager
    def undone(self) -> Iterator[None]:
        """A context that puts the script's state back as it was when the call was captured, so that it can run."""
        later = [each.now() for each in self.entries]
        _toggle(self.toggled)
        try:
            for each in self.entries:
                each.put()
            yield
        finally:
            for each in later:
                each.put()
            _toggle(self.toggled)

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self.undone():
            return function(*args, **kwargs)


def _toggle(tensors: Sequence[Tensor]) -> None:
    with internals.without_overrides():
        for each in tensors:
            each.requires_grad_(not each.requires_grad)


@dataclass(eq=False)
class Callee:
    """Something whose calls become single nodes: a unit, or (with no `module`) an autograd function or custom op."""

    label: str
    function: Callable[..., Any]
    module: nn.Module | None = None
    is_opaque: bool = False  # never opened: its Python cannot run on deferred tensors
    variants: dict[Hashable, list[Variant]] = field(default_factory=dict)
    failures: dict[Hashable, int] = field(default_factory=dict)  # traces in a row that have left it open
    is_open: bool = False  # for good, since the step uses what it leaves in its arguments


class DeferredCall:
    """A captured call of a unit or an autograd function, which its node keeps in order to run it later.

    `objects` are the arguments that are neither tensors nor plain values, such as a key-value cache.
    """

    __slots__ = ("callee", "grads", "label", "modes", "module", "objects", "variant", "weights")

    def __init__(self, callee: Callee, variant: Variant, modes: Modes, grads: tuple[bool, ...], objects: list) -> None:
        self.callee, self.variant, self.modes, self.grads, self.objects = callee, variant, modes, grads, objects
        self.label, self.module, self.weights = callee.label, callee.module, tuple(variant.tensors)

    def sources(self, ins: Sequence[Value]) -> tuple[Form, ...]:
        """The forms of the calls that made the inputs of a unit that is never opened, as a cache key for its shapes.

        Input shapes alone are not enough: one tensor rank's share of a sequence does not tell the whole length.
        """
        nodes = (each.node for each in ins if self.callee.is_opaque)
        return tuple(node.form for node in nodes if node is not None and node.call is not None)

    def arguments(self, tree: Tree, tensors: Sequence[Tensor]) -> tuple[tuple, dict[str, Any]]:
        objects = (each.copy() if type(each) is Loan else each for each in self.objects)
        return build(tree, iter(tensors), objects)

    @contextmanager
    def as_it_was(self) -> Iterator[None]:
        with self.variant.changes().undone(), self.modes.entered():
            yield

    def bind(self, form: Form) -> Callable[[list[Tensor]], list[Tensor]]:
        """Return a function that runs this captured call on a list of real tensors, and returns its result tensors.

        It restores the script's state and torch's settings as they were at capture, except for the grad mode.
        """
        function, written = self.callee.function, form.written
        if (changes := self.variant.changes()).entries or changes.toggled:
            function = partial(changes.call, function)
        if (now := Modes.now(self.modes.device)._replace(grad=self.modes.grad)) != self.modes:
            function = _under(self.modes, now, function)
        if form.tree == ONE_TENSOR and form.result is TENSOR and form.trace and not written:
            return lambda tensors: [function(*tensors)]

        def run(tensors: list[Tensor]) -> list[Tensor]:
            if form.trace is None:  # it may take gradients itself
                tensors = [
                    t.detach().requires_grad_() if g > t.requires_grad else t for t, g in zip(tensors, self.grads)
                ]
            if written:
                tensors = [each.clone() if slot in written else each for slot, each in enumerate(tensors)]
            args, kwargs = self.arguments(form.tree, tensors)
            returned = tensors_in(function(*args, **kwargs))
            if len(returned) == len(form.passthroughs):
                returned = [each for each, source in zip(returned, form.passthroughs) if source is None]
            return [*returned, *[tensors[slot] for slot in written]]

        return run


def _under(modes: Modes, now: Modes, function: Callable[..., Any]) -> Callable[..., Any]:
    only_casts = modes.autocast is not None and now._replace(autocast=modes.autocast) == modes

    def call(*args: Any, **kwargs: Any) -> Any:
        with torch.autocast(modes.device, modes.autocast, True, False) if only_casts else modes.entered():
            return function(*args, **kwargs)

    return call
