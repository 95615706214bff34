"""Chooses the cuts, the placement and the schedule together."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from lightning_pipe.errors import PipeConfigError
from lightning_pipe.schedule.build import build_schedule, schedule_name
from lightning_pipe.schedule.costs import StageCost, stage_costs
from lightning_pipe.schedule.cuts import balanced_cuts
from lightning_pipe.schedule.simulator import simulate
from lightning_pipe.schedule.textbook import looped_placement

_MOST_CHUNKS = 4


@dataclass(frozen=True)
class Layout:
    """A plan for one model.

    Attributes:
        schedule: The name to give to ``build_schedule``.
        cuts: The index of each stage's first unit.
        placement: The rank of each stage.
    """

    schedule: str
    cuts: tuple[int, ...]
    placement: tuple[int, ...]


def plan_layout(
    units: Sequence[StageCost],
    ranks: int,
    microbatches: int,
    schedule: str = "auto",
    chunks_per_rank: int | None = None,
    cuts: Sequence[int] | None = None,
    activation_memory: float = 1.0,
    action_overhead: float = 0.0,
) -> Layout:
    """The fastest layout that the given settings leave open. ``cuts`` starts with 0, like ``Layout.cuts``."""
    name = schedule_name(schedule)
    chunks = _fixed_chunks(len(units), ranks, chunks_per_rank, cuts)

    def makespan(layout: Layout) -> float:
        costs = stage_costs(units, layout.cuts)
        built = build_schedule(layout.schedule, layout.placement, microbatches, costs, activation_memory)
        return simulate(built, costs, action_overhead=action_overhead).makespan

    times = [unit.time for unit in units]
    layouts = [
        Layout(option, tuple(cuts or balanced_cuts(times, ranks * count)), looped_placement(ranks, count))
        for option, count in _shapes(name, chunks, len(units) // ranks if ranks > 1 else 1)
    ]
    return min(layouts, key=makespan)


def _fixed_chunks(units: int, ranks: int, chunks: int | None, cuts: Sequence[int] | None) -> int | None:
    """The chunks per rank, if the settings decide them."""
    if ranks < 1:
        raise PipeConfigError(f"Got a pipeline of {ranks} ranks. Use at least 1.")
    if chunks is not None and chunks < 1:
        raise PipeConfigError(f"Got chunks_per_rank={chunks}. Use at least 1, or 'auto'.")
    if cuts is None:
        return chunks
    if not cuts or cuts[0] != 0 or any(first >= end for first, end in pairwise([*cuts, units])):
        raise PipeConfigError(
            f"The stages begin at units {tuple(cuts)}, which must start with 0, increase and stay below {units}. "
            "Give split_points in the order that the modules run, each once, and leave out the first module."
        )
    if len(cuts) % ranks or chunks not in (None, len(cuts) // ranks):
        wanted = f"{ranks * chunks} with chunks_per_rank={chunks}" if chunks else f"a multiple of {ranks}"
        raise PipeConfigError(
            f"{len(cuts) - 1} split_points make {len(cuts)} stages, but {ranks} ranks need {wanted}. "
            "Give one split point fewer than there are stages."
        )
    return len(cuts) // ranks


def _shapes(name: str, chunks: int | None, room: int) -> list[tuple[str, int]]:
    """The pairs of schedule and chunks per rank to choose from."""
    if name in ("gpipe", "1f1b"):
        if chunks not in (None, 1):
            raise PipeConfigError(
                f"schedule={name!r} runs one chunk per rank, but the settings ask for {chunks}. "
                "Use schedule='interleaved', or one stage per rank."
            )
        return [(name, 1)]
    counts = [chunks] if chunks else list(range(1, max(1, min(room, _MOST_CHUNKS)) + 1))
    if name == "interleaved":
        return [(name, count) for count in counts[1:] or counts]
    return [("1f1b" if count == 1 else "interleaved", count) for count in counts]
