"""Turns a recorded step into the row of pieces that the planner cuts into stages."""

import re
from collections import Counter
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, groupby
from math import prod

from lightning_pipe.plan.costs import Machine
from lightning_pipe.plan.usage import Usage
from lightning_pipe.replay.route import weights_of
from lightning_pipe.replay.tape import Entry, ValueId, Waypoint
from lightning_pipe.replay.weights import Unit, Weights
from lightning_pipe.schedule import StageCost

FREE = StageCost(0, 0, 0, 0)
# This many calls in a row on weights that were used before still get copies. More go back to the weights' stage.
_MOST_COPIED_CALLS = 3


@dataclass
class Piece:
    """Calls that share a stage, with the glue that follows them."""

    name: str
    weights: dict[str, None]
    cost: StageCost = FREE
    nodes: list[Waypoint] = field(default_factory=list)
    entries: list[int] = field(default_factory=list)
    calls: list[Usage] = field(default_factory=list)
    sent: int = 0  # bytes that cross a cut after it

    def repeating(self, recomputed: Collection[str]) -> StageCost:
        """Its cost if these units run again in the backward pass."""
        again = any(call.unit in recomputed for call in self.calls)
        return replace(self.cost, input_grad=self.cost.input_grad + self.cost.forward) if again else self.cost

    def absorb(self, other: "Piece") -> None:
        self.weights |= other.weights
        self.cost += other.cost
        self.nodes += other.nodes
        self.calls += other.calls


def cost_of(entry: Entry) -> StageCost:
    return entry.rare.cost.cost if entry.rare and entry.rare.cost else FREE


def usages_of(entries: Sequence[Entry], units: Mapping[str, Unit]) -> list[Usage]:
    """One for each entry, in which a tensor and its views have one key."""
    roots: dict[Hashable, Hashable] = {}
    written: dict[Hashable, int] = {}  # by the last entry that does so
    usages = []
    for index, entry in enumerate(entries):
        name, reads = entry.signature[:2]
        usage: Usage = entry.rare.cost if entry.rare and entry.rare.cost else Usage(FREE)
        made, results = dict[Hashable, int](), dict[Hashable, Hashable]()
        for position, output in enumerate(entry.outputs):
            if not isinstance(output, int):
                identity, (shape, dtype, *_), shared, _ = output
                if shared is None:
                    made[identity] = prod(shape) * dtype.itemsize
                elif reads:
                    roots[identity] = roots.get(reads[0], reads[0])
                results[position] = identity
        if entry.rare and (writes := entry.rare.writes):
            changed = [*(each for each, _ in writes.updated), *(usage.given if writes.promoted else ())]
            written |= {roots.get(each, each): index for each in changed}
        given, saved = (
            tuple(roots.get(key, key) for key in map(results.get, keys, keys)) for keys in (usage.given, usage.saved)
        )
        unit = name if name in units else None
        usages.append(usage._replace(given=given, saved=saved, sizes=made | {**usage.sizes}, made=(*made,), unit=unit))
    # A second run needs the arguments as they were.
    return [
        usage._replace(is_repeatable=False) if any(written.get(key, -1) >= index for key in usage.given) else usage
        for index, usage in enumerate(usages)
    ]


def pieces_of_route(
    entries: Sequence[Entry], units: Mapping[str, Unit], stages: Sequence[int], count: int
) -> tuple[list[Piece], tuple[int, ...]]:
    """A piece for each entry, and the cuts between the `count` stages that the entries run in."""
    rows: list[list[Piece]] = [[] for _ in range(count)]
    for entry, usage, stage in zip(entries, usages_of(entries, units), stages):
        rows[stage].append(Piece("", dict.fromkeys(weights_of(entry, units)), usage.cost, calls=[usage]))
    rows = [row or [Piece("", {})] for row in rows]
    return [piece for row in rows for piece in row], (0, *accumulate(map(len, rows[:-1])))


def find_pieces(
    entries: Sequence[Entry], units: Mapping[str, Unit], weights: Weights, pinned: Collection[str], machine: Machine
) -> list[Piece]:
    visits = _visits(entries, units, pinned)
    pieces = _fold_revisits(_fold_previews(visits, units), units, weights)
    crossing = _crossing_bytes(entries, pieces)
    pieces = _join_weight_views(entries, pieces)
    repeats: Counter[str] = Counter()
    for piece, following in zip(pieces, [*pieces[1:], None]):
        repeats[piece.name] += 1
        piece.name += f"#{repeats[piece.name]}" * (repeats[piece.name] > 1)
        piece.sent = sent = crossing[following.entries[0]] if following else 0
        # Even a stage that saves nothing leaves its output, or the gradient of that, waiting somewhere.
        activation = max(piece.cost.activation, sent)
        piece.cost = replace(
            piece.cost, activation=activation, transfer=1 / machine.messages + sent / machine.link_bytes
        )
    called = {entry.signature[0] for entry in entries} | {name for piece in pieces for name in piece.weights}
    for unit in units.values():
        if called.isdisjoint([unit.name, *unit.weights]):
            _insert_skipped(pieces, unit)
    return pieces


def _insert_skipped(pieces: list[Piece], unit: Unit) -> None:
    """A block or an expert that this microbatch did not use goes beside its nearest sibling, and costs as much."""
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


def _visits(entries: Sequence[Entry], units: Mapping[str, Unit], pinned: Collection[str]) -> list[Piece]:
    """One piece for each call that reads weights."""
    visits: list[Piece] = []
    leading, usages = FREE, usages_of(entries, units)
    for index, entry in enumerate(entries):
        names = dict.fromkeys(name for name in weights_of(entry, units) if name not in pinned)
        if entry.node is not None and names:
            label = entry.node[0] if entry.node[0] in units else _enclosing(list(names), entry)
            visits.append(Piece(label, names, FREE if visits else leading, [entry.node]))
            visits[0].calls += usages[:index] if len(visits) == 1 else []
        if visits:
            visits[-1].cost += cost_of(entry)
            visits[-1].entries.append(index)
            visits[-1].calls.append(usages[index])
        else:
            leading += cost_of(entry)
    return visits


def _enclosing(names: list[str], entry: Entry) -> str:
    """The name for a call of the glue: its first weight, or the module whose weights it reads unseen."""
    if entry.signature[2]:
        return names[0]
    paths = [name.split(".")[:-1] for name in names]
    shared = next((depth for depth, parts in enumerate(zip(*paths)) if len(set(parts)) > 1), min(map(len, paths)))
    return ".".join(paths[0][:shared]) or names[0]


def _fold_previews(visits: list[Piece], units: Mapping[str, Unit]) -> list[Piece]:
    """Glue that reads many weights before their units do, such as a penalty, goes to the stages of those units."""
    callers = {name: visit for visit in reversed(visits) if visit.nodes[0][0] in units for name in visit.weights}
    owners = {}
    for visit in visits:
        found = [callers[name] for name in visit.weights if name in callers]
        if found and all(each.entries[0] > visit.entries[0] for each in found):
            owners[id(visit)] = found[0]
    if len(owners) <= _MOST_COPIED_CALLS:
        return visits
    for visit in (visit for visit in visits if id(visit) in owners):
        owners[id(visit)].absorb(visit)
    return [visit for visit in visits if id(visit) not in owners]


def _fold_revisits(visits: list[Piece], units: Mapping[str, Unit], weights: Weights) -> list[Piece]:
    """A tied head gets a copy of its weight. A second pass through an encoder goes back to the encoder's stages."""
    first_use: dict[str, Piece] = {}
    is_new = []
    for visit in visits:
        name, occurrence = visit.nodes[0]
        is_new.append((name in units and not occurrence) or not visit.weights.keys() <= first_use.keys())
        for weight in visit.weights:
            first_use.setdefault(weight, visit)
    pieces: list[Piece] = []
    for new, group in groupby(zip(is_new, visits), key=lambda pair: pair[0]):
        run = [visit for _, visit in group]
        owners = [first_use[max(visit.weights, key=lambda name: weights.tensors[name].numel())] for visit in run]
        is_few = len(run) <= _MOST_COPIED_CALLS and 4 * len(set(map(id, owners))) <= sum(is_new)
        has_buffers = not all(weights.is_parameter(name) for visit in run for name in visit.weights)
        if new or ((is_few or len(run) == 1) and not has_buffers):
            pieces += run
        else:
            for owner, visit in zip(owners, run):
                owner.absorb(visit)
    return pieces


def _lifetimes(entries: Sequence[Entry]) -> dict[ValueId, tuple[int, int, int]]:
    """For each tensor that is read: the entry that makes it, the last that reads it, and its bytes."""
    last_read = {identity: index for index, entry in enumerate(entries) for identity in entry.signature[1]}
    return {
        output[0]: (index, last_read[output[0]], prod(output[1][0]) * output[1][1].itemsize)
        for index, entry in enumerate(entries)
        for output in entry.outputs
        if not isinstance(output, int) and output[0] in last_read
    }


def _crossing_bytes(entries: Sequence[Entry], pieces: list[Piece]) -> dict[int, int]:
    lifetimes = _lifetimes(entries).values()
    starts = [piece.entries[0] for piece in pieces]
    return {start: sum(size for made, read, size in lifetimes if made < start <= read) for start in starts}


def _join_weight_views(entries: Sequence[Entry], pieces: list[Piece]) -> list[Piece]:
    """No cut between `weight.T` and the call that uses it, or the weight would travel with every microbatch."""
    lifetimes = _lifetimes(entries)
    joined: list[Piece] = []
    joins_next = False
    for piece, after_next in zip(pieces, [*pieces[2:], None, None]):
        if joins_next:
            joined[-1].absorb(piece)
        else:
            joined.append(piece)
        first = entries[piece.entries[0]]
        is_view = bool(first.signature[2]) and not first.signature[1]
        views = [each[0] for each in first.outputs if is_view and not isinstance(each, int) and each[2] is not None]
        horizon = after_next.entries[0] if after_next else len(entries)
        joins_next = any(view in lifetimes and piece.entries[-1] < lifetimes[view][1] < horizon for view in views)
    return joined
