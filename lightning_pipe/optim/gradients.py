"""Averages gradients over the replicas, and sums them over the copies of tied weights."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from operator import or_

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from lightning_pipe.comm import Group, Topology
from lightning_pipe.graph.weights import Weights
from lightning_pipe.optim.exchange import AllReduce, Hooked, NoExchange, ReduceScatter
from lightning_pipe.optim.reducer import Reducer, resolve_gradient
from lightning_pipe.options import UpdateOptions
from lightning_pipe.patching import replaced
from lightning_pipe.weights.shards import DATA_AXIS, TENSOR_AXIS, ShardDim, local_of, sharded_axes

WIRE_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


class Gradients:
    """Averages this rank's gradients over replicas, and sums those of tied weights. Building it is collective.

    `order` names weights in the order that the step uses them, which orders the buckets. The weights in `scattered`, by
    id, are reduce-scattered. `unsummed` returns the ids of those for which 1-bit Adam exchanges momenta instead.
    """

    def __init__(
        self,
        weights: Weights,
        topology: Topology,
        order: Iterable[str],
        options: UpdateOptions,
        scattered: Mapping[int, ShardDim],
        unsummed: Callable[[], set[int]] | None = None,
    ) -> None:
        self.weights, self._topology = weights, topology
        names = [name for name in dict.fromkeys([*order, *weights.tensors]) if weights.is_parameter(name)]
        self.held = [weights.tensors[name] for name in names if weights.rank in weights.holders[name]]
        tied = defaultdict(list)
        for name in names:
            if len(weights.holders[name]) > 1:
                tied[tuple(sorted(weights.holders[name]))].append(weights.tensors[name])
        groups = [(topology.pipeline_subgroup(ranks), tied[ranks]) for ranks in sorted(tied)]
        self._reducers = partial(_replica_reducers, topology=topology, options=options, scattered=scattered)
        self._replicas, self._unsummed, self._own = self._reducers(self.held[::-1]), unsummed, set[int]()
        self._ties = [Reducer(tensors, AllReduce(group)) for group, tensors in groups if group is not None]
        self._copies = [tensor for group, tensors in groups if group is not None and group.rank for tensor in tensors]
        self._sharing = [(topology.replicas, self.held)] if topology.replicas.size > 1 and unsummed is None else []
        self._sharing += [(group, tensors) for group, tensors in groups if group is not None]
        self._distributed = [weight for weight in self.held if isinstance(weight, DTensor)]
        # The axes besides the pipeline along which ranks may have different shards of the summed gradients.
        self._axes = {TENSOR_AXIS: topology.tensor} if topology.tensor.size > 1 else {}
        if options.sharding == "parameters" and topology.replicas.size > 1:
            self._axes[DATA_AXIS] = topology.replicas

    @property
    def spread_over(self) -> list[Group]:
        """The process groups whose ranks hold different gradients. A global norm is reduced over each in turn."""
        apart = [self._topology.replicas] if self._unsummed else []
        return [*self._axes.values(), *apart, self._topology.pipeline]

    @property
    def times_counted(self) -> int:
        """How many times each weight enters the sum for the global gradient norm, which is divided by this count.

        It is 1, except under 1-bit Adam, where each replica adds its own gradient.
        """
        return self._topology.replicas.size if self._unsummed else 1

    def take(self) -> list[Tensor | None]:
        """Return the gradients of the weights that this rank holds, and set their `.grad` to None."""
        taken = [parameter.grad for parameter in self.held]
        self.put([None] * len(taken))
        return taken

    def put(self, gradients: Sequence[Tensor | None]) -> None:
        for parameter, gradient in zip(self.held, gradients):
            parameter.grad = gradient

    def add(self, gradients: Sequence[Tensor | None]) -> None:
        for parameter, gradient in zip(self.held, gradients):
            if gradient is not None:
                own = parameter.grad
                parameter.grad = (
                    gradient if own is None else own + gradient if gradient.is_sparse else gradient.add_(own)
                )

    @property
    def has_sums(self) -> bool:
        """Whether this rank's gradients need any reduction: over replicas, tied weights or tensor ranks."""
        return self._topology.replicas.size > 1 or bool(self._ties or self._distributed)

    @contextmanager
    def reducing(self, is_last_microbatch: Callable[[], bool]) -> Iterator[None]:
        """A context for backward passes, after which the gradients are averaged over replicas and summed over ties.

        Buckets start to be sent once `is_last_microbatch()` is true, to overlap with the last backward pass.
        """
        if self._unsummed is not None and (own := self._unsummed()) != self._own:
            summed = self._reducers([each for each in self.held[::-1] if id(each) not in own])
            kept = Reducer([each for each in self.held if id(each) in own], NoExchange(self._topology.replicas))
            self._own, self._replicas = own, [*summed, kept]
        with self._replicas[0].overlapping(is_last_microbatch):
            yield
        self._finish(self._replicas)

    @contextmanager
    def unwatched(self) -> Iterator[None]:
        """A context that suspends the hooks which start to average gradients over the replicas during a backward pass.

        It is for a pass whose gradients are set aside, and not yet added to the weights' own.
        """
        with replaced(self._replicas[0], "is_watching", False):
            yield

    def sum_ties(self) -> None:
        """Give each copy of a tied weight the sum of all copies' gradients. Collective over the pipeline."""
        for reducer in self._ties:
            reducer.finish()

    def undo_ties(self) -> None:
        """Leave each tied weight's summed gradient on its first copy only, so that the next sum counts it once."""
        for weight in self._copies:
            weight.grad = None

    @contextmanager
    def summed(self, has_summed_ties: bool) -> Iterator[None]:
        """A context in which `.grad` is averaged over replicas and summed over tied weights, as for taking its norm.

        It is for use midway through gradient accumulation. On exit, each rank gets its own unreduced gradients back.
        """
        terms = self.take()
        try:
            self.put([None if term is None else term.clone() for term in terms])
            if has_summed_ties:
                self.undo_ties()
            self._finish([Reducer(self.held, AllReduce(self._topology.replicas, averages=True))])
            yield
        finally:
            self.put(terms)

    def _finish(self, replicas: Sequence[Reducer]) -> None:
        for weight in self._distributed:
            resolve_gradient(weight)
        # Ties come last, so that the copies get the very same bits.
        for reducer in (*replicas, *self._ties):
            reducer.finish()

    def equalize(self, changed: Sequence[Tensor]) -> None:
        """Average the gradients of the `changed` weights over their replicas and tied copies. Collective.

        A user's gradient hook may have changed them differently on each rank, and the copies would drift apart.
        """
        uneven = set(map(id, changed))
        for group, weights in self._sharing:
            own = {position for position, weight in enumerate(weights) if id(weight) in uneven}
            if chosen := [weights[each] for each in sorted(group.reduce_object(own, or_, what="the gradients"))]:
                uneven.update(map(id, chosen))
                Reducer(chosen, AllReduce(group)).finish()
                for gradient in (each.grad for each in chosen if each.grad is not None):
                    local_of(gradient).div_(group.size)

    def counted_here(self, gradients: Iterable[Tensor]) -> list[Tensor]:
        """The local gradient tensors that this rank adds to a global norm, so that no element is counted twice."""
        elsewhere = {id(parameter.grad) for parameter in self._copies}
        own = [gradient for gradient in gradients if id(gradient) not in elsewhere]
        if not self._axes:
            return [local_of(each) for each in own]
        behind = {axis for axis, group in self._axes.items() if group.rank}
        found = [local_of(each) for each in map(Tensor.detach, own) if behind <= sharded_axes(each)]
        return [each for each in found if each.numel()]


def _replica_reducers(
    held: list[Tensor], topology: Topology, options: UpdateOptions, scattered: Mapping[int, ShardDim]
) -> list[Reducer]:
    """Build the `Reducer`s that average gradients over replicas: one for sharded weights, if any, and one for the rest.

    Only the first may overlap with backward, so that all replicas start their messages in the same order.
    """
    if callable(options.comm_hook):
        return [Reducer(held, Hooked(topology, options.comm_hook, options.comm_state))]
    replicas, wire = topology.replicas, WIRE_DTYPES.get(options.comm_hook or "")
    whole = Reducer(
        [weight for weight in held if id(weight) not in scattered], AllReduce(replicas, wire, averages=True)
    )
    if not scattered:
        return [whole]
    return [
        Reducer([weight for weight in held if id(weight) in scattered], ReduceScatter(replicas, wire, scattered)),
        whole,
    ]
