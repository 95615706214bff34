"""The strategy's settings, checked as soon as they are given."""

import difflib
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from lightning_pipe.errors import PipeConfigError

MICROBATCHES_PER_RANK = 4


def count_or_auto(name: str, value: Any) -> int | None:
    """A positive whole number, or None for "auto"."""
    if isinstance(value, str) and value.strip().lower() == "auto":
        return None
    if isinstance(value, bool) or not isinstance(value, int) or value < 1:
        raise PipeConfigError(f"Got {name}={value!r}. Give a whole number of at least 1, or 'auto'.")
    return value


def one_of(name: str, value: Any, choices: Sequence[str]) -> str:
    text = str(value).strip().lower()
    if text not in choices:
        nearest = difflib.get_close_matches(text, choices, n=1)
        hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
        raise PipeConfigError(f"Got {name}={value!r}.{hint} Choose from {', '.join(choices)}.")
    return text


def positive(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, (int, float)) or not 0 < value < math.inf:
        raise PipeConfigError(f"Got {name}={value!r}. Give a number above 0.")
    return float(value)


def names(name: str, value: Any) -> tuple[str, ...]:
    if value is None:
        return ()
    if isinstance(value, str) or not isinstance(value, Sequence) or not all(isinstance(each, str) for each in value):
        raise PipeConfigError(f"Got {name}={value!r}. Give a list of module names, such as ['blocks.4'].")
    return tuple(value)


def interval_or_classes(name: str, value: Any) -> int | tuple[str | type, ...] | None:
    if value is None or (isinstance(value, int) and value >= 0):
        return int(value or 0) or None
    classes = [value] if isinstance(value, (str, type)) else value
    if not isinstance(classes, Collection) or not all(isinstance(each, (str, type)) for each in classes):
        raise PipeConfigError(f"Got {name}={value!r}. Give an interval such as 1, or classes such as ['Block'].")
    return tuple(classes) or None


@dataclass(frozen=True)
class Options:
    """None stands for "auto"."""

    pipeline_size: int | None = None
    data_size: int | None = None
    microbatches: int | None = None
    schedule: str = "auto"
    chunks_per_rank: int | None = None
    split_points: tuple[str, ...] = ()
    activation_memory: float = 1.0
    loss_reduction: str = "mean"
    recomputed: int | tuple[str | type, ...] | None = None
    reentrant: bool = False
    pretrained_weights: str | None = None
    pretrained_prefix: str | None = None

    def sizes(self, processes: int) -> tuple[int, int]:
        """The pipeline size and the number of replicas."""
        pipeline = self.pipeline_size or max(processes // (self.data_size or 1), 1)
        data = self.data_size or max(processes // pipeline, 1)
        if pipeline * data != processes:
            given = {"pipeline_parallel_size": self.pipeline_size, "data_parallel_size": self.data_size}
            named = " and ".join(f"{name}={size}" for name, size in given.items() if size)
            fitting = ", ".join(
                f"{size}x{processes // size}" for size in range(processes, 0, -1) if processes % size == 0
            )
            raise PipeConfigError(
                f"{named} cannot be laid out on {processes} processes (devices x num_nodes). Change `devices`, or "
                f"choose stages x replicas from {fitting}."
            )
        return pipeline, data

    def microbatch_count(self, pipeline_size: int) -> int:
        return self.microbatches or (1 if pipeline_size == 1 else MICROBATCHES_PER_RANK * pipeline_size)

    def expected_stages(self, pipeline_size: int) -> int:
        """How finely to divide the model before the layout is known."""
        return pipeline_size * (self.chunks_per_rank or (1 if self.schedule in ("gpipe", "1f1b") else 2))
