"""The record of one microbatch's step, which the executing rank writes and the others replay."""

import pickle
from typing import Any, NamedTuple

from torch import Tensor

from lightning_pipe.replay.placeholder import Spec
from lightning_pipe.replay.randomness import HostState

# A call that may begin a stage: its name, and how many of that name came before it.
Waypoint = tuple[str, int]
# Names a tensor by the last waypoint before it and a count, so that it is the same in every microbatch.
Key = tuple[str, int, int]
ValueId = tuple[int, Key]  # the microbatch and the key
# What ranks must agree on about a call: its name, the values and weights it is given, and its other arguments.
Signature = tuple[str, tuple[ValueId, ...], tuple[str, ...], tuple[Any, ...]]
# Where a view lies in its base: its strides, its offset, and the base's strides.
Window = tuple[tuple[int, ...], int, tuple[int, ...]]
# A new tensor: its id, its spec, the position of the argument whose storage it shares, and where it lies in that.
Made = tuple[ValueId, Spec, int | None, Window | None]


class Writes(NamedTuple):
    """What a call changed in place."""

    # Tensors that every rank had, and that now depend on a stage: their position among the arguments.
    promoted: list[tuple[int, ValueId]]
    updated: list[tuple[ValueId, Spec]]
    # Views that should have changed too, but whose storage a stage boundary had separated.
    spoiled: list[ValueId]


class Rare(NamedTuple):
    """The parts of an entry that most entries lack."""

    writes: Writes | None = None
    error: Exception | None = None
    host_state: HostState | None = None  # after a unit that drew from Python's or NumPy's generator
    hidden_weights: tuple[str, ...] = ()  # read by the call, though neither its own nor its arguments
    cost: Any = None
    copies: dict[ValueId, Tensor] | None = None  # of results that code of one rank alone reads


class Entry(NamedTuple):
    signature: Signature
    node: Waypoint | None
    structure: bytes | None
    # For each tensor of the result: a new one, or the position of the argument that was handed back.
    outputs: list[Made | int]
    rare: Rare | None


class Pause(NamedTuple):
    """The call at which a stage ended."""

    signature: Signature
    hidden_weights: tuple[str, ...]
    loans: tuple[str, ...]  # weights that must travel to the call
    next_key: Key


class End(NamedTuple):
    """The step has returned."""

    roots: tuple[tuple[ValueId, int] | None, ...]  # where backward may start, each with the stage that made it


class Tape:
    """One segment per stage. Entries are looked up by signature, so code that only some ranks run does no harm."""

    def __init__(self) -> None:
        self.segments: list[bytes] = []
        self.entries: list[Entry] = []
        self.pause: Pause | None = None
        self.end: End | None = None
        self.stages = 0  # up to the one on which the step has returned
        self.unplayed = 0
        self._waiting: dict[Signature, list[tuple[int, Entry]]] = {}

    def write(self, entries: list[Entry], ending: Pause | End | None) -> None:
        """Add a segment of this rank."""
        # Plain tuples pickle several times faster than named ones.
        segment = list(map(tuple, entries)), ending and tuple(ending), isinstance(ending, End)
        self.segments.append(pickle.dumps(segment, pickle.HIGHEST_PROTOCOL))
        self.entries += entries
        self._close(ending)

    def read(self, segment: bytes) -> None:
        """Add a segment of another rank."""
        stage = len(self.segments)
        self.segments.append(segment)
        rows, ending, is_end = pickle.loads(segment)
        for row in rows:
            entry = tuple.__new__(Entry, row)
            self.entries.append(entry)
            self._waiting.setdefault(row[0], []).append((stage, entry))
        self.unplayed += len(rows)
        self._close(ending and (End if is_end else Pause)._make(ending))

    def _close(self, ending: Pause | End | None) -> None:
        if isinstance(ending, End):
            self.pause, self.end, self.stages = None, ending, len(self.segments)
        elif ending is not None:
            self.pause = ending

    def take(self, signature: Signature) -> tuple[int, Entry] | None:
        """The next entry with this signature, and the stage that wrote it."""
        if waiting := self._waiting.get(signature):
            self.unplayed -= 1
            return waiting.pop(0)
        return None

    def drop_unplayed(self) -> list[Entry]:
        dropped = [entry for waiting in self._waiting.values() for _, entry in waiting] if self.unplayed else []
        self._waiting.clear()
        self.unplayed = 0
        return dropped
