"""Consecutive units of an `nn.Sequential` on one stage have no glue between them, so they are replayed as one call."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import groupby
from types import MethodType
from typing import Any, NamedTuple

from torch import nn

from lightning_pipe.errors import PipeError
from lightning_pipe.replay.route import Route
from lightning_pipe.replay.tape import Entry
from lightning_pipe.replay.weights import RemoteWeightError, Unit, Weights


class Chain(NamedTuple):
    """`unit` stands for all members. It has the name of the last, so that results keep the keys that routes know."""

    unit: Unit
    members: tuple[nn.Module, ...]


class Chained(NamedTuple):
    """An opened `nn.Sequential`: its members when it was probed, and the same with chains in place of some."""

    members: list[nn.Module]
    links: list[Chain | nn.Module]


def find_chains(
    opened: Iterable[nn.Module],
    units: Mapping[str, Unit],
    entries: Sequence[Entry],
    stages: Sequence[int],
    route: Route,
    weights: Weights,
) -> dict[nn.Module, Chained]:
    """Join what a probed step ran in `stages`, and tell the route where the chains begin."""
    calls = Counter(entry.signature[0] for entry in entries)
    stage_of = {
        unit.module: stage
        for entry, stage in zip(entries, stages)
        if (unit := units.get(entry.signature[0])) and calls[unit.name] == 1 and _is_ordinary(entry, unit, weights)
    }
    unit_of = {unit.module: unit for unit in units.values()}
    found: dict[nn.Module, Chained] = {}
    for module in opened:
        if not isinstance(module, nn.Sequential) or not _has_stock_forward(module):
            continue
        links: list[Chain | nn.Module] = []
        for stage, group in groupby(module, stage_of.get):
            members = tuple(group)
            if stage is None or len(members) == 1:
                links += members
                continue
            first, last = unit_of[members[0]], unit_of[members[-1]]
            names = tuple(name for member in members for name in unit_of[member].weights)
            links.append(Chain(last._replace(weights=names), members))
            if (first.name, 0) in route.starts:
                route.starts[last.name, 0] = route.starts[first.name, 0]
        if len(links) < len(module):
            found[module] = Chained(list(module), links)
    return found


def _has_stock_forward(module: nn.Module) -> bool:
    return type(module).forward is nn.Sequential.forward and "forward" not in vars(module)


def _is_ordinary(entry: Entry, unit: Unit, weights: Weights) -> bool:
    """Whether the call needs nothing but the unit's own weights, and has no effect that the tape must carry."""
    rare = entry.rare
    if rare is not None and (rare.error or rare.host_state or rare.hidden_weights or rare.copies):
        return False
    # An argument that is handed back would be a new result of the chain, and shift the keys of the others.
    if entry.signature[2] or not unit.weights or any(isinstance(output, int) for output in entry.outputs):
        return False
    hosts, loans = weights.whereabouts(unit.weights)
    return len(hosts) == 1 and not loans


def in_turn(calls: Sequence[Callable[[Any], Any]], /, input: Any) -> Any:
    for call in calls:
        input = call(input)
    return input


def run_chain(name: str, calls: Sequence[Callable[[Any], Any]], /, input: Any) -> Any:
    """A single unit that meets a remote weight is run again, but here the members before it have had their effects."""
    try:
        return in_turn(calls, input)
    except RemoteWeightError as error:
        raise PipeError(
            f"`{name}`, or a module before it in its Sequential, reads a weight of another pipeline stage, which it "
            f"did not do in the first batch ({error}). Read it from the start, or keep the modules in a ModuleList."
        ) from error


def around_members(wrapper: Callable[..., Any], function: Callable[..., Any]) -> Callable[..., Any]:
    """Have `wrapper` make the call, or that of each member if it is a chain."""
    if isinstance(function, partial) and function.func is run_chain:
        name, calls = function.args
        return partial(run_chain, name, [partial(wrapper, call) for call in calls])
    return partial(wrapper, function)


@contextmanager
def running_in_turn(
    calls: Mapping[nn.Module, Sequence[Callable[[Any], Any]]], chains: Mapping[nn.Module, Chained]
) -> Iterator[None]:
    """Make these calls the body of each module. Its hooks stay as they are, since only some ranks may have them."""

    def forward(module: nn.Sequential, input: Any) -> Any:
        is_unchanged = module in chains and list(module) == chains[module].members
        return in_turn(calls[module] if is_unchanged else list(module), input)

    changed = list(filter(_has_stock_forward, calls))
    for module in changed:
        vars(module)["forward"] = MethodType(forward, module)
    try:
        yield
    finally:
        for module in changed:
            vars(module).pop("forward", None)
