"""The standard GPipe, 1F1B and interleaved 1F1B schedules, and the usual ways to assign stages to ranks."""

from collections.abc import Sequence

from lightning_pipe.schedule.actions import Action, Kind, Orders


def looped_placement(ranks: int, chunks: int) -> tuple[int, ...]:
    """The rank of each stage, in a loop: 0 1 2 3 0 1 2 3."""
    return tuple(range(ranks)) * chunks


def v_placement(ranks: int) -> tuple[int, ...]:
    """The rank of each stage, in a V: 0 1 2 3 3 2 1 0."""
    return (*range(ranks), *reversed(range(ranks)))


def loop_count(placement: Sequence[int]) -> int:
    """The stages per rank if the stages' ranks go round in a loop, as 2 for (0, 1, 0, 1). Otherwise 0."""
    ranks = max(placement) + 1
    chunks = len(placement) // ranks
    return chunks if tuple(placement) == looped_placement(ranks, chunks) else 0


def rounds(microbatches: int, size: int) -> list[range]:
    """Split the microbatches into groups of at least ``size``, which an interleaved schedule runs chunk by chunk.

    A short last group would leave ranks idle, so the remainder is spread over the others.
    """
    return even_ranges(microbatches, max(1, microbatches // size))


def even_ranges(microbatches: int, count: int) -> list[range]:
    """Split the microbatches' indices into ``count`` consecutive ranges of nearly equal length, the longest first."""
    least, extra = divmod(microbatches, count)
    starts = [index * least + min(index, extra) for index in range(count + 1)]
    return [range(starts[index], starts[index + 1]) for index in range(count)]


def breadth_first(ranks: int, chunks: int, microbatches: int) -> Orders:
    """Each rank's actions under GPipe: all forwards, then all backwards."""
    return tuple(
        _alternate(range(rank, ranks * chunks, ranks), [range(microbatches)], chunks * microbatches)
        for rank in range(ranks)
    )


def depth_first(ranks: int, chunks: int, microbatches: int) -> Orders:
    """Each rank's actions under 1F1B, or under interleaved 1F1B if ranks have several chunks."""
    groups = rounds(microbatches, ranks)
    lead_per_rank = 1 if chunks == 1 else 2
    return tuple(
        _alternate(
            range(rank, ranks * chunks, ranks),
            groups,
            (chunks - 1) * len(groups[0]) + lead_per_rank * (ranks - 1 - rank),
        )
        for rank in range(ranks)
    )


def _alternate(stages: range, groups: list[range], lead: int) -> tuple[Action, ...]:
    """One rank's 1F1B order: ``lead`` forwards, then a forward and a backward in turn, then the other backwards.

    Each of the ``groups`` of microbatches goes through all the rank's ``stages`` before the next group begins.
    """
    forwards = [Action(Kind.FORWARD, stage, index) for group in groups for stage in stages for index in group]
    backwards = [Action(Kind.BACKWARD, stage, index) for group in groups for stage in stages[::-1] for index in group]
    steady = [action for pair in zip(forwards[lead:], backwards) for action in pair]
    return (*forwards[:lead], *steady, *backwards[len(steady) // 2 :])
