"""The way that a step is expected to take through the ranks. A step that leaves it is slower, but still right."""

from collections.abc import Mapping, Sequence

from lightning_pipe.replay.tape import Entry, Key, Waypoint
from lightning_pipe.replay.weights import Unit, Weights

_PATIENCE, _MOST_PATIENCE = 3, 1024  # batches that leave the last stages unused, before those are set aside


def weights_of(entry: Entry, units: Mapping[str, Unit]) -> tuple[str, ...]:
    name, _, given, _ = entry.signature
    own = units[name].weights if name in units else ()
    return own + given + (entry.rare.hidden_weights if entry.rare else ())


class Route:
    """Consecutive stages are on the same rank or on neighbours in the ring, since only those have channels."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.ranks = [0]  # of each stage
        self.starts: dict[Waypoint, int] = {}  # calls that wait for a stage, even if an earlier one could run them
        self.travels: dict[Key, int] = {}  # the last stage that a tensor must be carried to
        self.readers: dict[Key, set[int]] = {}
        self.copied: set[Key] = set()  # tensors whose data rides on the tape, for a logger that only rank 0 has
        self._planned = 0  # stages
        self._longest: tuple[list[int], dict[Waypoint, int]] | None = None  # while only its beginning is in use
        self._uses: list[int] = []
        self._patience = _PATIENCE

    def note_use(self, stages: int) -> None:
        """A batch has needed so many stages. Each further one costs every microbatch two messages."""
        stages = max(stages, self._planned, *(self.ranks.index(rank) + 1 for rank in range(self.size)))
        self._uses = [*self._uses, stages] if stages < len(self.ranks) else []
        if len(self._uses) >= self._patience:
            self._longest, length, self._uses = self._longest or (self.ranks, self.starts), max(self._uses), []
            self.ranks = self.ranks[:length]
            self.starts = {node: stage for node, stage in self.starts.items() if stage < length}

    def learn(
        self,
        entries: Sequence[Entry],
        units: Mapping[str, Unit],
        weights: Weights,
        planned: Mapping[Waypoint, tuple[int, int]] | None = None,
    ) -> list[int]:
        """Extend the route so that it serves this recorded step too, and return the stage of each entry.

        `planned` gives the chunk and the rank of nodes. The others stay where they are if that rank has their weights.
        """
        if planned:  # a weight that may have no copies is not wherever the plan uses it
            calls = [
                (each.node, names) for each in entries if each.node in planned if (names := weights_of(each, units))
            ]
            away = {node for node, names in calls if node and planned[node][1] not in weights.whereabouts(names)[0]}
            planned = {node: place for node, place in planned.items() if node not in away}
        if self._longest is not None:
            (self.ranks, self.starts), self._longest = self._longest, None
            self._patience = min(self._patience * 4, _MOST_PATIENCE)
        if planned and self._adopt(planned, entries):
            planned, self._planned = None, len(self.ranks)
        stages, stage, chunk = [], 0, 0
        present: dict[Key, set[int]] = {}
        for entry in entries:
            if entry.node is not None and (names := weights_of(entry, units)):
                earliest, hosts = max(stage, self.starts.get(entry.node, 0)), weights.whereabouts(names)[0]
                if planned and entry.node in planned:
                    previous, (chunk, rank) = chunk, planned[entry.node]
                    earliest, hosts = stage + (chunk != previous), frozenset({rank})
                reached = self._reach(earliest, hosts)
                if planned is not None and reached != stage:
                    self.starts[entry.node] = reached
                stage = reached
            self._follow_tensors(entry, stage, present)
            stages.append(stage)
        # Every rank runs the step, whether or not it has a part in it.
        while missing := frozenset(range(self.size)) - set(self.ranks):
            self._reach(len(self.ranks), missing)
        return stages

    def forget_tensors(self) -> None:
        """Before learning from a step whose calls are numbered differently."""
        self.travels, self.readers = {}, {}

    def _adopt(self, planned: Mapping[Waypoint, tuple[int, int]], entries: Sequence[Entry]) -> bool:
        """If the step never goes back, the chunks are the stages, also those that this microbatch skipped."""
        chunks = [planned[entry.node][0] for entry in entries if entry.node and entry.node in planned]
        if chunks != sorted(chunks):
            return False
        self.ranks = [rank for _, rank in sorted(set(planned.values()))]
        self.starts = {node: chunk for node, (chunk, _) in planned.items()}
        return True

    def _reach(self, earliest: int, hosts: frozenset[int]) -> int:
        for stage in range(earliest, len(self.ranks)):
            if self.ranks[stage] in hosts:
                return stage
        last = self.ranks[-1]
        ways = [((direction * (host - last)) % self.size, -direction) for host in hosts for direction in (1, -1)]
        distance, against = min(ways)
        self.ranks += [(last - against * hop) % self.size for hop in range(1, distance + 1)] or [last]
        return len(self.ranks) - 1

    def _follow_tensors(self, entry: Entry, stage: int, present: dict[Key, set[int]]) -> None:
        rank = self.ranks[stage]
        for _, key in entry.signature[1]:
            self.readers.setdefault(key, set()).add(rank)
            if key in present and rank not in present[key]:
                present[key].add(rank)
                self.travels[key] = max(self.travels[key], stage)
        if entry.rare and entry.rare.copies:
            self.copied.update(key for _, key in entry.rare.copies)
        written = [output[0] for output in entry.outputs if not isinstance(output, int)]
        if entry.rare and entry.rare.writes:
            written += [identity for identity, _ in entry.rare.writes.updated]
        for _, key in written:
            present[key] = {rank}
            self.travels.setdefault(key, 0)
