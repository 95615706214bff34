"""Follows the rows through one microbatch's step, by the rules that audits have found, and doubts all else."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_pipe.replay.operations import is_projection
from lightning_pipe.replay.randomness import is_seeded_anew
from lightning_pipe.replay.run import Run
from lightning_pipe.rows import algebra
from lightning_pipe.rows.doubt import Doubt, Doubted, Site, users_frame
from lightning_pipe.rows.formulas import Given, Node, Op, Share, Sized, Total, evaluate, op
from lightning_pipe.rows.habits import NEW_OPERATIONS, NEW_STATE, Habits
from lightning_pipe.rows.kept import Kept
from lightning_pipe.rows.reach import is_scripts_frame
from lightning_pipe.rows.rules import Behaviour, Result, Rule, Rules
from lightning_pipe.rows.tags import FIXED, Role, Selection, Tag, Tags
from lightning_pipe.rows.thresholds import size_tests_in
from lightning_pipe.rows.witness import Sight, Witness, calls_outlet, fields_with_paths
from lightning_pipe.tree import Arguments, replace_tensors

_LARGEST_WEIGHT = 1 << 16  # in a formula, where it travels to every rank with each batch
_INDEXING = ("__getitem__", "__setitem__", "gather", "index_select")
_UNKNOWN_COUNT = "a mean is taken over a number of elements that depends on the weights or on chance"
SEEDED_ANEW = "the step seeds the generator that it draws from, so all microbatches would draw the same"
_NEWS = "the step takes a path that it has not taken before"


@dataclass
class Following:
    """What the microbatches of one batch share."""

    rules: Rules
    kept: Kept
    whole: Any  # the batch
    rows: Sequence[int]  # of each microbatch
    has_replicas: bool = False
    may_undo: bool = True  # the gradients can be taken back, should the whole batch branch otherwise
    may_write_batch: bool = True
    statistics: frozenset[int] = frozenset()  # the ids of batch norm's buffers, which each microbatch updates
    is_weighed: bool = False  # the script weighs the microbatches' losses, so each must count only its own rows
    stands_alone: bool = False  # what the step leaves may only be linear in the rows
    first: int = 0  # the number of its first microbatch in the schedule
    habits: Habits | None = None  # unless the run is a trial
    has_news: bool = False  # for which this rank wants an audit before any of its units runs
    totals: dict[Hashable, Any] = field(default_factory=dict)
    late: list[Doubt] = field(default_factory=list)


class Follower(Witness):
    def __init__(self, run: Run, batch: Following, data: Any) -> None:
        super().__init__(run, batch.kept, batch.late)
        self.batch, self.rows, self.tags = batch, batch.rows[run.microbatch - batch.first], Tags()
        self.claims: list[tuple[Node, bool, Site]] = []
        self.local_count: Site | None = None  # where a count of this replica alone went beyond what formulas follow
        self._failed_at: Site | None = None
        self.given_to_units: set[int] = set()
        self.cut_lists: dict[int, Any] = {}
        if batch.has_news and run.tape.end is None:
            raise Doubted(Doubt(NEW_STATE, is_news=True, microbatch=run.microbatch))
        for path, part, whole in fields_with_paths(data, batch.whole):
            if not isinstance(part, Tensor):
                self.cut_lists |= {id(part): whole} if isinstance(part, (list, tuple)) else {}
            elif (dims := batch.rules.fields.get(path)) is None or len(dims) > 1:
                self.doubt(Doubt("the batch has a field that it has not had before", is_news=True))
            else:
                lineage = Given(whole) if dims and not whole.requires_grad else None
                tag = Tag(Role.ROWS, dims, lineage) if dims else FIXED
                self.tags.add(part, tag, is_lasting=not batch.may_write_batch)

    def _measured(self, name: str, args: tuple, kwargs: dict[str, Any]) -> None:
        tag = self.tags[args[0]]
        if (tag.selection or tag.has_data_shape) and name in algebra.SIZE_READS:
            dim = args[1] if len(args) > 1 else kwargs.get("dim")
            if tag.has_data_shape or not isinstance(dim, int) or dim % args[0].ndim in tag.dims:
                self.doubt("the step reads the size of a selection, which differs between microbatches")
        elif tag.dims and name in algebra.SIZE_READS and is_scripts_frame(frame := users_frame()):
            for test in size_tests_in(frame.f_code).get(frame.f_lineno, ()):
                if test.dim in tag.dims and args[1:2] in ((), (test.dim,)):
                    own = args[0].shape[test.dim]
                    if test.differs(frame, own, own * sum(self.batch.rows) // self.rows):
                        self.doubt("the step compares the count of its rows with a number", is_news=True)

    def _escapes(self, tensor: Tensor, site: Site) -> None:
        tag = self.tags[tensor]
        if tag.kind not in (Role.FIXED, Role.TOTAL):
            self.doubt("the step uses a value that depends on the rows as a Python number", site)
        elif tag.adds:
            self.local_count = site

    def check_no_error_was_caught(self) -> None:
        """The call has a rule, so it did not fail for the audit's rows, and might not for the whole batch's."""
        if (site := self._failed_at) is not None:
            self._failed_at = None
            self.doubt("the step catches an error that some of its rows raise", site)

    def _see(self, sight: Sight) -> Any:
        self.check_no_error_was_caught()
        tags = [self.tags[each] for each in sight.tensors]
        if lost := next((tag.bent for tag in tags if tag.kind is Role.LOST), None):
            return self._give_up(sight, *lost)
        may_draw = self.run.is_live and (sight.operation is None or sight.operation.random)
        if may_draw and is_seeded_anew(self.run.draws.seed, self.run.context.device):
            return self._give_up(sight, SEEDED_ANEW, sight.site)
        if sight.operation is None:
            self.given_to_units.update(map(id, sight.objects))
        elif sight.name in algebra.HOST_READS:
            return self._read(sight, tags)
        elif sight.kwargs.get("generator") is not None:  # if the step seeds it, all microbatches would draw the same
            return self._give_up(sight, f"`{sight.name}` draws from a generator of the script's own", sight.site)
        key = sight.key(tuple([tag.dims for tag in tags]), tuple([each.ndim for each in sight.tensors]))
        if (rule := self.batch.rules.find(key, sight.numbers)) is None:
            return self._give_up(sight, _NEWS, sight.site, is_news=True)
        if rule.powers is None:
            return self._give_up(sight, f"`{sight.name}` is given a number that depends on the rows", sight.site)
        for target in sight.written:
            if self._outlasts_step(target, sight):
                return self._give_up(sight, "the step writes in place to a tensor that outlasts it", sight.site)
        self._spare_nodes(sight)
        try:
            result = self._follow(sight, tags, rule, key)
        except Exception:
            self._failed_at = sight.site
            raise
        if sight.unit is not None and (habits := self.batch.habits) is not None and self.run.is_live:
            size, microbatch = self.run.recorder.last_size, self.run.microbatch
            if not habits.is_usual(sight.name, size, sight.settings, microbatch):
                self.doubt(NEW_OPERATIONS, sight.site, is_news=True)
        return result

    def _spare_nodes(self, sight: Sight) -> None:
        """Nodes stand for tensors as they were, so those that refer to what the call writes get copies."""
        for target in sight.written:
            self.tags.before_write(target, partial(_copied, sight))

    def _outlasts_step(self, target: Tensor, sight: Sight) -> bool:
        if not self.tags.is_lasting(target) or id(target) in self.batch.statistics:
            return False
        return not (is_projection(sight.name) and len(sight.tensors) == 1)

    def _give_up(self, sight: Sight, reason: str, site: Site, is_news: bool = False) -> Any:
        self.doubt(reason, site, is_news=is_news)
        result = sight.perform()
        for tensor in sight.outputs(result):
            if not any(tensor is each for each in sight.tensors):
                self.tags.add(tensor, Tag(Role.LOST, bent=(reason, site)))
        return result

    def _follow(self, sight: Sight, tags: list[Tag], rule: Rule, key: Hashable) -> Any:
        is_sized = any(rule.powers or ())
        has_rows = any(result.dims for result in rule.results)
        makes_anew = sight.operation is not None and (sight.name.startswith("new_") or sight.name.endswith("_like"))
        read = tags[1:] if makes_anew and not has_rows else tags
        kinds = {tag.kind for tag in read} - {Role.FIXED}
        if not rule.results or (not kinds and not is_sized):
            if any(result.behaviour is not Behaviour.SAME for result in rule.results):
                return self._give_up(sight, "a tensor is made from rows outside torch", sight.site)
            return self._tagged(sight, sight.perform(), rule, lambda *_: FIXED)
        if self._keeps_rows_apart(sight, tags, rule):
            return self._rows(sight, tags, rule, key)
        if sight.operation is None or sight.operation.random:
            cause = next((tag.bent for tag in tags if tag.kind is Role.DERIVED and tag.bent), None)
            return self._give_up(sight, *cause or (f"rows meet in `{sight.name}`", sight.site))
        picks = bool(tags) and any(algebra.picks_rows(sight.name, sight.args, sight.kwargs, d) for d in tags[0].dims)
        if picks and is_sized:
            return self._give_up(sight, f"`{sight.name}` picks rows by their position", sight.site)
        has_data_shape = algebra.shape_depends_on_data(sight.name, sight.args)
        is_count = not (has_rows or has_data_shape or self.batch.is_weighed)
        if is_count and all(map(self._is_of_batch_alone, sight.tensors, tags)):
            return self._total(sight, tags, rule, key)
        if not has_rows and kinds - {Role.TOTAL} == {Role.ROWS} and not is_sized and not sight.written:
            adds = rule.results[0].behaviour is Behaviour.ADDS
            if merge := algebra.merge_of(sight.name, sight.kwargs, len(rule.results), adds):
                return self._reduce(sight, tags, rule, key, merge)
        return self._derive(sight, tags, rule)

    def _keeps_rows_apart(self, sight: Sight, tags: list[Tag], rule: Rule) -> bool:
        may_index = sight.name in _INDEXING and bool(tags) and tags[0].kind is Role.ROWS
        if any(tag.kind is Role.DERIVED and not (tag.only_sized and may_index) for tag in tags):
            return False
        if sight.operation is None:
            return all(result.behaviour in (Behaviour.ROWS, Behaviour.SAME) for result in rule.results)
        if algebra.shape_depends_on_data(sight.name, sight.args):
            return False
        if tags and any(algebra.picks_rows(sight.name, sight.args, sight.kwargs, dim) for dim in tags[0].dims):
            return False
        behaviours = {result.behaviour for result in rule.results}
        passes_on = sight.name in ("broadcast_tensors", "meshgrid")
        return behaviours == {Behaviour.ROWS} or (passes_on and behaviours == {Behaviour.ROWS, Behaviour.SAME})

    def _is_of_batch_alone(self, tensor: Tensor, tag: Tag) -> bool:
        if tag.kind is not Role.FIXED:
            is_known = tag.only_sized or (tag.kind is not Role.DERIVED and tag.node is not None)
            return is_known and not self.batch.is_weighed
        context = self.run.context
        return not (context.values.find(tensor) or id(tensor) in context.weights.names or tensor.requires_grad)

    def _tagged(self, sight: Sight, result: Any, rule: Rule, tag_of: Callable[[int, Result], Tag]) -> Any:
        outputs = sight.outputs(result)
        if [each.ndim for each in outputs] != [each.ndim for each in rule.results]:
            self.doubt(f"`{sight.name}` is of another form for fewer rows", sight.site, is_news=True)
        for position, (tensor, known) in enumerate(zip(outputs, rule.results)):
            if any(tensor is each for each in sight.written):
                self.tags.after_write(tensor, tag_of(position, known), sight.site)
            elif not any(tensor is each for each in sight.tensors):
                self.tags.add(tensor, tag_of(position, known), sight.tensors[0] if known.is_view else None)
        return result

    def _call_node(self, sight: Sight, rule: Rule | None, node_of: Callable[[Tensor], Node]) -> Op:
        powers, inputs = iter((rule and rule.powers) or ()), []

        def stand_in(item: Any) -> Any:
            if isinstance(item, Tensor):
                inputs.append(node_of(item))
            elif isinstance(item, torch.Size):  # which can hold only numbers
                sizes = list(map(stand_in, item))
                inputs.append(Op(torch.Size, (sizes,), inputs=[each for each in sizes if isinstance(each, Node)]))
            elif item == item and (power := next(powers, 0)):
                inputs.append(Sized(item, power, self.rows))
            else:
                return item
            return inputs[-1]

        args, kwargs = replace_tensors((sight.args, sight.kwargs), stand_in, (Tensor, torch.Size, int, float))
        return Op(sight.function, args, kwargs, inputs, bool(sight.written), torch.is_grad_enabled())

    def _lineage(self, tensor: Tensor) -> Node:
        return self.tags[tensor].node or self.tags.holder(tensor, partial(Given, tensor))

    def formula(self, tensor: Tensor, copy: Callable[[Tensor], Tensor]) -> Node:
        """`copy` is for a weight, which only its holder could read later."""
        tag = self.tags[tensor]
        if tag.kind is Role.ROWS:
            return self.tags.holder(tensor, partial(Share, tensor, "rows", dim=tag.dims[0]))
        if id(tensor) in self.run.context.weights.names:
            return Given(copy(tensor))
        return self._lineage(tensor)

    def _whole_value(self, key: Hashable, node: Node) -> Any:
        """What the whole batch gives for something that depends on it alone. It is computed once for the batch."""
        if key not in self.batch.totals:
            [self.batch.totals[key]] = evaluate([node], sum(self.batch.rows), {})
        return self.batch.totals[key]

    def _count(self, sight: Sight, node: Node) -> Total:
        code, instruction = sight.site
        name = self.occurrence((code.co_filename, code.co_firstlineno, instruction, "count"))
        return Total(self._whole_value(name, node), "sum", name)

    def _rows(self, sight: Sight, tags: list[Tag], rule: Rule, key: Hashable) -> Any:
        self._note_counts(sight, tags)
        has_lineage = sight.operation is not None and not sight.operation.random
        has_lineage = has_lineage and all(map(self._is_of_batch_alone, sight.tensors, tags))
        node = self._call_node(sight, rule, self._lineage) if has_lineage else None
        self._spare_nodes(sight)
        selection = next((tag.selection for tag in tags if tag.selection), None)
        masks = [each for each in algebra.selecting_masks(sight.name, sight.args) if self.tags[each].dims]
        result = sight.perform()
        if masks:
            size, mask = result.shape[rule.results[0].dims[0]], self.tags[masks[0]].node
            total = self._count(sight, op(Tensor.count_nonzero, mask)) if mask else Share(size, "sum")
            selection = Selection(size, total, mask is not None)

        def tag_of(position: int, known: Result) -> Tag:
            lineage = node and op(_tensor_at, node, position)
            return Tag(Role.ROWS, known.dims, lineage, selection=selection) if known.dims else FIXED

        return self._tagged(sight, result, rule, tag_of)

    def _note_counts(self, sight: Sight, tags: list[Tag]) -> None:
        if any(tag.adds for tag in tags):
            self.local_count = sight.site

    def _total(self, sight: Sight, tags: list[Tag], rule: Rule, key: Hashable) -> Any:
        node: Node = self._call_node(sight, rule, self._lineage)
        self._spare_nodes(sight)
        has_rows, is_sized = any(tag.dims for tag in tags), any(rule.powers or ())
        adds = is_sized or any(tag.adds for tag in tags)
        if not has_rows and not is_sized:
            result = sight.perform()
        else:
            whole = self._whole_value(self.occurrence(key), node)
            if sight.written:
                result = sight.make(Tensor.copy_, (sight.args[0], whole), {})
            else:
                result = replace_tensors(whole, Tensor.clone)
        if has_rows:
            merge = algebra.merge_of(sight.name, sight.kwargs, len(rule.results), True) or "rows"
            code, instruction = sight.site
            name = self.occurrence((code.co_filename, code.co_firstlineno, instruction, sight.name))
            node, adds = Total(whole, merge, name), merge == "sum"
        as_is = not self.batch.has_replicas
        return self._tagged(
            sight,
            result,
            rule,
            lambda at, _: Tag(Role.TOTAL, (), op(_tensor_at, node, at), as_is=as_is, adds=adds),
        )

    def _reduce(self, sight: Sight, tags: list[Tag], rule: Rule, key: Hashable, merge: Any) -> Any:
        self._note_counts(sight, tags)
        selection = next((tag.selection for tag in tags if tag.selection), None)
        if merge == "mean" and sight.function in algebra.LABEL_MEANS and not sight.args[1].is_floating_point():
            return self._mean_over_labels(sight, rule)
        if selection and sight.name in ("max", "min", "amax", "amin"):
            return self._give_up(sight, f"`{sight.name}` is taken of a selection, which may be empty", sight.site)
        result = sight.perform()
        node: Node = Share(result, merge)
        bent = (f"the loss depends on `{sight.name}` over all rows", sight.site) if merge in ("max", "min") else None
        part = node
        if merge == "mean" and selection:
            part = Share(result, "sum", float(selection.size))
            node = op(_ratio, part, selection.total, result.dtype)
            bent = None if selection.is_known else (_UNKNOWN_COUNT, sight.site)
        return self._with_part(
            sight, result, rule, part, Tag(Role.DERIVED, (), node, bent, merge == "mean" and not selection)
        )

    def _with_part(self, sight: Sight, result: Tensor, rule: Rule, part: Any, tag: Tag) -> Tensor:
        self._tagged(sight, result, rule, lambda *_: tag)
        self.tags.holder(result, lambda: part)
        return result

    def _mean_over_labels(self, sight: Sight, rule: Rule) -> Tensor:
        """Torch would divide by this microbatch's labels, of which there may be none."""
        scores, labels = sight.args[:2]
        weights, ignored = sight.kwargs.get("weight"), sight.kwargs.get("ignore_index", -100)
        known = [each for each in (labels, weights) if each is not None]
        bent, share = None, self.rows / sum(self.batch.rows)
        if all(self._is_of_batch_alone(each, self.tags[each]) for each in known):
            nodes = self._lineage(labels), weights if weights is None else self._lineage(weights)
            count: Total | Share = self._count(sight, op(algebra.weight_of_labels, *nodes, ignored))
            divisor = self._whole_value((count.name, self.rows), op(_divisor, count, share))  # type: ignore[union-attr]
        else:
            count = Share(sight.make(algebra.weight_of_labels, (labels, weights, ignored), {}), "sum")
            divisor, bent = sight.make(_divisor, (count.value, 1.0), {}), (_UNKNOWN_COUNT, sight.site)
        result = sight.make(algebra.sum_over_labels, (sight.function, scores, labels, divisor), sight.kwargs)
        part = Share(result, "sum", divisor)
        tag = Tag(Role.DERIVED, (), op(_ratio, part, count, result.dtype), bent, not self.batch.has_replicas)
        return self._with_part(sight, result, rule, part, tag)

    def _derive(self, sight: Sight, tags: list[Tag], rule: Rule) -> Any:
        names = self.run.context.weights.names
        if any(id(each) in names and each.numel() > _LARGEST_WEIGHT for each in sight.tensors):
            cause = next((tag.bent for tag in tags if tag.bent), None)
            return self._give_up(sight, *cause or (f"rows meet in `{sight.name}`", sight.site))
        copy = partial(_copied, sight)
        node = self._call_node(sight, rule, lambda tensor: self.formula(tensor, copy))
        bent = next((tag.bent for tag in tags if tag.bent and not tag.only_sized), None)
        varying = [tag.kind is Role.DERIVED for tag in tags]
        if any(tag.dims for tag in tags) or any(result.dims for result in rule.results):
            bent = bent or (f"rows meet in `{sight.name}`", sight.site)
        self._spare_nodes(sight)
        result = sight.perform()
        is_rounded = not all(each.is_floating_point() for each in sight.outputs(result))
        if any(varying) and (is_rounded or not algebra.is_linear(sight.name, sight.kwargs, varying)):
            bent = bent or (f"`{sight.name}` is applied to a statistic of the batch", sight.site)
        as_is = all(tag.as_is for tag in tags) and not any(rule.powers or ())
        only_sized = all(
            tag.only_sized or (tag.kind is Role.FIXED and self._is_of_batch_alone(each, tag))
            for each, tag in zip(sight.tensors, tags)
        )
        has_data_shape = (
            any(tag.has_data_shape or tag.selection for tag in tags)
            or algebra.shape_depends_on_data(sight.name, sight.args)
            or bool(algebra.selecting_masks(sight.name, sight.args))
        )

        def tag_of(position: int, known: Result) -> Tag:
            formula, shaped = op(_tensor_at, node, position), has_data_shape and known.ndim > 0
            return Tag(Role.DERIVED, known.dims, formula, bent, as_is, only_sized=only_sized, has_data_shape=shaped)

        return self._tagged(sight, result, rule, tag_of)

    def _read(self, sight: Sight, tags: list[Tag]) -> Any:
        """The step takes a tensor's value to Python."""
        kinds, subject = {tag.kind for tag in tags} - {Role.FIXED}, sight.tensors[0]
        is_question = sight.name in ("equal", "allclose", "__contains__")
        if not kinds or (kinds == {Role.TOTAL} and sight.name != "register_hook"):
            if sight.name not in ("item", "__bool__") and not is_question:
                self._escapes(subject, sight.site)
            return sight.perform()
        if is_question and all(map(self._is_of_batch_alone, sight.tensors, tags)):
            node = self._call_node(sight, None, self._lineage)
            return self._whole_value(self.occurrence((sight.site, sight.name)), node)
        formula = tags[0].node if kinds == {Role.DERIVED} and not tags[0].dims else None
        if formula is not None and sight.name == "item" and subject.dtype != torch.bool:
            return sight.perform()
        may_claim = sight.name in ("item", "__bool__") and self.batch.may_undo
        if formula is not None and may_claim and not calls_outlet(formula):
            self.claims.append((formula, answer := sight.perform(), sight.site))
            return answer
        return self._give_up(sight, f"`{sight.name.strip('_')}` takes what depends on the rows to Python", sight.site)


def _copied(sight: Sight, tensor: Tensor) -> Tensor:
    return sight.make(Tensor.clone, (tensor,), {})


def _tensor_at(result: Any, position: int) -> Tensor:
    return result if isinstance(result, Tensor) else Arguments((result,), {}).tensors[position]


def _divisor(count: Tensor, share: float) -> Tensor:
    return torch.where(count != 0, count, 1) * share


def _ratio(total: Tensor, count: Tensor | int, dtype: torch.dtype) -> Tensor:
    return (total / count).to(dtype)
