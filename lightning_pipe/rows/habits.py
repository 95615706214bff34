"""An audit shows what a unit does today. This notices when it may have begun to do something else."""

import math
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Hashable, Iterable
from functools import partial
from typing import Any

from torch import Tensor, nn

from lightning_pipe.compat import internals
from lightning_pipe.replay.scratch import Glance
from lightning_pipe.rows.reach import places_of
from lightning_pipe.rows.steady import BATCH_NORMS

_Change = tuple[Hashable, Any, Any]  # a slot, with its old and its new value
_PLAIN = (type(None), bool, int, float, str)
_MOST_SURPRISES = 6  # harmless ones. After them, the calls are taken to vary with the data.
NEW_STATE = "the state of a submodule has changed"
NEW_OPERATIONS = "a submodule gets other settings or makes other operations than before"


class Habits:
    """Of this rank's units: the state that they can read, their settings, and how many operations they make."""

    def __init__(self) -> None:
        self.may_be_late = False  # some change was let pass without an audit
        self._places: list[Any] = []
        self._buffers: list[Tensor] = []
        self._changes: Counter[Hashable] = Counter()
        self._audited: dict[Hashable, set[Any]] = defaultdict(set)  # the plain values
        self._pending: dict[Hashable, Any] = {}
        self._own: set[Hashable] = set()  # what the units change by themselves, which an audit has covered
        self._calls: set[Hashable] = set()
        self._trusted: set[int] = set()  # the microbatches of this batch that an audit has stood for
        self.surprises = 0
        self._look()

    def _look(self) -> None:
        self._glance = Glance(self._places)
        self._versions = list(map(internals.version, self._buffers))

    def accept(self, modules: Iterable[nn.Module], microbatch: int) -> None:
        """After an audit that has found nothing wrong."""
        modules = list(modules)
        parts = [part for module in modules for part in module.modules() if not isinstance(part, BATCH_NORMS)]
        # Most are tables of hooks, and what a new hook does shows in the count of operations.
        places = places_of(modules, only_named=True)
        self._places = [each for each in places if isinstance(each, dict) and type(each) is not OrderedDict]
        self._buffers = [each for part in parts for each in part.buffers(recurse=False)]
        for slot, value in self._pending.items():
            if type(value) in _PLAIN:
                self._audited[slot].add(value)
        self._pending, self.may_be_late = {}, False
        self._trusted.add(microbatch)
        self._look()

    def _changes_since(self) -> list[_Change]:
        versions = zip(self._buffers, self._versions)
        changed: list[_Change] = [(id(each), each, each) for each, old in versions if internals.version(each) != old]
        containers = list(self._glance.changed())
        if changed or containers:
            self._look()
        return changed + [change for each in containers for change in _differences(*each)]

    def begin_batch(self) -> None:
        """What keeps changing, such as a ramp, calls for an audit at its 1st, 2nd, 4th... change."""
        for slot, old, new in self._changes_since():
            if slot in self._pending:  # the next audit will see this value, not the one that called for it
                self._pending[slot] = new
            if not self._changes[slot] and type(old) in _PLAIN:
                self._audited[slot].add(old)
            if slot not in self._own and (type(new) not in _PLAIN or new not in self._audited[slot]):
                self._changes[slot] = count = self._changes[slot] + 1
                if count.bit_count() == 1:
                    self._pending[slot] = new
                else:
                    self.may_be_late = True

    @property
    def has_news(self) -> bool:
        return bool(self._pending)

    def end_batch(self) -> None:
        if self._trusted:
            self._own.update(slot for slot, _, _ in self._changes_since())
            self._trusted.clear()

    def is_usual(self, unit: str, size: int, settings: Iterable[Any], microbatch: int) -> bool:
        """Of a call that was given these plain values, and has added `size` nodes to the graph."""
        call = unit, size, *(_magnitude(each) if type(each) is float else each for each in settings)
        if microbatch in self._trusted:
            self._calls.add(call)
        return call in self._calls or self.surprises >= _MOST_SURPRISES


def _magnitude(number: float) -> int | None:
    return math.frexp(number)[1] // 6 if number else None


def _differences(container: dict[Any, Any], before: list[Any]) -> list[_Change]:
    old = dict(zip(before, before[len(before) // 2 :]))
    return [
        ((id(container), key if key in old else None), old.get(key, container), value)
        for key, value in container.items()
        # Each batch wraps the calls anew, and Python keeps things of its own in classes.
        if old.get(key, container) is not value and not isinstance(value, partial) and str(key)[:2] != "__"
    ]
