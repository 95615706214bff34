"""Runs the three trials of an audit on all ranks of a pipeline, and leaves nothing changed."""

import gc
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from math import isclose
from operator import add
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from lightning_pipe.batch.microbatch import Microbatch, Uncuttable, outline
from lightning_pipe.comm.objects import first_given
from lightning_pipe.compat import internals
from lightning_pipe.engine.executor import Executor
from lightning_pipe.engine.pipeline import Course, Pipeline
from lightning_pipe.engine.recompute import Recomputations
from lightning_pipe.engine.tuning import AUDITED_ROWS
from lightning_pipe.patching import replaced
from lightning_pipe.replay.call import BatchContext, Call
from lightning_pipe.replay.chains import around_members
from lightning_pipe.replay.divergence import ASIDE
from lightning_pipe.replay.randomness import is_seeded_anew, private_generators
from lightning_pipe.replay.route import Route
from lightning_pipe.replay.run import Run
from lightning_pipe.replay.tape import Entry, Key
from lightning_pipe.rows.audit import Conclusion, Trace, conclude, observe
from lightning_pipe.rows.doubt import Doubt, Doubted, current_site, place_of, site_of_error
from lightning_pipe.rows.follower import SEEDED_ANEW
from lightning_pipe.rows.gradients import Puller
from lightning_pipe.rows.kept import Kept, snapshot_of
from lightning_pipe.rows.reach import is_scripts_function, unbound
from lightning_pipe.rows.rules import Rules
from lightning_pipe.rows.steady import BATCH_NORMS, Steady
from lightning_pipe.ways.work import Work, diverting
from lightning_pipe.weights.tensor.agreement import end_trial

# An audit takes as many rows as keep the results of all calls within this much host memory, but at least a few.
_BUDGET = 1 << 25


class Forgetful:
    """Makes each call steady, and frees what autograd saves for it as soon as it has returned."""

    def __init__(self, steady: Steady) -> None:
        self._steady = steady
        self.read_aside: set[Key] = set()

    def before_node(self) -> None:
        pass

    def glue_reads(self, tensor: Tensor, value: Any) -> None:
        pass

    def execute(self, call: Call, args: tuple, kwargs: dict[str, Any]) -> tuple[Any, Any, tuple[str, ...]]:
        with self._steady:
            return around_members(_forgetting, call.function)(*args, **kwargs), None, ()


class _Pulling(Forgetful):
    """Also has the run's trace test the backward pass of each call."""

    def __init__(self, steady: Steady, puller: Puller, traces: Sequence[Trace]) -> None:
        super().__init__(steady)
        self._puller, self._traces = puller, traces

    def execute(self, call: Call, args: tuple, kwargs: dict[str, Any]) -> tuple[Any, Any, tuple[str, ...]]:
        trace, writes = self._traces[-1], call.operation is not None and call.operation.writes_first_argument
        if trace.is_muted or writes or not torch.is_grad_enabled():
            return super().execute(call, args, kwargs)
        pulling = around_members(partial(_forgetting, trace.pull, self._puller), call.function)
        if call.operation is not None:
            return pulling(*args, **kwargs), None, ()

        def register(tensor: Tensor, hook: Callable[[Tensor], Any]) -> Any:
            if is_scripts_function(unbound(hook)) or not isinstance(unbound(hook), FunctionType):
                trace.doubt_later(f"`{call.name}` registers a hook, which must get the gradient of all rows")
            return own(tensor, hook)

        own = Tensor.register_hook
        with replaced(Tensor, "register_hook", register):
            return pulling(*args, **kwargs), None, ()


def _forgetting(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    saved: list[Tensor] = []

    def save(tensor: Tensor) -> int:
        saved.append(tensor)
        return len(saved) - 1

    try:
        with torch.autograd.graph.saved_tensors_hooks(save, saved.__getitem__):
            return function(*args, **kwargs)
    finally:
        saved.clear()


def reduced(
    pipeline: Pipeline, own: Any, combine: Callable[[Any, Any], Any] = first_given, what: str = "the test of the step"
) -> Any:
    """Over the ranks that work on the same batch."""
    for group in (pipeline.topology.pipeline, pipeline.topology.tensor):
        own = group.reduce_object(own, combine, what=what)
    return own


def trial(pipeline: Pipeline, executor: Executor, microbatch: int, work: Work) -> tuple[list[Entry], Doubt | None]:
    """The tape of one run, and the doubt that halted it or that its failure raises, on any rank."""
    entries, error = executor.trial(microbatch)
    end_trial("audit", error, pipeline.topology.tensor)
    doubt = executor.halt.doubt if isinstance(executor.halt, Doubted) else None
    executor.halt = None
    if error is not None and doubt is None:
        doubt = failure_doubt(error, work)
    return entries, reduced(pipeline, doubt)


def failure_doubt(error: Exception, work: Work) -> Doubt:
    text, place = str(error).partition("\n")[0][:200], place_of(site_of_error(error) or work.site)
    return Doubt(f"the step fails on fewer rows, with {type(error).__name__}: {text}", place, is_failure=True)


def samples(work: Work, rows: int, bytes_per_row: float, room: int) -> list[Microbatch] | None:
    """Some of the batch's rows, and their two halves. The device has `room` for so many."""
    most = max(AUDITED_ROWS, min(int(_BUDGET / max(bytes_per_row, 1)), room))
    try:
        together = work.cut(work.batch, max(rows // most, 1))[0]
        parts = work.cut(together.data, 2)
    except Uncuttable:
        return None
    return [replace(together, rows=sum(each.rows for each in parts)), *parts] if len(parts) == 2 else None


def audit(
    pipeline: Pipeline, course: Course, work: Work, three: Sequence[Microbatch], seed: int, holders: Sequence[object]
) -> Conclusion:
    """`three` are the samples. `holders` have the state that the step may change."""
    job = replace(work.job, inputs=[each.data for each in three], seeds=[seed] * 3, scales=None, reentrant=False)
    job.checkpoints = Recomputations()
    job.recomputed = [each for each in job.recomputed if each in course.findings.tree.opened]  # those are glue
    module, traces, late = pipeline.placement.module, list[Trace](), list[Doubt]()

    def on_draw() -> None:
        """The follower cannot see a unit that seeds, draws and puts the generator back."""
        if is_seeded_anew(seed, pipeline.topology.device):
            late.append(Doubt(SEEDED_ANEW, place_of(current_site())))

    steady = Steady(pipeline.placement.current_weights().tensors, on_draw)

    def attend(run: Run) -> None:
        data = job.inputs[run.microbatch]
        run.witness = trace = Trace(run, kept, late, data, traces[0] if traces else None, run.microbatch == 2)
        traces.append(trace)
        before = work.is_batch_read_later and outline(data)
        output = job.step(data)
        with trace.muted():
            if work.is_batch_read_later and outline(data) != before:
                late.append(Doubt("the step changes its batch, which a hook reads afterwards", place_of(work.site)))
            trace.effects(output, work.site)

    with (
        private_generators(pipeline.topology.device),
        torch.compiler.set_stance("force_eager"),
        pipeline.intercepting(course, job),
        diverting(pipeline.interceptor, work.surround),
    ):
        snapshot, kept = snapshot_of(module, work.surround.holders), Kept(holders, None, course.findings.scratch)
        context = pipeline.context(replace(course, route=Route(course.route.size)), job, kept)
        puller = Puller(context.weights.names, steady, pipeline.tuning.room_left)
        context.route.copied, context.observer = course.route.copied, _Pulling(steady, puller, traces)
        states, doubt = [], None
        try:
            with closing(Executor(pipeline.topology, pipeline.interceptor, context, job, attend)) as executor:
                for microbatch in range(3):
                    if (doubt := trial(pipeline, executor, microbatch, work)[1]) is not None:
                        break
                    if microbatch != 1:
                        states.append(_state_of_units(context, steady))
                        snapshot.restore()
                        steady.undo()
        finally:
            job.checkpoints.abandon()
            kept.close()
            snapshot.restore()
            steady.undo()
        # A rank that comes after the failure has no trace of that run, so the count of traces would not agree.
        if not (has_failed := doubt is not None):
            doubt = next(iter(late), None) or _compare_states(*states) or _find_leak(context, work)
        context.values.clear()
    return Conclusion(Rules(), doubt) if has_failed else _agreed(pipeline, work, three, traces, doubt)


def _agreed(
    pipeline: Pipeline, work: Work, three: Sequence[Microbatch], traces: list[Trace], doubt: Doubt | None
) -> Conclusion:
    """What all ranks conclude from their traces, and from each one's own doubt."""
    path = [record.name for record in traces[0].records], len(traces[0].leaves)
    reports = reduced(pipeline, [(observe(*traces), path, doubt)], add)
    conclusion = conclude(traces, [each.rows for each in three], [report[0] for report in reports])
    if any(report[1] != path for report in reports):
        doubt = Doubt("only some ranks run a part of the step", place_of(work.site))
    doubts = [*(report[2] for report in reports), doubt, conclusion.doubt]
    return conclusion._replace(doubt=reduced(pipeline, next(filter(None, doubts), None)))


def _state_of_units(context: BatchContext, steady: Steady) -> dict[str, Any]:
    """Enough of what the units of this rank remember to tell whether it depends on how the rows were grouped."""
    state: dict[str, Any] = {name: context.weights.tensors[name] for name in steady.originals}
    for unit in context.units.values():
        for prefix, part in unit.module.named_modules(prefix=unit.name):
            if not isinstance(part, BATCH_NORMS):
                own = {**vars(part), **internals.tensor_slots(part)[1]}
                state |= {f"{prefix}.{name}": value for name, value in own.items()}
    return {name: digest for name, value in state.items() if (digest := _digest(value)) is not None}


def _digest(value: Any) -> tuple[Any, ...] | None:
    if type(value) in (Tensor, nn.Parameter) and value.layout is torch.strided and not value.is_meta:
        numbers = value.detach().flatten()[:: value.numel() // 65536 + 1].to("cpu", torch.complex128).abs()
        return *value.shape, numbers.nan_to_num(0, 0, 0).sum().item()
    if isinstance(value, (list, dict, set)):
        return (len(value),)
    return (value,) if isinstance(value, (int, float)) else None


def _compare_states(together: dict[str, Any], in_turn: dict[str, Any]) -> Doubt | None:
    for name in sorted(together.keys() | in_turn.keys()):
        first, second = together.get(name, ()), in_turn.get(name, ())
        if len(first) != len(second) or not all(a != a or isclose(a, b, rel_tol=1e-6) for a, b in zip(first, second)):
            return Doubt(f"`{name}` changes with every call of its module")
    return None


def _find_leak(context: BatchContext, work: Work) -> Doubt | None:
    def has_leaked() -> bool:
        return any(value.storage is None and value.id[1][0] != ASIDE for value, _ in context.values)

    if has_leaked():
        gc.collect()
    return Doubt("the step leaves a tensor outside its module", place_of(work.site)) if has_leaked() else None
