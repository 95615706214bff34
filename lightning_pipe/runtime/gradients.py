"""Sums gradients over the replicas and over the copies of tied weights."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from torch import Tensor

from lightning_pipe.comm import Topology
from lightning_pipe.replay.weights import Weights
from lightning_pipe.runtime.reducer import Reducer


class Gradients:
    """For one placement of the weights. Building it is collective over the world.

    `order` names weights in the order that the step uses them, as far as that is known.
    """

    def __init__(self, weights: Weights, topology: Topology, order: Iterable[str] = ()) -> None:
        self.weights = weights
        names = [name for name in dict.fromkeys([*order, *weights.tensors]) if weights.is_parameter(name)]
        self.held = [weights.tensors[name] for name in names if weights.rank in weights.holders[name]]
        tied = defaultdict(list)
        for name in names:
            if len(weights.holders[name]) > 1:
                tied[tuple(sorted(weights.holders[name]))].append(weights.tensors[name])
        groups = [(topology.pipeline_subgroup(ranks), tied[ranks]) for ranks in sorted(tied)]
        self._replicas = Reducer(self.held[::-1], topology.replicas)
        self._ties = [Reducer(tensors, group) for group, tensors in groups if group is not None]
        self._copies = [tensor for group, tensors in groups if group is not None and group.rank for tensor in tensors]

    def take(self) -> list[Tensor | None]:
        """Remove the gradients from the weights, and return them."""
        taken = [parameter.grad for parameter in self.held]
        self.put([None] * len(taken))
        return taken

    def put(self, gradients: Sequence[Tensor | None]) -> None:
        for parameter, gradient in zip(self.held, gradients):
            parameter.grad = gradient

    @contextmanager
    def reducing(self, is_last_microbatch: Callable[[], bool]) -> Iterator[None]:
        """Around the last batch before an optimizer step."""
        with self._replicas.overlapping(is_last_microbatch):
            yield
        # Ties come last, so that the copies get the very same bits.
        for reducer in (self._replicas, *self._ties):
            reducer.finish()

    def without_copies(self, gradients: Iterable[Tensor]) -> list[Tensor]:
        """Leave out the gradients that another rank counts."""
        counted_elsewhere = {id(parameter.grad) for parameter in self._copies}
        return [gradient for gradient in gradients if id(gradient) not in counted_elsewhere]
