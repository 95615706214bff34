"""A job is the part of a step's graph that one pass through the pipeline evaluates."""

from collections.abc import Hashable, Sequence
from functools import cached_property

from lightning_pipe.graph.ir import Node, Value, digest, in_order


class Job:
    """The part of a graph that one pass evaluates: the nodes needed for the `targets`, and to backpropagate `roots`.

    It stops at values that an earlier pass has computed, unless a gradient flows through them. `writes` has the new
    value of each weight that the step has written to.
    """

    def __init__(
        self, targets: Sequence[Value], roots: Sequence[Value] = (), writes: Sequence[tuple[str, Value]] = ()
    ) -> None:
        self.targets, self.roots, self.writes = list(targets), list(roots), list(writes)
        wanted = [*roots, *targets, *[value for _, value in writes]]
        self.nodes = in_order(wanted, _needed(wanted, roots))
        self.slots = {each: index for index, each in enumerate(each for node in self.nodes for each in node.outs)}
        self.leaves: list[Value] = []
        slot = self._slot
        self.wiring = (
            *[(node.grad, node.region, *map(slot, node.ins)) for node in self.nodes],
            (len(roots), len(targets), *map(slot, wanted), *[name for name, _ in writes]),
        )
        self.hooked = tuple(index for each, index in self.slots.items() if each.hooks and roots)

    def _slot(self, value: Value) -> int:
        if (index := self.slots.get(value)) is None:
            index = self.slots[value] = len(self.slots)
            self.leaves.append(value)
        return index

    @cached_property
    def key(self) -> Hashable:
        """The key under which this process caches the job's program: equal for jobs with the same graph and shapes."""
        forms = tuple(
            (node.form, node.call.variant, node.call.variant.guard.copies) if node.call else node.form
            for node in self.nodes
        )
        leaves = tuple((each.spec, each.grad, each.weight, each.holders) for each in self.leaves)
        return forms, self.wiring, leaves, self.hooked

    @property
    def constants(self) -> list[Value]:
        """The job's inputs that depend on no weight, such as the batch or a mask. Every rank has its own copy."""
        return [each for each in self.leaves if each.node is None and each.weight is None]

    def digest(self) -> int:
        """A hash of the job's graph, which the ranks compare to check that they have all captured the same."""
        forms = [(node.form.digest, node.label) for node in self.nodes]
        leaves = [
            (each.weight, each.grad, each.spec.dtype, each.node is None and each.spec.shape) for each in self.leaves
        ]
        return digest((*forms, self.wiring, *leaves, self.hooked))


def _needed(wanted: Sequence[Value], roots: Sequence[Value]) -> set[Node]:
    needed, learning = set[Node](), set[Node]()
    pending = [(each, False) for each in wanted] + [(each, each.grad) for each in roots]
    while pending:
        value, learns = pending.pop()
        node = value.node
        if node is None or node in (learning if learns else needed) or (value.holders is not None and not learns):
            continue
        needed.add(node)
        if learns:
            learning.add(node)
        pending += [(each, learns and each.grad) for each in node.ins]
    return needed
