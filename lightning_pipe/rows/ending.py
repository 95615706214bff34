"""The end of a followed step: the formulas of all that it leaves, and the loss that its backward starts from."""

from collections.abc import Callable, Hashable
from functools import partial
from operator import add, getitem
from typing import Any

import numpy as np
from torch import Tensor
from torch.overrides import handle_torch_function

from lightning_pipe.batch.outputs import PerMicrobatch, loss_of
from lightning_pipe.replay.structure import take_apart
from lightning_pipe.rows.audit import blank_answer
from lightning_pipe.rows.doubt import Doubt, Site, place_of
from lightning_pipe.rows.follower import Follower
from lightning_pipe.rows.formulas import Given, Node, Op, Share, Total, contribution, evaluate, op, walk
from lightning_pipe.rows.replicas import Counts
from lightning_pipe.rows.tags import Role, Tag
from lightning_pipe.rows.witness import Effects

# The call that needs the counts of all replicas, which one rank of each pipeline exchanges.
COUNTED_LOSS = "loss_over_replicas"


class FollowedStep(Follower):
    _has_ended = False

    def _is_part_of_batch(self, value: Any) -> bool:
        return id(value) in self.cut_lists

    def _leaf(self, value: Any, path: tuple, site: Site | None, old: Any) -> Node:
        if isinstance(value, Tensor):
            if (tag := self.tags[value]).bent and (tag.kind is Role.LOST or self.batch.stands_alone):
                self.doubt(*tag.bent)
            # A weight that is logged must be read, but one that is returned or kept stays the weight.
            return self.formula(value, lambda weight: weight if self._has_ended else weight.detach().clone())
        if id(value) in self.cut_lists:
            return Given(self.cut_lists[id(value)])
        if isinstance(value, (int, float, np.number)) and not isinstance(value, bool):
            return self._number(value, path, site, old)
        if id(value) in self.given_to_units and path[0] == "output":
            return op(_joined, Share(value, "list"))  # such as a cache, which each rank has filled for its own layers
        return Given(value)

    def _number(self, value: Any, path: tuple, site: Site | None, old: Any) -> Node:
        ways = self.batch.rules.numbers.get(path)
        if ways is not None and "same" in ways and (len(ways) == 1 or value == (old if "added" in ways else 0)):
            return Given(value)
        if ways == {"sum"} or (ways == {"sum", "added"} and not old):
            return Share(value, "sum")
        if ways == {"added"} and isinstance(old, (int, float)):
            return op(add, old, Share(value - old, "sum"))
        reason = "the step logs, returns or keeps a Python number that is no sum over its rows"
        self.doubt(reason, site, is_news=ways is None or bool(ways))
        return Given(value)

    def _answer(self, path: Hashable, node: Op, call: Callable[[], Any], site: Site) -> Any:
        if (known := self.batch.rules.answers.get(path)) is None:
            self.doubt("the step calls a metric that it has not called before", site, is_news=True)
            return None
        answer, tensors = blank_answer(known, self.run.context.device), op(_tensors_of, node)
        for position, tensor in enumerate(_tensors_of(answer)):
            bent = "the loss depends on a metric", site
            self.tags.add(tensor, Tag(Role.DERIVED, (), op(getitem, tensors, position), bent))
        return answer

    def end(self, output: Any, site: Site | None, counts: Counts | None, drains_later: bool) -> Effects:
        """With `counts`, the backward pass follows at once. Without, the loss is taken as it is, or there is none."""
        self.check_no_error_was_caught()
        with self.muted():
            self._has_ended = True
            changes, result = self.effects(output, site)
            if drains_later:
                roots = self._differentiable([*changes, result])
            else:
                loss = loss_of(output)
                roots = [self._estimate(loss, counts) if counts else loss] if isinstance(loss, Tensor) else []
        is_bent = isinstance(loss := loss_of(output), Tensor) and self.tags[loss].bent is not None
        self.tags.clear()
        return Effects(self.calls, changes, result, self.claims, roots, is_bent)

    def _differentiable(self, nodes: list[Node]) -> list[Tensor]:
        leaves = [each.value for each in walk(nodes) if isinstance(each, (Given, Share))]
        tensors = {id(each): each for each in leaves if isinstance(each, Tensor) and self.run.context.values.find(each)}
        return [each for each in tensors.values() if each.requires_grad]

    def _estimate(self, loss: Tensor, counts: Counts) -> Tensor:
        """What has the whole batch's loss for its mean over the microbatches, by their rows."""
        tag = self.tags[loss]
        if tag.bent is not None:
            self.doubt(Doubt(tag.bent[0], place_of(tag.bent[1]), only_needs_all_rows=True))
        if tag.kind is not Role.DERIVED or tag.node is None or tag.as_is or tag.bent:
            return loss
        nodes = list(walk([tag.node]))
        leaves = [each for each in nodes if isinstance(each, (Given, Share)) and isinstance(each.value, Tensor)]
        totals = [each for each in nodes if isinstance(each, Total)]
        estimate: Any = partial(self._evaluate, tag.node, leaves, totals, counts)
        estimate.__name__ = COUNTED_LOSS if totals and self.batch.has_replicas else "loss_of_batch"
        tensors = [each.value for each in leaves]
        return handle_torch_function(estimate, tensors, *tensors)

    def _evaluate(self, loss: Node, leaves: list[Any], totals: list[Total], counts: Counts, *tensors: Tensor) -> Tensor:
        rows, known = counts.over_replicas(totals, sum(self.batch.rows), self.local_count)
        for leaf, tensor in zip(leaves, tensors):
            is_sum = isinstance(leaf, Share) and leaf.merge == "sum"
            known[leaf] = contribution(tensor, leaf.factor) * (rows / self.rows) if is_sum else tensor
        return evaluate([loss], rows, known)[0]


def _tensors_of(answer: Any) -> list[Tensor]:
    return take_apart(answer)[1]


def _joined(values: list[Any]) -> Any:
    return values[0] if all(each is values[0] for each in values) else PerMicrobatch(values)
