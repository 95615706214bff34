"""Makes each call of a unit, an autograd function or a custom operator one node, or else opens it."""

import gc
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_pipe.capture import block_masks
from lightning_pipe.capture.callees import Traces
from lightning_pipe.capture.calls import Callee, DeferredCall, Modes, Variant
from lightning_pipe.capture.deferred import Cell, Deferred
from lightning_pipe.capture.guards import Guard
from lightning_pipe.capture.loans import Loan
from lightning_pipe.capture.recorder import Recorder, script_line
from lightning_pipe.capture.tracing import Frame, RetryTrace, Tracing, Untraceable
from lightning_pipe.compat import internals, module_hooks
from lightning_pipe.compat.bitsandbytes import named_scales
from lightning_pipe.errors import PipeError
from lightning_pipe.graph.arguments import Tree, build, flatten
from lightning_pipe.graph.ir import Form, Value
from lightning_pipe.patching import replaced
from lightning_pipe.randomness import draw_seed

# Finds a call's form by running it. None if it has effects, or its shapes depend on its data.
ShapeProbe = Callable[[DeferredCall, Tree, Sequence[Value], Untraceable], Form | None]

_MOST_VARIANTS = 4  # of a callee, such as with and without its adapter
_MOST_FAILURES = 3  # a unit that fills a table of its own at its first call is closed later
_MOST_FORMS = 1 << 14


def backward_hook_error() -> PipeError:
    return PipeError(
        f"The step calls a module that has a backward hook, but may span several stages ({script_line()}). Register "
        "the hook only on modules that one rank runs whole, such as blocks, or use `register_hook` on a tensor."
    )


class Units:
    """Handles the calls of submodules and autograd functions in one step: each becomes one node, or is opened."""

    def __init__(self, recorder: Recorder, traces: Traces, device: torch.device, probe: ShapeProbe) -> None:
        self._recorder, self.traces, self._device, self._probe = recorder, traces, device, probe
        self.frames: list[Frame] = []
        self._has_failed_trace = self.is_retry = False
        self.guards: set[Guard] = set()  # of the calls that have yet to run
        self._loans: dict[int, Loan] = {}
        self._specialized: dict[Hashable, Form] = {}

    def call_module(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if module in self.traces.recomputed and self._recorder.region is None:
            with self.recomputing():
                return self.call_module(module, *args, **kwargs)
        if self.traces.has_backward_hooks(module) and torch.is_grad_enabled():
            if module not in self.traces.opened:
                return self.call(self.traces.hooked_callee(module), args, kwargs)
            if module_hooks.has_legacy_backward_hooks(module):
                raise backward_hook_error()
        if (callee := self.traces.callee(module)) is None:
            return internals.current_call(module)(*args, **kwargs)
        if callee.is_opaque or not module_hooks.has_forward_hooks(module):
            return self.call(callee, args, kwargs)
        return module_hooks.call_with_hooks(
            module, lambda *args, **kwargs: self.call(callee, args, kwargs), args, kwargs
        )

    @contextmanager
    def recomputing(self) -> Iterator[None]:
        before, self._recorder.region = self._recorder.region, self._recorder.new_region(object())
        try:
            yield
        finally:
            self._recorder.region = before

    def call(self, callee: Callee, args: tuple, kwargs: dict[str, Any]) -> Any:
        try:
            return self._call(callee, args, kwargs)
        except RetryTrace:
            self._has_failed_trace = True
        with replaced(self, "is_retry", True):
            return self._call(callee, args, kwargs)

    def _call(self, callee: Callee, args: tuple, kwargs: dict[str, Any]) -> Any:
        tree = flatten((args, kwargs), tensors := list[Tensor](), objects := list[Any]())
        if objects and callee.module is not None and any(map(block_masks.has_rows, objects)):
            return self.call(self.traces.with_masks(callee), *block_masks.taken_apart((args, kwargs)))
        modes = Modes.now(self._device.type)
        context = modes, len(args), len(tensors), *kwargs, callee.module is not None and callee.module.training
        with internals.without_overrides():
            lent = [self._lend(each, callee) for each in objects]
            variant, is_new = self._variant(callee, context, lent)
            grads = tuple([each.requires_grad for each in tensors])
        if variant is None:
            return self._open(callee, args, kwargs)
        call = DeferredCall(callee, variant, modes, grads, lent)
        earlier = {each: len(each.calls) for each in lent if type(each) is Loan}
        with internals.without_overrides():
            ins = [self._recorder.value(each) for each in tensors]
        signature = context, tree, grads, tuple(variant.trainable), *[(each.spec, ins.index(each)) for each in ins]
        signature += call.sources(ins)
        signature += tuple(each.empty for each in lent if type(each) is Loan)
        key, is_traced = (variant.kind, signature), False
        form = self.traces.forms.get(key) or self._specialized.get((key, *[each for each in ins if each.is_constant]))
        if form is None or (form.trace is not None and variant.is_untried(tree)):
            form, tracing = self._find_form_keeping_rng(call, tree, tensors, ins, is_new)
            callee.failures[context] = callee.failures.get(context, 0) + 1 if form is None else 0
            if form is None:
                for loan in earlier:
                    loan.recall()
                return self._open(callee, args, kwargs) if tracing is None else tracing.inline_result((args, kwargs))
            form, is_traced = self._remember(call, context, signature, form, ins), tracing is not None and is_new
        with internals.without_overrides():
            for loan, first in earlier.items() if variant.fills_loans else ():
                loan.add(callee, partial(self._fill, call, form, ins), is_traced, first)
            return self._add(call, form, tensors, ins)

    def _open(self, callee: Callee, args: tuple, kwargs: dict[str, Any]) -> Any:
        for frame in self.frames:
            frame.has_effects = True
        return callee.function(*args, **kwargs)

    def _lend(self, item: Any, callee: Callee) -> Any:
        loan = self._loans.get(id(item))
        is_in_use = loan is not None and (loan.calls or loan.is_recalled or loan.is_filling or self.frames)
        if loan is None or not is_in_use or loan.ref() is not item:
            if callee.module is None or (loan := Loan.of(item)) is None:
                return item
            self._loans[id(item)] = loan
        if callee in loan.calls:
            loan.recall()
        return item if loan.is_recalled or loan.is_filling else loan

    def _variant(self, callee: Callee, context: Hashable, objects: list[Any]) -> tuple[Variant | None, bool]:
        """Find the record of an earlier call of this unit whose guard still holds, a `Variant`, or else make one.

        Returns it, or None if the unit must be opened, and whether it is new. `context` is the cache key: torch's
        settings, and the arguments' count and names. `objects` are the arguments other than tensors and plain values.
        """
        may_open = callee.module is not None and not callee.is_opaque
        if may_open and (callee.failures.get(context, 0) >= _MOST_FAILURES or (callee.is_open and objects)):
            return None, False
        references = [each for each in objects if type(each) is not Loan]
        variant = next((each for each in callee.variants.get(context, ()) if each.matches(references)), None)
        is_new = variant is None
        variant = variant or self._new_variant(callee, references)
        if variant is None or callee.module is None:
            return variant, is_new
        is_spread = bool(variant.tensors) and not self._recorder.weights.common_holders(tuple(variant.tensors))
        if not is_spread and not self._reads_written(variant):
            return variant, is_new
        if callee.is_opaque:
            cause = (
                "its weights are on several ranks" if is_spread else "the step has written to a tensor that it reads"
            )
            raise PipeError(f"`{callee.label}` must run whole on one rank, but {cause}.")
        return None, is_new

    def _new_variant(self, callee: Callee, references: list[Any]) -> Variant | None:
        module, names = callee.module, self._recorder.weights.names
        inside = [] if module is None else list(module.modules())
        own = [] if module is None else [*module.parameters(), *module.buffers(), *named_scales(module).values()]
        tensors = {names[id(each)]: each for each in own if id(each) in names}
        if module is not None and not callee.is_opaque:
            is_special = any(names.get(id(each)) in self.traces.special for each in module.parameters(recurse=False))
            stays_open = any(self.traces.has_hooks(each) or each in self.traces.recomputed for each in inside[1:])
            if not tensors or (stays_open and not is_special):
                return None
        roots = references if module is not None else [*references, getattr(callee.function, "__self__", None)]
        variant = Variant(
            Guard(inside, roots, callee.is_opaque),
            references,
            tensors,
            [each.requires_grad for each in tensors.values()],
        )
        symbolic = [each for each in inside if self.traces.has_symbolic_forward(each)]
        unknown = tensors.keys() - {names.get(id(weight)) for each in symbolic for weight in each.parameters()}
        variant.is_traceable = (module in symbolic or not callee.is_opaque) and self.traces.special.isdisjoint(unknown)
        return variant

    def _reads_written(self, variant: Variant) -> bool:
        if not variant.kind and variant.guard.reads_deferred:
            return True
        if not ((recorder := self._recorder).written or recorder.written_weights):
            return False
        others = (each for each in variant.guard.tensors.values() if id(each) not in recorder.weights.names)
        return any(id(each) in recorder.written_weights for each in variant.tensors.values()) or any(
            not each.requires_grad and recorder.is_deferred(each) for each in others
        )

    def _find_form_keeping_rng(self, *arguments: Any) -> tuple[Form | None, Tracing | None]:
        """Find a call's form, and restore the random state, so that tracing never changes the step's later draws."""
        with internals.without_modes():
            state = torch.get_rng_state()
        form, tracing = self._find_form(*arguments)
        if form is not None or tracing is None:
            with internals.without_modes():
                torch.set_rng_state(state)
        return form, tracing

    def _find_form(
        self, call: DeferredCall, tree: Tree, tensors: list[Tensor], ins: list[Value], is_new: bool
    ) -> tuple[Form | None, Tracing | None]:
        """Find the form of a unit's call by tracing it, or else by a probe. `is_new` says that no cached guard matched.

        Returns the form, or None if the unit must be opened, and the `Tracing` if the trace ran to its end: the call's
        operations are then in the graph already.
        """
        variant, reason = call.variant, Untraceable()
        loans = [each for each in call.objects if type(each) is Loan]
        if variant.is_traceable:
            for loan in loans if is_new else ():
                loan.fill()
            has_history = is_new and not self.frames and any(loan.calls for loan in loans)
            try:
                form, tracing = self._trace(call, tree, tensors)
            except Untraceable as untraceable:
                reason, self._has_failed_trace = untraceable.with_traceback(None), True
            else:
                is_alike = form is None or not has_history or self._is_alike_on_copies(call, form, tensors)
                for loan in loans if not is_alike or (form is not None and not is_new) else ():
                    loan.reset()
                return (form, tracing) if is_alike else (None, None)
            for loan in loans:
                loan.reset()
        variant.fills_loans = True
        if call.module is not None and self.traces.has_backward_hooks(call.module):
            reason = Untraceable("it has a backward hook")
        return self._probe(call, tree, ins, reason), None

    def _trace(self, call: DeferredCall, tree: Tree, tensors: list[Tensor]) -> tuple[Form | None, Tracing]:
        with internals.without_overrides():
            tracing = Tracing(self._recorder, call, tree, tensors)
        self.frames.append(frame := tracing.frame)
        try:
            form = tracing.run(self.traces.opens_losses)
        except (RuntimeError, NotImplementedError, TypeError, AssertionError) as error:
            # It may come of the missing data. If the call itself is wrong, the probe says so.
            if isinstance(error, PipeError) or not frame.can_start_over:
                raise
            raise Untraceable(is_shaped_by_data=True) from error
        finally:
            self.frames.pop()
        for outer in self.frames:
            outer.has_effects |= form is None
        return form, tracing

    def _is_alike_on_copies(self, call: DeferredCall, form: Form, tensors: list[Tensor]) -> bool:
        """Whether a unit traces the same with its loans, such as a key-value cache, empty as with them filled.

        If not, the unit reads what earlier units have put there, and must be opened.
        """
        copies = [each.copy() if type(each) is Loan else each for each in call.objects]
        loans = [self._lend(copy, call.callee) for copy in copies]
        try:
            other = self._trace(
                DeferredCall(call.callee, call.variant, call.modes, call.grads, loans), form.tree, tensors
            )[0]
        except (Untraceable, LookupError, AttributeError):
            other = None
        return other is not None and other.kind == form.kind

    def _remember(self, call: DeferredCall, context: Hashable, signature: tuple, form: Form, ins: list[Value]) -> Form:
        variant, forms = call.variant, self.traces.forms
        if not variant.kind:
            # Only a trace shows that two units compute the same.
            variant.kind = form.kind if form.trace or form.is_specialized else f"{form.kind} {call.label}"
            known = call.callee.variants.setdefault(context, [])
            known[:] = [variant, *known][:_MOST_VARIANTS]
        if len(forms) >= _MOST_FORMS:
            forms.clear()
        if not form.is_specialized:
            variant.note_tried(form.tree)
            if forms.get((variant.kind, signature), form).kind != form.kind:  # alike only for the earlier arguments
                variant.kind = f"{variant.kind} {call.label}"
            return forms.setdefault((variant.kind, signature), form)
        form = forms.setdefault((variant.kind, signature, form.kind, form.outs), form)
        return self._specialized.setdefault(
            ((variant.kind, signature), *[each for each in ins if each.is_constant]), form
        )

    def _add(self, call: DeferredCall, form: Form, tensors: list[Tensor], ins: list[Value]) -> Any:
        recorder, variant = self._recorder, call.variant
        node = recorder.add(form, ins, call.modes.grad, call)
        if form.is_random:
            node.seed = draw_seed()
        self.guards.add(variant.guard)
        for frame in self.frames[-1:]:
            frame.guard.include(variant.guard)
        for frame in self.frames if form.is_specialized else ():
            frame.is_specialized = True
        count = len(form.outs) - len(form.written)
        for slot, value in zip(form.written, node.outs[count:]):
            self.write(tensors[slot], value)
        made = iter([recorder.tensor(Cell(each), each.grad) for each in node.outs[:count]])
        return build(form.result, (next(made) if source is None else tensors[source] for source in form.passthroughs))

    def note_plain_read(self, tensors: Sequence[Tensor]) -> None:
        """Open a unit whose trace reads a tensor attribute as a number, since its guard does not watch contents."""
        for frame in self.frames:
            frame.has_effects |= frame.may_open and any(id(each) in frame.guard.tensors for each in tensors)

    def write(self, tensor: Tensor, value: Value, is_differentiable: bool = True) -> None:
        node = tensor.cell.root.value.node if type(tensor) is Deferred else None
        for frame in self.frames:
            frame.has_effects |= node is None or node.order < frame.start
        self._recorder.assign(tensor, value, is_differentiable)

    def _fill(self, call: DeferredCall, form: Form, ins: list[Value]) -> None:
        """Repeat a unit's call, opened, so that it fills the objects among its arguments, such as a cache."""
        loans = [each for each in call.objects if type(each) is Loan]
        call.callee.is_open |= any(each.is_recalled for each in loans)
        objects = ((each.ref() or each.copy()) if type(each) is Loan else each for each in call.objects)
        frames, self.frames = self.frames, []
        try:
            with call.as_it_was():
                args, kwargs = build(form.tree, iter(self.tensors_for(ins, call.grads)), objects)
                call.callee.function(*args, **kwargs)
        finally:
            self.frames = frames

    def tensors_for(self, values: Sequence[Value], grads: Sequence[bool]) -> list[Tensor]:
        made = {each: self._recorder.tensor(Cell(each), grad) for each, grad in zip(values, grads)}
        return [made[each] for each in values]

    def end(self, has_failed: bool) -> None:
        """End the step, and fill the objects such as caches that units wrote to and that the script still has."""
        if self._has_failed_trace:  # its frames are in cycles, and all ranks must agree on what is still referred to
            gc.collect()
        for loan in self._loans.values():
            loan.abandon() if has_failed else loan.recall()
