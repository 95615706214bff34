"""Implements `rows_meet_in="microbatch"`: the step is called for each part of a batch, and gradients accumulate."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from torch import Tensor

from lightning_pipe.batch.outputs import merge_outputs
from lightning_pipe.batch.splitting import BatchPart, Uncuttable, split_batch, weighed
from lightning_pipe.compat.lightning import LightningModule, is_param_in_hook_signature
from lightning_pipe.runtime.pipeline import Pipeline
from lightning_pipe.trainer.updates.training import BatchGradients
from lightning_pipe.tree import walk

_METHODS = ("split_batch", "microbatch_weight")


class Parts:
    """Splits a batch into parts that each get a call of the step, if the settings ask for it, and merges the outputs.

    It also gives each part its weight in the loss.
    """

    def __init__(self, module: LightningModule, pipeline: Pipeline) -> None:
        self._module, self._pipeline, self._options = module, pipeline, pipeline.options
        self.sums_losses = self._options.loss_reduction == "sum"
        # By kind of step, the paths in its output that have not always equalled the index with this number.
        self._not_indices: dict[Hashable, set[tuple[tuple, int]]] = defaultdict(set)

    def are_wanted(self, hook: str) -> bool:
        """Whether a step hook, such as "training_step", is to be called once for each part of a batch.

        Never under manual optimization, or if the step takes `dataloader_iter`.
        """
        module, rows_meet_in = self._module, self._options.rows_meet_in
        is_implied = self.sums_losses or any(callable(getattr(module, name, None)) for name in _METHODS)
        if rows_meet_in == "batch" or not (rows_meet_in == "microbatch" or is_implied):
            return False
        if hook == "training_step" and not module.automatic_optimization:
            return False
        return not is_param_in_hook_signature(getattr(module, hook), "dataloader_iter", True)

    def cut(self, kind: tuple, batch: Any) -> list[BatchPart]:
        try:
            parts = split_batch(self._module, batch, self._options.microbatch_count(self._pipeline.ranks))
        except Uncuttable as reason:
            self._pipeline.tell(kind, f"gets its batch in one part: {reason}. Define `split_batch` to cut it")
            parts = split_batch(self._module, batch, 1)
        if self._module.trainer.predicting:
            return parts
        parts = weighed(self._module, parts)
        return [each for each in parts if each.weight] or parts[:1] if self._module.trainer.training else parts

    def scales(self, parts: Sequence[BatchPart]) -> list[float]:
        """The factor for the gradients of each part of a batch: its fraction of the total loss weight of all replicas.

        A part's weight is its row count, or what `microbatch_weight` returns. For a summed loss the factor is 1.
        Collective over the replicas.
        """
        if self.sums_losses:
            return [float(each.weight > 0) for each in parts]
        own = sum(each.weight for each in parts)
        total = sum(self._pipeline.topology.replicas.all_gather_object(own, what="the batch's size"))
        return [each.weight and each.weight / total for each in parts]

    def merged(self, kind: Hashable, outputs: Sequence[Any], parts: Sequence[BatchPart], indices: tuple) -> Any:
        """Merge what the step returned for each part of a batch into one output.

        Integers are summed as counts, unless they have always equalled one of `indices`, such as `batch_idx`.
        """
        known, paths = self._not_indices[kind], set()
        for output in outputs:
            for path, value in walk(output, path=("output",)):
                if type(value) is int:
                    paths.add(path)
                    known.update((path, number) for number, index in enumerate(indices) if value != index)
        constants = {path for path in paths for number in range(len(indices)) if (path, number) not in known}
        return merge_outputs(outputs, parts, self._options.loss_reduction, constants)


class PartGradients:
    """Scales the gradients of one part of a batch by `share`, its fraction of the loss, and sums them in `held`.

    All parts of the batch share that list. Only with the last part do the gradients reach the weights' `.grad`, and get
    reduced over the replicas.
    """

    is_manual = False

    def __init__(self, batch: BatchGradients, share: float, held: list[Tensor | None], is_last: bool) -> None:
        self._batch, self._share, self._held, self._is_last = batch, share, held, is_last

    def scale(self) -> float | Tensor:
        return self._batch.scale() * self._share

    @contextmanager
    def computing(self, only: Sequence[Tensor] | None = None) -> Iterator[None]:
        with self._batch.computing() if self._is_last else self._batch.aside() as found:
            self._batch.add(self._held, None)
            self._held.clear()
            yield
        self._held += found or ()

    def aside(self) -> AbstractContextManager[list[Tensor | None]]:
        return self._batch.aside()

    def add(self, gradients: Sequence[Tensor | None], factor: Tensor | None) -> None:
        self._batch.add(gradients, factor)
