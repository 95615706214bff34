"""One call of a step on one rank: its capture, and a pass for each read, each `manual_backward` and its end."""

from collections.abc import Callable, Collection, Hashable, Sequence
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from lightning_pipe.capture.calls import DeferredCall
from lightning_pipe.capture.capture import Capture, is_computable
from lightning_pipe.capture.ending import fill_written, let_go, materialize
from lightning_pipe.capture.pending import before_pending, copy_constants, is_pending
from lightning_pipe.capture.tracing import Untraceable
from lightning_pipe.compat import internals
from lightning_pipe.errors import PipeError
from lightning_pipe.graph.arguments import Tree
from lightning_pipe.graph.batching import reads_weights
from lightning_pipe.graph.heads import elements
from lightning_pipe.graph.ir import Form, Value, digest
from lightning_pipe.graph.job import Job
from lightning_pipe.runtime.agreement import Constants, Purpose, Request, gather
from lightning_pipe.runtime.caches import CachedProgram
from lightning_pipe.runtime.execution import Execution
from lightning_pipe.runtime.forecast import Guess, scalings_of
from lightning_pipe.runtime.negotiation import negotiate
from lightning_pipe.runtime.passes import Pass, Training, commit_writes, pass_on_outer_gradients, store_results
from lightning_pipe.runtime.slicing import sliced_values
from lightning_pipe.runtime.waiting import Waiting, can_share_schedule
from lightning_pipe.tree import Arguments

if TYPE_CHECKING:
    from lightning_pipe.runtime.pipeline import Pipeline

_SMALL_BYTES = 1 << 14  # a pass shares all such tensors that are alive, since the step may read them next
_FORESEEN_SHARE = 8  # what earlier batches have read is shared too, if it is this much smaller than the largest value
_FRUGAL_PASSES = 2  # after these, a step is taken for a loop, such as generation, and its large tensors are kept too


class Session:
    """One call of a step on this rank: its capture, and the passes that evaluate its graph.

    `rows` is a guess at the batch size. `training` scales the loss and collects gradients; in evaluation it is None.
    """

    def __init__(self, pipeline: "Pipeline", kind: Hashable, batch: Any, rows: int, training: Training | None) -> None:
        self._pipeline, self._topology, self._training = pipeline, pipeline.topology, training
        self.kind, self.rows, self.count = kind, rows, pipeline.microbatches_before_plan
        self.capture = Capture(pipeline.placement.current_weights(), pipeline.traces, self._topology.device, self)
        self._recorder, self._forecast = self.capture.recorder, pipeline.forecast(kind)
        tensors = [
            each for each in Arguments((batch,), {}).tensors if each.layout is torch.strided and not each.is_nested
        ]
        self._batch = [(each, internals.version(each)) for each in tensors if internals.has_memory(each)]
        self.parts = 1  # of the loader's batch, of which this step gets one
        self._guess: Guess | None = None
        self._was_right: bool | None = None
        self._read: list[Value] = []
        self._first_read: int | None = None
        self.is_waiting = self._may_wait = False
        self._passes, self._largest = 0, Job(())
        self._updates: list[tuple[int, Collection[str]]] = []  # when in the step weights have changed, and which

    @property
    def is_training(self) -> bool:
        return self._training is not None

    # What the capture asks for

    def fetch(self, values: Sequence[Value]) -> None:
        self._read += values
        self._first_read = self._first_read or next(self._recorder.order)
        while needed := [each for each in dict.fromkeys(values) if not is_computable(each)]:
            self._agree(Purpose.READ, None if self._pipeline.waiting else self._reading(needed), needed)

    def probe(self, call: DeferredCall, tree: Tree, ins: Sequence[Value], reason: Untraceable) -> Form | None:
        probe = self._pipeline.probe
        if not probe.knows(key := probe.key(call, tree, ins)):
            while not self._agree(Purpose.PROBE, None, name=digest(call.label)):
                pass
            self._pipeline.close_store()
        return probe.form(call, tree, ins, reason, key)

    def synchronize(self) -> None:
        while not self._agree(Purpose.COLLECTIVE, None):
            pass

    def open_store(self) -> None:
        while not self._pipeline.is_store_open:
            self._agree(Purpose.GRADIENTS, None)

    def is_stored(self, tensor: Tensor) -> bool:
        return self._pipeline.placement.members.store.table.find(tensor) is not None

    def value_of(self, tensor: Tensor) -> Tensor:
        self.open_store()
        return self._pipeline.placement.members.store.value(tensor).clone()

    def backward(self, roots: Sequence[Value], gradients: Sequence[Tensor], only: Sequence[Tensor] | None) -> None:
        if self._training is None or not self._training.is_manual:
            raise PipeError(
                "The step calls `backward` itself. Set automatic_optimization=False, and use `manual_backward`."
            )
        self._compute_live(Purpose.BACKWARD, roots, gradients, only)
        self._forecast.learn(self._recorder.nodes, self._base_of(roots[0]), self._read, self._first_read)

    def finish(self) -> None:
        if self.is_waiting:
            self._pipeline.on_demand()

    # What the trainer asks for

    def update(self, weights: Collection[str], is_to_come: bool = False) -> None:
        """Compute the step's deferred tensors before a manual optimizer step changes these weights.

        With `is_to_come`, the optimizer has yet to run its closure, so nothing is computed: the ranks only synchronize.
        """
        if is_to_come:  # its closure runs first
            self.synchronize()
            self._pipeline.close_store()
            return
        self._compute_live(Purpose.UPDATE)
        self._pipeline.close_store()
        self._guess = None
        self._updates.append((next(self._recorder.order), weights))
        self._recorder.forget_weights()

    def end(self, loss: Any, may_wait: bool = False) -> None:
        """Run the step's last pass: backward from `loss` in training, and the values of tensors that outlast the step.

        With `may_wait` it may be put off, to share a schedule with the window's later steps.
        """
        training, roots = self._training, []
        with internals.without_overrides():
            if training is not None and not training.is_manual and isinstance(loss, Tensor) and loss.requires_grad:
                roots = [self._recorder.value(loss)]
        self._read += self._alive() if self._first_read else ()
        self._may_wait = may_wait and bool(roots) and self._guess is None and not self.capture.functions.has_hooks
        self._compute_live(Purpose.END, roots, [self._seed(each) for each in roots])
        self._pipeline.close_store()
        if roots or self._first_read:
            loss = self._base_of(roots[0]) if roots else None
            self._forecast.learn(self._recorder.nodes, loss, self._read, self._first_read)
        self._forecast.note(self._was_right)
        if not self.is_waiting:
            materialize(self.capture)

    def close(self) -> None:
        if not self.is_waiting:
            let_go(self.capture)

    def constant_bytes(self, job: Job) -> int:
        """The bytes that every rank holds throughout a pass: the batch, and the constants that the step has made."""
        tensors = [*(each for each, _ in self._batch), *(each.data for each in job.constants)]
        dense = [each for each in tensors if each is not None and each.layout is torch.strided and not each.is_nested]
        # A batch may be a view of a whole data set.
        sizes: dict[Any, int] = {}
        for each in filter(internals.has_memory, dense):
            storage = each.untyped_storage()
            sizes[storage] = max(sizes.get(storage, 0), min(each.nbytes, storage.nbytes()))
        return sum(sizes.values())

    def _seed(self, root: Value) -> Tensor:
        assert self._training is not None
        if root.spec.nbytes != root.spec.dtype.itemsize:
            raise RuntimeError("grad can be implicitly created only for scalar outputs")
        return root.spec.empty().fill_(self._training.scale())

    def _alive(self) -> list[Value]:
        recorder = self._recorder
        cells = [*(each.cell for each in recorder.alive()), *(each.cell for each in recorder.written.values())]
        return list(dict.fromkeys(map(recorder.current, cells)))

    def _base_of(self, loss: Value) -> Value:
        """The loss before its last scalings and shifts, as `x` for `x / n`, which later batches predict as their loss.

        It is the loss itself unless gradients are known to scale with it.
        """
        scalings = scalings_of(loss) if self._pipeline.is_linear_in_gradients(self.kind) else []
        return next(each for each in scalings[-1].ins if each.grad) if scalings else loss

    # Passes

    def _reading(self, needed: list[Value]) -> Pass:
        job, training = Job(needed), self._training
        if not any(map(reads_weights, job.nodes)):
            return Pass(job, len(needed))
        loss, foreseen = self._forecast.extend(self._recorder)
        bound = max(max(each.spec.nbytes for each in job.slots) // _FORESEEN_SHARE, _SMALL_BYTES)
        alive = [each for each in self._alive() if not is_computable(each)]
        shared = [*needed, *(each for each in alive if each.spec.nbytes <= _SMALL_BYTES)]
        shared = list(
            dict.fromkeys(
                [*shared, *(each for each in foreseen if each.spec.nbytes <= bound and not is_computable(each))]
            )
        )
        keeps_all = self._passes >= _FRUGAL_PASSES or (training is not None and training.is_manual)
        sliced = sliced_values(job.nodes, self._pipeline.tuning.slicing, self.count) if keeps_all else ()
        kept = self._to_keep([each for each in alive if keeps_all and each not in sliced], shared)
        if loss is not None and loss.grad and elements(loss) == 1 and self._may_guess():
            guessing = Job([*shared, *kept], [loss])
            if not guessing.hooked and not any(each.grad for each in guessing.constants):
                return Pass(guessing, len(shared), [self._seed(loss)], True)
        return Pass(Job([*shared, *kept]), len(shared))

    def _may_guess(self) -> bool:
        return self._training is not None and self._guess is None and not self._pipeline.wants_plan(True)

    def _to_keep(self, alive: list[Value], shared: list[Value]) -> list[Value]:
        written = [cell.value for _, cell in self._recorder.written_weights.values() if cell.value.weights is None]
        found = dict.fromkeys(each for each in (*alive, *written) if each.holders is None and each.node is not None)
        return [each for each in found if each not in shared and not is_computable(each)]

    def _compute_live(
        self, purpose: Purpose, roots: Sequence[Value] = (), gradients: Sequence[Tensor] = (),
        only: Sequence[Tensor] | None = None,
    ) -> None:  # fmt: skip
        """Compute all deferred tensors still in use, and run backward from `roots`, in a pass that the ranks agree on.

        The `purpose` is `manual_backward`, a manual optimizer step, or the step's end. `only` restricts which weights
        get gradients, as `inputs` does in `backward`.
        """
        recorder, training = self._recorder, self._training
        while True:
            won = self._wins(roots)
            written = [] if purpose is Purpose.BACKWARD else list(recorder.written_weights.values())
            writes = [(recorder.weights.names[id(tensor)], cell.value) for tensor, cell in written]
            shared, kept = self._live_values(purpose)
            wanted = Pass(Job([*shared, *kept], () if won else roots, writes), len(shared), () if won else gradients)
            if self._agree(purpose, wanted, shared):
                break
        if purpose is not Purpose.UPDATE:
            job = wanted.job if wanted.job.roots or len(wanted.job.nodes) > len(self._largest.nodes) else self._largest
            self._pipeline.plan_if_wanted(self, job, training is not None)
        if self._may_wait and self._wait(wanted, [tensor for tensor, _ in written]):
            return
        is_final = training is not None and purpose is (Purpose.BACKWARD if training.is_manual else Purpose.END)
        if training is not None and is_final:
            self._pipeline.close_store()
        with training.computing(only) if training is not None and is_final else nullcontext():
            if (execution := self._perform(wanted)) is not None:
                if purpose is Purpose.UPDATE and written:
                    recorder.keep_old_buffers()
                commit_writes(execution, lambda number: written[number][0], self._topology.pipeline.rank)
            if roots and self._guess is not None:
                self._settle_guess(roots[0], gradients[0], won)
            if is_final or training is None:
                results = [each.data for each in (*shared, *roots) if not each.spec.shape]
                self._pipeline.compare_tensor_ranks(self.kind, results, bool(roots))
        if purpose is not Purpose.BACKWARD:
            recorder.written_weights.clear()
            fill_written(recorder, goes_on=purpose is Purpose.UPDATE)

    def _live_values(self, purpose: Purpose) -> tuple[list[Value], list[Value]]:
        """The values of the deferred tensors still in use: those to broadcast, and those to leave on their ranks.

        If the pass's `purpose` is the step's end, all are broadcast. Before that, only small ones and in-place writes
        are.
        """
        recorder, alive = self._recorder, self._alive()
        alive = before_pending(recorder.nodes, alive) if self._pipeline.waiting else alive
        alive = [each for each in alive if not is_computable(each)]
        if purpose is Purpose.END:
            return alive, []
        stored = {recorder.current(each.cell) for each in recorder.written.values()}
        shared = [each for each in alive if each in stored or each.spec.nbytes <= _SMALL_BYTES]
        return shared, self._to_keep(alive, shared)

    def _wait(self, wanted: Pass, written: list[Tensor]) -> bool:
        """Postpone the step's last pass, `wanted`, to share a schedule with the window's later steps. True if done.

        Otherwise, the steps postponed so far are run now. `written` are the weights and buffers that the step writes
        to.
        """
        pipeline = self._pipeline
        assert self._training is not None
        pipeline.close_store()
        program = pipeline.program(self, wanted.job)
        # Only a call without a trace can wait for other replicas, which may run their steps at another time.
        is_alone = self._topology.replicas.size == 1 or program.is_linear_in_gradients
        if not (is_alone and can_share_schedule(program)):
            pipeline.run_waiting()
            return False
        copy_constants(self._recorder)
        pipeline.waiting.append(Waiting(self, self.capture, self._training, wanted, program, written))
        self.is_waiting = True
        return True

    def _wins(self, roots: Sequence[Value]) -> bool:
        return self._guess is not None and not self.capture.functions.has_hooks and self._guess.covers(roots)

    def _settle_guess(self, root: Value, gradient: Tensor, won: bool) -> None:
        """Use or drop the gradients that an earlier read computed in advance, from a predicted loss.

        If the prediction `won`, they are rescaled to the real loss `root`, whose backward pass starts from `gradient`,
        and added to the weights' `.grad`.
        """
        guess, training, self._guess, self._was_right = self._guess, self._training, None, won
        if won and guess is not None and training is not None:
            is_exact = root is guess.root and not training.is_manual
            factor = None if is_exact else guess.factor(root, gradient, self._seed(guess.root))
            training.add(guess.gradients, factor)

    def _cached(self, job: Job) -> tuple[CachedProgram, bool]:
        """The job's entry in the cache of programs, and whether this rank can skip compiling it."""
        entry = self._pipeline.programs.entry(job, self.count, self.rows)
        return entry, entry.program is not None or not (job.nodes or job.leaves)

    def _agree(self, purpose: Purpose, wanted: Pass | None, needed: Sequence[Value] = (), name: int = 0) -> bool:
        """Tell the other ranks why this one has paused its step and which pass it wants. True if all want the same.

        An agreed read is run here. On False, this rank has done other work with them, and the caller must ask again.
        `needed` are the values that it cannot go on without, and `name` identifies a request that has no pass.
        """
        pipeline, request, constants = self._pipeline, Request(purpose, name), None
        if wanted is not None and not any(map(is_pending, wanted.job.leaves if pipeline.waiting else ())):
            self._refuse_changed_weights(wanted.job)
            unchanged = {each.untyped_storage() for each, version in self._batch if internals.version(each) == version}
            constants = Constants(wanted.job, unchanged)
            entry, is_compiled = self._cached(wanted.job)
            may_wait = self._may_wait and not any(each.grad for each in wanted.job.constants)
            request = Request(purpose, hash((entry.digest, wanted.shared)), constants.checksum(), is_compiled, may_wait)
        requests = gather(self._topology, tuple(request))
        all_wait = all(each[4] and each[:2] == request[:2] for each in requests)
        if pipeline.waiting and (not all_wait or pipeline.wants_plan(True)):
            pipeline.run_waiting()
            return False
        if any(each[0] == Purpose.GRADIENTS for each in requests):
            pipeline.open_store()
            return False
        if any(each[:2] != request[:2] for each in requests):
            return self._serve([Purpose(each[0]) for each in requests], purpose, wanted, needed)
        if wanted is not None and constants is not None:
            self._may_wait = all_wait
            constants.broadcast(self._topology, any(each[2] != request.constants for each in requests))
            if not all(each[3] for each in requests):
                entry.program = None
            if purpose is Purpose.READ:
                self._perform(wanted)
        return True

    def _serve(self, purposes: list[Purpose], purpose: Purpose, wanted: Pass | None, needed: Sequence[Value]) -> bool:
        if Purpose.READ not in purposes and Purpose.COLLECTIVE in purposes:
            return purpose is Purpose.COLLECTIVE
        seed = self._seed if self._may_guess() and not self.capture.functions.has_hooks else None
        if wanted is not None and wanted.job.roots and not wanted.is_guess and seed is not None:
            wanted = wanted._replace(job=Job(wanted.job.targets, [self._base_of(each) for each in wanted.job.roots]))
        with negotiate(self._topology, self._recorder, purposes, purpose, wanted, needed, seed) as common:
            entry, is_compiled = self._cached(common.job)
            constants = Constants(common.job, ())
            answers = gather(self._topology, (entry.digest, is_compiled, constants.checksum()))
            if any(each[0] != entry.digest for each in answers):
                raise PipeError("The ranks' steps have made the same calls in different orders. Make them alike.")
            constants.broadcast(self._topology, len({each[2] for each in answers}) > 1)
            if not all(each[1] for each in answers):
                entry.program = None
            self._perform(common)
        return False

    def _perform(self, wanted: Pass) -> Execution | None:
        job, pipeline, training = wanted.job, self._pipeline, self._training
        if not (job.targets or job.roots or job.writes):
            return None
        pipeline.close_store()
        self._passes += any(map(reads_weights, job.nodes))
        self._largest = max(self._largest, job, key=lambda each: len(each.nodes))
        while True:
            program = pipeline.program(self, job)
            is_aside = bool(job.roots) and (wanted.is_guess or program.is_shaped_by_data)
            with training.aside() if training is not None and is_aside else nullcontext([]) as gradients:
                [execution] = pipeline.execute([(program, wanted)])
            if not pipeline.had_wrong_shapes(execution):
                break
        if wanted.is_guess:
            self._guess = Guess(job.roots[0], gradients, program.is_linear_in_gradients)
        elif is_aside and training is not None:
            training.add(gradients, None)
        pass_on_outer_gradients(execution, self._topology.pipeline)
        store_results([(execution, wanted.shared)], self._topology.pipeline)
        return execution

    def _refuse_changed_weights(self, job: Job) -> None:
        for moment, names in self._updates:
            for node in (each for each in job.nodes if each.order < moment):
                used = (*(node.call.weights if node.call else ()), *(each.weight for each in node.ins))
                if (name := next((each for each in used if each in names), None)) is not None:
                    raise PipeError(
                        f"The step differentiates {node} after an optimizer has changed `{name}`. Call the module "
                        "again after that step, or detach its result."
                    )

    def call(self, step: Callable[[], Any]) -> Any:
        with self.capture.running():
            try:
                output = step()
            except BaseException:
                self.capture.units.end(has_failed=True)
                raise
            self.capture.units.end(has_failed=False)
        return output
