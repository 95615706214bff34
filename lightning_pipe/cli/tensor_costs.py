"""Estimates one tensor rank's time, memory and communication from a step captured without tensor parallelism.

A unit's trace runs on the meta device. Tensors count as divided from a colwise layer to the next rowwise one.
"""

import math
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from enum import Enum, auto
from typing import NamedTuple
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, UntypedStorage, nn
from typing_extensions import override

from lightning_pipe.compat import internals
from lightning_pipe.graph.ir import Node, Value
from lightning_pipe.graph.rules import RESHAPES
from lightning_pipe.graph.slices import SlicedHead
from lightning_pipe.patching import replaced
from lightning_pipe.plan.costs import Machine, Meter, size_in_bytes, time_factor
from lightning_pipe.plan.pieces import Piece
from lightning_pipe.plan.simulation import OnMeta, Simulation, calls_in
from lightning_pipe.plan.usage import Usage
from lightning_pipe.runtime.measuring import NO_META_KERNEL
from lightning_pipe.schedule import StageCost
from lightning_pipe.weights.tensor import styles
from lightning_pipe.weights.tensor.layout import TensorLayout

_TIMES = ("forward", "input_grad", "weight_grad")
_SIZES = ("inner", "retained", "forward", "backward", "deferred")


class Role(Enum):
    """How tensor parallelism divides a weight, which decides the collectives around its matrix product."""

    COLWISE = auto()  # a share of the features
    GATHERING = auto()  # shares, which are joined at once
    ROWWISE = auto()  # terms, which are summed at once
    EXPERT = auto()  # the results for a share of the tokens, which are summed at the end


_ROLES: Mapping[object, Role] = {
    styles.GATHERING: Role.GATHERING, styles.ROWWISE: Role.ROWWISE, styles.SPLITTING: Role.ROWWISE,
    styles.BY_TOKEN: Role.GATHERING, styles.BY_FEATURE: Role.ROWWISE, styles.EXPERTS: Role.EXPERT,
}  # fmt: skip


class Roles(NamedTuple):
    """A tensor-parallel plan for cost estimates: how each weight is divided, and which modules split the sequence."""

    weights: Mapping[str, Role]
    on_shares: frozenset[nn.Module]  # the modules that run on a share of the sequence


def roles_in(layout: TensorLayout, tensors: Mapping[str, Tensor]) -> Roles:
    """Read from a tensor-parallel plan how each weight is divided, such as colwise, for the cost estimates."""
    names, divided = {id(each): name for name, each in tensors.items()}, layout.divisions()
    experts = {part for module, style in layout.styles.items() if style == styles.EXPERTS for part in module.modules()}
    weights = {
        names[id(weight)]: Role.EXPERT if module in experts else _ROLES.get(str(style), Role.COLWISE)
        for module, style in layout.styles.items()
        for weight in module.parameters(recurse=False)
        if weight.ndim > 1 and divided.get(id(weight)) is not None
    }
    return Roles(weights, frozenset(layout.sequence_sharded))


class DividedCosts(NamedTuple):
    """The fractions of a call's time and memory that tensor parallelism divides, and the bytes that it exchanges."""

    time: float = 0.0
    activations: float = 0.0
    weights: float = 0.0
    gives_share: bool = False  # of the features or of the sequence
    gathered: int = 0  # bytes of the arguments that it saves whole, though it is given a share of the sequence
    launches: float = 0.0  # seconds of each pass, which no rank saves
    forward: float = 0.0  # bytes that are all-reduced for the whole batch. An all-gather counts half.
    backward: float = 0.0


_PASSING = DividedCosts(time=1, activations=1, gives_share=True)


class _DivisionTracker(Simulation):
    """Runs a call's trace on the meta device, and follows which tensors would be divided among tensor ranks."""

    def __init__(self, roles: Mapping[str, Role], on_shares: bool, machine: Machine) -> None:
        super().__init__(weights := set[int](), self._run_untraced)
        self._roles, self._on_shares, self._machine = roles, on_shares, machine
        self._meter = Meter(weights, WeakKeyDictionary(), machine._replace(operations=math.inf))
        self._divided: WeakSet[UntypedStorage] = WeakSet()
        self._gathered: WeakSet[UntypedStorage] = WeakSet()  # whole, though the block divides the sequence
        self._outside: WeakSet[UntypedStorage] = WeakSet()  # weights, their casts, and the call's arguments
        self._concatenated: set[Value] = set()
        self._time = self._forward = self._backward = 0.0

    def shares(self, node: Node) -> DividedCosts:
        assert node.form.trace is not None
        tensors = [each.spec.empty("meta").requires_grad_(each.grad).clone() for each in node.ins]
        self._outside.update(each.untyped_storage() for each in tensors)
        kept: list[Tensor] = []
        hooks = torch.autograd.graph.saved_tensors_hooks(lambda each: kept.append(each.detach()), lambda _: kept[0])
        with torch.set_grad_enabled(node.grad), hooks, self._meter, OnMeta():
            results = self.run(node.form.trace, tensors)
        if has_experts := Role.EXPERT in self._roles.values():
            self._exchange(node.outs[0].spec.nbytes, 1, 1)
        saved = {storage for each in kept if (storage := each.untyped_storage()) not in self._outside}
        divided = sum(each.nbytes() for each in saved if self._is_divided(each))
        gives_share = self._on_shares or (results[0].untyped_storage() in self._divided and not has_experts)
        gathered = sum(each.nbytes for each in tensors if self._on_shares and each.untyped_storage() in self._gathered)
        activations = divided / sum(each.nbytes() for each in saved) if divided else float(gives_share and not saved)
        return DividedCosts(
            self._time / (self._elapsed() or 1), activations, 0, gives_share, gathered,
            self._meter.operations / self._machine.operations, self._forward, self._backward,
        )  # fmt: skip

    def _is_divided(self, storage: UntypedStorage) -> bool:
        return storage not in self._gathered if self._on_shares else storage in self._divided

    def _elapsed(self) -> float:
        return self._meter.cost(0, False, False).forward

    @override
    def _results(self, node: Node, tensors: list[Tensor]) -> Sequence[Tensor]:
        if node.form.trace is not None:
            with replaced(self, "_roles", _in_trace(self._roles, node)):
                return super()._results(node, tensors)
        before, results = self._elapsed(), super()._results(node, tensors)
        names = [*(node.call.weights if node.call else ()), *(name for each in node.ins for name in each.weights or ())]
        role = next((self._roles[name] for name in names if name in self._roles), None)
        self._outside.update(each.untyped_storage() for each, value in zip(tensors, node.ins) if value.weights)
        is_shared = role is not None or self._on_shares
        is_shared |= any(each.untyped_storage() in self._divided for each in tensors)
        if role is not None and not node.outs[0].weights:
            self._count_collectives(role, node, tensors)
        if is_shared and node.form.name != "embedding":
            self._time += self._elapsed() - before
            if role not in (Role.GATHERING, Role.ROWWISE) and not node.outs[0].weights:
                self._divided.update(each.untyped_storage() for each in results if each is not None)
        return results

    def _count_collectives(self, role: Role, node: Node, tensors: list[Tensor]) -> None:
        """Tally the bytes that tensor ranks would all-reduce or all-gather for one product with a divided weight.

        `role` is how the weight is divided, such as colwise, and `tensors` are the node's inputs. Nothing is sent.
        """
        result = node.outs[0].spec.nbytes
        if node.form.name == "embedding":
            self._exchange(result, 1, 0)
        elif role is Role.ROWWISE:
            self._exchange(result, *((0.5, 0.5) if self._on_shares else (1, 0)))
        elif role is not Role.EXPERT:
            self._exchange(result, 0.5 * (role is Role.GATHERING), 0)
            for value, tensor in zip(node.ins, tensors):
                if value.weights is None:
                    self._gathered.add(tensor.untyped_storage())
                    source = _before_cast(value)
                    if not self._on_shares:  # each layer sums its own gradient of the input
                        self._exchange(source.spec.nbytes, 0, value.grad)
                    elif source not in self._concatenated:
                        self._concatenated.add(source)
                        self._exchange(source.spec.nbytes, 0.5, 0.5)

    def _exchange(self, size: int, forward: float, backward: float) -> None:
        self._forward, self._backward = self._forward + size * forward, self._backward + size * backward

    def _run_untraced(self, node: Node, tensors: list[Tensor]) -> Sequence[Tensor]:
        """For an autograd function, which has no trace: guess its cost from its inputs, and return meta outputs."""
        self._meter.run_kernel(lambda _: None, (tensors,), {})
        return [each.spec.empty("meta").requires_grad_(each.grad).clone() for each in node.outs]


def _in_trace(roles: Mapping[str, Role], node: Node) -> dict[str, Role]:
    """Re-key `roles`, which says how each weight is divided, by the weights' names in the trace of `node`.

    Identical modules share a trace, so `blocks.5.weight` may be `blocks.0.weight` there.
    """
    assert node.call is not None
    assert node.form.trace is not None
    label = node.form.trace.label
    return {label + name.removeprefix(node.label): roles[name] for name in node.call.weights if name in roles}


def _before_cast(value: Value) -> Value:
    """The value that this one is a cast or reshape of, or else itself.

    Its size is what tensor ranks communicate, since they exchange a layer's input before autocast converts it.
    """
    while (node := value.node) is not None and (node.form.name in RESHAPES or node.form.op is internals.TO_COPY):
        value = node.ins[0]
    return value


class DividedCostsFinder:
    """Given a tensor-parallel plan, finds for each unit how much of its time and memory is divided among ranks.

    Identical units that are divided alike are evaluated once.
    """

    def __init__(self, nodes: Sequence[Node], tensors: Mapping[str, Tensor], machine: Machine) -> None:
        self._units = {node.label: node for node in nodes if node.call is not None and node.call.module is not None}
        self._heads = [node for node in nodes if isinstance(node.call, SlicedHead)]
        self._tensors, self._machine = tensors, machine
        self._known: dict[Hashable, DividedCosts] = {}

    def __call__(self, roles: Roles) -> dict[str, DividedCosts]:
        found = {}
        for label, node in self._units.items():
            assert node.call is not None
            own, on_shares = tuple(map(roles.weights.get, node.call.weights)), node.call.module in roles.on_shares
            if any(own) or on_shares:
                if (key := (node.form.kind, node.form.ins, own, on_shares)) not in self._known:
                    self._known[key] = self._of_unit(node, roles.weights, on_shares)
                found[label] = self._known[key]
        for node in self._heads:  # the loss is computed on shares of the logits, in slices as large as ever
            if any(name in roles.weights for each in node.ins for name in each.weights or ()):
                summed = sum(each.spec.nbytes for each in node.ins if each.weights is None and each.grad)
                found[node.label] = DividedCosts(time=1, weights=1, forward=summed)
        return found

    def _of_unit(self, node: Node, roles: Mapping[str, Role], on_shares: bool) -> DividedCosts:
        assert node.call is not None
        sizes = {name: size_in_bytes(self._tensors[name]) for name in node.call.weights}
        own = {name: roles[name] for name in sizes if name in roles}
        weights, trace = sum(sizes[name] for name in own) / (sum(sizes.values()) or 1), node.form.trace
        if trace is not None and not any(
            each.call and each.call.module and not each.form.trace for each in calls_in(node.form)
        ):
            with suppress(*NO_META_KERNEL):
                shares = _DivisionTracker(_in_trace(own, node), on_shares, self._machine).shares(node)
                return shares._replace(weights=weights)
        # With no trace to follow, the time goes by the weights, and the activations count as whole.
        sums = sum(role is Role.ROWWISE for role in own.values()) + (Role.EXPERT in own.values())
        exchanged = max(sums, 0.5) * node.outs[0].spec.nbytes
        return DividedCosts(weights, 0, weights, on_shares, 0, 0, exchanged, exchanged)


def divided_pieces(
    pieces: Sequence[Piece], shares: Mapping[str, DividedCosts], size: int, link: float, microbatches: int
) -> list[Piece]:
    """Convert the pieces' costs to those on one of `size` tensor ranks, adding the time of their collectives.

    `shares` has, by unit, the fractions of its costs that are divided, and the bytes exchanged for all `microbatches`.
    Collectives are priced as a ring at `link` bytes per second, with no overlap with computation.
    """
    saving, seconds = 1 - 1 / size, 2 * (size - 1) / size / link / microbatches
    on_shares: set[Hashable] = set()  # the keys of the tensors between calls

    def divided(call: Usage) -> Usage:
        # In a module that was opened, an operation without weights passes a share on.
        is_passing = call.unit is None and not call.cost.weight_grad and not on_shares.isdisjoint(call.given)
        if (own := _PASSING if is_passing else shares.get(call.unit or "")) is None:
            return call
        on_shares.update(call.made if own.gives_share else ())
        times = {name: getattr(call.cost, name) for name in _TIMES}
        times = {name: time - max(time - own.launches, 0) * own.time * saving for name, time in times.items()}
        times["forward"] += own.forward * seconds
        times["input_grad"] += own.backward * seconds * bool(times["input_grad"])
        launches, weights = min(call.fixed_time, len(_TIMES) * own.launches), 1 - own.weights * saving
        inner = 1 - own.activations * saving
        sizes = {key: int(each / size) if key in on_shares else each for key, each in call.sizes.items()}
        call = _resized(call, times, inner, sizes)
        if call.is_share:  # what a sliced head retains is mostly the gradient of its weight
            spared = int(call.retained * saving)
            call = call._replace(retained=call.retained - spared, forward=max(call.forward - spared, 0))
        return call._replace(
            fixed_time=launches + (call.fixed_time - launches) * weights,
            inner=call.inner + int(own.gathered * saving / microbatches),
            casts=int(call.casts * weights),
            trial=int(call.trial * max(weights, inner)),
        )

    found = []
    for piece in pieces:
        calls = list(map(divided, piece.calls))
        last = next((call.made for call in reversed(calls) if call.made), ())
        found.append(_with_calls(piece, calls, 1 if on_shares.isdisjoint(last) else 1 / size))
    return found


def scaled_pieces(pieces: Sequence[Piece], scale: float) -> list[Piece]:
    """The pieces with their costs scaled to a microbatch that is `scale` times as large."""

    def scaled(call: Usage) -> Usage:
        factor = time_factor(call.cost.time, call.fixed_time, scale)
        sizes = {key: int(size * scale) for key, size in call.sizes.items()}
        return _resized(call, {name: getattr(call.cost, name) * factor for name in _TIMES}, scale, sizes)

    return [_with_calls(piece, list(map(scaled, piece.calls)), scale) for piece in pieces]


def with_transfers(pieces: Sequence[Piece], machine: Machine) -> list[Piece]:
    return [replace(piece, cost=replace(piece.cost, transfer=machine.transfer_time(piece.sent))) for piece in pieces]


def _resized(call: Usage, times: Mapping[str, float], inner: float, sizes: Mapping[Hashable, int]) -> Usage:
    cost = replace(call.cost, activation=call.cost.activation * inner, **times)
    own = {name: int(getattr(call, name) * inner) for name in _SIZES}
    return call._replace(cost=cost, sizes=sizes, **own)  # type: ignore[arg-type]


def _with_calls(piece: Piece, calls: list[Usage], sent: float) -> Piece:
    """Copy a piece with `calls` as the new time and memory of its nodes, and scale its total cost to match.

    The bytes that it would send across a cut are multiplied by `sent`.
    """
    changed = {}
    for name in (*_TIMES, "activation"):
        old, new = (sum(getattr(call.cost, name) for call in each) for each in (piece.calls, calls))
        changed[name] = getattr(piece.cost, name) * (new / old if old else sent)
    cost = StageCost(**changed, transfer=piece.cost.transfer, splitting=piece.cost.splitting)
    return replace(piece, cost=cost, calls=calls, sent=int(piece.sent * sent))
