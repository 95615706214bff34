"""Turns a step's graph into the list of pieces that the planner cuts into stages."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, groupby
from math import prod
from typing import NamedTuple

from lightning_pipe.graph.ir import Node, Value
from lightning_pipe.graph.rules import RESHAPES
from lightning_pipe.graph.weights import Unit, Weights
from lightning_pipe.plan.costs import Machine
from lightning_pipe.plan.usage import Usage
from lightning_pipe.schedule import StageCost

FREE = StageCost(0, 0, 0, 0)
# This many calls in a row on weights that were used before still get copies. More go back to the weights' stage.
_MOST_COPIED_CALLS = 3


@dataclass
class Piece:
    """The smallest thing that the planner places on a stage: a node that applies weights, and the glue after it."""

    name: str
    weights: dict[str, None]
    cost: StageCost = FREE
    nodes: list[tuple[str, int]] = field(default_factory=list)  # each call's name, and how often it came before
    entries: list[int] = field(default_factory=list)
    calls: list[Usage] = field(default_factory=list)
    sent: int = 0  # bytes that cross a cut after it

    def repeating(self, recomputed: Collection[str]) -> StageCost:
        """The piece's cost, with a second forward pass added to its backward if one of its units is `recomputed`."""
        again = any(call.unit in recomputed for call in self.calls)
        return replace(self.cost, input_grad=self.cost.input_grad + self.cost.forward) if again else self.cost

    def absorb(self, other: "Piece") -> None:
        self.weights |= other.weights
        self.cost += other.cost
        self.nodes += other.nodes
        self.calls += other.calls


class Measured(NamedTuple):
    """A graph node with its estimated time and memory, and the bytes of its tensors, on one microbatch."""

    node: Node
    usage: Usage
    sizes: dict[Value, int]


def _usages(measured: Sequence[Measured]) -> list[Usage]:
    """Each node's time and memory, with graph-wide ids for its tensors, so that a tensor and its views count once."""
    keys: dict[Value, int] = {}
    usages, region, inner = [], None, 0
    for node, usage, sizes in measured:
        is_view = getattr(node.form.op, "is_view", False) or node.form.name in RESHAPES
        given = [each for each in node.ins if not each.weights]
        new = [each for each in given if each not in keys] + ([] if is_view and given else node.outs)
        keys |= {each: len(keys) + index for index, each in enumerate(dict.fromkeys(new))}
        keys |= {each: keys[given[0]] for each in node.outs if each not in keys}
        by_slot = {slot: keys.get(each) for slot, each in enumerate((*node.ins, *node.outs))}
        usage = usage._replace(
            given=tuple(keys[each] for each in given),
            saved=tuple(key for slot, key in by_slot.items() if slot in usage.saved),
            sizes={keys[each]: sizes[each] for each in new},
            made=tuple(keys[each] for each in node.outs if each in new),
            unit=node.label if usage.is_share or (node.call and node.call.module is not None) else None,
        )
        if node.region is not None and usage.cost.input_grad + usage.cost.weight_grad:
            # Only the region's arguments are kept, and all of it runs again at once.
            earlier, saved = (inner, ()) if node.region == region else (0, usage.given)
            inner, cost = earlier + int(usage.cost.activation), usage.cost
            cost = replace(cost, activation=0, input_grad=cost.input_grad + cost.forward * bool(cost.input_grad))
            usage = usage._replace(cost=cost, inner=earlier + usage.inner, saved=saved, is_recomputed=True)
        region = node.region
        usages.append(usage)
    return usages


def find_pieces(
    measured: Sequence[Measured],
    nodes: Sequence[Node],
    units: Mapping[str, Unit],
    weights: Weights,
    pinned: Collection[str],
    machine: Machine,
) -> list[Piece]:
    """Group the measured nodes into the pieces that the planner cuts into stages.

    `nodes` is the whole graph, which also has unmeasured nodes that depend on weights alone. `pinned` names the weights
    that every rank holds, which need no piece.
    """
    pieces = _merge_reuses(_group_nodes(measured, weights, pinned), weights)
    crossing, repeats = _crossing_bytes(measured, pieces), Counter[str]()
    for piece, following in zip(pieces, [*pieces[1:], None]):
        repeats[piece.name] += 1
        piece.name += f"#{repeats[piece.name]}" * (repeats[piece.name] > 1)
        piece.sent = sent = crossing[following.entries[0]] if following else 0
        # Even a stage that saves nothing leaves its output, or the gradient of that, waiting somewhere.
        activation = max(piece.cost.activation, sent)
        piece.cost = replace(piece.cost, activation=activation, transfer=machine.transfer_time(sent))
    placed = {name for piece in pieces for name in piece.weights}
    siblings = {name.rpartition(".")[0]: piece for piece in pieces for name in piece.weights}
    for name in dict.fromkeys(each.weight for node in nodes for each in node.ins if each.weight):
        if name not in placed and name not in pinned and (sibling := siblings.get(name.rpartition(".")[0])):
            sibling.weights[name] = None  # such as a count of batches
    for unit in units.values():
        if placed.isdisjoint(unit.weights):
            _insert_skipped(pieces, unit)
    return pieces


def _insert_skipped(pieces: list[Piece], unit: Unit) -> None:
    """Add a piece for a unit that this step did not call, such as a dropped layer, so that its weights get a rank.

    It goes beside its nearest numbered sibling, as `blocks.3` after `blocks.2`, and copies a sibling's cost.
    """
    for number in reversed(list(re.finditer(r"(?<![^.])\d+(?![^.])", unit.name))):
        pattern = re.compile(re.escape(unit.name[: number.start()]) + r"(\d+)(\..*|)")
        matches = [(place, pattern.fullmatch(piece.name)) for place, piece in enumerate(pieces)]
        siblings = [(int(match[1]), place, match[2]) for place, match in matches if match]
        if siblings:
            earlier = [sibling for sibling in siblings if sibling[0] <= int(number[0])]
            position = max(earlier)[1] + 1 if earlier else min(siblings)[1]
            twins = [pieces[place] for _, place, rest in siblings if rest == unit.name[number.end() :]]
            twin = twins[0] if twins else Piece("", {})
            calls = [call._replace(given=(), saved=(), sizes={}, made=(), unit=unit.name) for call in twin.calls[:1]]
            pieces.insert(
                position, Piece(unit.name, dict.fromkeys(unit.weights), twin.cost, [(unit.name, 0)], [], calls)
            )
            return


def _group_nodes(measured: Sequence[Measured], weights: Weights, pinned: Collection[str]) -> list[Piece]:
    """Group the measured nodes into pieces, starting a new piece at each node that applies weights.

    Weights in `pinned`, which every rank holds, start none. Nor does a node that reads only a summary of weights, such
    as an L2 penalty, if another node applies them.
    """
    applied = [_applied_weights(each.node, weights) for each in measured]
    used = {name for names in applied for name in names}
    visits, leading, usages, calls = list[Piece](), FREE, _usages(measured), Counter[str]()
    for index, ((node, *_), names, usage) in enumerate(zip(measured, applied, usages)):
        others = sorted({name for each in node.ins for name in each.weights or ()} - used)
        if names := [name for name in (*names, *others) if name not in pinned and name in weights.tensors]:
            label = usage.unit or _enclosing(names)
            visits.append(Piece(label, dict.fromkeys(names), FREE if visits else leading, [(label, calls[label])]))
            visits[0].calls += usages[:index] if len(visits) == 1 else []
            calls[label] += 1
        if visits:
            visits[-1].cost += usage.cost
            visits[-1].entries.append(index)
            visits[-1].calls.append(usage)
        else:
            leading += usage.cost
    return visits


def _applied_weights(node: Node, weights: Weights) -> list[str]:
    """The names of the weights that a node applies: a unit's own, and those that an input is a view or cast of."""
    names = list(node.call.weights if node.call else ())
    for value in node.ins:
        sources = sorted(value.weights or ())
        names += [name for name in sources if 2 * prod(value.spec.shape) >= weights.tensors[name].numel()]
    return names


def _enclosing(names: list[str]) -> str:
    """Name a piece that is no unit's call, given its weights' names: the only one, or their common parent module."""
    paths = [name.split(".")[:-1] for name in names]
    shared = next((depth for depth, parts in enumerate(zip(*paths)) if len(set(parts)) > 1), min(map(len, paths)))
    return (len(set(names)) > 1 and ".".join(paths[0][:shared])) or names[0]


def _merge_reuses(visits: list[Piece], weights: Weights) -> list[Piece]:
    """Merge each of the pieces `visits` that reuses weights, as an encoder's second call does, into their first user.

    A short run of such pieces, such as a tied head, stays separate, and its stage gets a copy of the weights.
    """
    first_use: dict[str, Piece] = {}
    is_new = []
    for visit in visits:
        is_first_call = visit.calls and any(each.unit == visit.name for each in visit.calls) and not visit.nodes[0][1]
        earlier = {f"{first_use[name].name}." for name in visit.weights if name in first_use}
        is_part = any(f"{visit.name}.".startswith(each) or each.startswith(f"{visit.name}.") for each in earlier)
        is_new.append((bool(is_first_call) and not is_part) or not visit.weights.keys() <= first_use.keys())
        for weight in visit.weights:
            first_use.setdefault(weight, visit)
    pieces: list[Piece] = []
    for new, group in groupby(zip(is_new, visits), key=lambda pair: pair[0]):
        run = [visit for _, visit in group]
        owners = [first_use[max(visit.weights, key=lambda name: weights.tensors[name].numel())] for visit in run]
        shares = {piece.name: piece for piece in pieces if any(each.is_share for each in piece.calls)}
        owners = [shares.get(visit.name, owner) for visit, owner in zip(run, owners)]
        is_few = len(run) <= _MOST_COPIED_CALLS and 4 * len(set(map(id, owners))) <= sum(is_new)
        has_buffers = not all(weights.is_parameter(name) for visit in run for name in visit.weights)
        if new or ((is_few or len(run) == 1) and not has_buffers):
            pieces += run
        else:
            for owner, visit in zip(owners, run):
                owner.absorb(visit)
    return pieces


def _crossing_bytes(measured: Sequence[Measured], pieces: list[Piece]) -> dict[int, int]:
    """The bytes that would cross a cut before each piece, by the index of the piece's first node."""
    last_read = {value: index for index, each in enumerate(measured) for value in each.node.ins}
    changes = [0] * (len(measured) + 1)
    for index, (node, _, sizes) in enumerate(measured):
        for value in (each for each in node.outs if each in last_read):
            changes[index + 1] += sizes[value]
            changes[last_read[value] + 1] -= sizes[value]
    crossing = list(accumulate(changes))
    return {piece.entries[0]: crossing[piece.entries[0]] for piece in pieces}
