"""Runs the step and undoes its effects, to learn its way through the model and which units must be opened."""

import copy
import inspect
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import dataclass, replace
from functools import cached_property, partial
from math import prod
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import nn

from lightning_pipe.comm import Group, Topology
from lightning_pipe.compat import internals
from lightning_pipe.engine.executor import Executor, intercepting
from lightning_pipe.engine.job import Job
from lightning_pipe.errors import PipeError, portable_error
from lightning_pipe.plan.costs import Machine
from lightning_pipe.plan.observer import Note, Observer
from lightning_pipe.plan.pieces import cost_of
from lightning_pipe.plan.units import UnitTree, can_open
from lightning_pipe.replay.call import BatchContext
from lightning_pipe.replay.intercept import Interceptor
from lightning_pipe.replay.route import Route, weights_of
from lightning_pipe.replay.scratch import Glance, Scratch, Slot
from lightning_pipe.replay.snapshot import ScratchFinder
from lightning_pipe.replay.tape import Entry, Key
from lightning_pipe.rows.kept import snapshot_of
from lightning_pipe.rows.reach import survey
from lightning_pipe.rows.steady import BATCH_NORMS
from lightning_pipe.weights.placement import Placement
from lightning_pipe.weights.tensor.agreement import end_trial

_MOST_PASSES = 8  # through the model in one step. More are a loop.
_FEWEST_GENERATED = 4  # passes without gradients. Fewer may be those of teachers or of augmented views.


class ProbeFailure(Exception):
    """The step has raised an error on some rank. All ranks know, and can go on together."""

    def __init__(self, error: Exception) -> None:
        self.error = error


@dataclass
class Findings:
    tree: UnitTree
    entries: list[Entry]
    scratch: list[Slot]
    draws_in_units: bool = False
    # Each microbatch depends on what the one before it left, in a way that overlapping them would change.
    in_sequence: bool = False
    callers: Collection[CodeType] = ()
    result_bytes: int = 0  # of all calls together
    hides_weights: bool = False  # in an autograd function or a script of the glue
    reads_gradients: bool = False
    rereads: str | None = None  # a weight that one call rewrites for its rows, and that another reads
    loops: bool = False  # through the model, many times
    generates: bool = False  # it does so without gradients
    notes: Collection[Note] = ()

    @cached_property
    def glue(self) -> list[nn.Module]:
        """The modules that every rank runs."""
        inside = {part for unit in self.tree.units.values() for part in unit.module.modules()}
        return [each for each in self.tree.root.modules() if each not in inside]

    @cached_property
    def norms(self) -> list[nn.Module]:
        return [each for each in self.tree.root.modules() if isinstance(each, BATCH_NORMS)]

    def methods_of(self, kind: type) -> list[str]:
        """The methods of a class through which the step reached weights, apart from torch's own."""
        bases = [base for base in kind.__mro__ if base.__module__.partition(".")[0] != "torch"]
        members = {name: member for base in reversed(bases) for name, member in vars(base).items()}
        functions = {name: member for name, member in members.items() if inspect.isfunction(member)}
        return [
            name for name, each in functions.items() if getattr(inspect.unwrap(each), "__code__", 0) in self.callers
        ]

    def sum_up(self, renormed: Collection[str] = ()) -> None:
        """Let go of the entries, and keep what is needed of them."""
        entries, units, self.entries = self.entries, self.tree.units, []
        made = [each for entry in entries for each in entry.outputs if not isinstance(each, int) and each[2] is None]
        self.result_bytes = sum(prod(spec[0]) * spec[1].itemsize for _, spec, *_ in made)
        reading = [entry for entry in entries if weights_of(entry, units)]
        names = {entry.signature[0] for entry in reading}
        self.reads_gradients = any(each.signature[0] == "grad" for each in reading)
        for name in renormed:
            if len({each.signature[0] for each in reading if name in weights_of(each, units)}) > 1:
                self.rereads = name
        self.hides_weights = any(name not in units and name.endswith((".apply", ".script")) for name in names)
        plain = [each for each in reading if not any(not isinstance(out, int) and out[1][3] for out in each.outputs)]
        self.loops = len(reading) > _MOST_PASSES * max(len(names), len(units))
        self.generates = len(plain) > _FEWEST_GENERATED * max(len(names), len(units))


class _Report(NamedTuple):
    """What one rank tells the others about a trial."""

    to_open: set[str]
    suspects: set[str]
    error: Exception | None
    draws_in_units: bool
    read_aside: set[Key]
    collecting: set[str]
    notes: set[Note]


class Probe:
    """`group` is the ranks that probe together, each with its tensor ranks.

    `isolate` keeps a trial's logs from the Trainer. Costs are estimated for `machine`. `collecting` outlasts the probe,
    and gains the modules whose hooks note something, which they need not do in every step.
    """

    def __init__(
        self,
        topology: Topology,
        placement: Placement,
        group: Group,
        isolate: Callable[[Job], AbstractContextManager],
        machine: Machine,
        collecting: list[nn.Module],
    ) -> None:
        self._topology, self._placement, self._group, self._isolate = topology, placement, group, isolate
        self._machine, self._collecting = machine, collecting

    def run(self, job: Job, stages: int | None, opened: Sequence[nn.Module] = ()) -> Findings:
        """With `stages`, units that are too dear for that many stages are opened too, as are those in `opened`."""
        weights = self._placement.current_weights()
        tree = self._placement.tree.opening([*opened, *self._collecting])
        while spanning := [
            unit.module
            for unit in tree.units.values()
            if self._can_open(unit.module)
            and not frozenset.intersection(*(weights.holders[name] for name in unit.weights))
        ]:
            tree = tree.opening(spanning)
        copied: set[Key] = set()
        while True:
            findings, report, error = self._try(job, tree, copied)
            reports = self._gather(report)
            collecting = with_their_kind(tree, set().union(*(each.collecting for each in reports)))
            if collecting := list(filter(self._can_open, collecting)):
                self._collecting += collecting
                tree, copied = tree.opening(collecting), set()
                continue
            to_open = set().union(*(each.to_open for each in reports))
            # A side door makes ranks differ too, and is closed by opening its unit.
            if not to_open and (wanted := set().union(*(each.read_aside for each in reports)) - copied):
                copied |= wanted
                continue
            self._refuse_side_doors(tree, to_open)
            failure = next((each.error for each in reports if each.error is not None), None)
            if failure is not None and not to_open:
                to_open = set().union(*(each.suspects for each in reports))
            modules = list(filter(self._can_open, with_their_kind(tree, to_open)))
            if failure is not None and not modules:
                raise ProbeFailure(error or failure)
            if not modules and stages is not None:
                modules = self._too_dear(findings, stages)
            if not modules:
                notes = set().union(*(each.notes for each in reports))
                return replace(findings, draws_in_units=any(each.draws_in_units for each in reports), notes=notes)
            tree, copied = tree.opening(modules), set()

    def _gather(self, own: Any) -> list[Any]:
        """Each different value. Tensor ranks must take the same decisions, or their collectives would not pair up."""
        found, tensor = self._group.distinct(own, what="the probe"), self._topology.tensor
        if set(tensor.ranks) <= set(self._group.ranks):
            return found
        return [each for part in tensor.distinct(found, what="the probe") for each in part]

    def _can_open(self, module: nn.Module) -> bool:
        return can_open(module) and module not in self._placement.closed

    def _refuse_side_doors(self, tree: UnitTree, to_open: set[str]) -> None:
        if closed := sorted(name for name in to_open if tree.units[name].module in self._placement.closed):
            raise PipeError(
                f"`{closed[0]}` is divided among tensor ranks, and passes a tensor through a hook or an attribute, "
                "which other stages cannot follow. Return it from `forward`, leave the module out of "
                "tensor_parallel_plan, or turn sequence_parallel off if it is a block."
            )

    def _too_dear(self, findings: Findings, stages: int) -> list[nn.Module]:
        times: dict[str, float] = defaultdict(float)
        for entry in findings.entries:
            times[entry.signature[0]] += cost_of(entry).time
        return findings.tree.too_large(self._group.broadcast_object(dict(times)), stages)

    def _try(self, job: Job, tree: UnitTree, copied: set[Key]) -> tuple[Findings, _Report, Exception | None]:
        topology, module = self._topology, self._placement.module
        route, weights = Route(topology.pipeline.size), self._placement.current_weights()
        route.copied = copied
        context = BatchContext(weights, tree.units, route, topology.device, Scratch(), job.roots_of, watch_draws=True)
        observer = context.observer = Observer(module, context, self._machine, partial(_outer_state, module, job))
        # The step may change its batch, and a second run must see what the first saw.
        trial = replace(job, inputs=[copy.deepcopy(job.inputs[0]) for _ in range(2)], seeds=job.seeds[:1] * 2)
        with ExitStack() as undoing:
            undoing.enter_context(self._isolate(trial))
            undoing.callback(snapshot_of(module, job.holders).restore)
            undoing.callback(context.scratch.close)
            undoing.callback(context.values.clear)
            with (
                torch.compiler.set_stance("force_eager"),
                closing(Interceptor(topology.device)) as interceptor,
                intercepting(interceptor, tree, trial, {}),
                observer.exits,
                closing(Executor(topology, interceptor, context, trial)) as executor,
            ):
                observer.watch_logging()
                observer.scratch = ScratchFinder(module, context.values, weights.names)
                findings, error = self._observe(executor, observer, tree)
                suspects, findings.callers = observer.suspects(), observer.callers
            if findings.entries and error is None:
                executor.outputs.clear()
                _drop_graphs(context)
                observer.note_kept()
        report = _Report(
            observer.to_open, suspects, error and portable_error(error), observer.draws_in_units, observer.read_aside,
            observer.collecting, observer.notes,
        )  # fmt: skip
        return findings, report, error

    def _observe(self, executor: Executor, observer: Observer, tree: UnitTree) -> tuple[Findings, Exception | None]:
        """The findings have no entries if the step failed on any rank."""
        entries, error = executor.trial(0)
        end_trial("probe", error, self._topology.tensor)
        states = self._gather((error is None, observer.scratch.end_first_run()))
        if not all(succeeded for succeeded, _ in states):
            return Findings(tree, [], []), error
        if not any(may_have_scratch for _, may_have_scratch in states):
            return Findings(tree, entries, []), None
        observer.begin_second_run()
        _, error = executor.trial(1)
        end_trial("probe", error, self._topology.tensor)
        slots = observer.scratch.slots()
        remembers, early, accumulates = map(any, zip(*self._gather(observer.memory(slots))))
        return Findings(tree, entries, slots, in_sequence=early or (remembers and accumulates)), error


def _outer_state(module: nn.Module, job: Job) -> Glance:
    return Glance(survey([module, *job.holders]).values())


def _drop_graphs(context: BatchContext) -> None:
    for value, handle in context.values:
        value.override = None
        if value.real and handle.grad_fn is not None:
            internals.become(handle, handle.detach())


def with_their_kind(tree: UnitTree, names: set[str]) -> list[nn.Module]:
    """Blocks of one class share their habits, also those that this microbatch did not show."""
    kinds = {type(tree.units[name].module) for name in names}
    kinds = {kind for kind in kinds if not kind.__module__.startswith("torch.")}
    return [unit.module for name, unit in tree.units.items() if name in names or type(unit.module) in kinds]
