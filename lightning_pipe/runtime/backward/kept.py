"""What the first half of a split backward keeps for the second, out of the reach of kernels that overwrite.

A fused kernel may write over its incoming gradient or its saved tensors, and leave their versions as they were. In a
plain backward nothing reads them afterwards. So before such a node runs, whatever is kept and shares its memory with
any other tensor is copied.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable

from torch import Tensor
from torch.autograd.graph import GradientEdge

from lightning_pipe.compat.autograd import storage_users
from lightning_pipe.compat.internals import version
from lightning_pipe.errors import PipeError
from lightning_pipe.graph.ir import Spec


class BranchSeed:
    """The gradient from which the second half of a split backward starts a branch, at the autograd `edge`.

    It is `compute(*tensors)`, such as the product for a weight gradient. Without `compute` it is the only tensor.
    """

    __slots__ = ("compute", "edge", "tensors", "versions")

    def __init__(self, edge: GradientEdge, tensors: list[Tensor], compute: Callable[..., Tensor] | None = None) -> None:
        self.edge = edge
        self.tensors = tensors
        self.compute = compute
        self.versions = list(map(version, tensors))

    @property
    def is_intact(self) -> bool:
        return self.versions == list(map(version, self.tensors))

    def gradient(self) -> Tensor:
        if not self.is_intact:
            raise PipeError(
                f"A tensor that the deferred gradient of {self.edge.node.name()} needs was modified in place. Make "
                "backward hooks return new tensors instead of changing their arguments, or choose a schedule that "
                "does not split the backward pass, such as '1f1b'."
            )
        return self.tensors[0] if self.compute is None else self.compute(*self.tensors)


class Kept:
    """The gradients and operands from which the second half of a split backward starts each of its branches.

    `overwriting` tells for each branch whether it has a fused kernel, which may write over them.
    """

    def __init__(self, overwriting: list[bool]) -> None:
        self.seeds: list[list[BranchSeed]] = [[] for _ in overwriting]
        self._overwriting, self._exposed = overwriting, list[BranchSeed]()

    def add(self, branch: int, seed: BranchSeed) -> None:
        if seed.compute is None and self._overwriting[branch]:
            seed.compute = Tensor.clone
        self.seeds[branch].append(seed)
        self._exposed.append(seed)

    def protect(self, grads: object = None) -> None:
        """Copy the tensors kept for a split backward's second half if their memory is shared, and may be overwritten.

        It also serves as a pre-hook of fused kernels' autograd nodes, and ignores `grads`.
        """
        seeds, self._exposed = [each for each in self._exposed if each.is_intact], []
        by_storage: dict[tuple[int, int], list[tuple[BranchSeed, int]]] = defaultdict(list)
        for seed in seeds:
            seed.tensors = [each.detach() for each in seed.tensors]  # so that each is a user of its own
            for slot in range(len(seed.tensors)):
                by_storage[storage_users(seed.tensors[slot])].append((seed, slot))
        for (_, users), uses in by_storage.items():
            if users != len(uses):
                _copy(uses)


def _copy(uses: list[tuple[BranchSeed, int]]) -> None:
    """Replace tensors that a split backward keeps for its second half by copies, which no kernel can overwrite.

    Each of `uses` is a record with tensors, and an index among them. A tensor that is kept twice is copied once.
    """
    copies: dict[Hashable, Tensor] = {}
    for seed, slot in uses:
        tensor = seed.tensors[slot]
        key = (Spec.of(tensor), tensor.storage_offset(), tensor.is_conj()) if len(uses) > 1 else None
        if key not in copies:
            copies[key] = tensor.clone()
        seed.tensors[slot], seed.versions[slot] = copies[key], version(copies[key])
