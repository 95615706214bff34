"""Learns the rules of a step by running it on some rows together, and then on two parts of them.

The parts are compared with the whole after every call, and then given the whole's values. So each call is judged by
itself, rounding does not build up, and all three runs take the same branches.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from math import isclose
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from lightning_pipe.compat import internals
from lightning_pipe.replay.placeholder import spec_of
from lightning_pipe.replay.run import Run
from lightning_pipe.replay.structure import put_together, take_apart
from lightning_pipe.rows.doubt import Doubt, Site, place_of
from lightning_pipe.rows.formulas import Given, Node, Op
from lightning_pipe.rows.gradients import NO_PULL, Pull, Puller, adds_up
from lightning_pipe.rows.kept import Kept
from lightning_pipe.rows.rules import Behaviour, Dims, Result, Rule, Rules, dims_of, small_numbers
from lightning_pipe.rows.witness import Sight, Witness, fields_with_paths
from lightning_pipe.tree import Arguments, replace_tensors

Place = tuple[int, int]  # a call, and one of its results
Shapes = list[tuple[int, ...]]
_OTHER_PATH = "the step takes another path for fewer rows"


class Observed(NamedTuple):
    """What one rank has seen of the calls that it made."""

    results: dict[Place, tuple[Behaviour, bool]]  # with whether the result is a view
    uneven: set[int]  # the calls whose gradients for the parts do not make up those for the whole


class _Seen(NamedTuple):
    site: Site
    name: str
    labels: tuple[str, ...]
    is_unit: bool
    is_whole: bool  # a unit, an autograd function or a script, rather than an operation
    inputs: Shapes
    numbers: list[Any]
    outputs: Shapes
    plain: Any  # what a unit returns besides tensors, or the answer to a question about the batch


class Trace(Witness):
    """One run of an audit. `whole` is the run on all its rows, of which this one has the first or the last."""

    def __init__(self, run: Run, kept: Kept, late: list[Doubt], data: Any, whole: "Trace | None", last: bool) -> None:
        super().__init__(run, kept, late)
        self.records: list[_Seen] = []
        self.leaves: dict[Hashable, tuple[Any, Any, Site | None]] = {}
        self.labels: dict[Hashable, Any] = {}  # the leaves that are plain but no numbers
        self.answers: dict[Hashable, Any] = {}
        self.values: dict[Place, Tensor] = {}  # all for the whole, and those without rows for a part
        self.agrees: dict[Place, bool] = {}
        self.views: set[Place] = set()
        self.pulls: dict[int, list[Pull]] = {}  # by call, which is several for a chain
        self.tipped: set[int] = set()  # the calls in which rounding seems to have changed a choice
        self.data: Any = data if whole is None else whole.data
        self._whole, self._is_last = whole, last
        fields = list(fields_with_paths(data, self.data))
        self.fields = {path: tuple(each.shape) for path, each, _ in fields if isinstance(each, Tensor)}
        self._cut = {id(each) for _, each, _ in fields if isinstance(each, (list, tuple))}

    def _see(self, sight: Sight) -> Any:
        index, inputs = len(self.records), _shapes(sight.tensors)
        model = None if self._whole is None else self._whole.records[index : index + 1]
        if model is not None and [each[:2] for each in model] != [(sight.site, sight.name)]:
            self.doubt(_OTHER_PATH, sight.site)
            model = self._whole = None
        result = sight.perform()
        outputs = sight.outputs(result)
        plain: Any = None
        if sight.unit is not None:
            plain = Arguments((result,), {}).plain
        elif isinstance(result, bool) and self._is_everywhere(sight.tensors):
            plain = result = model[0].plain if model else result
        kind = sight.unit is not None, sight.operation is None
        self.records.append(
            _Seen(sight.site, sight.name, sight.labels, *kind, inputs, sight.numbers, _shapes(outputs), plain)
        )
        with internals.without_overrides(), torch.no_grad():
            swaps = {
                id(tensor): swap
                for position, tensor in enumerate(outputs)
                if (swap := self._compare((index, position), tensor, sight)) is not None
            }
        return replace_tensors(result, lambda tensor: swaps.get(id(tensor), tensor)) if swaps else result

    def pull(self, puller: Puller, function: Callable, /, *args: Any, **kwargs: Any) -> Any:
        """Make the call that is being seen, or a member of it, and its backward pass."""
        index, whole = len(self.records), None
        own = self.pulls.setdefault(index, [])
        if self._whole is not None:
            whole = next(iter(self._whole.pulls.get(index, [])[len(own) :]), NO_PULL)
        result, pull = puller.call(whole, self._is_last, function, args, kwargs)
        own.append(pull)
        return result

    def _is_everywhere(self, tensors: Iterable[Tensor]) -> bool:
        context = self.run.context
        return not any(context.values.find(each) or id(each) in context.weights.names for each in tensors)

    def _data_of(self, tensor: Tensor) -> Tensor | None:
        """None unless this rank has just computed it."""
        value = self.run.context.values.find(tensor)
        if id(tensor) in self.run.context.weights.names or (
            value is not None and not (self.run.is_live and value.real)
        ):
            return None
        data = tensor if value is None or value() is not tensor else value.tensor
        data = data.wait() if isinstance(data, internals.AsyncCollectiveTensor) else data
        return internals.local_tensor(data) if isinstance(data, DTensor) else data

    def _compare(self, place: Place, tensor: Tensor, sight: Sight) -> Tensor | None:
        """Returns what the step should go on with, if that is not the tensor itself."""
        if (data := self._data_of(tensor)) is None or data.is_nested or data.is_meta:
            return None
        is_view = not sight.written and any(internals.shares_storage(data, each) for each in self._sources(sight))
        if is_view and (first := self._data_of(sight.tensors[0])) is not None:
            self.views |= {place} if internals.shares_storage(data, first) else set()
        self.views |= {place} if is_view and first is None else set()
        own = data.detach().to_dense().to("cpu", copy=True)
        if self._whole is None:
            self.values[place] = own
            return None
        expected = self._whole.values.get(place)
        dims = dims_of([own.shape, expected.shape]) if expected is not None else None
        if expected is None or dims is None or len(dims) > 1 or any(own.size(d) > expected.size(d) for d in dims):
            self.agrees[place] = False
            return None
        for dim in dims:
            expected = expected.narrow(dim, (expected.size(dim) - own.size(dim)) * self._is_last, own.size(dim))
        if not dims:
            self.values[place] = own
        strays, allowed = _strays(own, expected, data)
        self.agrees[place] = strays <= allowed * (sight.unit is not None)
        if strays:
            self.tipped.add(place[0])
        if own.dtype != expected.dtype or data.layout is not torch.strided or torch.equal(own, expected):
            return None
        # Positions in the whole would lie outside a part, and a GPU does not survive such an index.
        if own.dtype in (torch.int64, torch.int32) and (dims or place[1] or sight.name.startswith("arg")):
            return None
        if is_view or 0 in data.stride():
            return expected.to(data.device, copy=True) if not dims and self._is_everywhere([tensor]) else None
        data.data.copy_(expected)
        return None

    def _sources(self, sight: Sight) -> list[Tensor]:
        values = map(self.run.context.values.find, sight.tensors)
        return [tensor if value is None else value.tensor for tensor, value in zip(sight.tensors, values)]

    def _leaf(self, value: Any, path: tuple, site: Site | None, old: Any) -> Node:
        is_number = isinstance(value, (int, float, np.number)) and not isinstance(value, bool)
        self.leaves[path] = value if is_number else None, old if isinstance(old, (int, float)) else None, site
        if isinstance(value, (str, bytes, bool, torch.Size)):
            self.labels[path] = value
        return Given(None)

    def _keyed(self, path: Hashable, keys: tuple, site: Site | None) -> None:
        self.leaves[path, "keys", tuple(each for each in keys if isinstance(each, (int, float, str)))] = (
            None,
            None,
            site,
        )

    def _is_part_of_batch(self, value: Any) -> bool:
        return id(value) in self._cut

    def _answer(self, path: Hashable, node: Op, call: Callable[[], Any], site: Site) -> Any:
        if self._whole is None or path not in self._whole.answers:
            structure, tensors = take_apart(call())
            self.answers[path] = structure, list(map(spec_of, tensors))
        return blank_answer((self._whole or self).answers.get(path) or self.answers[path], self.run.context.device)


def blank_answer(answer: Any, device: torch.device) -> Any:
    structure, specs = answer
    zeros = [torch.zeros(shape, dtype=dtype, device="cpu" if on_cpu else device) for shape, dtype, on_cpu, _ in specs]
    return put_together(structure, zeros)


def _shapes(tensors: Iterable[Tensor]) -> Shapes:
    with internals.without_overrides():
        return [() if each.is_nested else tuple(each.shape) for each in tensors]


def _strays(found: Tensor, expected: Tensor, data: Tensor) -> tuple[float, float]:
    """The share of the elements that differ, and the share that rounding inside a unit can explain."""
    if found.dtype != expected.dtype or not (found.is_floating_point() or found.is_complex()) or not found.numel():
        return float(not torch.equal(found, expected)), 0.0
    # Kernels differ with the count of rows. Inside a unit that adds up, and may tip a choice such as a router's.
    kind = data.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else found.dtype
    tolerance = max(8 * torch.finfo(dtype).eps, 1e-4 if data.is_cpu else 4e-3)
    wide = torch.promote_types(found.dtype, torch.float32)
    found, expected = found.to(wide), expected.to(wide)
    sizes = expected.abs()
    scale = sizes.masked_fill(~(sizes < 1e4), 0).square().mean().sqrt().item()  # without the fill values of masks
    strays = ~torch.isclose(found, expected, rtol=tolerance, atol=tolerance * scale, equal_nan=True)
    return float(strays.float().mean()), 0.02 if tolerance > 1e-3 else 0.0


def observe(whole: Trace, first: Trace, last: Trace) -> Observed:
    found = Observed({}, set())
    for index in whole.pulls.keys() - first.tipped - last.tipped:
        if not all(map(adds_up, *(trace.pulls.get(index, ()) for trace in (whole, first, last)))):
            found.uneven.add(index)
    for place, value in whole.values.items():
        agrees = first.agrees.get(place) and last.agrees.get(place)
        parts = [trace.values.get(place) for trace in (first, last)]
        if parts[0] is None or parts[1] is None:
            behaviour = Behaviour.ROWS if agrees else Behaviour.MIXES
        elif agrees:
            behaviour = Behaviour.SAME
        else:
            adds = parts[0].any() and parts[1].any() and not _strays(parts[0] + parts[1], value, value)[0]
            behaviour = Behaviour.ADDS if adds else Behaviour.MIXES
        found.results[place] = behaviour, any(place in trace.views for trace in (whole, first, last))
    return found


class Conclusion(NamedTuple):
    rules: Rules
    doubt: Doubt | None = None
    to_open: frozenset[str] = frozenset()  # units that take the rows away inside themselves


def conclude(traces: Sequence[Trace], rows: Sequence[int], reports: Sequence[Observed]) -> Conclusion:
    """`traces` and `rows` are of the whole and its two parts. `reports` has what each rank observed."""
    whole, rules, to_open = traces[0], Rules(), set()
    observed: dict[Place, tuple[Behaviour, bool]] = {}
    uneven = set().union(*(report.uneven for report in reports))
    for place, seen in (item for report in reports for item in report.results.items()):
        if observed.setdefault(place, seen)[0] is not seen[0]:
            observed[place] = Behaviour.MIXES, seen[1]
    for index, records in enumerate(zip(*(trace.records for trace in traces))):
        first = records[0]
        inputs, outputs = (_all_dims([getattr(each, side) for each in records]) for side in ("inputs", "outputs"))
        if inputs is None or outputs is None:
            return Conclusion(rules, Doubt(f"`{first.name}` is of another form for fewer rows", place_of(first.site)))
        results = tuple(
            _result([each.outputs[position] for each in records], dims, observed.get((index, position)))
            for position, dims in enumerate(outputs)
        )
        if index in uneven and all(each.behaviour in (Behaviour.ROWS, Behaviour.SAME) for each in results):
            if first.is_whole:
                reason = f"rows meet in the backward pass of `{first.name}`"
                return Conclusion(rules, Doubt(reason, place_of(first.site)))
            # An operation's backward follows from its result, which the rows at hand, such as zeros, may disguise.
            results = tuple(each._replace(behaviour=Behaviour.MIXES) if each.dims else each for each in results)
        hides_reduction = any(not each.dims and each.behaviour is not Behaviour.SAME for each in results)
        if first.is_unit and (hides_reduction or any(repr(each.plain) != repr(first.plain) for each in records)):
            to_open.add(first.name)
            results = tuple(each._replace(behaviour=Behaviour.MIXES) for each in results)
        powers = _powers([each.numbers for each in records], rows)
        small = () if powers is None else small_numbers(first.numbers, powers) or ()
        key = first.site, first.name, first.labels, tuple(inputs), tuple(map(len, first.inputs))
        rules.add(key, Rule(powers, small, results))
    if len({len(trace.records) for trace in traces}) > 1:
        longest = max((trace.records for trace in traces), key=len)
        return Conclusion(rules, Doubt(_OTHER_PATH, place_of(longest[-1].site)))
    for path in whole.fields:
        shapes = [trace.fields.get(path) for trace in traces]
        if None not in shapes and (dims := dims_of(shapes)) is not None:  # type: ignore[arg-type]
            rules.fields[path] = dims
    rules.answers, rules.changing = whole.answers, whole.kept.changed
    return Conclusion(rules, _explain_numbers(traces, rules), frozenset(to_open))


def _all_dims(shapes: Sequence[Shapes]) -> list[Dims] | None:
    found = [dims_of(each) for each in zip(*shapes)]
    return None if len(set(map(len, shapes))) > 1 or None in found else found  # type: ignore[return-value]


def _result(shapes: Sequence[Sequence[int]], dims: Dims, seen: tuple[Behaviour, bool] | None) -> Result:
    # A weight that is handed on is computed by nobody.
    behaviour, is_view = seen or (Behaviour.MIXES if dims else Behaviour.SAME, False)
    whole, first, last = shapes
    if dims and (len(dims) > 1 or whole[dims[0]] != first[dims[0]] + last[dims[0]] or behaviour is not Behaviour.ROWS):
        behaviour = Behaviour.MIXES
    return Result(behaviour, dims, len(whole), is_view)


def _powers(numbers: Sequence[Sequence[Any]], rows: Sequence[int]) -> tuple[int, ...] | None:
    if len(set(map(len, numbers))) > 1:
        return None
    powers = []
    for values in zip(*numbers):
        scaled = {power: [value / count**power for value, count in zip(values, rows)] for power in (0, 1, -1)}
        fitting = [power for power, each in scaled.items() if all(isclose(each[0], other) for other in each)]
        if not fitting or (not fitting[0] and len(set(values)) > 1):
            return None
        powers.append(fitting[0])
    return tuple(powers)


def _explain_numbers(traces: Sequence[Trace], rules: Rules) -> Doubt | None:
    """Note how each number that the step logs, returns or keeps follows from those of the parts."""
    doubt = None
    for path in dict.fromkeys(path for trace in traces for path in trace.leaves):
        leaves = [trace.leaves.get(path) for trace in traces]
        _, old, site = next(filter(None, leaves))
        if None in leaves:
            doubt = doubt or Doubt("what the step logs, returns or keeps has an item for each row", place_of(site))
            continue
        if len({trace.labels.get(path) for trace in traces}) > 1:
            doubt = doubt or Doubt("the step leaves a text, a flag or a shape that depends on the rows", place_of(site))
        whole, first, last = (leaf[0] for leaf in leaves if leaf)
        if None in (whole, first, last):
            continue
        fits = {
            "same": first == last == whole or whole != whole,
            "sum": isclose(whole, first + last),
            "added": old is not None and isclose(whole, first + last - old),
        }
        rules.numbers[path] = frozenset(way for way, holds in fits.items() if holds)
    return doubt
