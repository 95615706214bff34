"""Pictures of a timeline, for the terminal and as SVG."""

from bisect import bisect_right
from html import escape

from lightning_pipe import limits
from lightning_pipe.errors import PipeConfigError
from lightning_pipe.schedule.actions import Kind
from lightning_pipe.schedule.simulator import TimedAction, Timeline

# For each kind that takes time: its letter, its name, and its colours on even and odd chunks.
_STYLES = {
    Kind.FORWARD: ("F", "forward", ("#a6c8f0", "#2f6db5")),
    Kind.BACKWARD: ("B", "whole backward", ("#d3b8e8", "#7a4aa5")),
    Kind.INPUT_GRAD: ("I", "input gradient", ("#f7c68a", "#b85c0a")),
    Kind.WEIGHT_GRAD: ("W", "weight gradient", ("#a9dbb8", "#2c7d4b")),
}
_WIDTH, _LEFT, _MARGIN, _TOP, _ROW = 1000, 64, 12, 36, 28
_DIGIT_WIDTH = 6.5


def draw_text(timeline: Timeline, width: int = 100) -> str:
    """A row of ``width`` characters for each rank, then a legend and a summary.

    An action shows as its letter, then its microbatch if there is room, then dashes. Idle time shows as dots.
    """
    limits.WIDTH.check("width", width)
    labels = [f"rank {rank:<{len(str(len(timeline.actions) - 1))}} " for rank in range(len(timeline.actions))]
    columns = width - len(labels[0])
    if columns < 1:
        raise PipeConfigError(f"Cannot draw a timeline in width={width}. Use at least {len(labels[0]) + 1}.")
    step, odd = timeline.makespan / columns, _odd_chunks(timeline)
    rows = [label + _text_row(row, columns, step, odd) for label, row in zip(labels, timeline.actions)]
    legend = [f"{_STYLES[kind][0]} {_STYLES[kind][1]}" for kind in _kinds(timeline)] + [". idle"]
    if any(odd):
        legend.append("lower case: every second chunk")
    return "\n".join([*rows, ", ".join(legend), _summary(timeline)])


def draw_svg(timeline: Timeline) -> str:
    """A self-contained SVG image: a row for each rank, and a box for each action with its microbatch."""
    bottom = _TOP + _ROW * len(timeline.actions)
    height, span = bottom + 34, _WIDTH - _LEFT - _MARGIN
    scale, odd = span / (timeline.makespan or 1.0), _odd_chunks(timeline)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{height}" viewBox="0 0 {_WIDTH} {height}" '
        'font-family="sans-serif" font-size="12" fill="#222">',
        f'<rect width="{_WIDTH}" height="{height}" fill="#fff"/>',
        f'<text x="{_LEFT}" y="22" font-size="14">{escape(_summary(timeline))}</text>',
    ]
    for rank, row in enumerate(timeline.actions):
        top = _TOP + _ROW * rank
        parts.append(f'<text x="{_LEFT - 8}" y="{top + 17}" text-anchor="end">rank {rank}</text>')
        parts.append(f'<rect x="{_LEFT}" y="{top}" width="{span}" height="{_ROW - 3}" fill="#eee"/>')
        parts += [_svg_box(timed, top, scale, odd[timed.action.stage]) for timed in row if timed.end > timed.start]
    return "\n".join([*parts, *_svg_legend(timeline, bottom + 8, any(odd)), "</svg>", ""])


def _summary(timeline: Timeline) -> str:
    schedule = timeline.schedule
    return (
        f"{schedule.name}: stages {len(schedule.placement)}, microbatches {schedule.microbatches}, "
        f"makespan {timeline.makespan:.4g}, bubble {timeline.bubble:.1%}"
    )


def _kinds(timeline: Timeline) -> list[Kind]:
    used = {timed.action.kind for row in timeline.actions for timed in row}
    return [kind for kind in _STYLES if kind in used]


def _odd_chunks(timeline: Timeline) -> list[bool]:
    """For each stage, whether it is the second, fourth, ... of its rank."""
    placement = timeline.schedule.placement
    return [placement[:stage].count(rank) % 2 == 1 for stage, rank in enumerate(placement)]


def _text_row(row: tuple[TimedAction, ...], columns: int, step: float, odd: list[bool]) -> str:
    """Draw one rank's timed actions as `columns` characters, with dots for idle time.

    Each covers `step` of time, and shows what runs at its middle. `odd` marks the stages to show in lower case: every
    second one of a rank.
    """
    middles = [(column + 0.5) * step for column in range(columns)]
    cells = ["."] * columns
    for (kind, stage, microbatch), start, end in row:
        first, last = bisect_right(middles, start), bisect_right(middles, end)
        if first < last:
            letter = _STYLES[kind][0].lower() if odd[stage] else _STYLES[kind][0]
            label = f"{letter}{microbatch}"
            cells[first:last] = (label if len(label) <= last - first else letter).ljust(last - first, "-")
    return "".join(cells)


def _svg_box(timed: TimedAction, top: int, scale: float, dark: bool) -> str:
    left, width = _LEFT + timed.start * scale, (timed.end - timed.start) * scale
    box = (
        f'<rect x="{left:.2f}" y="{top}" width="{width - min(1.0, width / 5):.2f}" height="{_ROW - 3}" '
        f'fill="{_STYLES[timed.action.kind][2][dark]}"><title>{timed.action}</title></rect>'
    )
    label = str(timed.action.microbatch)
    if width < _DIGIT_WIDTH * len(label) + 2:
        return box
    ink = ' fill="#fff"' if dark else ""
    return f'{box}<text x="{left + width / 2 - 0.5:.2f}" y="{top + 17}" text-anchor="middle"{ink}>{label}</text>'


def _svg_legend(timeline: Timeline, top: int, shaded: bool) -> list[str]:
    entries = [(_STYLES[kind][1], _STYLES[kind][2][0]) for kind in _kinds(timeline)] + [("idle", "#eee")]
    parts, left = [], _LEFT
    for name, colour in entries:
        parts.append(f'<rect x="{left}" y="{top}" width="14" height="14" fill="{colour}"/>')
        parts.append(f'<text x="{left + 19}" y="{top + 11}">{name}</text>')
        left += 40 + round(_DIGIT_WIDTH * len(name))
    note = "numbers: microbatches" + ("; dark: every second chunk" if shaded else "")
    return [*parts, f'<text x="{_WIDTH - _MARGIN}" y="{top + 11}" text-anchor="end" fill="#666">{note}</text>']
