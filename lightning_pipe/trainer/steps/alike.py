"""The ranks that share a batch must see the same one, and draw the same, whatever the script's hooks have done."""

import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from operator import or_
from typing import Any

from torch import Tensor

from lightning_pipe.comm import Topology
from lightning_pipe.engine.pipeline import Pipeline
from lightning_pipe.replay.views import Draws
from lightning_pipe.rows.reach import survey
from lightning_pipe.trainer.data.feeding import from_reader
from lightning_pipe.tree import leaves
from lightning_pipe.ways.auditing import reduced
from lightning_pipe.weights.building.record import checksum


class SharedBatches:
    """Every rank runs the hooks on its own copy, perhaps with a generator that has no seed, or only if it is rank 0."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._topology = pipeline.topology
        self._united = partial(reduced, pipeline, combine=or_, what="the batch that the hooks have left")
        self._counts: Counter[str] = Counter()
        self._is_touched: dict[str, bool] = {}
        self._differing: set[str] = set()

    def agreed(self, step: str, batch: Any, may_be_touched: Callable[[], bool]) -> Any:
        """Comparing waits for the device, so it is done at the 1st, 2nd, 4th... batch."""
        if step not in self._is_touched:
            topology = self._topology
            self._is_touched[step] = topology.replicas.size < topology.world.size and self._united(may_be_touched())
        if not self._is_touched[step]:
            return batch
        self._counts[step] = count = self._counts[step] + 1
        if step not in self._differing and count.bit_count() == 1 and len(self._united({_digest(batch)})) > 1:
            self._differing.add(step)
            if count > 2:
                warnings.warn(
                    f"A hook has left the ranks of a pipeline with different batches for `{step}`. From now on all get "
                    f"that of the first, but up to {count // 2 - 1} batches may have mixed one rank's inputs with "
                    "another's labels. Make the hook do the same on every rank.",
                    stacklevel=1,
                )
        return from_reader(batch, self._topology) if step in self._differing else batch


def _digest(batch: Any) -> tuple[int, ...]:
    tensors = (each for each in leaves(batch) if type(each) is Tensor)
    return tuple(checksum(each) for each in tensors if not (each.is_nested or each.is_meta))


def share_generators(roots: Sequence[object], topology: Topology) -> None:
    """Those of the script's own, which it may have made without a seed. Collective over the ranks of a replica."""
    own = {(path, each.kind): each for path, each in survey(roots).items() if isinstance(each, Draws)}
    states = from_reader({key: each["state"] for key, each in own.items()}, topology)
    for key in own.keys() & states.keys():
        own[key]["state"] = states[key]
