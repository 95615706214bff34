"""The strategy's settings. Most are checked as soon as they are given."""

import difflib
import math
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta
from numbers import Integral, Real
from typing import Any

from lightning_pipe import limits
from lightning_pipe.errors import PipeConfigError
from lightning_pipe.limits import Limit

MICROBATCHES_PER_RANK = 4
_STEADY_MICROBATCHES_PER_RANK = 16  # with more, the bubble hardly bears on the layout
_SHORTEST_TIMEOUT = 0.001  # torch counts whole milliseconds


def count(name: str, value: Any, limit: Limit, alternative: str = "") -> int:
    number = int(value) if isinstance(value, str) and value.strip().isdecimal() else value
    if isinstance(number, bool) or not isinstance(number, Integral) or int(number) < 1:
        raise PipeConfigError(f"Got {name}={value!r}. Give a whole number of at least 1{alternative}.")
    limit.check(name, number)
    return int(number)


def count_or_auto(name: str, value: Any, limit: Limit) -> int | None:
    """Check a setting that is a count or "auto", and return the count, or None for "auto"."""
    is_auto = isinstance(value, str) and value.strip().lower() == "auto"
    return None if is_auto else count(name, value, limit, ", or 'auto'")


def duration(name: str, value: Any) -> timedelta:
    """Check a timeout, given as a timedelta or in seconds, and return it as a timedelta."""
    seconds = value.total_seconds() if isinstance(value, timedelta) else value
    if isinstance(seconds, bool) or not isinstance(seconds, (int, float)) or not seconds >= _SHORTEST_TIMEOUT:
        raise PipeConfigError(
            f"Got {name}={value!r}. Give a positive datetime.timedelta or number of seconds, of at least 1 ms."
        )
    limits.TIMEOUT_SECONDS.check(name, seconds)
    return timedelta(seconds=seconds)


def memory(name: str, value: Any, limit: Limit = limits.MEMORY_BYTES) -> int:
    """Check a size, given in bytes or as text such as "40GiB" or "500MB", and return its bytes."""
    size = value
    if isinstance(value, str) and (
        match := re.fullmatch(r"([\d.]+(?:e\+?\d+)?) *(?:([kmgt])(i?))?b?", value.strip().lower())
    ):
        with suppress(ValueError):
            size = float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " ")
    if isinstance(size, bool) or not isinstance(size, Real) or size < 1 or not size < math.inf:
        raise PipeConfigError(f"Got {name}={value!r}. Give a number of bytes, or a size such as '40GiB' or '500MB'.")
    limit.check(name, size)
    return int(float(size))


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise PipeConfigError(f"Got {name}={value!r}. Give True or False.")
    return value


def one_of(name: str, value: Any, choices: Sequence[str]) -> str:
    text = str(value).strip().lower()
    if text not in choices:
        nearest = difflib.get_close_matches(text, choices, n=1)
        hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
        raise PipeConfigError(f"Got {name}={value!r}.{hint} Choose from {', '.join(choices)}.")
    return text


def positive(name: str, value: Any, limit: Limit) -> float:
    if isinstance(value, bool) or not isinstance(value, (int, float)) or not 0 < value < math.inf:
        raise PipeConfigError(f"Got {name}={value!r}. Give a number above 0.")
    limit.check(name, value)
    return float(value)


def names(name: str, value: Any) -> tuple[str, ...]:
    if value is None:
        return ()
    # Numbers name the children of a Sequential.
    if isinstance(value, str) or not isinstance(value, Sequence) or not all(type(each) in (str, int) for each in value):
        raise PipeConfigError(f"Got {name}={value!r}. Give a list of module names, such as ['blocks.4'].")
    return tuple(map(str, value))


def interval_or_classes(name: str, value: Any) -> int | tuple[str | type, ...] | None:
    if value is None or (isinstance(value, int) and value >= 0):
        limits.RECOMPUTE_INTERVAL.check(name, value or 0)
        return int(value or 0) or None
    classes = [value] if isinstance(value, (str, type)) else value
    if not isinstance(classes, Collection) or not all(isinstance(each, (str, type)) for each in classes):
        raise PipeConfigError(f"Got {name}={value!r}. Give an interval such as 1, or classes such as ['Block'].")
    return tuple(classes) or None


@dataclass(frozen=True)
class TensorOptions:
    """The strategy's settings for tensor parallelism: its size, its styles by module, and sequence parallelism."""

    size: int = 1
    plan: Mapping[str, Any] | None = None
    sequence_parallel: bool = False


@dataclass(frozen=True)
class UpdateOptions:
    """The settings for the optimizer step: sharding, offloading, gradient reduction and fp16 loss scaling."""

    sharding: str = "none"
    gradient_dtype: str | None = None
    master_weights: bool = False
    offload_optimizer: bool = False
    comm_hook: str | Callable[..., Any] | None = None
    comm_state: object = None
    loss_scale_window: int | None = None
    loss_scale_hysteresis: int = 1
    min_loss_scale: float | None = None


@dataclass(frozen=True)
class Options:
    """The strategy's checked settings for the pipeline. None stands for "auto"."""

    pipeline_size: int | None = None
    data_size: int | None = None
    microbatches: int | None = None
    schedule: str = "auto"
    chunks_per_rank: int | None = None
    split_points: tuple[str, ...] = ()
    activation_memory: float = 1.0
    memory_limit: int | None = None
    offloads: bool | None = None
    loss_reduction: str = "mean"
    rows_meet_in: str = "auto"
    recomputed: int | tuple[str | type, ...] | None = None
    reentrant: bool = False
    pretrained_weights: str | None = None
    pretrained_prefix: str | None = None
    tensor: TensorOptions = field(default_factory=TensorOptions)
    update: UpdateOptions = field(default_factory=UpdateOptions)

    def sizes(self, processes: int) -> tuple[int, int]:
        """The pipeline size and the number of replicas for this many processes. Raises if the options conflict."""
        rest = processes // self.tensor.size
        pipeline = self.pipeline_size or max(rest // (self.data_size or 1), 1)
        data = self.data_size or max(rest // pipeline, 1)
        if pipeline * data * self.tensor.size != processes:
            given = {
                "pipeline": self.pipeline_size,
                "data": self.data_size,
                "tensor": self.tensor.size > 1 and self.tensor.size,
            }
            named = " and ".join(f"{axis}_parallel_size={size}" for axis, size in given.items() if size)
            longest = min(rest, limits.PIPELINE_RANKS.most)
            fitting = ", ".join(f"{size}x{rest // size}" for size in range(longest, 0, -1) if rest % size == 0)
            remedy = f"choose stages x replicas from {fitting}"
            if processes % self.tensor.size:
                remedy = "choose a tensor_parallel_size that divides their number"
            raise PipeConfigError(
                f"{named} cannot be laid out on {processes} processes (devices x num_nodes). "
                f"Change `devices`, or {remedy}."
            )
        limits.PIPELINE_RANKS.check("pipeline_parallel_size", pipeline)
        return pipeline, data

    def microbatch_count(self, pipeline_size: int) -> int:
        return self.microbatches or (1 if pipeline_size == 1 else MICROBATCHES_PER_RANK * pipeline_size)

    def planned_microbatches(self, pipeline_size: int) -> int:
        """The number of microbatches that the fixed plan, made at setup under tensor parallelism, is chosen for.

        It is the configured number, capped at 16 per rank: more would slow planning, and hardly change the layout.
        """
        return min(self.microbatch_count(pipeline_size), _STEADY_MICROBATCHES_PER_RANK * pipeline_size)

    def fewest_stages(self, pipeline_size: int) -> int:
        """The least number of stages that `schedule` and `chunks_per_rank` allow on this many ranks."""
        return pipeline_size * (self.chunks_per_rank or (2 if self.schedule == "zbv" else 1))

    def expected_stages(self, pipeline_size: int) -> int:
        """The number of stages to assume at setup, which decides how large a module may be before it is opened."""
        return pipeline_size * (self.chunks_per_rank or (1 if self.schedule in ("gpipe", "1f1b") else 2))
