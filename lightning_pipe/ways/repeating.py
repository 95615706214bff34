"""Decides which microbatches repeat the first one's calls, and gives them their shares of what the step leaves."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lightning_pipe.batch.microbatch import Microbatch
from lightning_pipe.engine.job import Job
from lightning_pipe.replay.call import BatchContext, Call
from lightning_pipe.replay.placeholder import placeholder, spec_of
from lightning_pipe.replay.program import Program
from lightning_pipe.replay.scratch import CONTAINERS, Glance, identical
from lightning_pipe.replay.structure import take_apart
from lightning_pipe.replay.weights import Unit
from lightning_pipe.rows.formulas import Given, Share, walk
from lightning_pipe.rows.reach import places_of
from lightning_pipe.rows.steady import Steady
from lightning_pipe.rows.witness import Effects
from lightning_pipe.tree import Arguments
from lightning_pipe.ways.auditing import Forgetful

_FEWEST_REPEATS = 2
_LONGEST_REST = 1024  # batches


class Repeater:
    """For one kind of step. All ranks of a pipeline tell it the same, and so it decides alike on all."""

    def __init__(self) -> None:
        self.confirmed: set[Hashable] = set()  # this rank's outlines of the programs that were seen to be right
        self.is_confirmed = False
        self.flaw: str | None = None  # that the last trial found
        self.places: dict[str, list[Any]] = {}  # of each unit's state
        self._rest, self._patience = 0, 1.0

    def choose(self, microbatches: Sequence[Microbatch]) -> dict[int, list[Tensor]]:
        """The inputs of the leader and of its repeats. Empty if none is to repeat."""
        if self._rest or len(microbatches) <= _FEWEST_REPEATS:
            self._rest = max(self._rest - 1, 0)
            return {}
        return worth_repeating(microbatches)

    def note(self, has_succeeded: bool) -> None:
        """A step that keeps failing is tried ever more seldom."""
        self.is_confirmed = has_succeeded
        if has_succeeded:
            self._patience = max(self._patience * 0.9, 1.0)
        else:
            self._rest, self._patience = int(self._patience), min(self._patience * 8, _LONGEST_REST)


def worth_repeating(microbatches: Sequence[Microbatch]) -> dict[int, list[Tensor]]:
    return inputs if len(inputs := inputs_of(microbatches)) > _FEWEST_REPEATS else {}


def inputs_of(microbatches: Sequence[Microbatch]) -> dict[int, list[Tensor]]:
    """The tensors of the first microbatches, as far as they differ in nothing but the values of those."""
    objects, forms, inputs = Arguments([microbatches[0].data], {}).objects, [], {}
    for index, microbatch in enumerate(microbatches):
        if not identical(Arguments([microbatch.data], {}).objects, objects):
            break
        try:
            structure, tensors = take_apart(microbatch.data, objects)
        except Exception:  # pickling runs the classes' own code
            break
        if any(each.layout is not torch.strided or each.is_nested or vars(each) for each in tensors):
            break
        forms.append((microbatch.rows, structure, list(map(spec_of, tensors)), list(map(type, tensors))))
        if forms[index] != forms[0]:
            break
        inputs[index] = tensors
    return inputs


class UnitStates:
    """What this rank's units can read besides their arguments: their attributes, classes and globals.

    Glue that changes any of it around a call would do so for the leader alone. `places` outlasts the batch, and gains
    the containers of each unit that is new to it.
    """

    def __init__(self, units: Mapping[str, Unit], places: dict[str, list[Any]]) -> None:
        self._units, self._places = units, places
        self._seen = {name: Glance(each) for name, each in places.items()}

    def is_disturbed(self, unit: Unit) -> bool:
        return unit.name in self._seen and self._seen[unit.name].has_changed

    def note(self, unit: Unit) -> None:
        if unit.name not in self._places:
            weights = set(unit.weights)  # a chain has those of all its members
            modules = [unit.module, *(each.module for each in self._units.values() if weights & {*each.weights})]
            self._places[unit.name] = places_of(modules, only_named=False)
        self._seen[unit.name] = Glance(self._places[unit.name])


def left_by(effects: Effects) -> Iterator[Any]:
    """The tensors of which each repeat has its own, and the objects that might hide one."""
    for node in walk(effects.nodes()):
        if isinstance(node, Share):
            yield from (each for each in (node.value, node.factor) if isinstance(each, Tensor))
        elif isinstance(node, Given) and not isinstance(node.value, (*CONTAINERS, tuple, Tensor, nn.Module)):
            yield node.value


class Comparing(Forgetful):
    """Notes what each call on the tape gives for each microbatch, which shows if a repeat lacks an input."""

    def __init__(self, steady: Steady, job: Job) -> None:
        super().__init__(steady)
        self._job, self._sums = job, [list[Tensor]() for _ in job.inputs]

    def execute(self, call: Call, args: tuple, kwargs: dict[str, Any]) -> tuple[Any, Any, tuple[str, ...]]:
        found = super().execute(call, args, kwargs)
        for tensor in Arguments(found[:1], {}).tensors:
            if tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized or tensor.is_meta):
                total = tensor.detach().sum(dtype=None if tensor.itemsize > 2 else torch.float32)
                self._sums[self._job.current].append(total.nan_to_num())
        return found

    def agree(self, one: int, other: int) -> bool:
        ours, theirs = self._sums[one], self._sums[other]
        return len(ours) == len(theirs) and all(map(torch.equal, ours, theirs))


def counterparts(program: Program, context: BatchContext, effects: Effects) -> Callable[[int, Any], Any]:
    """Call before the batch is settled. Afterwards, the result gives a repeat's tensor for one of the leader's.

    Those of all repeats are settled as one.
    """
    repeats = [program.repeats[microbatch] for microbatch in sorted(program.repeats)]
    places = {repeat.microbatch: place for place, repeat in enumerate(repeats)}
    columns: dict[int, Any] = {}
    for address, tensor in {id(each): each for each in left_by(effects) if isinstance(each, Tensor)}.items():
        value = context.values.find(tensor)
        register = program.register_of(tensor if value is None else value.tensor if value.real else None)
        column = None if register is None else [repeat.registers[register] for repeat in repeats]
        if value is not None:
            shape, dtype, on_cpu, _ = spec_of(value.tensor)
            spec = (len(repeats), *shape), dtype, on_cpu, False
            stack = placeholder(spec, context.device) if column is None else torch.stack(column)
            context.values.add(stack, (~value.id[0], value.id[1]), value.origin, column is not None)
            columns[address] = stack
        elif column is not None:
            columns[address] = column
    program.close()
    return lambda microbatch, item: columns[id(item)][places[microbatch]] if id(item) in columns else item
