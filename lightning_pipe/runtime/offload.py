"""Activation offloading: keeps what chosen units save for backward in pinned host memory, copied on a side stream.

A call's tensors leave while the next call computes, and come back while the one after it goes backward. The device's
memory is only ever allocated and freed on the computing stream, so at most two calls' tensors are on their way.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from weakref import ref

import torch
from torch import Tensor, nn

from lightning_pipe.compat import internals
from lightning_pipe.graph.ir import Call
from lightning_pipe.plan.usage import storage_of
from lightning_pipe.runtime.observer import Bound, Observer
from lightning_pipe.schedule import Action, Kind

_HALVES = (torch.float16, torch.bfloat16)


class _Block:
    """One storage of offloaded activations, with its pinned host copy. It lives as long as autograd needs them."""

    def __init__(self, tensor: Tensor) -> None:
        self.data: Tensor | None = tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
        self.host = torch.empty(len(self.data), dtype=torch.uint8, device="cpu", pin_memory=True)


class _Offloaded:
    def __init__(self, tensor: Tensor, load: "_Load") -> None:
        self.tensor: Tensor | None = tensor.detach()
        self.load = load
        self.block: _Block | None = None
        self.dtype, self.geometry = tensor.dtype, (tensor.storage_offset(), tensor.shape, tensor.stride())


class _Load:
    """The activations that one unit's call has saved for backward and offloaded, and the state of their transfer."""

    def __init__(self, earlier: "_Load | None") -> None:
        self.earlier = earlier  # of the same microbatch and stage, and so the next that backward needs
        self.blocks: list[ref[_Block]] = []
        self.is_wanted = False
        self.copied: Any = None  # the event after its last copy
        self.held: list[tuple[Tensor, Tensor]] = []  # until then

    def alive(self) -> list[_Block]:
        return [block for each in self.blocks if (block := each()) is not None]


class Offload(Observer):
    """Moves one batch's saved activations to host memory, and brings them back for their backward pass.

    It observes this rank's actions to know which backward pass is next, and passes each event on to `observer`.
    """

    def __init__(self, observer: Observer, stream: torch.cuda.Stream, units: Collection[str]) -> None:
        self._observer, self._stream, self._units = observer, stream, units
        self._running = -1, -1  # the running action's stage and microbatch
        self._last: dict[tuple[int, int], _Load | None] = defaultdict(lambda: None)
        self._leaving: _Load | None = None

    @contextmanager
    def action(self, action: Action) -> Iterator[None]:
        self._running = action.stage, action.microbatch
        if action.kind is not Kind.FORWARD:
            self._let_go()
            self._fetch(self._last.pop(self._running, None))
        with self._observer.action(action):
            yield
        self._running = -1, -1

    def received(self) -> None:
        self._observer.received()

    def wrap(self, call: Call, function: Bound) -> Bound:
        function = self._observer.wrap(call, function)
        return (
            partial(self._call, call.module, function)
            if call.module is not None and call.label in self._units
            else function
        )

    def _call(self, module: nn.Module, function: Bound, tensors: list[Tensor]) -> list[Tensor]:
        # Other hooks, such as a checkpoint's or a trial's, decide for themselves.
        if not torch.is_grad_enabled() or internals.top_saved_tensor_hooks() is not None:
            return function(tensors)
        load, saved = _Load(self._last[self._running]), list[_Offloaded]()

        def save(tensor: Tensor) -> Tensor | _Offloaded:
            with internals.without_overrides():
                if not _is_plain(tensor) or tensor.device != self._stream.device:
                    return tensor.detach()
                saved.append(_Offloaded(tensor, load))
                return saved[-1]

        with torch.autograd.graph.saved_tensors_hooks(save, self._unpack):
            result = function(tensors)
        with internals.without_overrides():
            self._send(load, saved, module, [*tensors, *result])
        saved.clear()
        return result

    def _send(self, load: _Load, saved: list[_Offloaded], module: nn.Module, shared: list[Tensor]) -> None:
        """Start to copy what a call of `module` has `saved` for backward to the host, and note that in `load`.

        Weights, their casts, and the call's arguments and results (`shared`) stay: other references hold their memory.
        """
        weights = [*module.parameters(), *module.buffers()]
        staying = {storage_of(each) for each in (*weights, *shared) if not each.is_meta}
        casts = {tuple(sorted(each.shape)) for each in weights if each.dtype not in _HALVES}
        blocks: dict[object, _Block] = {}
        for each in saved:
            assert each.tensor is not None
            is_cast = each.dtype in _HALVES and tuple(sorted(each.tensor.shape)) in casts
            if (storage := each.tensor.untyped_storage()) not in staying and not is_cast:
                each.block = blocks[storage] = blocks.get(storage) or _Block(each.tensor)
                each.tensor = None
        self._let_go()
        load.blocks = list(map(ref, blocks.values()))
        self._copy(load, [(block.host, block.data) for block in blocks.values()])
        self._leaving = self._last[self._running] = load

    def _copy(self, load: _Load, pairs: list[tuple[Any, Any]]) -> None:
        self._stream.wait_stream(torch.cuda.current_stream(self._stream.device))
        with torch.cuda.stream(self._stream):
            for target, source in pairs:
                target.copy_(source, non_blocking=True)
        load.copied, load.held = self._stream.record_event(), pairs

    def _await(self, load: _Load) -> None:
        """Make the computing stream wait until a call's activations have been copied to or from the host."""
        if load.copied is not None:
            torch.cuda.current_stream(self._stream.device).wait_event(load.copied)
            load.copied, load.held = None, []

    def _let_go(self) -> None:
        load, self._leaving = self._leaving, None
        if load is not None:
            self._await(load)
            for block in () if load.is_wanted else load.alive():
                block.data = None

    def _fetch(self, load: _Load | None) -> None:
        if load is not None and not load.is_wanted:
            load.is_wanted = True
            if blocks := [block for block in load.alive() if block.data is None]:
                for block in blocks:
                    block.data = torch.empty_like(block.host, device=self._stream.device)
                self._copy(load, [(block.data, block.host) for block in blocks])

    def _unpack(self, saved: Tensor | _Offloaded) -> Tensor:
        if isinstance(saved, Tensor):
            return saved
        with internals.without_overrides():
            self._fetch(saved.load)
            self._await(saved.load)
            self._fetch(saved.load.earlier)
            if saved.block is None or (data := saved.block.data) is None:
                assert saved.tensor is not None
                return saved.tensor
            return data.new_empty(0, dtype=saved.dtype).set_(data.untyped_storage(), *saved.geometry)


def _is_plain(tensor: Tensor) -> bool:
    is_dense = tensor.layout is torch.strided and not tensor.is_nested and not tensor.is_quantized
    return type(tensor) is Tensor and is_dense and not tensor.is_conj() and not tensor.is_neg()
