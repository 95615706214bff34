"""One rank's run of the user's step on one microbatch."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from lightning_pipe.compat import internals
from lightning_pipe.errors import PipeError
from lightning_pipe.replay.boundary import Boundary, Parcel, loan_id
from lightning_pipe.replay.call import BatchContext, Call, GlueWitness
from lightning_pipe.replay.coroutine import Coroutine
from lightning_pipe.replay.divergence import ASIDE, check_readable, diverged, run_aside
from lightning_pipe.replay.placeholder import spec_of
from lightning_pipe.replay.randomness import HostState, HostStream, TorchStream, set_host_state
from lightning_pipe.replay.recorder import Recorder
from lightning_pipe.replay.tape import End, Pause, Tape
from lightning_pipe.replay.weights import RemoteWeightError


class Run:
    """Replays the tape to its end, and then executes for as long as this rank has what the calls need."""

    def __init__(self, context: BatchContext, microbatch: int, seed: int, step: Callable[["Run"], Any]) -> None:
        self.context, self.microbatch = context, microbatch
        self.tape = Tape()
        self.boundary = Boundary(microbatch, context.values, context.anchor)
        self.recorder = Recorder(context, microbatch, self.boundary)
        self.ranks = context.route.ranks  # replaced by a longer list if the step leaves the route
        self.stalled = False  # the rest of the route cannot finish the step
        self.skipped = False  # this rank let its last turn pass
        self.aborted = False  # a rank has halted the run, or failed in a trial
        self.busy = False  # inside a call, where nothing is intercepted
        self.done = False
        self.output: Any = None
        self.witness: GlueWitness | None = None
        self.results: list[Parcel] = []  # scalars of the last stage, for all ranks
        self.draws = TorchStream(seed, context.device)
        self.handed_host_state: HostState | None = None  # as the last executing stage left it
        self._step = step
        self._coroutine = Coroutine(self._main, context.surroundings)
        self._host = HostStream(seed)
        self._occurrences: dict[str, int] = defaultdict(int)
        self.is_live = False  # executing, not replaying
        self._ending: Pause | End | None = None

    def advance(self, stage: int) -> None:
        """Take this rank's turn, and add its segment to the tape."""
        recorder = self.recorder
        recorder.stage, recorder.entries, recorder.fresh, self._ending = stage, [], [], None
        self.is_live = self.tape.pause is None and self.tape.end is None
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
        scratch = self.context.scratch
        self._host.enter()
        if not self.tape.unplayed:
            self._adopt_torch_state()
        scratch.enter(self.microbatch)
        try:
            self._coroutine.resume()
        finally:
            scratch.leave(self.microbatch, self.done)
        if self.done:
            del self._coroutine, self._step

    @property
    def has_drawn_on_host(self) -> bool:
        return self._host.state is not None

    def _adopt_torch_state(self) -> None:
        if self.tape.end is None:
            self.draws.enter()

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
            if not self.is_live:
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
        self.is_live = True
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
        if (host := self.context.hosts.get(call.name, weights.rank)) != weights.rank:
            self.stalled = host not in self.ranks[stage + 1 :]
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
        self.is_live = False
        self._host.leave()
        self.handed_host_state = self._host.state
        self.draws.leave()
        recorder.loans.clear()
        recorder.recent_scalars.clear()
        self._coroutine.suspend()

    def _main(self) -> None:
        self.output = self._step(self)
        self.busy = True
        values = self.context.values
        roots = [(tensor, values.find(tensor)) for tensor in self.context.roots_of(self.output)]
        if any(value is not None and value.stale_gradient for _, value in roots):
            raise PipeError(
                "The loss depends on a tensor that another microbatch left behind, with its graph. Detach what the "
                "step keeps, or set num_microbatches=1."
            )
        end = End(tuple(None if value is None else (value.id, value.origin) for _, value in roots))
        if self.is_live:
            if not all((tensor if value is None else value.tensor).requires_grad for tensor, value in roots):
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
            self.boundary.deliver(self.recorder.stage)
        for position, (tensor, value) in enumerate(roots):
            if value is not None and self.ranks[value.origin] == self.context.weights.rank:
                self.boundary.pack(value)
                self.boundary.roots.append((position, value.id, value.origin, spec_of(value.tensor)))
                if tensor.grad_fn is not None and value.real:
                    internals.become(
                        tensor, tensor.detach()
                    )  # it lives to the end of the batch, and its graph need not
        self.boundary.inbox.clear()
        self.recorder.recent_scalars.clear()
        self.recorder.loans.clear()
        self.done = True
        if self.boundary.program is None:
            self.witness = None
        else:  # the witness stays to see what its repeats' units do
            self._host.leave()
