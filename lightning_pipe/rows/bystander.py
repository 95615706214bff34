"""The witness of a step that has all of its batch's rows, and so only needs its effects put off."""

from collections.abc import Callable, Hashable
from typing import Any

from torch import Tensor

from lightning_pipe.batch.outputs import loss_of
from lightning_pipe.replay.run import Run
from lightning_pipe.rows.doubt import Doubt, Site
from lightning_pipe.rows.formulas import Given, Node, Op
from lightning_pipe.rows.kept import Kept
from lightning_pipe.rows.tags import FIXED, Tags
from lightning_pipe.rows.witness import Effects, Sight, Witness
from lightning_pipe.tree import leaves


class Bystander(Witness):
    def __init__(self, run: Run, kept: Kept, late: list[Doubt], data: Any) -> None:
        super().__init__(run, kept, late)
        self._tags, self._has_ended = Tags(), False
        for leaf in leaves(data):
            if isinstance(leaf, Tensor):
                self._tags.add(leaf, FIXED)

    def _see(self, sight: Sight) -> Any:
        if any(map(self._tags.is_lasting, sight.written)):
            self.doubt("the step writes in place to a tensor that outlasts it", sight.site)
        result = sight.perform()
        may_be_view = sight.unit is None and bool(sight.tensors) and self._tags.is_lasting(sight.tensors[0])
        for tensor in () if may_be_view else sight.outputs(result):
            self._tags.add(tensor, FIXED)
        return result

    def _leaf(self, value: Any, path: tuple, site: Site | None, old: Any) -> Node:
        # The step may go on to write to what it has logged.
        return Given(value.detach().clone() if isinstance(value, Tensor) and not self._has_ended else value)

    def _answer(self, path: Hashable, node: Op, call: Callable[[], Any], site: Site) -> Any:
        self.doubt("the step calls a metric on a batch that is a single microbatch", site)

    def _is_part_of_batch(self, value: Any) -> bool:
        return False

    def end(self, output: Any, site: Site | None) -> Effects:
        with self.muted():
            self._has_ended = True
            changes, result = self.effects(output, site)
        self._tags.clear()
        roots = [loss] if isinstance(loss := loss_of(output), Tensor) else []
        return Effects(self.calls, changes, result, [], roots, False)
