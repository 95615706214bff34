"""Lists the layouts that the planner may choose from, given the user's schedule, chunks and split points."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from lightning_pipe import limits
from lightning_pipe.errors import PipeConfigError
from lightning_pipe.options import count
from lightning_pipe.schedule.build import check_passes
from lightning_pipe.schedule.cuts import balanced_cuts, level_ranks
from lightning_pipe.schedule.textbook import looped_placement, v_placement

_MOST_CHUNKS = 4  # more would shrink a bubble that is already small, and add messages in proportion


@dataclass(frozen=True)
class Layout:
    """A choice of schedule, of cuts between the units, and of each stage's rank.

    Attributes:
        schedule: The name to give to ``build_schedule``.
        cuts: The index of each stage's first unit.
        placement: The rank of each stage.
    """

    schedule: str
    cuts: tuple[int, ...]
    placement: tuple[int, ...]


def first_layouts(
    times: Sequence[float], ranks: int, microbatches: int, name: str, chunks: int | None, cuts: Sequence[int] | None
) -> list[Layout]:
    """The planner's initial candidates: a layout with balanced cuts for each allowed schedule and number of chunks."""
    chunks = _fixed_chunks(len(times), ranks, chunks, cuts)
    room = min(len(times), limits.PASSES.most // microbatches) // ranks if ranks > 1 else 1
    shapes = _schedules_and_placements(name, ranks, chunks, max(1, min(room, _MOST_CHUNKS)))
    check_passes(max(len(placement) for _, placement in shapes), microbatches)
    if cuts is not None:
        return [Layout(option, tuple(cuts), placement) for option, placement in shapes]
    even = {stages: balanced_cuts(times, stages) for stages in sorted({len(placement) for _, placement in shapes})}
    level = {
        placement: level_ranks(times, even[len(placement)], placement) if len(placement) > ranks else even[ranks]
        for placement in {placement for _, placement in shapes}
    }
    return [Layout(option, level[placement], placement) for option, placement in shapes]


def _fixed_chunks(units: int, ranks: int, chunks: int | None, cuts: Sequence[int] | None) -> int | None:
    """The stages per rank that ``chunks`` or ``cuts`` dictate, or None if neither is given. Raises if they clash."""
    if ranks < 1:
        raise PipeConfigError(f"Got a pipeline of {ranks} ranks. Use at least 1.")
    count("ranks", ranks, limits.PIPELINE_RANKS)
    if chunks is not None:
        count("chunks_per_rank", chunks, limits.CHUNKS, ", or 'auto'")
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


def _schedules_and_placements(
    name: str, ranks: int, chunks: int | None, most: int
) -> list[tuple[str, tuple[int, ...]]]:
    """The pairs of (schedule's name, rank of each stage) that the settings allow, with up to ``most`` chunks."""
    needed = {"gpipe": 1, "1f1b": 1, "zbv": 2}.get(name)
    if needed and chunks not in (None, needed):
        raise PipeConfigError(
            f"schedule={name!r} needs chunks_per_rank={needed}, but chunks_per_rank or split_points ask for {chunks}. "
            f"Use schedule='interleaved' or 'zero_bubble', which take any number, or make {needed * ranks} stages."
        )
    if needed:
        return [(name, v_placement(ranks) if name == "zbv" else looped_placement(ranks, 1))]
    counts = [chunks] if chunks else list(range(1, most + 1))
    if name == "interleaved":
        counts = counts[1:] or counts
    shapes = []
    for loops in counts:
        looped = looped_placement(ranks, loops)
        if name != "auto":
            shapes.append((name, looped))
            continue
        shapes.append(("1f1b" if loops == 1 else "interleaved", looped))
        if loops == 2:
            shapes.append(("zbv", v_placement(ranks)))
        shapes.append(("zero_bubble", looped))
    return shapes
