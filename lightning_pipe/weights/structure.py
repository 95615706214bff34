"""Notices when a module's submodules, parameters or buffers are added or replaced, as by a hook."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from operator import is_
from typing import Any

from torch import Tensor, nn
from torch.jit import ScriptModule
from torchmetrics import Metric

from lightning_pipe.capture.deferred import Deferred
from lightning_pipe.compat import internals


def tensor_entries(modules: Iterable[nn.Module]) -> list[tuple[dict[str, Tensor], str, Tensor]]:
    """Each parameter and buffer of the modules, without their children's, as (the module's dict, key, tensor)."""
    tables = [table for module in modules for table in internals.tensor_slots(module)]
    return [(table, key, tensor) for table in tables for key, tensor in table.items() if tensor is not None]


class Structure:
    """A snapshot of a module's submodules, parameters and buffers, to compare it with later."""

    def __init__(self, module: nn.Module) -> None:
        parts = [part for part in module.modules() if not isinstance(part, (ScriptModule, Metric))]
        self._tables = [
            each for part in parts for each in (internals.submodule_table(part), internals.tensor_slots(part)[0])
        ]
        self._members = self._look()
        self._buffers = [internals.tensor_slots(part)[1] for part in parts]
        self._values = [(table, key, each) for table in self._buffers for key, each in table.items()]
        self._attributes: list[tuple[dict, str, Any]] = []

    def _look(self) -> list[Any]:
        return [*chain.from_iterable(self._tables), *chain.from_iterable(map(dict.values, self._tables))]

    def include(self, attributes: list[tuple[dict, str, Any]]) -> None:
        """Also watch these plain tensor attributes for replacement, such as `weight_norm`'s `weight`.

        Each is given as (its module's `__dict__`, key, tensor). They take the place of any given earlier.
        """
        self._attributes = attributes

    @property
    def is_rebuilt(self) -> bool:
        now = self._look()
        is_same = len(now) == len(self._members) and all(map(is_, now, self._members))
        return not is_same or sum(map(len, self._buffers)) != len(self._values)

    @property
    def has_changed(self) -> bool:
        return self.is_rebuilt or any(table.get(key) is not old for table, key, old in self._values)

    def replacements(self, with_attributes: bool) -> Iterator[tuple[Any, Any]]:
        """Yield (old, new) for each of the module's buffers that has been reassigned since the last call.

        `with_attributes` adds the plain tensor attributes that are watched.
        """
        for values in (self._values, self._attributes)[: 1 + with_attributes]:
            for index, (table, key, old) in enumerate(values):
                if (new := table.get(key)) is not old and type(new) is not Deferred:  # which has no data yet
                    values[index] = table, key, new
                    yield old, new


def nearest(name: str, known: Mapping[str, Tensor | frozenset[int]]) -> str:
    """The last of the `known` weight names that share the longest dotted prefix with `name`.

    A weight that a hook adds under `name` is placed on that one's rank.
    """
    parts = name.split(".")
    for length in range(len(parts), 0, -1):
        start = ".".join(parts[:length])
        if found := [each for each in known if each == start or each.startswith(f"{start}.")]:
            return found[-1]
    return next(reversed(list(known)))
