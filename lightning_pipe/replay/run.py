"""One rank's run of the user's step on one microbatch."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch

from lightning_pipe.compat import internals
from lightning_pipe.errors import PipeError
from lightning_pipe.replay.boundary import Boundary, Parcel, loan_id
from lightning_pipe.replay.call import BatchContext, Call
from lightning_pipe.replay.coroutine import Coroutine
from lightning_pipe.replay.divergence import ASIDE, check_readable, diverged, run_aside
from lightning_pipe.replay.placeholder import Spec, spec_of
from lightning_pipe.replay.randomness import (
    HostState,
    HostStream,
    TorchState,
    seed_torch,
    set_host_state,
    set_torch_state,
    torch_state,
)
from lightning_pipe.replay.recorder import Recorder
from lightning_pipe.replay.tape import End, Pause, Tape, ValueId
from lightning_pipe.replay.weights import RemoteWeightError


class Run:
    """Replays the tape to its end, and then executes for as long as this rank has what the calls need."""

    def __init__(self, context: BatchContext, microbatch: int, seed: int, step: Callable[[], Any]) -> None:
        self.context, self.microbatch = context, microbatch
        self.tape = Tape()
        self.boundary = Boundary(microbatch, context.values, context.anchor)
        self.recorder = Recorder(context, microbatch, self.boundary)
        self.ranks = context.route.ranks  # replaced by a longer list if the step leaves the route
        self.stalled = False  # the rest of the route cannot finish the step
        self.skipped = False  # this rank let its last turn pass
        self.aborted = False  # a rank has failed in a trial
        self.busy = False  # inside a call, where nothing is intercepted
        self.done = False
        self.output: Any = None
        self.loss: tuple[ValueId, int, Spec] | None = None  # set on the rank whose backward starts from it
        self.results: list[Parcel] = []  # scalars of the last stage, for all ranks
        # The generators as the last executing stage left them.
        self.handed_torch_state: TorchState | None = None
        self.handed_host_state: HostState | None = None
        self._seed = seed
        self._step = step
        self._coroutine = Coroutine(self._main, context.surroundings)
        self._host = HostStream(seed)
        self._occurrences: dict[str, int] = defaultdict(int)
        self._live = False
        self._ending: Pause | End | None = None

    def advance(self, stage: int) -> None:
        """Take this rank's turn, and add its segment to the tape."""
        recorder = self.recorder
        recorder.stage, recorder.entries, recorder.fresh, self._ending = stage, [], [], None
        self._live = self.tape.pause is None and self.tape.end is None
        if not self.done:
            self._resume()
        self.tape.write(recorder.entries, self._ending)

    def finish(self) -> None:
        """Replay the rest of a complete tape."""
        if not self.done:
            self._resume()

    def abandon(self) -> None:
        self.busy = True
        self._coroutine.unwind()

    def _resume(self) -> None:
        device, scratch = self.context.device, self.context.scratch
        self._host.enter()
        if self.handed_torch_state is None:
            seed_torch(self._seed, device)
        elif not self.tape.unplayed:
            self._adopt_torch_state()
        scratch.enter(self.microbatch)
        self._coroutine.resume()
        scratch.leave(self.microbatch, self.done)
        if self.done:
            del self._coroutine, self._step

    def _adopt_torch_state(self) -> None:
        if self.handed_torch_state is not None and self.tape.end is None:
            set_torch_state(self.handed_torch_state, self.context.device)

    def call(self, call: Call) -> Any:
        """Answer a call of the glue that depends on weights or on randomness."""
        check_readable(call, self.microbatch)
        node = None
        if call.operation is None or call.weights:
            node = call.name, self._occurrences[call.name]
            if self.context.observer is not None:
                self.context.observer.before_node()
        hidden: tuple[str, ...] = ()
        while True:
            if not self._live:
                if (recorded := self.tape.take(call.signature)) is not None:
                    self._occurrences[call.name] += node is not None
                    if not self.tape.unplayed:
                        self._adopt_torch_state()  # before a `checkpoint` of the next call notes it
                    return self.recorder.replay(call, recorded[1], recorded[0])
                if self.tape.pause is None or self.tape.pause.signature != call.signature:
                    return run_aside(self.recorder, call, self.tape)
                hidden = self.tape.pause.hidden_weights
                self._go_live(self.tape.pause)
            if self._can_execute(call, node, hidden):
                try:
                    result = self.recorder.execute(call, node, hidden)
                except RemoteWeightError as error:
                    if set(error.names) <= {*call.weights, *hidden}:
                        raise
                    hidden += tuple(name for name in error.names if name not in call.weights + hidden)
                    continue
                except Exception:
                    self._occurrences[call.name] += node is not None
                    raise
                self._occurrences[call.name] += node is not None
                return result
            self._pause(call, hidden)

    def _go_live(self, pause: Pause) -> None:
        if self.tape.unplayed:
            self._adopt_torch_state()
        self._drop_unplayed()
        self._live = True
        recorder = self.recorder
        recorder.next_key = pause.next_key
        recorder.fresh += self.boundary.deliver(recorder.stage)
        if self.handed_host_state is not None:
            set_host_state(self.handed_host_state)

    def _drop_unplayed(self) -> None:
        for entry in self.tape.drop_unplayed():
            if self.context.observer is not None:
                self.context.observer.read_aside.update(key for _, key in entry.signature[1] if key[0] != ASIDE)
            if entry.signature[0] in self.context.units:
                raise diverged(f"another rank called `{entry.signature[0]}`, and this one did not")

    def _can_execute(self, call: Call, node: tuple[str, int] | None, hidden: tuple[str, ...]) -> bool:
        stage, weights = self.recorder.stage, self.context.weights
        if node is not None and self.context.route.starts.get(node, 0) > stage:
            return False
        loans: tuple[str, ...] = ()
        if needed := call.weights + hidden:
            hosts, loans = weights.whereabouts(needed)
            if weights.rank not in hosts:
                self.stalled = hosts.isdisjoint(self.ranks[stage + 1 :])
                return False
        self.stalled = False in [value.real for value in call.reads] or (bool(loans) and not self._borrow(loans))
        return not self.stalled

    def _borrow(self, loans: tuple[str, ...]) -> bool:
        """Take the weights that this rank lacks from the inbox, if all have come."""
        recorder, inbox = self.recorder, self.boundary.inbox
        lacking = [name for name in self.context.weights.elsewhere(loans) if name not in recorder.loans]
        if any(loan_id(self.microbatch, name) not in inbox for name in lacking):
            return False
        for name in lacking:
            recorder.loans[name] = self.boundary.arrive(inbox.pop(loan_id(self.microbatch, name)), recorder.stage)
        return True

    def _pause(self, call: Call, hidden: tuple[str, ...]) -> None:
        recorder, weights = self.recorder, self.context.weights
        needed = call.weights + hidden
        loans = weights.whereabouts(needed)[1] if needed else ()
        self._ending = Pause(call.signature, hidden, loans, recorder.next_key)
        self._live = False
        self._host.leave()
        self.handed_host_state = self._host.state
        self.handed_torch_state = torch_state(self.context.device)
        recorder.loans.clear()
        recorder.recent_scalars.clear()
        self._coroutine.suspend()

    def _main(self) -> None:
        self.output = self._step()
        self.busy = True
        values, stage = self.context.values, self.recorder.stage
        loss = self.context.loss_of(self.output)
        value = None if loss is None else values.find(loss)
        if value is not None and value.stale_gradient:
            raise PipeError(
                "The loss depends on a tensor that another microbatch left behind, with its graph. Detach what the "
                "step keeps, or set num_microbatches=1."
            )
        end = End(None, 0) if value is None else End(value.id, value.origin)
        if self._live:
            if loss is not None and not (loss if value is None else value.tensor).requires_grad:
                raise PipeError("The loss does not require a gradient: it depends on no trainable parameter.")
            self._ending = end
            self.results = [
                Parcel(each.id, each.origin, False, data.detach())
                for each, data in values.real_scalars(self.microbatch)
            ]
        else:
            self._drop_unplayed()
            if end != self.tape.end:
                raise diverged("this rank's step returned at another point, or another loss, than the executing rank's")
            self.boundary.deliver(stage)
        if value is not None and self.ranks[value.origin] == self.context.weights.rank:
            self.boundary.pack(value)
            self.loss = value.id, value.origin, spec_of(value.tensor)
            if loss is not None and loss.grad_fn is not None and value.real:
                internals.become(loss, loss.detach())  # it lives to the end of the batch, and its graph need not
        self.boundary.inbox.clear()
        self.recorder.recent_scalars.clear()
        self.recorder.loans.clear()
        self.done = True

    def seed_gradient(self, stage: int, scale: float | torch.Tensor) -> None:
        """If this stage made the loss, start its backward with this gradient."""
        if self.loss is not None and self.loss[1] == stage and (isinstance(scale, torch.Tensor) or scale):
            identity, _, (shape, dtype, on_cpu, _) = self.loss
            device = "cpu" if on_cpu else self.context.device
            if isinstance(scale, torch.Tensor):
                self.boundary.gradients[identity] = torch.empty(shape, dtype=dtype, device=device).fill_(scale)
            else:
                self.boundary.gradients[identity] = torch.full(shape, scale, dtype=dtype, device=device)
