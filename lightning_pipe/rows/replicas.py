"""Makes a mean over tokens, and each value that is logged, cover the batches of all replicas."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from lightning_pipe.comm import Group
from lightning_pipe.rows.doubt import Site, place_of
from lightning_pipe.rows.formulas import Node, Share, Total, evaluate, merged, outline, walk
from lightning_pipe.rows.witness import calls_outlet

Terms = tuple[list[Any], list[Any]]  # a formula's outline, and the values of its parts and totals


class Counts:
    """The counts that one training batch's loss divides by. `rows` has the size of each replica's batch.

    One rank of each pipeline exchanges them, exactly once for each batch, whichever way that batch runs there.
    """

    def __init__(self, replicas: Group | None, rows: Sequence[int]) -> None:
        self._replicas, self._rows = replicas, rows
        self.earlier: Counts | None = None  # those of the batch before, if it is in the same schedule
        self._gathered: list[dict[Any, Tensor]] | None = None

    def exchange(self, totals: Sequence[Total] = ()) -> list[dict[Any, Tensor]]:
        if self._gathered is None:
            assert self._replicas is not None
            if self.earlier is not None:
                self.earlier.exchange()
            own = {each.name: each.value.cpu() for each in totals}
            self._gathered = self._replicas.all_gather_object(own, what="the counts that the loss divides by")
        return self._gathered

    def over_replicas(
        self, totals: Sequence[Total], own_rows: int, local_count: Site | None
    ) -> tuple[int, dict[Node, Any]]:
        """The rows that the loss covers, and the totals over those."""
        if self._replicas is None or self._replicas.size == 1:
            return own_rows, {}
        shared = [each for each in totals if each.merge != "rows"]
        gathered = self.exchange(shared) if shared else []
        if local_count is None and all(each.name in theirs for each in shared for theirs in gathered):
            columns = {each: [theirs[each.name] for theirs in gathered] for each in shared}
            found: dict[Node, Any] = {
                each: merged(each.merge, columns[each], self._rows).to(each.value.device) for each in shared
            }
            return sum(self._rows), found
        cause = f"a count leaves the loss's formula at {place_of(local_count)}" if local_count else "their steps differ"
        warn_of_own_rows(cause)
        return own_rows, {}


def warn_of_own_rows(cause: object) -> None:
    warnings.warn(
        f"Each replica takes the loss over its own rows, and those losses are averaged, as under DDP, because {cause}. "
        "A sum, or a mean over tokens, then differs from that over the rows of all replicas.",
        stacklevel=1,
    )


class Formula:
    """How one replica came by a value that it logs."""

    def __init__(self, node: Node, known: Mapping[Node, Any]) -> None:
        nodes = list(walk([node]))
        self._node, self._leaves = node, [each for each in nodes if isinstance(each, (Share, Total))]
        is_local = calls_outlet(node) or any(each.merge in ("rows", "list") for each in self._leaves)
        self.terms: Terms | None = None if is_local else (outline(nodes), [known[each] for each in self._leaves])

    def over_replicas(self, terms: Sequence[Terms], rows: Sequence[int]) -> Any:
        columns = zip(*(values for _, values in terms))
        known: dict[Node, Any] = {each: merged(each.merge, column, rows) for each, column in zip(self._leaves, columns)}
        return evaluate([self._node], sum(rows), known)[0]
