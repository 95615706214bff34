"""Sums gradients over the replicas and over the copies of tied weights, and takes the whole model's norm."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor, nn

from lightning_pipe.comm import Group, Topology
from lightning_pipe.replay.weights import Weights

BUCKET_BYTES = 25 << 20
_NONE, _SPARSE, _DENSE = 0, 1, 2


class Gradients:
    """For one placement of the weights. Building it is collective over the world."""

    def __init__(self, weights: Weights, topology: Topology) -> None:
        self.weights, self._topology = weights, topology
        self.held = [
            tensor
            for name, tensor in weights.tensors.items()
            if isinstance(tensor, nn.Parameter) and weights.rank in weights.holders[name]
        ]
        tied = defaultdict(list)
        for name, tensor in weights.tensors.items():
            if len(weights.holders[name]) > 1 and isinstance(tensor, nn.Parameter):
                tied[tuple(sorted(weights.holders[name]))].append(tensor)
        groups = [(topology.pipeline_subgroup(ranks), tied[ranks]) for ranks in sorted(tied)]
        self._ties = [(group, tensors) for group, tensors in groups if group is not None]
        self._copies = [tensor for group, tensors in self._ties if group.rank for tensor in tensors]

    def take(self) -> list[Tensor | None]:
        """Remove the gradients from the weights, and return them."""
        taken = [parameter.grad for parameter in self.held]
        self.put([None] * len(taken))
        return taken

    def put(self, gradients: Sequence[Tensor | None]) -> None:
        for parameter, gradient in zip(self.held, gradients):
            parameter.grad = gradient

    def reduce(self) -> None:
        # Ties come last, so that the copies get the very same bits.
        for group, parameters in [(self._topology.replicas, self.held), *self._ties]:
            if group.size > 1:
                _sum_gradients(parameters, group)

    def without_copies(self, gradients: Iterable[Tensor]) -> list[Tensor]:
        """Leave out the gradients that another rank counts."""
        counted_elsewhere = {id(parameter.grad) for parameter in self._copies}
        return [gradient for gradient in gradients if id(gradient) not in counted_elsewhere]


def _sum_gradients(parameters: Sequence[Tensor], group: Group) -> None:
    # A weight that no rank used keeps no gradient, so that momentum and weight decay leave it alone.
    kinds = [_NONE if each.grad is None else _SPARSE if each.grad.is_sparse else _DENSE for each in parameters]
    agreed = torch.tensor(kinds, dtype=torch.uint8, device="cpu")
    group.all_reduce(agreed, "max")
    dense = []
    for parameter, kind in zip(parameters, agreed.tolist()):
        if kind == _NONE:
            continue
        gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.to_dense()
        if kind == _SPARSE:
            group.all_reduce(gradient)
            parameter.grad = gradient.to_sparse(1)
        else:
            parameter.grad = gradient
            dense.append(gradient)
    for bucket in buckets(dense):
        flat = flatten(bucket)
        group.all_reduce(flat)
        unflatten(flat, bucket)


def buckets(tensors: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    """Groups of one dtype, each about as large as is worth one message."""
    filling: dict[torch.dtype, tuple[list[Tensor], int]] = {}
    for tensor in tensors:
        bucket, size = filling.pop(tensor.dtype, ([], 0))
        bucket.append(tensor)
        if size + tensor.nbytes >= BUCKET_BYTES:
            yield bucket
        else:
            filling[tensor.dtype] = bucket, size + tensor.nbytes
    for bucket, _ in filling.values():
        yield bucket


def flatten(bucket: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.reshape(-1) for tensor in bucket])


def unflatten(flat: Tensor, bucket: Sequence[Tensor]) -> None:
    for tensor, part in zip(bucket, flat.split([tensor.numel() for tensor in bucket])):
        tensor.copy_(part.view(tensor.shape))
